"""The KELM, its calibration and the familiarity score, as they run at inference."""

import torch
from torch import Tensor, nn


def squared_distances(x: Tensor, y: Tensor) -> Tensor:
    return torch.relu((x * x).sum(1, keepdim=True) - 2 * x @ y.T + (y * y).sum(1))


class Head(nn.Module):
    """Features → class probabilities and familiarity. `fitting` computes the tensors."""

    selected: Tensor  # [S]: indices of the features that the KELM sees
    landmarks: Tensor  # [L, S]
    gamma: Tensor  # []: the kernel is exp(-gamma * squared distance)
    beta: Tensor  # [L, classes], with the calibration's scale in it
    bias: Tensor  # [classes]
    centre: Tensor  # [F]
    whitening: Tensor  # [F, W]

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.float() if tensor.is_floating_point() else tensor)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError
