"""The classifier's feature extractors."""

from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trt_skin_training.configs import ClassifierConfig
from trt_skin_training.networks import pretrained


class Backbone(nn.Module):
    """RGB crops in 0 to 255, [B, 3, crop, crop] → pooled features, [B, sum(sizes)]."""

    config: ClassifierConfig
    sizes: list[int]  # how many features each timm network gives

    def takes(self, size: int) -> bool:
        """Most transformers take crops of one size only, and some other networks no small ones."""
        try:
            with torch.no_grad():
                self.eval()(torch.zeros(1, 3, size, size))
        except (AssertionError, RuntimeError, ValueError):
            return False
        return True


class OneNetwork(Backbone):
    def __init__(self, config: ClassifierConfig, download: bool) -> None:
        super().__init__()
        self.normalize, network = pretrained.create(
            config.backbone, download, config.crop_size, num_classes=0
        )
        self.config, self.sizes = config, [network.num_features]
        if hasattr(network, "conv_head") and network.head_hidden_size != network.num_features:
            # MobileNets have a layer after the pooling, which is a third of their weights.
            network.conv_head = network.norm_head = nn.Identity()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        maps = self.network.forward_features(self.normalize(x))
        if maps.ndim == 3:  # a transformer's tokens
            return maps.mean(1)
        return maps.mean((2, 3) if maps.shape[1] == self.sizes[0] else (1, 2))


class SeveralNetworks(Backbone):
    def __init__(self, config: ClassifierConfig, download: bool) -> None:
        super().__init__()
        parts = [OneNetwork(replace(config, backbone=name), download) for name in config.backbones]
        self.config, self.sizes = config, [part.sizes[0] for part in parts]
        self.parts = nn.ModuleList(parts)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.parts], dim=1)


def make_backbone(config: ClassifierConfig, download: bool = False) -> Backbone:
    return (OneNetwork if len(config.backbones) == 1 else SeveralNetworks)(config, download)


class Guess(NamedTuple):
    logits: Tensor  # [timm networks, B, classes]
    features: Tensor  # [B, F]


class Classifier(nn.Sequential):
    """A backbone under the linear layer that it is trained with, and that the KELM replaces."""

    def __init__(self, backbone: Backbone, classes: int) -> None:
        super().__init__(backbone, nn.Dropout(0.2), nn.Linear(sum(backbone.sizes), classes))

    def forward(self, crops: Tensor) -> Guess:
        backbone, dropout, linear = cast(tuple[Backbone, nn.Dropout, nn.Linear], list(self)[:3])
        features = backbone(crops)
        parts = (torch.split(x, backbone.sizes, 1) for x in (dropout(features), linear.weight))
        logits = [F.linear(x, weight, linear.bias) for x, weight in zip(*parts, strict=True)]
        return Guess(torch.stack(logits), features)
