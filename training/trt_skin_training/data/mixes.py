"""How often each image is drawn, and the mix of diagnoses that follows in each data set."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Shares = NDArray[np.float64]

POOLED_SHARE = 0.15  # of each set's mix, so that no class is impossible in a set that lacks it


def balanced(keys: Sequence[Any] | NDArray, power: float) -> Shares:
    """Sampling weights: 0 draws every sample equally often, and 1 every key."""
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    weights = counts[inverse] ** -power
    return weights / weights.sum()


def draw_epoch(weights: Shares, count: int, rng: Generator) -> NDArray[np.int64]:
    """`count` shuffled indices, each within one of its expected number of times."""
    points = (np.arange(count) + rng.random()) / count
    return rng.permutation(np.searchsorted(weights.cumsum()[:-1], points))


class Mixes:
    """Each data set's shares of the classes, among weighted images."""

    def __init__(self, sets: NDArray, labels: NDArray, weights: Shares, classes: int) -> None:
        def mix(rows: NDArray[np.bool_] | slice) -> Shares:
            return np.bincount(labels[rows], weights[rows], classes) / weights[rows].sum()

        self.pooled = mix(slice(None))
        self._own = {name: mix(sets == name) for name in np.unique(sets)}

    def offsets(self, sets: Sequence[str] | NDArray, assumed: Shares) -> Shares:
        """What turns logits that assume a mix into logits for each image's own data set.

        A model that is fitted with these added gains nothing by telling the sets' cameras apart.
        """
        own = np.array([self._own.get(name, self.pooled) for name in sets])
        return np.log((own + POOLED_SHARE * (self.pooled - own)) / assumed)
