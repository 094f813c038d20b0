"""A worker process's side of its conversations with the pool.

On lane 0 it gets a `Setup`, and replies once it is ready. Then, on any lane, it gets a chunk and
replies. With slots, it first sends the size of each batch, and hears whether the batch ran.
"""

import logging
import pickle
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from trt_skin.backends.base import Backend, Frame, Outputs, SlotLayout, Slots
from trt_skin.decode import budget
from trt_skin.workers.channel import Channel, ChannelClosedError, attach
from trt_skin.workers.chunks import unpack
from trt_skin.workers.worker import Job, Worker, tamed_libraries, warm_up


@dataclass(frozen=True)
class Setup:
    job: Job[Any]
    lanes: int
    log_level: int
    pixel_limit: int | None  # Pillow's, which the caller may have set
    budget: str  # for decoded pixels: see `decode.budget`
    reopen: Callable[[], Backend] | None  # opens a back end of the worker's own; or else:
    layout: SlotLayout  # of each lane's block in the shared memory
    memory: int | str | None = None


@dataclass
class Reply[T]:
    """What came of a chunk, from a worker process or one of Ray's actors."""

    values: list[T] = field(default_factory=list)
    notes: list[tuple[int, str]] = field(default_factory=list)  # for the log: a level and a text
    error: BaseException | None = None  # what ended the chunk early


class Notes(logging.Handler):
    """Keeps what this process logs: for the reply that its thread is filling, or else the next."""

    def __init__(self, level: int) -> None:
        super().__init__()
        self._kept: list[tuple[int, str]] = []
        self._filling = threading.local()
        self._logger = logging.getLogger("trt_skin")
        self._level_before = self._logger.level
        self._logger.setLevel(level)
        self._logger.addHandler(self)

    def close(self) -> None:
        self._logger.removeHandler(self)
        self._logger.setLevel(self._level_before)
        super().close()

    def emit(self, record: logging.LogRecord) -> None:
        getattr(self._filling, "notes", self._kept).append((record.levelno, record.getMessage()))

    @contextmanager
    def reply(self) -> Iterator[Reply[Any]]:
        """A reply to fill, which takes in what the block logs and raises."""
        reply: Reply[Any] = Reply()
        self._filling.notes = reply.notes
        try:
            yield reply
        except Exception as error:
            reply.error = _portable(error)
        finally:
            del self._filling.notes
        with self.lock:  # type: ignore[union-attr]
            reply.notes[:0], self._kept = self._kept, []


def _portable(error: Exception) -> Exception:
    """Pickling drops a traceback, and fails for some kinds of exception."""
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(str(error))
    error.add_note(f"In a worker:\n{trace}")
    return error


class SlotBackend(Backend):
    """Hands each batch, in one lane's slots, to the process that owns the device."""

    def __init__(self, channel: Channel, lane: int, slots: Slots) -> None:
        self._channel, self._lane, self._slots = channel, lane, slots
        self.batch_size = slots.layout.capacity

    def run(self, frames: Sequence[Frame]) -> Outputs:
        for row, frame in enumerate(frames):
            self._slots.frames[row] = frame
        self._channel.send(self._lane, len(frames))
        if not self._channel.receive(self._lane):
            raise RuntimeError("the device failed")  # its owner raises the cause
        return Outputs(*(output.copy() for output in self._slots.outputs(len(frames))))


def serve(channel: Channel) -> None:
    with suppress(ChannelClosedError), tamed_libraries():
        setup: Setup = channel.receive(0)
        notes, threads = Notes(setup.log_level), []
        with notes.reply() as reply:
            Image.MAX_IMAGE_PIXELS = setup.pixel_limit
            budget.join(setup.budget)
            # On a CPU, one lane's chunk waits in readiness while the others keep the cores busy.
            turn = threading.Semaphore(setup.lanes - 1) if setup.reopen else nullcontext()
            for lane, backend in enumerate(_backends(setup, channel)):
                arguments = channel, lane, Worker(setup.job, backend), turn, notes
                threads.append(threading.Thread(target=_converse, args=arguments))
        channel.send(0, reply)
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


def _backends(setup: Setup, channel: Channel) -> Iterable[Backend]:
    """One for each lane."""
    if setup.reopen:
        backend = setup.reopen()
        warm_up(backend, setup.job.bundle)
        return [backend] * setup.lanes
    size = setup.layout.nbytes
    memory = attach(setup.memory, setup.lanes * size)
    return [
        SlotBackend(channel, lane, Slots(setup.layout, memory, lane * size))
        for lane in range(setup.lanes)
    ]


def _converse(
    channel: Channel,
    lane: int,
    worker: Worker[Any],
    turn: AbstractContextManager[Any],
    notes: Notes,
) -> None:
    with suppress(ChannelClosedError):
        while True:
            with notes.reply() as reply:
                chunk = channel.receive(lane)
                with turn:
                    reply.values.extend(worker.answer(map(unpack, chunk), channel.closed))
            if channel.closed.is_set():
                return
            channel.send(lane, reply)
