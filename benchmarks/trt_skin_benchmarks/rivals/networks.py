"""The rivals' networks, and their plain export. Only the first has trained weights."""

import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import segmentation_models_pytorch as smp
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trt_skin.bundle import Bundle
from trt_skin.files import atomic_path
from trt_skin.system import cache_folder
from trt_skin_training.configs import SegmenterConfig
from trt_skin_training.networks.afcf import AFCFNet
from trt_skin_training.networks.pipeline import load_pipeline

SIZE, CLASSIFIER_SIZE, CLASSES = 256, 224, 7


class SameNetworks(nn.Module):
    def __init__(self, bundle: Bundle) -> None:
        super().__init__()
        self.pipeline = load_pipeline(bundle)

    def forward(self, frames: Tensor) -> tuple[Tensor, ...]:
        return self.pipeline(frames)[:2]


class Stack(nn.Module):
    """A segmenter at 256, and classifiers at 224 whose features feed one linear layer."""

    def __init__(self, segmenter: nn.Module, backbones: list[str]) -> None:
        super().__init__()
        self.segmenter = segmenter
        networks = [timm.create_model(name, num_classes=0) for name in backbones]
        self.backbones = nn.ModuleList(networks)
        self.linear = nn.Linear(sum(network.num_features for network in networks), CLASSES)  # type: ignore[misc]

    def forward(self, frames: Tensor) -> tuple[Tensor, ...]:
        images = frames.float().permute(0, 3, 1, 2) / 255
        small = F.interpolate(images, CLASSIFIER_SIZE, mode="bilinear")
        features = torch.cat([backbone(small) for backbone in self.backbones], dim=1)
        # Untrained logits are speckle, which no real mask is and which is slow to compress.
        logits = 0 * self.segmenter(images).reshape(-1, SIZE, SIZE) + _disc()
        return logits, self.linear(features).softmax(1)


def _disc() -> Tensor:
    axis = torch.linspace(-1, 1, SIZE) ** 2
    return 0.3 - axis - axis[:, None]


def usual_stack() -> nn.Module:
    return Stack(smp.Unet("resnet34", encoder_weights=None), ["efficientnet_b0"]).eval()


def papers_stack() -> nn.Module:
    return Stack(AFCFNet(SegmenterConfig()), ["resnet101", "densenet201"]).eval()


def exported(name: str, make: Callable[[], nn.Module], size: int) -> Path:
    """`torch.onnx.export` with its defaults, at batch 1, kept in the cache."""
    path = cache_folder() / "rivals" / f"{name}-{torch.__version__}.onnx"
    if not path.exists():
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        frames = torch.zeros(1, size, size, 3, dtype=torch.uint8)
        with atomic_path(path) as temporary, warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(make().eval(), (frames,), verbose=False)
            assert program is not None
            temporary.write_bytes(program.model_proto.SerializeToString())
    return path
