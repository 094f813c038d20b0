"""AFCF-Net's blocks. `docs/methods.md` gives the reading taken where the paper is vague."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trt_skin_kernels.torch_op import farm_attention


class Conv(nn.Sequential):
    """Convolution, batch norm and, unless it feeds a gate, ReLU."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 3,
        *,
        stride: int = 1,
        dilation: int = 1,
        relu: bool = True,
    ) -> None:
        padding = dilation * (kernel // 2)
        super().__init__(
            nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True) if relu else nn.Identity(),
        )


def enlarge(x: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(x, size=like.shape[2:], mode="bilinear")


class SCFCConv(nn.Module):
    """Half the channels see near and far context; the other half calibrate themselves."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.near = Conv(half, half)
        self.far = Conv(half, half, dilation=7)
        self.mix = Conv(channels, half, 1)
        self.context = Conv(half, half, relu=False)
        self.detail = Conv(half, half, relu=False)
        self.out = Conv(half, half)

    def forward(self, x: Tensor) -> Tensor:
        x1, x2 = x.chunk(2, dim=1)
        y1 = self.mix(torch.cat([self.near(x1), self.far(x1)], dim=1))
        gate = torch.sigmoid(x2 + enlarge(self.context(F.avg_pool2d(x2, 2)), x2))
        return torch.cat([y1, self.out(self.detail(x2) * gate)], dim=1)


class FSFConv(nn.Module):
    """Sharpens a skip connection with detail that the level below it selects."""

    def __init__(self, deep: int, channels: int) -> None:
        super().__init__()
        self.deep_large = Conv(deep, channels, 1)
        self.deep_small = Conv(deep, channels)
        self.skip_large = Conv(channels, channels)
        self.skip_small = Conv(channels, channels, stride=2)
        self.fuse_large = Conv(2 * channels, channels)
        self.fuse_small = Conv(2 * channels, channels, relu=False)

    def forward(self, deep: Tensor, skip: Tensor) -> Tensor:
        large = torch.cat([enlarge(self.deep_large(deep), skip), self.skip_large(skip)], dim=1)
        small = torch.cat([self.deep_small(deep), self.skip_small(skip)], dim=1)
        return skip + self.fuse_large(large) * torch.sigmoid(enlarge(self.fuse_small(small), skip))


class FarmAttention(nn.Module):
    """The fused op as a module, so that the exporter can swap in its ONNX node."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, a: Tensor) -> Tensor:
        return farm_attention(q, k, v, a)


class FARM(nn.Module):
    """Three dilated branches, each with attention, beside a pooled and a pointwise one."""

    DILATIONS = (2, 4, 6)

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.pooled = Conv(channels, channels, 1)
        self.pointwise = Conv(channels, channels, 1)
        self.dilated = nn.ModuleList(Conv(channels, channels, dilation=d) for d in self.DILATIONS)
        self.q, self.k, self.v = (
            nn.ModuleList(Conv(channels, channels, 1) for _ in self.DILATIONS) for _ in "qkv"
        )
        self.attention = FarmAttention()
        self.out = Conv(5 * channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        context = enlarge(self.pooled(F.avg_pool2d(x, 2)), x)
        x = x + context
        branches = [conv(x) for conv in self.dilated]
        q, k, v = (
            torch.cat([conv(a) for conv, a in zip(convs, branches, strict=True)], dim=1)
            for convs in (self.q, self.k, self.v)
        )
        attended = self.attention(q, k, v, torch.cat(branches, dim=1))  # [B, 3C, H, H]
        return self.out(torch.cat([context, self.pointwise(x), attended], dim=1))


class ECA(nn.Module):
    """Weights each channel by its own mean and its two neighbours' means."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv1d(1, 1, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        weights = torch.sigmoid(self.conv(x.mean((2, 3))[:, None]))  # [B, 1, C]
        return x * weights[:, 0, :, None, None]


class Aggregation(nn.Module):
    """Adds the coarser decoder outputs, weighted by ECA, to the finest.

    The paper enlarges, concatenates and then applies one 1×1 convolution. A 1×1 convolution of
    each map, enlarged and summed, is the same function on far fewer pixels.
    """

    def __init__(self, finest: int, coarser: tuple[int, ...]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(ECA(), nn.Conv2d(width, finest, 1)) for width in coarser
        )

    def forward(self, finest: Tensor, coarser: list[Tensor]) -> Tensor:
        for branch, x in zip(self.branches, coarser, strict=True):
            finest = finest + enlarge(branch(x), finest)
        return finest
