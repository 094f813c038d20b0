"""Khan et al.'s saliency CNN, and the mask that the host makes of its map."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trt_skin_training.configs import SaliencyConfig
from trt_skin_training.networks.pretrained import Normalize


class SaliencyNet(nn.Module):
    """RGB in 0 to 255, [B, 3, frame, frame] → a map that is high on the lesion, [B, mask, mask]."""

    centre: Tensor  # a bell with a mean of 0

    def __init__(self, config: SaliencyConfig) -> None:
        super().__init__()
        self.config = config
        first, second, third = config.widths
        self.normalize = Normalize()
        bell = torch.hann_window(config.size // 2, periodic=False) ** 2
        centre = torch.outer(bell, bell)
        self.register_buffer("centre", (centre / centre.mean() - 1)[None, None], persistent=False)
        self.layers = nn.Sequential(
            *_convolution(3, first),
            *_convolution(first, second),
            nn.MaxPool2d(2),
            *_convolution(second, third),
        )

    def channels(self, x: Tensor) -> Tensor:
        """The third convolution's output, at half the input's size."""
        if self.config.size < self.config.frame_size:
            x = F.avg_pool2d(x, self.config.frame_size // self.config.size)
        return self.layers(self.normalize(x))

    def forward(self, x: Tensor) -> Tensor:
        channels = self.channels(x)
        # Some channels rise on a lesion and some fall. So each is weighted by how much higher it
        # is at the centre, where a dermatoscope is aimed, than over the whole frame.
        weights = (channels * self.centre).mean((2, 3), keepdim=True)
        fused = (channels * weights).mean(1, keepdim=True)
        return F.interpolate(fused, self.config.mask_size, mode="bilinear")[:, 0]


def _convolution(inputs: int, outputs: int) -> tuple[nn.Module, nn.Module]:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1)
    nn.init.kaiming_normal_(conv.weight)
    return conv, nn.ReLU(inplace=True)


class HostMask(nn.Module):
    """The host's mask in 0 to 255, [B, 1, frame, frame] → logits at half that size."""

    def forward(self, mask: Tensor) -> Tensor:
        return (F.avg_pool2d(mask.float(), 2)[:, 0] - 127.5) / 16
