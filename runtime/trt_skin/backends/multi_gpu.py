"""One back end over several GPUs."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from queue import SimpleQueue
from typing import Any

from trt_skin.backends.base import Backend, Frame, MadeFrame, Outputs, Slots


class MultiGpuBackend(Backend):
    """Gives each `run` to the GPU that has been free the longest, so a faster one does more.

    A call returns its own frames' rows, which leaves the order of results to the caller.
    """

    def __init__(self, backends: Sequence[Backend]) -> None:
        self._backends = list(backends)
        self.name, self.precision = backends[0].name, backends[0].precision
        self.device = ", ".join(backend.device for backend in backends)
        self.fused_farm = all(backend.fused_farm for backend in backends)
        self.batch_size = min(backend.batch_size for backend in backends)
        self.concurrency = sum(backend.concurrency for backend in backends)
        self._turns = count()
        self._free: SimpleQueue[Backend] = SimpleQueue()
        for lane in range(max(backend.concurrency for backend in backends)):
            for backend in backends:
                if lane < backend.concurrency:
                    self._free.put(backend)

    def run(self, frames: Sequence[Frame]) -> Outputs:
        with self._next_free() as backend:
            return backend.run(frames)

    def run_slots(self, slots: Slots, count: int) -> None:
        with self._next_free() as backend:
            backend.run_slots(slots, count)

    def pinned(self, slots: Slots) -> AbstractContextManager[object]:
        return self._backends[0].pinned(slots)  # what one GPU pins, all can reach

    def frame_from_device(self, array: Any) -> MadeFrame:
        return self._backends[0].frame_from_device(array)

    def decode_jpegs(self, files: Sequence[bytes]) -> list[MadeFrame | None]:
        return self._backends[next(self._turns) % len(self._backends)].decode_jpegs(files)

    def close(self) -> None:
        for backend in self._backends:
            backend.close()

    @contextmanager
    def _next_free(self) -> Iterator[Backend]:
        backend = self._free.get()
        try:
            yield backend
        finally:
            self._free.put(backend)
