"""Worker processes on this machine: how many, giving them chunks, and outliving their deaths."""

import itertools
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import chain, islice
from typing import IO, cast

from PIL import Image

from trt_skin.backends.base import Backend, SlotLayout, Slots
from trt_skin.decode import budget
from trt_skin.errors import ImageError, TrtSkinError
from trt_skin.sources.inputs import Task
from trt_skin.sources.listing import Pace
from trt_skin.streaming import Pipeline, Stages
from trt_skin.system import core_count, memory_limit
from trt_skin.workers.channel import GREETING, Channel, ChannelClosedError, SharedMemory
from trt_skin.workers.child import Reply, Setup
from trt_skin.workers.chunks import Chunk, Chunker, Packed, unpack
from trt_skin.workers.worker import Job, Worker

log = logging.getLogger(__name__)

WORTH_WORKERS = 1000  # inputs; threads finish fewer before processes have made up for their start

_INPUTS_FOR_A_WORKER = 32  # at least
_WORKER_MEMORY = 300 << 20
_TRIES = 3  # for a worker to start, and for an input that has a worker to itself
_GRACE = 1.0  # seconds for workers to end by themselves


def most_workers() -> int:
    """One for each core, within half of the memory. A lone one would gain nothing."""
    count = min(core_count(), memory_limit() // 2 // _WORKER_MEMORY)
    return count if count > 1 else 0


def shares(tasks: Iterable[Task], pace: Pace) -> Iterator[tuple[Iterable[Task], int]]:
    """The tasks in runs, each with the number of workers that suits it.

    Files are counted ahead. Where that would mean waiting or holding images, threads do the first
    ones, and workers whatever follows.
    """
    most, rest = most_workers(), iter(tasks)
    if not most:
        yield rest, 0
        return
    ahead: list[Task] = []
    enough = max(WORTH_WORKERS, most * _INPUTS_FOR_A_WORKER)
    for task in islice(rest, enough if pace == "ready" else 0):
        ahead.append(task)
        if not isinstance(task.input.content, str | ImageError):
            break
    else:
        if pace == "ready":
            count = min(most, len(ahead) // _INPUTS_FOR_A_WORKER)
            yield chain(ahead, rest), count if len(ahead) >= WORTH_WORKERS else 0
            return
    rest, taken = chain(ahead, rest), itertools.count()
    yield (task for task, _ in zip(islice(rest, WORTH_WORKERS), taken, strict=False)), 0
    if next(taken) == WORTH_WORKERS:
        yield rest, most


class _Process:
    """A new interpreter, which unlike `multiprocessing`'s does not run the user's script again."""

    def __init__(self, threads: int, inherited: list[int]) -> None:
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        settings = {"PYTHONPATH": paths, "TRT_SKIN_THREADS": str(threads)}
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "trt_skin.workers"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"OPENBLAS_NUM_THREADS": "1", **os.environ, **settings},
            pass_fds=inherited,
            # Ctrl-C is for the main process alone.
            process_group=0,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._replies = cast(IO[bytes], self._child.stdout)
        self.channel = Channel(self._replies, cast(IO[bytes], self._child.stdin))
        threading.Thread(target=self._listen, name="trt-skin listener", daemon=True).start()

    def end(self, patience: float = _GRACE) -> str:
        """Wait for it to end, or kill it. Says how it ended."""
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(max(0.0, patience))
        self._child.kill()
        status = self._child.wait()
        self.channel.hang_up()
        return (status < 0 and signal.strsignal(-status)) or f"exit status {status}"

    def _listen(self) -> None:
        with self._replies:
            any(line.endswith(GREETING) for line in self._replies)
            self.channel.deliver()


class _Seat:
    """One worker's place in the pool, which another process takes when it dies."""

    def __init__(self, lanes: int) -> None:
        self.free = list(range(lanes))
        self.reserved = False
        self.starting = threading.Lock()
        self.process: _Process | None = None
        self.memory: SharedMemory | None = None
        self.slots: list[Slots] = []  # for each lane


class _WorkerDiedError(Exception):
    """Its text says how."""


class Pool[T]:
    """`count` worker processes, each started when it is first needed.

    Each opens a back end of its own with `reopen`. Without that, it decodes into shared slots and
    this process runs them on `backend`. A worker has a lane for each of its cores and one more,
    so that it never waits for its next chunk or for the GPU.
    """

    def __init__(
        self,
        job: Job[T],
        count: int,
        backend: Backend,
        reopen: Callable[[], Backend] | None,
        here: Callable[[list[Task]], Iterable[list[T]]],
    ) -> None:
        """`here` answers the tasks that stay in this process."""
        self._job, self._backend, self._here = job, backend, here
        self._threads = max(1, core_count() // count)
        self._lanes = self._threads + 1
        self._seats = [_Seat(self._lanes) for _ in range(count)]
        self._seating = threading.Condition()
        self._stopped = False
        self._pipeline: Pipeline | None = None
        self._held = ExitStack()
        layout = SlotLayout.of(job.bundle.metadata, backend.batch_size)
        token = self._held.enter_context(budget.shared())
        level, pixel_limit = log.getEffectiveLevel(), Image.MAX_IMAGE_PIXELS
        self._setup = Setup(job, self._lanes, level, pixel_limit, token, reopen, layout)

    def answer(
        self,
        tasks: Iterable[Task],
        pace: Pace = "ready",
        stop: threading.Event | None = None,
        *,
        videos: bool = False,
    ) -> Generator[list[T], None, None]:
        """Each chunk's values, in order. A stream that is left early closes the pool.

        With `videos`, those go to a worker too: slower, but a crash there is survived.
        """
        takers, batch_size = len(self._seats) * self._lanes, self._backend.batch_size
        chunks = Chunker(tasks, takers, batch_size, ready=pace == "ready", videos=videos)

        def abandon() -> None:
            if stop:
                stop.set()
            self._stop_workers()
            chunks.close()

        stages = Stages(self._reply_to, list, lambda reply: reply)
        pipeline = Pipeline(chunks, stages, concurrency=takers, depth=2, abandon=abandon)
        self._pipeline = pipeline
        try:
            for replies in pipeline.chunks():
                for reply in replies:
                    stayed = isinstance(reply, Chunk)
                    yield from self._here(reply.tasks) if stayed else opened(reply)
        except BaseException:
            abandon()
            raise
        finally:
            pipeline.close()

    def close(self) -> None:
        if self._pipeline:
            self._pipeline.close()
        self._stop_workers()
        self._held.close()

    def _stop_workers(self) -> None:
        with self._seating:
            self._stopped = True
            processes = [seat.process for seat in self._seats if seat.process]
        for process in processes:
            process.channel.hang_up()
        deadline = time.monotonic() + _GRACE
        for process in processes:
            process.end(deadline - time.monotonic())

    def _reply_to(self, chunk: Chunk) -> Reply[T] | Chunk:
        if chunk.stays:
            return chunk
        with suppress(_WorkerDiedError), self._lane() as (seat, lane):
            return self._ask(seat, lane, chunk.tasks)
        # Any of the worker's chunks may be to blame, or none. So each input is tried alone.
        whole: Reply[T] = Reply()
        with self._lane(alone=True) as (seat, lane):
            for packed in chunk.tasks:
                reply = self._ask_alone(seat, lane, packed)
                whole.values += reply.values
                whole.notes += reply.notes
                if reply.error:
                    return replace(whole, error=reply.error)
        return whole

    def _ask_alone(self, seat: _Seat, lane: int, packed: Packed) -> Reply[T]:
        for _ in range(_TRIES):
            try:
                return self._ask(seat, lane, [packed])
            except _WorkerDiedError as death:
                cause = ImageError(
                    f"it crashed {_TRIES} workers in a row ({death}): "
                    "export it again, or see that the machine has enough memory"
                )
        task = unpack(packed)
        task.input = replace(task.input, content=cause, kind="image")
        return Reply(list(Worker(self._job, self._backend).answer([task], threading.Event())))

    def _ask(self, seat: _Seat, lane: int, tasks: list[Packed]) -> Reply[T]:
        process, failure = self._running(seat), None
        try:
            process.channel.send(lane, tasks)
            while isinstance(reply := process.channel.receive(lane), int):
                try:
                    self._backend.run_slots(seat.slots[lane], reply)
                except Exception as error:
                    failure = error
                process.channel.send(lane, failure is None)
        except ChannelClosedError:
            raise _WorkerDiedError(process.end()) from None
        reply.error = failure or reply.error
        return reply

    @contextmanager
    def _lane(self, alone: bool = False) -> Iterator[tuple[_Seat, int]]:
        """A lane of the least busy worker; with `alone`, once it has no other work."""

        def open_seats() -> list[_Seat]:
            return [seat for seat in self._seats if seat.free and not seat.reserved]

        with self._seating:
            seat = max(self._seating.wait_for(open_seats), key=lambda seat: len(seat.free))
            if alone:
                seat.reserved = True
                self._seating.wait_for(lambda: len(seat.free) == self._lanes)
            lane = seat.free.pop()
        try:
            yield seat, lane
        finally:
            with self._seating:
                seat.free.append(lane)
                if alone:
                    seat.reserved = False
                self._seating.notify_all()

    def _running(self, seat: _Seat) -> _Process:
        """The seat's process, which is started if there is none or it has died."""
        with seat.starting:
            if seat.process and not seat.process.channel.closed.is_set():
                return seat.process
            if seat.process and not self._stopped:
                log.debug("A worker ended (%s), and another takes its place", seat.process.end())
            for _ in range(_TRIES):
                process = self._start(seat)
                with suppress(ChannelClosedError):
                    memory = seat.memory.key if seat.memory else None
                    process.channel.send(0, replace(self._setup, memory=memory))
                    reply = process.channel.receive(0)
                    if not reply.error:
                        return process
                    process.end(0)
                    raise reply.error
                cause = process.end()
            raise TrtSkinError(
                f"a worker process could not start ({cause}): give fewer workers, or 0 for none"
            )

    def _start(self, seat: _Seat) -> _Process:
        with self._seating:
            if self._stopped:
                raise TrtSkinError("the stream was closed: start it again")
            if not (self._setup.reopen or seat.memory):
                layout = self._setup.layout
                seat.memory = SharedMemory(self._lanes * layout.nbytes)
                self._held.callback(seat.memory.close)
                for lane in range(self._lanes):
                    seat.slots.append(Slots(layout, seat.memory.buffer, lane * layout.nbytes))
                    self._held.enter_context(self._backend.pinned(seat.slots[-1]))
            seat.process = _Process(self._threads, seat.memory.descriptors if seat.memory else [])
            return seat.process


def opened[T](reply: Reply[T]) -> Iterator[list[T]]:
    """Log a reply's notes, give its values, and raise its error."""
    for level, text in reply.notes:
        log.log(level, "%s", text)
    if reply.values:
        yield reply.values
    if reply.error:
        raise reply.error
