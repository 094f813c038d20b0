"""The steps that a bundle can ask the host for, before its graph or between its two."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trt_skin.backends.base import AnyFrame, Backend, Floats, Frame, MadeFrame, Outputs, on_host
from trt_skin.bundle import CONTOUR, LCCHIV
from trt_skin.errors import needs_extra
from trt_skin.system import core_count

Segment = Callable[[Sequence[Frame]], Floats]  # frames → saliency maps


class HostSteps:
    """Turns frames into the input of a bundle's last graph."""

    def __init__(self, names: Sequence[str]) -> None:
        self._enhance = self._outline = None
        if LCCHIV in names:
            from trt_skin.backends.host_steps.lcchiv import enhance

            self._enhance = enhance
        if CONTOUR in names:
            with needs_extra("saliency"):
                from trt_skin.backends.host_steps.contour import outline
            self._outline = outline

    def __call__(self, frames: Sequence[Frame], segment: Segment) -> list[Frame]:
        """With a contour, each frame comes back unenhanced, with its mask as a fourth channel."""
        seen = [self._enhance(frame) if self._enhance else frame for frame in frames]
        if self._outline is None:
            return seen
        masks = map(self._outline, segment(seen), seen)
        return [np.dstack(pair) for pair in zip(frames, masks, strict=True)]


class HostStepsBackend(Backend):
    """A back end for each of a bundle's graphs, with its host steps around them."""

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

    def frame_from_device(self, array: Any) -> MadeFrame:
        return self._first.frame_from_device(array)

    def decode_jpegs(self, files: Sequence[bytes]) -> list[MadeFrame | None]:
        return self._first.decode_jpegs(files)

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
