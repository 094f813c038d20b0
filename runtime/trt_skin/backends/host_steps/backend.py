"""A back end for each of a bundle's graphs, with its host steps around them."""

from collections.abc import Callable, Sequence
from typing import Any

from trt_skin.backends.base import AnyFrame, Backend, Frame, Outputs, on_host
from trt_skin.backends.host_steps import HostSteps
from trt_skin.system import core_count


class HostStepsBackend(Backend):
    def __init__(self, steps: HostSteps, graphs: Sequence[Backend]) -> None:
        self._steps, self._graphs = steps, list(graphs)
        self._first, self._last = graphs[0], graphs[-1]
        self.name, self.device = self._last.name, self._last.device
        self.precision, self.fused_farm = self._last.precision, self._first.fused_farm
        self.batch_size = self._last.batch_size
        self.concurrency = max(self._last.concurrency, core_count())  # the steps take a core each

    def run(self, frames: Sequence[AnyFrame]) -> Outputs:
        return self._last.run(self._fed(frames, self._first.run))

    def run_alone(self, frames: Sequence[AnyFrame]) -> Outputs:
        return self._last.run_alone(self._fed(frames, self._first.run_alone))

    def frame_from_device(self, array: Any) -> tuple[Any, int, int]:
        return self._first.frame_from_device(array)

    def decode_jpeg(self, data: bytes) -> tuple[Any, int, int] | None:
        return self._first.decode_jpeg(data)

    def close(self) -> None:
        for graph in self._graphs:
            graph.close()

    def __str__(self) -> str:
        if self._first is self._last:
            return f"{self._last}, after LCcHIV on the host"
        return f"{self.name} on {self.device}, {self.precision}, with the contour on the host"

    def _fed(
        self, frames: Sequence[AnyFrame], segment: Callable[[Sequence[Frame]], Outputs]
    ) -> list[Frame]:
        return self._steps(list(map(on_host, frames)), lambda seen: segment(seen).mask_logits)
