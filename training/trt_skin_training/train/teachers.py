"""Learning from other networks: masks for images that have none, and a classifier's answers."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

from trt_skin.bundle import Bundle
from trt_skin.errors import TrtSkinError
from trt_skin_training.checkpoint import Checkpoint, under
from trt_skin_training.data.frames import Frames
from trt_skin_training.devices import as_batch, autocast, in_parts
from trt_skin_training.networks.backbone import Classifier, make_backbone
from trt_skin_training.networks.pipeline import load_pipeline


def resized(images: Tensor, size: int) -> Tensor:
    if images.shape[-1] == size:
        return images
    return F.interpolate(images, (size, size), mode="bilinear", antialias=True)


class Outliner:
    """A bundle's segmenter, as a source of soft masks."""

    def __init__(self, bundle: Bundle, device: torch.device) -> None:
        if bundle.metadata.host_steps:
            raise TrtSkinError(f"{bundle.folder} has host steps: give --outliner another bundle")
        self.network = load_pipeline(bundle).segmenter.to(device)
        self.size, self.device = bundle.metadata.frame_size, device

    @torch.inference_mode()
    def fill(self, frames: Frames) -> None:
        """Draw the mask of each frame that came without one."""
        missing = np.flatnonzero([not sample.mask for sample in frames.samples])
        parts = in_parts(len(missing), self.device)
        for rows in tqdm([missing[part] for part in parts], "Outlining", leave=False, disable=None):
            images = resized(as_batch(frames.images[rows]).to(self.device).float(), self.size)
            with autocast(self.device):
                logits = self.network(images).float()
            soft = resized(logits[:, None], frames.masks.shape[1]).sigmoid()[:, 0]
            frames.masks[rows] = np.rint(255 * soft.cpu().numpy())


class Teachers(nn.Module):
    """Crops → the teachers' mean logits, and then all their features, side by side."""

    def __init__(self, runs: Sequence[Path], device: torch.device) -> None:
        super().__init__()
        saved = [Checkpoint.read(run, "classifier") for run in runs]
        self.recipes, self.device = [run.recipe for run in saved], device
        self.classes: list[str] = self.recipes[0]["classes"]
        if any(recipe["classes"] != self.classes for recipe in self.recipes):
            raise TrtSkinError("the teachers know different classes: train them on the same DATA")
        backbones = [make_backbone(run.config) for run in saved]
        self.crop_sizes = [backbone.config.crop_size for backbone in backbones]
        self.feature_size = sum(sum(backbone.sizes) for backbone in backbones)
        self.networks = nn.ModuleList(Classifier(each, len(self.classes)) for each in backbones)
        for network, run in zip(self.networks, saved, strict=True):
            network.load_state_dict(under("average", run.tensors), strict=False)
        self.eval().requires_grad_(False).to(device)

    @torch.no_grad()
    def forward(self, crops: Tensor) -> Tensor:
        with autocast(self.device):
            answers = [
                network(resized(crops, size))
                for network, size in zip(self.networks, self.crop_sizes, strict=True)
            ]
        logits = torch.stack([answer.logits.float().mean(0) for answer in answers]).mean(0)
        return torch.cat([logits, *(answer.features.float() for answer in answers)], 1)
