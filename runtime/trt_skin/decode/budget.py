"""One budget for the memory that decoding takes, shared by threads and by worker processes.

The budget is a row of locks, each worth an equal part of it. Between processes they are file locks,
which the operating system frees when their holder is killed.
"""

import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

from trt_skin.errors import ImageError
from trt_skin.system import in_forked_child, memory_limit

_LARGEST = 1 << 30
_PARTS = 32
_POLL = 0.01  # seconds


class _Budget:
    def __init__(self) -> None:
        self.gate = threading.Lock()
        self.parts = [threading.Lock() for _ in range(_PARTS)]
        self.thread = threading.local()
        self.sharing = threading.Lock()
        self.sharers = 0
        self.made: tempfile.TemporaryDirectory[str] | None = None
        self.folder: str | None = None  # of the file locks, while processes share the budget


_budget = _Budget()


def reserve(size: int) -> AbstractContextManager[None]:
    """Wait until `size` bytes are free, and hold them for the block.

    Less than one part costs nothing, and more than the whole budget runs alone. A thread that
    already holds a share is not charged again, since it would wait for itself.
    """
    if not is_charged(size) or getattr(_budget.thread, "holds", False):
        return nullcontext()
    if size > memory_limit():
        raise ImageError(
            f"there is not enough memory for the image (it needs {size / 2**30:.1f} GiB of "
            f"{memory_limit() / 2**30:.1f}): shrink it first"
        )
    return _hold(min(_PARTS, -(-size // _part_size())))


def is_charged(size: int) -> bool:
    return size >= _part_size()


@contextmanager
def shared() -> Iterator[str]:
    """Share this process's budget, for the block, with workers that `join` what this yields."""
    budget = _budget
    with budget.sharing:
        if budget.folder is None:
            budget.made = tempfile.TemporaryDirectory("", "trt-skin-", ignore_cleanup_errors=True)
            budget.folder = budget.made.name
        budget.sharers += 1
    try:
        yield budget.folder
    finally:
        with budget.sharing:
            budget.sharers -= 1
            if budget.made and not budget.sharers:
                budget.folder = None
                budget.made.cleanup()
                budget.made = None


def join(token: str) -> None:
    _budget.folder = token


@cache
def _part_size() -> int:
    return min(_LARGEST, memory_limit() // 4) // _PARTS


@contextmanager
def _hold(count: int) -> Iterator[None]:
    """Only the thread at the gate gathers parts, so no two wait with half a share each."""
    budget = _budget
    with ExitStack() as held:
        with budget.gate:
            _gather(budget.parts, count, held)
            if folder := budget.folder:
                import filelock

                lock = partial(filelock.FileLock, poll_interval=_POLL)
                with lock(os.path.join(folder, "gate")):
                    parts = [lock(os.path.join(folder, str(part))) for part in range(_PARTS)]
                    _gather(parts, count, held)
        budget.thread.holds = True
        try:
            yield
        finally:
            budget.thread.holds = False


def _gather(locks: list[Any], count: int, held: ExitStack) -> None:
    wanted = list(locks)
    while True:
        for lock in list(wanted):
            if _take(lock):
                held.callback(lock.release)
                wanted.remove(lock)
                if len(locks) - len(wanted) == count:
                    return
        time.sleep(_POLL)


def _take(lock: Any) -> bool:
    try:
        return bool(lock.acquire(blocking=False))
    except TimeoutError:  # a file lock's way to say no
        return False


def _start_afresh() -> None:
    """The threads that held a share do not exist in a forked child."""
    global _budget
    _budget = _Budget()


in_forked_child(_start_afresh)
