"""Threads that take items through prepare, run and finish, and give the results back in order."""

import atexit
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

from trt_skin.backends.cpu import core_count

_READER_GRACE = 0.5  # seconds to wait for a thread that is blocked in the source


@dataclass(frozen=True)
class Stages:
    prepare: Callable[[Any], Any]  # item: its prepared form
    run: Callable[[list[Any]], Sequence[Any]]  # a batch of those: an answer for each
    finish: Callable[[Any], Any]  # answer: what the consumer gets


@dataclass(frozen=True)
class _Last:
    """Takes a result's place where the source ended, or where something raised."""

    error: BaseException | None = None


class Pipeline:
    """With a `batch_size` of 1, each of `lanes` threads takes an item through every stage.

    With a larger one, a pool prepares items, `lanes` threads run whatever is ready without waiting
    for more, and a second pool finishes. Either way only a fixed number of items is in flight: a
    thread needs a ticket to take one, and the consumer returns the ticket.
    """

    def __init__(
        self,
        items: Iterator[Any],
        stages: Stages,
        *,
        lanes: int,
        batch_size: int,
        live: bool = False,
        stop: threading.Event | None = None,
    ) -> None:
        self._items, self._stages, self._batch_size = items, stages, batch_size
        self._stop = stop or threading.Event()
        self._reader: threading.Thread | None = None  # the thread that is inside the source
        self._turn: SimpleQueue[Any] = SimpleQueue()  # the next item's number, for one thread
        self._tickets: SimpleQueue[Any] = SimpleQueue()
        self._prepared: SimpleQueue[Any] = SimpleQueue()
        self._answered: SimpleQueue[Any] = SimpleQueue()
        self._done: SimpleQueue[Any] = SimpleQueue()
        pool = core_count()
        if batch_size == 1:
            jobs = [self._work] * lanes
        else:
            jobs = [self._work] * pool + [self._run] * lanes + [self._finish] * pool
        self._threads = [threading.Thread(target=job, name="trt-skin", daemon=True) for job in jobs]
        # A live frame that waits in a queue goes stale, so there the source does the dropping.
        self._window = lanes if live else lanes * (2 * batch_size + 6)

    def results(self) -> Generator[Any, None, None]:
        """An exception in any stage is raised here, after the results that come before it."""
        waiting: dict[int, Any] = {}
        number = 0
        try:
            self._start()
            while not self._stop.is_set():
                if number not in waiting:
                    # Waking now and then lets Ctrl-C in, whichever thread the signal went to.
                    with suppress(Empty):
                        place, result = self._done.get(timeout=0.2)
                        waiting[place] = result
                    continue
                result = waiting.pop(number)
                if isinstance(result, _Last):
                    if result.error is not None:
                        raise result.error
                    return
                yield result
                number += 1
                self._tickets.put(True)
        finally:
            self.close()

    def close(self) -> None:
        """End every thread. Work that has begun is completed, and no more is taken."""
        self._stop.set()
        for queue in (self._turn, self._tickets, self._prepared, self._answered):
            for _ in self._threads:
                queue.put(None)
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(_READER_GRACE if thread is self._reader else None)
        if self._reader is None and isinstance(self._items, Generator):
            self._items.close()
        atexit.unregister(self.close)

    def _start(self) -> None:
        atexit.register(self.close)  # a thread in native code must not outlive the interpreter
        for _ in range(self._window):
            self._tickets.put(True)
        self._turn.put(0)
        for thread in self._threads:
            thread.start()

    def _take(self) -> tuple[int, Any] | None:
        number = self._turn.get()
        if number is None or not self._tickets.get():
            return None
        self._reader = threading.current_thread()
        try:
            if self._stop.is_set():
                return None
            item = next(self._items)
        except BaseException as error:
            self._done.put((number, _Last(None if isinstance(error, StopIteration) else error)))
            return None
        finally:
            self._reader = None
        self._turn.put(number + 1)
        return None if self._stop.is_set() else (number, item)

    def _work(self) -> None:
        stages = self._stages
        while taken := self._take():
            number, item = taken
            try:
                prepared = stages.prepare(item)
                if self._batch_size == 1:
                    self._done.put((number, stages.finish(stages.run([prepared])[0])))
                else:
                    self._prepared.put((number, prepared))
            except BaseException as error:
                self._done.put((number, _Last(error)))

    def _run(self) -> None:
        while not self._stop.is_set():
            batch = [self._prepared.get()]
            with suppress(Empty):
                while len(batch) < self._batch_size and batch[-1] is not None:
                    batch.append(self._prepared.get_nowait())
            if batch[-1] is None:
                return
            try:
                answers = self._stages.run([prepared for _, prepared in batch])
                for (number, _), answer in zip(batch, answers, strict=True):
                    self._answered.put((number, answer))
            except BaseException as error:
                for number, _ in batch:
                    self._done.put((number, _Last(error)))

    def _finish(self) -> None:
        while (answered := self._answered.get()) and not self._stop.is_set():
            number, answer = answered
            try:
                self._done.put((number, self._stages.finish(answer)))
            except BaseException as error:
                self._done.put((number, _Last(error)))
