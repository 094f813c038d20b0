"""The KELM, its calibration and the familiarity score, as they run at inference."""

import torch
from torch import Tensor, nn


def direction(x: Tensor) -> Tensor:
    return x / (x * x).sum(1, keepdim=True).clamp_min(1e-12).sqrt()


def rbf(x: Tensor, landmarks: Tensor, gamma: Tensor | float) -> Tensor:
    """exp(-gamma × squared distance) between rows of unit length, [N, L]."""
    return torch.exp(2 * gamma * (x @ landmarks.T - 1))


class Head(nn.Module):
    """Features, [B, F] → class probabilities and familiarity. `fit_head` computes the tensors."""

    centre: Tensor  # [F]: the mean of the training features
    selected: Tensor  # [S]: the features that the KELM sees
    landmarks: Tensor  # [L, S]
    gamma: Tensor  # [1]
    beta: Tensor  # [L, classes], times the calibration's scale
    bias: Tensor  # [classes], from the calibration
    axes: Tensor  # [F, K]: the training features' leading principal axes
    precisions: Tensor  # [K + 1]: 1 / variance along each, and then along all the others

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.float() if tensor.is_floating_point() else tensor)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self.scores(features).softmax(1), self.familiarity(features)

    def scores(self, features: Tensor) -> Tensor:
        x = direction((features - self.centre).index_select(1, self.selected))
        return rbf(x, self.landmarks, self.gamma) @ self.beta + self.bias

    def familiarity(self, features: Tensor) -> Tensor:
        """1 / (1 + squared Mahalanobis distance per feature): about 0.5 for a typical image."""
        x = features - self.centre
        along = x @ self.axes
        across = (x - along @ self.axes.T).square().sum(1, keepdim=True)
        distance = (torch.cat([along.square(), across], dim=1) * self.precisions).sum(1)
        return 1 / (1 + distance / len(self.centre))
