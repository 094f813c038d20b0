"""The contract that every back end keeps."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trt_skin.bundle import CLASSIFY, SEGMENT, Bundle
from trt_skin.errors import ImageError

INPUT = "frames"  # the graph's input: uint8 RGB, [batch, frame_size, frame_size, 3]

Frame = NDArray[np.uint8]  # one upright RGB image, squashed to [frame_size, frame_size, 3]


class DeviceFrame(ABC):
    """A frame in GPU memory. Only the back end that made it can run it."""

    @abstractmethod
    def to_host(self) -> Frame:
        """A copy of the frame in host memory."""


AnyFrame = Frame | DeviceFrame


def on_host(frame: AnyFrame) -> Frame:
    return frame.to_host() if isinstance(frame, DeviceFrame) else frame


Floats = NDArray[np.float32]
_ABSENT: Floats = np.zeros(0, np.float32)


class Outputs(NamedTuple):
    """A graph's outputs under their own names, a row for each frame.

    The `segment` graph has only the first, which there is its saliency map.
    """

    mask_logits: Floats  # [batch, mask_size, mask_size]; lesion where above 0
    probabilities: Floats = _ABSENT  # [batch, classes]
    box: Floats = _ABSENT  # [batch, 4]: the classifier's crop as x0, y0, x1, y1 in 0 to 1
    familiarity: Floats = _ABSENT  # [batch]: higher is more like the training images
    features: Floats = _ABSENT  # [batch, feature_size]


def input_shape(bundle: Bundle) -> tuple[int, int, int]:
    """Of one frame. The `classify` graph takes the host's mask as a fourth channel."""
    size = bundle.metadata.frame_size
    return size, size, 4 if bundle.graph == CLASSIFY else 3


def output_names(bundle: Bundle) -> tuple[str, ...]:
    return Outputs._fields[:1] if bundle.graph == SEGMENT else Outputs._fields


@dataclass(frozen=True)
class BackendOptions:
    """What the caller asked for by name. `None` leaves the choice to the back end."""

    device: str | None = None  # "cpu" or "cuda:N"
    precision: str | None = None
    engine: Path | None = None
    device_decode: bool = False  # decode JPEGs on the GPU


class Backend(ABC):
    """Runs one graph. A subclass is made as `Subclass(part, options)`, for one of `Bundle.parts`.

    Its constructor raises `BackendError` if it cannot do exactly what `options` asks for.
    """

    name: str
    device: str
    precision: str
    fused_farm: bool = False  # whether FARM's attention runs as our kernel
    batch_size: int = 1  # the most frames that a stream should give to one `run`
    concurrency: int = 1  # how many threads calling `run` at once keep the device busy

    @abstractmethod
    def run(self, frames: Sequence[Frame]) -> Outputs:
        """Run one or more frames. Safe from any thread; the caller owns the returned arrays.

        Frames from this back end's `frame_from_device` and `decode_jpeg` may be among them.
        """

    def run_alone(self, frames: Sequence[Frame]) -> Outputs:
        """`run` for a caller with nothing else in flight, so free to use the whole device."""
        return self.run(frames)

    def frame_from_device(self, array: Any) -> tuple[Any, int, int]:
        """A frame for `run`, the width and the height of an RGB image in GPU memory.

        `array` has `__cuda_array_interface__`. It is free for other use once this returns.
        """
        raise ImageError(
            f"{self.name} on {self.device} cannot read an array in GPU memory: "
            "copy it to a NumPy array, or use the tensorrt or torch back end on its GPU"
        )

    def decode_jpeg(self, data: bytes) -> tuple[Any, int, int] | None:
        """A frame for `run`, the width and the height; or `None` to use the CPU decoder.

        `data` comes from `plain_jpeg`, so it is whole, upright and needs no colour conversion.
        """
        return None

    def close(self) -> None:  # noqa: B027
        """Release the device's memory."""

    def __str__(self) -> str:
        farm = "the fused kernel" if self.fused_farm else "standard layers"
        return f"{self.name} on {self.device}, {self.precision}, FARM as {farm}"
