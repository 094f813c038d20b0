"""Khan et al.'s fusion by maximum correlation, equations 25 to 27."""

from functools import partial, reduce

import torch
from torch import Tensor
from torch.nn import functional as F


def mmca(values: Tensor, *chosen: Tensor) -> Tensor:
    """Fuse lists of columns of `values`, two at a time."""
    return reduce(partial(_fused, values), chosen)


def _fused(values: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Pair each column of the longer list with the shorter's that it correlates with most.

    The columns of the pairs are kept, once each, unless even that correlation is not positive.
    The paper pads the shorter list with a constant, which correlates with nothing, so is left out.
    """
    shorter, longer = sorted((first, second), key=len)
    a, b = (F.normalize(x - x.mean(0), dim=0) for x in (values[:, longer], values[:, shorter]))
    correlation, partner = (a.T @ b).max(1)
    if not (paired := correlation > 0).any():
        return longer
    return torch.cat([longer[paired], shorter[partner[paired]]]).unique()
