"""Threads that take items through prepare, run and finish, and give the results back in order."""

import atexit
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, takewhile
from queue import Empty, SimpleQueue
from typing import Any

from trt_skin.sources.listing import Pace
from trt_skin.system import core_count

_Numbered = list[tuple[int, Any]]

READER_GRACE = 0.5  # seconds to wait for a thread that is blocked in the source
LARGEST_GROUP = 8
_FILLING = 0.05  # seconds that a batch waits for one more item, from a source that is ready
_SPARE_THREADS = 2  # where order does not matter, these go on while slow items hold the others
_ALL_PREPARED = (-1, None)


@dataclass(frozen=True)
class Stages:
    prepare: Callable[[Any], Any]  # from an item to its prepared form
    run: Callable[[list[Any]], Sequence[Any]]  # from a batch of those to an answer for each
    finish: Callable[[Any], Any]  # from an answer to what the consumer gets


@dataclass(frozen=True)
class _Last:
    """Takes a result's place where the source ended, or where something raised."""

    error: BaseException | None = None


def _threads(job: Callable[[], None], number: int) -> list[threading.Thread]:
    return [threading.Thread(target=job, name="trt-skin", daemon=True) for _ in range(number)]


class Pipeline:
    """With a `batch_size` of 1, each of `concurrency` threads takes its items through every stage.

    With a larger one, a pool prepares items, as many threads run batches, and a second pool
    finishes. A batch waits to be filled only if the source is ready. Either way a fixed number of
    items is in flight: a thread needs a ticket to take one, and the consumer returns the ticket.
    """

    def __init__(
        self,
        items: Iterator[Any],
        stages: Stages,
        *,
        concurrency: int,
        batch_size: int = 1,
        pace: Pace = "waiting",
        abandon: Callable[[], object] | None = None,
        depth: int | None = None,
        in_order: bool = True,
    ) -> None:
        """`depth` is how many items may be in flight for each unit of `concurrency`.

        `abandon` is called on closing before the end, to wake a source or a stage that waits.
        """
        self._in_order, self._abandon = in_order, abandon
        self._items, self._stages, self._pace = items, stages, pace
        self._concurrency, self._batch_size = concurrency, batch_size
        self._stop = threading.Event()
        self._reader: threading.Thread | None = None  # the thread that is inside the source
        self._turn: SimpleQueue[Any] = SimpleQueue()  # the next item's number, for one thread
        self._tickets: SimpleQueue[Any] = SimpleQueue()
        self._prepared: SimpleQueue[Any] = SimpleQueue()
        self._answered: SimpleQueue[Any] = SimpleQueue()
        self._done: SimpleQueue[_Numbered] = SimpleQueue()
        self._gathering = threading.Lock()  # or two threads would each hold half a batch
        self._preparers: set[threading.Thread] = set()
        spare = 0 if in_order else _SPARE_THREADS
        if batch_size == 1:
            self._threads = _threads(self._work, concurrency + spare)
        else:
            self._preparers.update(_threads(self._prepare, core_count() + spare))
            self._threads = [*self._preparers, *_threads(self._run, concurrency)]
            self._threads += _threads(self._finish, core_count() + spare)
        # A live frame that waits in a queue goes stale, so there the source does the dropping.
        depth = depth or (1 if pace == "live" else 3 * max(batch_size, LARGEST_GROUP))
        self._window = concurrency * depth

    def chunks(self) -> Generator[list[Any], None, None]:
        """Each run of results that is ready. What a stage raises comes after those before it."""
        waiting: dict[int, Any] = {}
        number = 0
        try:
            self._start()
            while not self._stop.is_set():
                # Waking now and then lets Ctrl-C in, whichever thread the signal went to.
                with suppress(Empty):
                    waiting.update(self._done.get(timeout=0.2))
                    while True:
                        waiting.update(self._done.get_nowait())
                chunk = self._due(waiting, number)
                number += len(chunk)
                if chunk:
                    yield chunk
                for _ in chunk:
                    self._tickets.put(True)
                if isinstance(last := waiting.get(number), _Last):
                    if last.error is not None:
                        raise last.error
                    self._abandon = None
                    return
        finally:
            self.close()

    def close(self) -> None:
        """End every thread. Each completes the step that it is in, and begins no other."""
        self._stop.set()
        if self._abandon:
            self._abandon()
        for queue in (self._turn, self._tickets, self._prepared, self._answered):
            for _ in self._threads:
                queue.put(None)
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(READER_GRACE if thread is self._reader else None)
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

    def _due(self, waiting: dict[int, Any], given: int) -> list[Any]:
        """Take out of `waiting` what the consumer may have, after the `given` results."""
        numbers: Iterable[int] = takewhile(waiting.__contains__, count(given))
        if self._in_order:
            numbers = takewhile(lambda number: not isinstance(waiting[number], _Last), numbers)
            return [waiting.pop(number) for number in numbers]
        for result in waiting.values():
            if isinstance(result, _Last) and result.error is not None:
                raise result.error
        return [waiting.pop(n) for n in list(waiting) if not isinstance(waiting[n], _Last)]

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
            grown = min(LARGEST_GROUP, taken[0][0] // (3 * self._concurrency))
            group = self._each(stages.prepare, taken)
            for _ in range(1, grown if self._pace == "ready" else 1):
                group += self._each(stages.prepare, self._take(wait=False))
            group = self._each(lambda prepared: stages.run([prepared])[0], group)
            self._done.put(self._each(stages.finish, group))

    def _prepare(self) -> None:
        while taken := self._take():
            for prepared in self._each(self._stages.prepare, taken):
                self._prepared.put(prepared)
        self._preparers.discard(threading.current_thread())
        if not self._preparers:
            self._prepared.put(_ALL_PREPARED)

    def _batch(self) -> _Numbered:
        """Empty once stopped, or after the last."""
        batch: _Numbered = []
        with self._gathering, suppress(Empty):
            entry = self._prepared.get()
            while entry is not None and entry is not _ALL_PREPARED:
                batch.append(entry)
                if len(batch) == self._batch_size:
                    break
                entry = self._prepared.get(self._pace == "ready", _FILLING)
        return [] if self._stop.is_set() else batch

    def _run(self) -> None:
        while batch := self._batch():
            try:
                answers = self._stages.run([prepared for _, prepared in batch])
                for (number, _), answer in zip(batch, answers, strict=True):
                    self._answered.put((number, answer))
            except BaseException as error:
                self._done.put([(number, _Last(error)) for number, _ in batch])

    def _finish(self) -> None:
        while group := self._group():
            self._done.put(self._each(self._stages.finish, group))

    def _group(self) -> _Numbered:
        """Wait for one answer, and add those that are already there. Empty once stopped."""
        found = [self._answered.get()]
        with suppress(Empty):
            while len(found) < LARGEST_GROUP and found[-1] is not None:
                found.append(self._answered.get_nowait())
        return [] if self._stop.is_set() else found
