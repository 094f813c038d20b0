"""Which tasks go to a worker process together, and which cannot leave this one."""

import math
import os
import pickle
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trt_skin.errors import ImageError
from trt_skin.sources.inputs import Input, LazyContent, Task
from trt_skin.streaming import READER_GRACE

CHUNK_BYTES = 8 << 20  # of the images that travel in a chunk, and not as paths

_CHUNK_SIZE = 96  # enough to hide the cost of waking the threads on its way
_UNKNOWN_BYTES = CHUNK_BYTES // 8
_OWN_FILES = ("/dev/fd/", "/dev/std", "/proc/self/")  # mean something else in another process

Packed = tuple[Any, ...]  # a task's fields, which pickle several times as fast as the task


class Chunk(NamedTuple):
    tasks: list[Any]  # each is `Packed`, unless the chunk stays
    stays: bool


def pack(task: Task, content: Any) -> Packed:
    given = task.input
    rest = task.name, task.tag, task.done or None
    return given.source, content, given.kind, given.member, given.version, *rest


def unpack(packed: Packed) -> Task:
    *given, name, tag, done = packed
    return Task(Input(*given), name, tag, done or frozenset())


def _for_travel(given: Input, videos: bool) -> tuple[Any, int]:
    """The content as a worker gets it, or None if it stays; and the bytes that it holds."""
    content = given.content
    if given.kind == "camera" or (given.kind == "video" and not videos):
        return None, 0  # its stills come one after another, so threads share them best
    if isinstance(content, (str, os.PathLike)):
        path = os.fspath(content)
        return (None if path.startswith(_OWN_FILES) else path), 0
    if isinstance(content, ImageError):
        return content, 0
    if isinstance(content, bytes):
        return content, len(content)
    if type(content) is np.ndarray and not content.dtype.hasobject:
        return content, content.nbytes
    if isinstance(content, LazyContent):  # an archive's member, which may have been read already
        data = pickle.dumps(content, pickle.HIGHEST_PROTOCOL)
        return LazyContent(partial(_load_pickled, data)), len(data)
    return None, _UNKNOWN_BYTES  # an open file, a PIL image or an array on a GPU


def _load_pickled(data: bytes) -> Any:
    try:
        content = pickle.loads(data)  # which opens a zip file
    except Exception as error:
        raise ImageError("the archive was changed or moved during the run: run again") from error
    return content.get()


def _round_up(count: float, unit: int) -> int:
    return math.ceil(count / unit) * unit


class Chunker(Iterator[Chunk]):
    """Reads tasks ahead on a thread of its own, and shares what it has among `takers`.

    So chunks are large while tasks abound, and shrink towards the end. Only a source that is
    `ready` is waited for, and its chunks are whole batches.
    """

    def __init__(
        self, tasks: Iterable[Task], takers: int, batch_size: int, *, ready: bool, videos: bool
    ) -> None:
        self._takers, self._ready = takers, ready
        self._unit = batch_size if ready else 1
        self._size = _round_up(_CHUNK_SIZE, batch_size)
        self._ahead: deque[tuple[Any, bool, int]] = deque()  # a task, whether it stays, its bytes
        self._bytes = 0
        self._changed = threading.Condition(threading.Lock())
        self._ended = self._closed = False
        self._error: BaseException | None = None
        self._reader = threading.Thread(
            target=self._read, args=(iter(tasks), videos), name="trt-skin reader", daemon=True
        )
        self._reader.start()

    def __next__(self) -> Chunk:
        with self._changed:
            self._changed.wait_for(lambda: self._ended or self._closed or self._has_enough())
            if self._closed or not self._ahead:
                raise self._error or StopIteration
            chunk, held = Chunk([], self._ahead[0][1]), 0
            share = _round_up(len(self._ahead) / self._takers, self._unit)
            count = self._size if chunk.stays else min(share, self._size)
            while self._ahead and len(chunk.tasks) < count and held < CHUNK_BYTES:
                if self._ahead[0][1] != chunk.stays:
                    break
                task, _, size = self._ahead.popleft()
                chunk.tasks.append(task)
                held += size
            self._bytes -= held
            self._changed.notify_all()
            return chunk

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._reader is not threading.current_thread():
            self._reader.join(READER_GRACE)

    def _is_full(self) -> bool:
        takers = self._takers
        return len(self._ahead) >= takers * self._size or self._bytes >= takers * CHUNK_BYTES

    def _has_enough(self) -> bool:
        return self._is_full() if self._ready else bool(self._ahead)

    def _read(self, tasks: Iterator[Task], videos: bool) -> None:
        try:
            for task in tasks:
                content, size = _for_travel(task.input, videos)
                stays = content is None
                with self._changed:
                    self._ahead.append((task if stays else pack(task, content), stays, size))
                    self._bytes += size
                    if (full := self._is_full()) or not self._ready:
                        self._changed.notify_all()
                    if full:
                        self._changed.wait_for(lambda: self._closed or not self._is_full())
                if self._closed:
                    break
            if isinstance(tasks, Generator):
                tasks.close()
        except BaseException as error:
            self._error = error
        with self._changed:
            self._ended = True
            self._changed.notify_all()
