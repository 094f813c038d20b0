"""How well a mask overlaps the true one."""

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]


def iou(found: Mask, true: Mask) -> float:
    """Intersection over union. Two empty masks agree."""
    union = np.count_nonzero(found | true)
    return float(np.count_nonzero(found & true) / union) if union else 1.0
