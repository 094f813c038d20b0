"""Khan et al.'s class balancing: more copies of the rarer classes, by flips and transposition."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from trt_skin_training.data.samples import Sample

VIEWS = 6  # the image, its two flips, and the transpose of each


def flipped(image: NDArray, view: int) -> NDArray:
    image = (image, image[:, ::-1], image[::-1])[view % 3]
    return np.ascontiguousarray(image.swapaxes(0, 1) if view >= 3 else image)


def balance_by_flips(samples: Sequence[Sample]) -> list[Sample]:
    """Add views until each class is as large as the largest, or has all six.

    Give it one split: a copy on the other side of a split would leak. Copies keep their group.
    """
    counts = Counter(sample.label for sample in samples if sample.label)
    largest, balanced = max(counts.values()), list(samples)
    for view in range(1, VIEWS):
        for sample in samples:
            if sample.label and counts[sample.label] < largest:
                counts[sample.label] += 1
                balanced.append(replace(sample, view=view))
    return balanced
