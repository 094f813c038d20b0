"""Threads that take items through prepare, run and finish, and give the results back in order."""

import atexit
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, Literal

from trt_skin.system import core_count

# ready: the next item is never far off. waiting: it may take any time. live: it also goes stale.
Pace = Literal["ready", "waiting", "live"]

_Numbered = list[tuple[int, Any]]

_READER_GRACE = 0.5  # seconds to wait for a thread that is blocked in the source
_LARGEST_GROUP = 8


@dataclass(frozen=True)
class Stages:
    prepare: Callable[[Any], Any]  # from an item to its prepared form
    run: Callable[[list[Any]], Sequence[Any]]  # from a batch of those to an answer for each
    finish: Callable[[Any], Any]  # from an answer to what the consumer gets


@dataclass(frozen=True)
class _Last:
    """Takes a result's place where the source ended, or where something raised."""

    error: BaseException | None = None


class Pipeline:
    """With a `batch_size` of 1, each of `concurrency` threads takes its items through every stage.

    With a larger one, a pool prepares items, as many threads run whatever is ready without waiting
    for more, and a second pool finishes. Either way only a fixed number of items is in flight: a
    thread needs a ticket to take one, and the consumer returns the ticket.
    """

    def __init__(
        self,
        items: Iterator[Any],
        stages: Stages,
        *,
        concurrency: int,
        batch_size: int,
        pace: Pace = "waiting",
        stop: threading.Event | None = None,
    ) -> None:
        self._items, self._stages, self._pace = items, stages, pace
        self._concurrency, self._batch_size = concurrency, batch_size
        self._stop = stop or threading.Event()
        self._reader: threading.Thread | None = None  # the thread that is inside the source
        self._turn: SimpleQueue[Any] = SimpleQueue()  # the next item's number, for one thread
        self._tickets: SimpleQueue[Any] = SimpleQueue()
        self._prepared: SimpleQueue[Any] = SimpleQueue()
        self._answered: SimpleQueue[Any] = SimpleQueue()
        self._done: SimpleQueue[_Numbered] = SimpleQueue()
        if batch_size == 1:
            jobs = [self._work] * concurrency
        else:
            jobs = [self._prepare, self._finish] * core_count() + [self._run] * concurrency
        self._threads = [threading.Thread(target=job, name="trt-skin", daemon=True) for job in jobs]
        # A live frame that waits in a queue goes stale, so there the source does the dropping.
        depth = 1 if pace == "live" else 3 * max(batch_size, _LARGEST_GROUP)
        self._window = concurrency * depth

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
                        waiting.update(self._done.get(timeout=0.2))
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
        """End every thread. Each completes the step that it is in, and begins no other."""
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

    def _take(self, wait: bool = True) -> _Numbered:
        """The next item, or none at the source's end, at a stop, or if it would mean waiting."""
        try:
            if self._stop.is_set() or not self._tickets.get(block=wait):
                return []
        except Empty:
            return []
        number = self._turn.get()
        taken = []
        try:
            if number is not None:
                self._reader = threading.current_thread()
                if not self._stop.is_set():
                    taken.append((number, next(self._items)))
        except BaseException as error:
            self._done.put([(number, _Last(None if isinstance(error, StopIteration) else error))])
        finally:
            if number is not None:
                self._reader = None
            self._turn.put(number + 1 if taken else None)
        return taken

    def _each(self, stage: Callable[[Any], Any], group: _Numbered) -> _Numbered:
        passed = []
        for number, value in group:
            if self._stop.is_set():
                break
            try:
                passed.append((number, stage(value)))
            except BaseException as error:
                self._done.put([(number, _Last(error))])
        return passed

    def _work(self) -> None:
        """Doing one stage for several items in a row keeps its code in the processor's caches."""
        stages = self._stages
        while taken := self._take():
            # Groups grow as the run goes on, so that a short one still spreads over every lane.
            grown = min(_LARGEST_GROUP, taken[0][0] // (3 * self._concurrency))
            group = self._each(stages.prepare, taken)
            for _ in range(1, grown if self._pace == "ready" else 1):
                group += self._each(stages.prepare, self._take(wait=False))
            group = self._each(lambda prepared: stages.run([prepared])[0], group)
            self._done.put(self._each(stages.finish, group))

    def _prepare(self) -> None:
        while taken := self._take():
            for prepared in self._each(self._stages.prepare, taken):
                self._prepared.put(prepared)

    def _run(self) -> None:
        while batch := self._available(self._prepared, self._batch_size):
            try:
                answers = self._stages.run([prepared for _, prepared in batch])
                for (number, _), answer in zip(batch, answers, strict=True):
                    self._answered.put((number, answer))
            except BaseException as error:
                self._done.put([(number, _Last(error)) for number, _ in batch])

    def _finish(self) -> None:
        while group := self._available(self._answered, _LARGEST_GROUP):
            self._done.put(self._each(self._stages.finish, group))

    def _available(self, queue: SimpleQueue[Any], most: int) -> _Numbered:
        """Wait for one entry, and add those that are already there. Empty once stopped."""
        found = [queue.get()]
        with suppress(Empty):
            while len(found) < most and found[-1] is not None:
                found.append(queue.get_nowait())
        return [] if self._stop.is_set() else found
