"""Choosing the features that the KELM sees. Every method ends in a list of indices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
from numpy.typing import NDArray

from trt_skin.errors import needs_extra
from trt_skin_training.head.features import Features
from trt_skin_training.head.weights import direction

Columns = NDArray[np.int64]


def columns_of(sizes: Sequence[int]) -> list[Columns]:
    """Where each backbone's features lie among them all."""
    return np.split(np.arange(sum(sizes)), np.cumsum(sizes[:-1], dtype=int))


@dataclass(frozen=True)
class Selection:
    """Selects among each backbone's features, and then fuses what is left."""

    sizes: Sequence[int]  # how many features each backbone gives
    method: str  # one of `configs.SELECTIONS`
    most: int  # how many of each backbone's features `fisher` keeps
    fusion: str = "mmca"

    def __call__(self, train: Features) -> Columns:
        chosen = [part[self._among(train.columns(part))] for part in columns_of(self.sizes)]
        if self.fusion == "concatenate":
            return np.concatenate(chosen)
        return mmca(train.values, *chosen)

    def _among(self, train: Features) -> Columns:
        if self.method == "fisher":
            return fisher(train, self.most)
        with needs_extra("train"):  # scikit-learn takes a second to import
            from trt_skin_training.head.moths import moth_flame
        return moth_flame(train, improved=self.method == "imfo")


def fisher(train: Features, count: int) -> Columns:
    """The features whose class means differ the most, for their spread within a class."""
    by_class = [train.values[train.labels == label] for label in np.unique(train.labels)]
    between = np.var([x.mean(0) for x in by_class], axis=0)
    within = np.mean([x.var(0) for x in by_class], axis=0)
    return np.sort(np.argsort(-between / (within + 1e-6), stable=True)[:count])


def mmca(values: NDArray, *chosen: Columns) -> Columns:
    """Khan et al.'s fusion by maximum correlation, equations 25 to 27, two lists at a time."""
    return reduce(partial(_fused, values), chosen)


def _fused(values: NDArray, first: Columns, second: Columns) -> Columns:
    """Pair each column of the longer list with the shorter's that it correlates with most.

    The columns of the pairs are kept, once each, unless even that correlation is not positive.
    The paper pads the shorter list with a constant, which correlates with nothing, so is left out.
    """
    shorter, longer = sorted((first, second), key=len)
    a, b = (direction((x - x.mean(0)).T) for x in (values[:, longer], values[:, shorter]))
    correlations = a @ b.T
    if not (paired := correlations.max(1) > 0).any():
        return longer
    return np.union1d(longer[paired], shorter[correlations.argmax(1)[paired]])
