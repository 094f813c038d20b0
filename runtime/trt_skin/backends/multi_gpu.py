"""One back end over several GPUs."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from queue import SimpleQueue
from typing import Any

from trt_skin.backends.base import Backend, Frame, MadeFrame, Outputs, Slots


class MultiGpuBackend(Backend):
    """Gives each `run` to the worker that has been free the longest, so a faster GPU does more.

    A call returns its own frames' rows, which leaves the order of results to the caller.
    """

    def __init__(self, workers: Sequence[Backend]) -> None:
        self._workers = list(workers)
        self.name, self.precision = workers[0].name, workers[0].precision
        self.device = ", ".join(worker.device for worker in workers)
        self.fused_farm = all(worker.fused_farm for worker in workers)
        self.batch_size = min(worker.batch_size for worker in workers)
        self.concurrency = sum(worker.concurrency for worker in workers)
        self._turns = count()
        self._free: SimpleQueue[Backend] = SimpleQueue()
        for lane in range(max(worker.concurrency for worker in workers)):
            for worker in workers:
                if lane < worker.concurrency:
                    self._free.put(worker)

    def run(self, frames: Sequence[Frame]) -> Outputs:
        with self._next_free() as worker:
            return worker.run(frames)

    def run_slots(self, slots: Slots, count: int) -> None:
        with self._next_free() as worker:
            worker.run_slots(slots, count)

    def pinned(self, slots: Slots) -> AbstractContextManager[object]:
        return self._workers[0].pinned(slots)  # what one GPU pins, all can reach

    def frame_from_device(self, array: Any) -> MadeFrame:
        return self._workers[0].frame_from_device(array)

    def decode_jpegs(self, files: Sequence[bytes]) -> list[MadeFrame | None]:
        return self._workers[next(self._turns) % len(self._workers)].decode_jpegs(files)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    @contextmanager
    def _next_free(self) -> Iterator[Backend]:
        worker = self._free.get()
        try:
            yield worker
        finally:
            self._free.put(worker)
