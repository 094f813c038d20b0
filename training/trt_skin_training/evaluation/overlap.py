"""How well a mask overlaps the true one."""

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
ISIC_THRESHOLD = 0.65  # the 2018 challenge scores a lower IoU as 0


def pixel_counts(found: Mask, true: Mask) -> NDArray[np.float64]:
    """True positives, false positives, false negatives and true negatives."""
    both, ours, theirs = (np.count_nonzero(mask) for mask in (found & true, found, true))
    return np.array([both, ours - both, theirs - both, found.size - ours - theirs + both], float)


def overlap(counts: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
    """The figures for `counts`, [..., 4]. Where there is nothing to find, each is 1."""
    tp, fp, fn, tn = np.moveaxis(counts, -1, 0)

    def ratio(top: NDArray, bottom: NDArray) -> NDArray[np.float64]:
        return np.where(bottom > 0, top / np.maximum(bottom, 1), 1.0)

    jaccard = ratio(tp, tp + fp + fn)
    return {
        "iou": jaccard,
        "dice": ratio(2 * tp, 2 * tp + fp + fn),
        "accuracy": ratio(tp + tn, tp + fp + fn + tn),
        "sensitivity": ratio(tp, tp + fn),
        "specificity": ratio(tn, tn + fp),
        "thresholded_jaccard": jaccard * (jaccard >= ISIC_THRESHOLD),
    }


def iou(found: Mask, true: Mask) -> float:
    return float(overlap(pixel_counts(found, true))["iou"])
