"""Lends each of a few streams, with its buffers, to one thread at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Protocol

from trt_skin.backends.cuda.device import CudaError, Device, Stream
from trt_skin.errors import BackendError


class Lane(Protocol):
    stream: Stream


class StreamPool[L: Lane]:
    def __init__(self, device: Device, lanes: Sequence[L]) -> None:
        self._device = device
        self._count = len(lanes)
        self._closed = False
        self._free: SimpleQueue[L] = SimpleQueue()
        for lane in lanes:
            self._free.put(lane)

    @contextmanager
    def take(self) -> Iterator[L]:
        """Wait for a free lane, and make its GPU current. Leave its stream idle, or raise."""
        lane = self._free.get()
        try:
            if self._closed:
                raise BackendError("the model has been closed: load it again")
            with self._device.current():
                try:
                    yield lane
                except BaseException:
                    with suppress(CudaError):  # queued work must not outlive the loan
                        lane.stream.wait()
                    raise
        finally:
            self._free.put(lane)

    def close(self) -> None:
        """Wait for every lane to come back, and lend none again."""
        self._closed = True
        for lane in [self._free.get() for _ in range(self._count)]:
            self._free.put(lane)
