"""Figures with 95% intervals by lesion, as a table's cells."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from trt_skin.backends.base import Floats, Frame
from trt_skin.masks.runs import full_mask
from trt_skin_training.data.frames import frame_of, true_mask
from trt_skin_training.data.samples import Sample
from trt_skin_training.evaluation.bootstrap import estimate
from trt_skin_training.evaluation.figures import mean
from trt_skin_training.evaluation.overlap import pixel_counts


def mask_counts(samples: Sequence[Sample], size: int, logits: Callable[[Frame], Floats]) -> NDArray:
    """`pixel_counts` for each image, at the true mask's own size."""
    counts = []
    for sample in samples:
        decoded = frame_of(sample, size)
        true = true_mask(sample, decoded.width, decoded.height)
        found = full_mask(logits(decoded.frame), decoded.width, decoded.height)
        counts.append(pixel_counts(found, true))
    return np.array(counts)


def with_interval(values: NDArray, groups: Sequence[str] | NDArray, sign: str = "") -> str:
    """The mean of a value for each image, in percent."""
    found = estimate(lambda weights: {"": mean(weights, values)}, np.array(groups))[""]
    text = percent(found["value"], sign)
    if found["low"] is None or found["high"] is None:
        return text
    return f"{text} ({percent(found['low'], sign)} to {percent(found['high'], sign)})"


def percent(share: float, sign: str = "") -> str:
    return f"{100 * share:{sign}.1f}"
