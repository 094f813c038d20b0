"""AFCF-Net: a U-shaped segmenter with FARM at the bottom."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trt_skin.errors import TrtSkinError
from trt_skin_training.configs import SegmenterConfig
from trt_skin_training.networks import pretrained
from trt_skin_training.networks.blocks import FARM, Aggregation, Conv, FSFConv, SCFCConv, enlarge


def level(inputs: int, width: int, config: SegmenterConfig) -> nn.Sequential:
    return nn.Sequential(
        Conv(inputs, width), SCFCConv(width) if config.scfc else Conv(width, width)
    )


class PaperEncoder(nn.Module):
    def __init__(self, config: SegmenterConfig) -> None:
        super().__init__()
        self.normalize = pretrained.Normalize()
        self.levels = nn.ModuleList(level(a, b, config) for a, b in pairwise((3, *config.widths)))

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = [self.levels[0](self.normalize(x))]
        for block in self.levels[1:]:
            maps.append(block(F.max_pool2d(maps[-1], 2)))
        return maps


class TimmEncoder(nn.Module):
    """A timm network's maps at the configured strides, each projected to its level's width."""

    def __init__(self, name: str, config: SegmenterConfig, download: bool) -> None:
        super().__init__()
        self.normalize, network = pretrained.create(name, download, config.size, features_only=True)
        strides = network.feature_info.reduction()
        if not set(config.strides) <= set(strides):
            raise TrtSkinError(f"{name} has maps at strides {strides}, not at {config.strides}")
        self.indices = [strides.index(stride) for stride in config.strides]
        channels = network.feature_info.channels()
        self.network = network
        self.projections = nn.ModuleList(
            Conv(channels[index], width, 1)
            for index, width in zip(self.indices, config.widths, strict=True)
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = self.network(self.normalize(x))
        return [conv(maps[i]) for conv, i in zip(self.projections, self.indices, strict=True)]


class DecoderLevel(nn.Module):
    def __init__(self, deep: int, width: int, config: SegmenterConfig) -> None:
        super().__init__()
        self.fsf = FSFConv(deep, width) if config.fsf else None
        self.narrow = Conv(deep, width, 1)
        self.level = level(2 * width, width, config)

    def forward(self, deep: Tensor, skip: Tensor) -> Tensor:
        if self.fsf is not None:
            skip = self.fsf(deep, skip)
        return self.level(torch.cat([enlarge(self.narrow(deep), skip), skip], dim=1))


class AFCFNet(nn.Module):
    """RGB in 0 to 255, [B, 3, frame, frame] → logits, [B, mask, mask]."""

    def __init__(self, config: SegmenterConfig, download: bool = False) -> None:
        super().__init__()
        self.config = config
        widths = config.widths
        self.encoder = (
            TimmEncoder(config.encoder, config, download)
            if config.encoder
            else PaperEncoder(config)
        )
        self.farm = FARM(widths[-1]) if config.farm else nn.Identity()
        self.decoder = nn.ModuleList(DecoderLevel(a, b, config) for a, b in pairwise(widths[::-1]))
        self.aggregation = Aggregation(widths[0], widths[-2:0:-1]) if config.aggregation else None
        self.out = nn.Conv2d(widths[0], config.subpixels**2, 1)

    def forward(self, x: Tensor) -> Tensor:
        if self.config.size < self.config.frame_size:
            x = F.avg_pool2d(x, self.config.frame_size // self.config.size)
        *skips, x = self.encoder(x)
        x = self.farm(x)
        decoded = []
        for block, skip in zip(self.decoder, reversed(skips), strict=True):
            x = block(x, skip)
            decoded.append(x)
        if self.aggregation is not None:
            x = self.aggregation(x, decoded[:-1])
        logits = F.pixel_shuffle(self.out(x), self.config.subpixels)
        if self.config.smooth:
            logits = F.avg_pool2d(logits, 3, 1, 1, count_include_pad=False)
        return logits.squeeze(1)
