"""A fitted head, and how its answers follow from the features.

The arrays are NumPy's or, with `xp=torch`, PyTorch's. `trt_skin_export.graph.assemble` has the same
steps as an ONNX graph, and no bundle is written unless the two agree.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

Array = Any


def direction(x: Array) -> Array:
    return x / (x * x).sum(1)[:, None].clip(min=1e-12) ** 0.5


def rbf(x: Array, landmarks: Array, gamma: Array, xp: ModuleType = np) -> Array:
    """exp(-gamma × squared distance) between rows of unit length, [N, L]."""
    return xp.exp(2 * gamma * (x @ landmarks.T - 1))


def softmax(logits: Array, xp: ModuleType = np) -> Array:
    odds = xp.exp(logits - xp.amax(logits, 1)[:, None])
    return odds / odds.sum(1)[:, None]


@dataclass(frozen=True)
class HeadWeights:
    """Features, [B, F] → class probabilities and familiarity."""

    centre: Array  # [F]: the mean of the training features
    selected: Array  # [S]: the features that the KELM sees
    landmarks: Array  # [L, S]
    gamma: Array  # [1]
    beta: Array  # [L, classes], times the calibration's scale
    bias: Array  # [classes], from the calibration
    axes: Array  # [F, K]: the training features' leading principal axes
    precisions: Array  # [K + 1]: 1 / variance along each, and then along all the others
    gates: Array = None  # [F, G]: each points from one kind of other picture to dermoscopy
    gate_biases: Array = None  # [G]

    def tensors(self) -> dict[str, Array]:
        return {name: array for name, array in vars(self).items() if array is not None}

    def directions(self, features: Array) -> Array:
        return direction((features - self.centre)[:, self.selected])

    def logits(self, features: Array, xp: ModuleType = np) -> Array:
        kernel = rbf(self.directions(features), self.landmarks, self.gamma, xp)
        return kernel @ self.beta + self.bias

    def nearness(self, features: Array) -> Array:
        """1 / (1 + squared Mahalanobis distance per feature): about 0.5 for a typical image."""
        x = features - self.centre
        along = x @ self.axes
        across = ((x - along @ self.axes.T) ** 2).sum(1)
        distance = (along**2 * self.precisions[:-1]).sum(1) + across * self.precisions[-1]
        return 1 / (1 + distance / len(self.centre))

    def gate_logits(self, features: Array) -> Array:
        return (features - self.centre) @ self.gates + self.gate_biases

    def familiarity(self, features: Array, xp: ModuleType = np) -> Array:
        if self.gates is None:
            return self.nearness(features)
        narrowest = xp.amin(self.gate_logits(features), 1)
        return self.nearness(features) * (1 + xp.tanh(narrowest / 2)) / 2
