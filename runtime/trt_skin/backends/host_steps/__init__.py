"""The steps that a bundle can ask the host for, before its graph or between its two."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from trt_skin.bundle import CONTOUR, LCCHIV
from trt_skin.errors import needs_extra

Frame = NDArray[np.uint8]
Segment = Callable[[Sequence[Frame]], NDArray[np.float32]]  # frames → saliency maps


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
