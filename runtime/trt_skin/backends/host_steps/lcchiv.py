"""Khan et al.'s contrast enhancement, equations 1 to 8. `docs/methods.md` gives the reading."""

import cv2
import numpy as np
from numpy.typing import NDArray

from trt_skin.backends.host_steps import Frame

Curve = NDArray[np.float64]  # what each of the 256 grey levels becomes

FULL_VARIANCE = 256.0  # a frame with less is changed in proportion, so a blank one stays blank
GAINS = (5, 4, 3, 2, 1)
MOST_CLIPPED = 0.02  # of the pixels on one side of the threshold

_LEVELS = np.arange(256.0)


def enhance(frame: Frame) -> Frame:
    """Pull the lesion's grey levels and the skin's apart. Each pixel keeps its hue."""
    grey = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
    share = np.bincount(np.asarray(grey, np.uint8).ravel(), minlength=256) / grey.size
    threshold = cv2.threshold(grey, 0, 255, cv2.THRESH_OTSU)[0]
    lesion = threshold >= _LEVELS
    variance = share @ _LEVELS**2 - (share @ _LEVELS) ** 2

    equalised = threshold * share.cumsum() / max(share[lesion].sum(), 1 / grey.size)
    curve = np.where(lesion, (_LEVELS + equalised) / 2, _LEVELS)
    for side in (lesion, ~lesion):
        curve[side] = _stretched(curve[side], share[side], threshold)
    curve = _LEVELS + min(1.0, variance / FULL_VARIANCE) * (curve - _LEVELS)

    gains = ((curve + 1) / (_LEVELS + 1)).astype(np.float32)[grey]
    return np.asarray(cv2.multiply(frame, cv2.merge([gains] * 3), dtype=cv2.CV_8U))


def _stretched(levels: Curve, share: Curve, threshold: float) -> Curve:
    """Move `levels` away from the threshold, by the largest gain that clips few pixels."""
    for gain in GAINS:
        moved = threshold + gain * (levels - threshold)
        if share @ ((moved < 0) | (moved > 255)) <= MOST_CLIPPED * share.sum():
            break
    return moved.clip(0, 255)
