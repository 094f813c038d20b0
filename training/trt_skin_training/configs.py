"""The settings of the networks and their training. Checkpoints and bundles store them as JSON."""

from dataclasses import dataclass

from trt_skin.errors import TrtSkinError
from trt_skin_kernels import MAX_SIZE


@dataclass(frozen=True)
class SegmenterConfig:
    """AFCF-Net's shape. The defaults are the paper's."""

    frame_size: int = 256
    size: int = 256  # the frame is average-pooled down to this
    widths: tuple[int, ...] = (4, 8, 16, 32, 64)  # a level each, finest first
    encoder: str | None = None  # a timm network in place of the paper's encoder
    first_stride: int = 1  # how much coarser than the input the finest level is
    subpixels: int = 1  # each pixel of the finest level gives this many logits along each axis
    scfc: bool = True
    fsf: bool = True
    farm: bool = True
    aggregation: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "widths", tuple(self.widths))
        if len(self.widths) < 3 or any(width < 2 or width % 2 for width in self.widths):
            raise TrtSkinError(f"widths {self.widths} must be three or more even numbers")
        if self.frame_size % self.size:
            raise TrtSkinError(f"size {self.size} must divide the frame size, {self.frame_size}")
        if self.encoder is None and self.first_stride != 1:
            raise TrtSkinError("the paper's encoder needs a first stride of 1")
        deepest = self.strides[-1]
        if self.size % deepest or not 2 <= self.size // deepest <= MAX_SIZE:
            raise TrtSkinError(
                f"size {self.size} must be 2 to {MAX_SIZE} times the deepest stride, {deepest}"
            )

    @property
    def strides(self) -> list[int]:
        return [self.first_stride << level for level in range(len(self.widths))]

    @property
    def mask_size(self) -> int:
        return self.size // self.first_stride * self.subpixels


SEGMENTER_PRESETS = {
    "shipped": SegmenterConfig(
        frame_size=224,
        size=224,
        widths=(32, 64, 64),
        encoder="mobilenetv4_conv_small.e2400_r224_in1k",
        first_stride=8,
        subpixels=2,
    ),
    "paper": SegmenterConfig(),
}


@dataclass(frozen=True)
class ClassifierConfig:
    backbone: str = "mobilenetv3_large_100.ra_in1k"
    frame_size: int = 224
    crop_size: int = 192


@dataclass(frozen=True)
class Schedule:
    """One cycle of AdamW."""

    epochs: int
    batch_size: int
    learning_rate: float
    seed: int = 0
