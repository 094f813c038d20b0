"""The whole model as one module: segment → crop → backbone → KELM."""

from dataclasses import asdict
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from trt_skin.bundle import Bundle
from trt_skin_training.checkpoint import under
from trt_skin_training.configs import ClassifierConfig, SegmenterConfig
from trt_skin_training.networks.afcf import AFCFNet
from trt_skin_training.networks.backbone import Backbone
from trt_skin_training.networks.crop import BlankGuard, Box, Crop, Sampling
from trt_skin_training.networks.head import Head


class Extractor(nn.Module):
    """The pipeline up to the features that a head is fitted on."""

    def __init__(self, segmenter: AFCFNet, backbone: Backbone) -> None:
        super().__init__()
        self.segmenter, self.backbone = segmenter, backbone
        self.guard, self.box, self.crop = BlankGuard(), Box(), Crop()
        self.sampling = Sampling(backbone.config.frame_size, backbone.config.crop_size)

    def forward(self, frames: Tensor) -> tuple[Tensor, ...]:
        """uint8 frames, [B, S, S, 3] → mask logits, box and features, all in fp32."""
        # TensorRT cannot transpose uint8, so the cast comes first.
        images = frames.to(self.segmenter.out.weight.dtype).permute(0, 3, 1, 2)
        logits = self.guard(self.segmenter(images).float(), images)
        box = self.box(logits)
        return logits, box, self.backbone(self.crop(images, self.sampling(box))).float()

    def set_precision(self, dtype: torch.dtype) -> None:
        """Run the two networks in `dtype`. The box and the head stay in fp32."""
        self.segmenter.to(dtype)
        self.backbone.to(dtype)

    def network(self) -> dict[str, Any]:
        return {
            "segmenter": asdict(self.segmenter.config),
            "classifier": asdict(self.backbone.config),
        }


class Pipeline(Extractor):
    def __init__(self, segmenter: AFCFNet, backbone: Backbone, head: Head) -> None:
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
        AFCFNet(SegmenterConfig(**network["segmenter"])),
        Backbone(ClassifierConfig(**network["classifier"])),
        Head(under("head", tensors)),
    )
    pipeline.load_state_dict(tensors)
    return pipeline.eval().requires_grad_(False)
