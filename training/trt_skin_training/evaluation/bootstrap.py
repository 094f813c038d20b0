"""95% intervals from resampling whole lesions, since one lesion's images are not independent."""

from collections.abc import Callable
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from trt_skin_training.evaluation.figures import Figures, Values

RESAMPLES, AT_ONCE = 1000, 100


class Estimate(TypedDict):
    value: float
    low: float | None  # None where too few lesions stand behind the figure
    high: float | None


def estimate(compute: Callable[[Values], Figures], groups: NDArray) -> dict[str, Estimate]:
    """Each figure that the images can give, with its percentile interval."""
    names, member = np.unique(groups, return_inverse=True)
    rng, even = np.random.default_rng(0), np.full(len(names), 1 / len(names))
    draws = [
        compute(rng.multinomial(len(names), even, AT_ONCE)[:, member].astype(float))
        for _ in range(RESAMPLES // AT_ONCE)
    ]
    estimates = {}
    for name, (value,) in compute(np.ones((1, len(groups)))).items():
        if np.isfinite(value):
            resampled = np.concatenate([draw[name] for draw in draws])
            # A figure that rests on under five lesions is missing from over 1% of resamples.
            enough = len(names) >= 5 and np.isnan(resampled).mean() < 0.01
            low, high = np.nanquantile(resampled, [0.025, 0.975]).tolist() if enough else [None] * 2
            estimates[name] = Estimate(value=float(value), low=low, high=high)
    return estimates
