"""The whole model as one module: segment → crop → backbone → KELM."""

from dataclasses import asdict
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from trt_skin.bundle import SEGMENT, Bundle, BundleGraph
from trt_skin_training.checkpoint import under
from trt_skin_training.configs import (
    ClassifierConfig,
    SaliencyConfig,
    SegmenterConfig,
    segmenter_config,
)
from trt_skin_training.head.weights import HeadWeights, softmax
from trt_skin_training.networks.afcf import AFCFNet
from trt_skin_training.networks.backbone import Backbone, make_backbone
from trt_skin_training.networks.crop import BlackOut, BlankGuard, Box, Crop, Sampling
from trt_skin_training.networks.saliency import HostMask, SaliencyNet

Segmenter = AFCFNet | SaliencyNet


def make_segmenter(config: SegmenterConfig | SaliencyConfig, download: bool = False) -> Segmenter:
    return SaliencyNet(config) if isinstance(config, SaliencyConfig) else AFCFNet(config, download)


class Graph(nn.Module):
    """What becomes one ONNX graph: uint8 frames, [B, S, S, channels] → tensors in fp32."""

    def __init__(self, segmenter: Segmenter) -> None:
        super().__init__()
        self.segmenter, self.dtype = segmenter, torch.float32

    def images(self, frames: Tensor) -> Tensor:
        # TensorRT cannot transpose uint8, so the cast comes first.
        return frames.to(self.dtype).permute(0, 3, 1, 2)

    def set_precision(self, dtype: torch.dtype) -> None:
        """Run the networks in `dtype`. The box and the head stay in fp32."""
        self.dtype = dtype
        for network in self.children():
            if isinstance(network, Segmenter | Backbone):
                network.to(dtype)


class Segment(Graph):
    """The first of two graphs, whose saliency map the host makes into a mask."""

    def forward(self, frames: Tensor) -> tuple[Tensor, ...]:
        return (self.segmenter(self.images(frames)).float(),)


class Extractor(Graph):
    """The pipeline up to the features that a head is fitted on.

    With a saliency network it is the second graph, and a frame's fourth channel is its mask.
    """

    def __init__(self, segmenter: Segmenter, backbone: Backbone) -> None:
        super().__init__(segmenter)
        self.backbone = backbone
        self.host_mask = HostMask() if isinstance(segmenter, SaliencyNet) else None
        self.black_out = BlackOut() if backbone.config.masked else None
        self.guard, self.box, self.crop = BlankGuard(), Box(), Crop()
        self.sampling = Sampling(backbone.config.frame_size, backbone.config.crop_size)

    def forward(self, frames: Tensor) -> tuple[Tensor, ...]:
        """The mask's logits, the box and the features."""
        images = self.images(frames)
        if self.host_mask is None:
            logits = self.segmenter(images).float()
        else:
            images, logits = images[:, :3], self.host_mask(images[:, 3:])
        logits = self.guard(logits, images)
        box = self.box(logits)
        if self.black_out is not None:
            images = self.black_out(images, logits)
        return logits, box, self.backbone(self.crop(images, self.sampling(box))).float()

    def network(self) -> dict[str, Any]:
        return {
            "segmenter": asdict(self.segmenter.config),
            "classifier": asdict(self.backbone.config),
        }


class Head(nn.Module):
    """Features → class probabilities and familiarity, by the tensors of `HeadWeights`."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.float() if tensor.is_floating_point() else tensor)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        head = HeadWeights(**dict(self.named_buffers()))
        return softmax(head.logits(features, torch), torch), head.familiarity(features, torch)


class Pipeline(Extractor):
    def __init__(self, segmenter: Segmenter, backbone: Backbone, head: Head) -> None:
        super().__init__(segmenter, backbone)
        self.head = head

    def forward(self, frames: Tensor) -> tuple[Tensor, ...]:
        """The tensors of `trt_skin.backends.base.Outputs`, in its order."""
        logits, box, features = super().forward(frames)
        probabilities, familiarity = self.head(features)
        return logits, probabilities, box, familiarity, features


def load_pipeline(bundle: Bundle) -> Pipeline:
    """A bundle's PyTorch model, in fp32 and ready for inference."""
    tensors, network = load_file(bundle.weights_path), bundle.metadata.network
    pipeline = Pipeline(
        make_segmenter(segmenter_config(network["segmenter"])),
        make_backbone(ClassifierConfig(**network["classifier"])),
        Head(under("head", tensors)),
    )
    pipeline.load_state_dict(tensors)
    return pipeline.eval().requires_grad_(False)


def load_graph(graph: BundleGraph) -> Graph:
    """The module that computes what one of a bundle's graphs does."""
    pipeline = load_pipeline(graph.bundle)
    return Segment(pipeline.segmenter) if graph.name == SEGMENT else pipeline
