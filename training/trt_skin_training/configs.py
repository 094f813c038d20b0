"""The settings of the networks and their training. Checkpoints and bundles store them as JSON."""

from dataclasses import dataclass
from typing import Any, ClassVar

from trt_skin.bundle import CONTOUR, LCCHIV
from trt_skin.errors import TrtSkinError
from trt_skin_kernels import MAX_SIZE


@dataclass(frozen=True)
class SegmenterConfig:
    """AFCF-Net's shape. The defaults are the paper's."""

    kind: ClassVar[str] = "segmenter"

    frame_size: int = 256
    size: int = 256  # the frame is average-pooled down to this
    widths: tuple[int, ...] = (4, 8, 16, 32, 64)  # a level each, finest first
    encoder: str | None = None  # a timm network in place of the paper's encoder
    first_stride: int = 1  # how much coarser than the input the finest level is
    subpixels: int = 1  # each pixel of the finest level gives this many logits along each axis
    smooth: bool = False  # average each logit with its neighbours, or unsure outlines are jagged
    scfc: bool = True
    fsf: bool = True
    farm: bool = True
    aggregation: bool = True
    lcchiv: bool = False  # whether it sees frames after that contrast enhancement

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

    @property
    def host_steps(self) -> list[str]:
        return [LCCHIV] * self.lcchiv


@dataclass(frozen=True)
class SaliencyConfig:
    """The shape of Khan et al.'s saliency CNN. The defaults are the paper's."""

    kind: ClassVar[str] = "segmenter"
    farm: ClassVar[bool] = False

    frame_size: int = 224
    size: int = 224  # the frame is average-pooled down to this
    widths: tuple[int, ...] = (64, 64, 128)
    lcchiv: bool = True
    saliency: bool = True  # tells this from AFCF-Net's settings, where they are stored

    def __post_init__(self) -> None:
        object.__setattr__(self, "widths", tuple(self.widths))
        if len(self.widths) != 3 or min(self.widths) < 1:
            raise TrtSkinError(f"widths {self.widths} must be three positive numbers")
        if self.frame_size % self.size or self.size % 2 or self.size < 16:
            raise TrtSkinError(
                f"size {self.size} must be even, at least 16, and divide the frame size, "
                f"{self.frame_size}"
            )

    @property
    def mask_size(self) -> int:
        return self.frame_size // 2

    @property
    def host_steps(self) -> list[str]:
        return [LCCHIV] * self.lcchiv + [CONTOUR]


def segmenter_config(fields: dict[str, Any]) -> SegmenterConfig | SaliencyConfig:
    return SaliencyConfig(**fields) if "saliency" in fields else SegmenterConfig(**fields)


SEGMENTER_PRESETS: dict[str, SegmenterConfig | SaliencyConfig] = {
    "shipped": SegmenterConfig(
        frame_size=224,
        size=112,
        widths=(16, 32, 64),
        encoder="mobilenetv4_conv_small.e2400_r224_in1k",
        first_stride=4,
        subpixels=2,
        smooth=True,
    ),
    "paper": SegmenterConfig(),
    "khan": SaliencyConfig(),
}


@dataclass(frozen=True)
class ClassifierConfig:
    kind: ClassVar[str] = "classifier"

    backbone: str = "mobilenetv3_large_100.ra_in1k"  # a timm network, or several with commas
    frame_size: int = 224
    crop_size: int = 160
    lcchiv: bool = False
    masked: bool = False  # whether the skin around the lesion is blacked out
    flips: bool = False  # balance the classes by flipped copies, with no other augmentation
    selection: str = "fisher"  # how the head's features are chosen, unless `export` is told

    @property
    def backbones(self) -> list[str]:
        return [name.strip() for name in self.backbone.split(",")]


CLASSIFIER_PRESETS = {
    "shipped": ClassifierConfig(),
    "khan": ClassifierConfig(
        "resnet101,densenet201", crop_size=224, masked=True, flips=True, selection="imfo"
    ),
}
SELECTIONS, FUSIONS = ("fisher", "mfo", "imfo"), ("mmca", "concatenate")

Config = SegmenterConfig | SaliencyConfig | ClassifierConfig


@dataclass(frozen=True)
class Schedule:
    """One run of AdamW."""

    epochs: int
    batch_size: int
    learning_rate: float
    seed: int = 0


AFCF_SCHEDULE = Schedule(200, 8, 1e-4)
KHAN_SCHEDULES = {"segmenter": Schedule(20, 28, 1e-3), "classifier": Schedule(20, 64, 1e-4)}
