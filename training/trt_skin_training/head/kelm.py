"""The kernel extreme learning machine, solved in closed form, and its calibration."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trt_skin_training.head.weights import softmax


class Kelm:
    """Weighted least squares on kernel values, for any regularisation.

    It minimises `C Σ wᵢ |kᵢ β - tᵢ|² + βᵀ Ω β`, where `kᵢ` holds sample i's kernel values against
    the landmarks and `Ω` holds theirs against each other. When every sample is a landmark, that
    is the paper's `β = (W⁻¹/C + Ω)⁻¹ T`. Fewer landmarks give the reduced KELM.
    """

    def __init__(self, kernel: NDArray, omega: NDArray, targets: NDArray, weights: NDArray) -> None:
        weighted = kernel.T * weights.astype(np.float64)
        self.gram, self.moments = weighted @ kernel, weighted @ targets
        # The jitter keeps near-identical landmarks from making the system singular.
        self.omega = omega + 1e-4 * np.eye(len(omega))

    def beta(self, c: float) -> NDArray[np.float32]:
        return np.linalg.solve(self.gram + self.omega / c, self.moments).astype(np.float32)


def calibrate(
    scores: Sequence[NDArray],
    labels: NDArray,
    offsets: NDArray,
    expected: Sequence[float],
    firmness: float = 1,
) -> tuple[NDArray, NDArray]:
    """A scale for each of `scores`, and a bias for each class, under which softmax fits `labels`.

    `offsets` are added to the logits as they are. A prior of that `firmness` draws the scales to
    `expected` and the biases to 0, which keeps them finite when few images are all classified well.
    The biases sum to 0 over the classes in `labels`, so none is raised at an absent one's cost.
    """
    count, classes = offsets.shape
    present = np.isin(np.arange(classes), labels)
    shifts = np.diag(present) - np.outer(present, present) / present.sum()
    biases = np.broadcast_to(shifts, (count, classes, classes))
    design = np.concatenate([np.stack(scores, axis=2), biases], axis=2)  # [N, classes, unknowns]
    chosen = design[np.arange(count), labels]
    start = found = np.array([*expected, *np.zeros(classes)])

    def cost(unknowns: NDArray) -> float:
        prior = firmness / 2 * np.square(unknowns - start).sum()
        return log_losses(design @ unknowns + offsets, labels).sum() + prior

    for _ in range(30):  # Newton's method
        weighted = softmax(design @ found + offsets)[..., None] * design
        mean = weighted.sum(1)
        slope = (mean - chosen).sum(0) + firmness * (found - start)
        curvature = np.tensordot(weighted, design, ((0, 1), (0, 1))) - mean.T @ mean
        step, before = (
            np.linalg.solve(curvature + firmness * np.eye(len(start)), slope),
            cost(found),
        )
        while np.abs(step).max() > 1e-4 and cost(found - step) > before:
            step /= 2
        found = found - step
        if np.abs(step).max() <= 1e-4:
            break
    return found[: len(scores)], shifts @ found[len(scores) :]


def log_losses(logits: NDArray, labels: NDArray) -> NDArray:
    return np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]
