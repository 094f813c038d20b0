"""95% intervals from resampling whole lesions, since one lesion's images are not independent."""

from collections.abc import Callable, Mapping
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from trt_skin_training.evaluation.figures import CALIBRATION, Figures, Shares, Values

RESAMPLES, AT_ONCE = 1000, 100


class Estimate(TypedDict):
    value: float
    low: float | None  # None where too few lesions stand behind the figure
    high: float | None


def estimate(compute: Callable[[Values], Figures], groups: NDArray) -> dict[str, Estimate]:
    """Each figure that the images can give, with its interval."""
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
            low, high = _interval(name, float(value), resampled) if enough else (None, None)
            estimates[name] = Estimate(value=float(value), low=low, high=high)
    return estimates


def bounded(
    estimates: Mapping[str, Estimate], shares: Shares, groups: NDArray
) -> dict[str, Estimate]:
    """Mend the intervals of one model's own figures, all of which lie between 0 and 1.

    Every resample of 20 hits in 20 is 100%. Such a share gets the exact binomial bound instead,
    and any other figure that never varies, such as an AUC of 1, gets no interval.
    """
    mended = dict(estimates)
    for name, e in estimates.items():
        if e["low"] is None or e["high"] is None:
            continue
        span: tuple[float | None, float | None] = max(e["low"], 0.0), min(e["high"], 1.0)
        if name in shares and e["value"] in (0, 1):
            bound = 0.025 ** (1 / len(set(groups[shares[name][1]])))
            span = (bound, 1.0) if e["value"] else (0.0, 1 - bound)
        elif e["low"] == e["high"]:
            span = None, None
        mended[name] = Estimate(value=e["value"], low=span[0], high=span[1])
    return mended


def _interval(name: str, value: float, resampled: Values) -> tuple[float, float]:
    if name == CALIBRATION:
        # Resampling adds noise to every bin's gap, so the percentiles lie above the estimate.
        reach = float(np.nanquantile(np.abs(resampled - value), 0.95))
        return value - reach, value + reach
    low, high = np.nanquantile(resampled, [0.025, 0.975]).tolist()
    return min(low, value), max(high, value)
