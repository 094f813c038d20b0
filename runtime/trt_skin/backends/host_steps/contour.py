"""From a saliency map to a mask: superpixels, the mean threshold, filling and an active contour."""

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from skimage.segmentation import morphological_chan_vese, slic

from trt_skin.backends.host_steps import Frame
from trt_skin.errors import BackendError

Mask = NDArray[np.bool_]

SUPERPIXELS, COMPACTNESS = 200, 0.2
CONTOUR_STEPS = 3  # each moves the border by at most one pixel of the map


def outline(saliency: NDArray[np.float32], frame: Frame) -> NDArray[np.uint8]:
    """The lesion at the frame's size, in 0 to 255, with an edge soft enough to enlarge."""
    if not np.isfinite(saliency).all():
        raise BackendError("the saliency map is not a number: try --precision fp32")
    mask = contour(filled(salient(saliency)), frame)
    soft = cv2.GaussianBlur(mask.astype(np.uint8) * 255, (0, 0), 1.5)
    return np.asarray(cv2.resize(soft, frame.shape[:2]), np.uint8)


def salient(saliency: NDArray[np.float32]) -> Mask:
    """The superpixels whose mean is above the whole map's: equations 14 and 15."""
    labels = slic(saliency, SUPERPIXELS, COMPACTNESS, 5, channel_axis=None, start_label=0)
    means = np.bincount(labels.ravel(), saliency.ravel()) / np.bincount(labels.ravel())
    return (means > saliency.mean(dtype=np.float64))[labels]


def filled(mask: Mask) -> Mask:
    """One region, without holes: the one with most pixels near the centre, away from a vignette."""
    regions, count = ndimage.label(mask)
    if not count:
        return mask
    bell = np.hanning(len(mask)) ** 2
    weights = ndimage.sum_labels(np.outer(bell, bell), regions, range(1, count + 1))
    return ndimage.binary_fill_holes(regions == weights.argmax() + 1)


def contour(mask: Mask, frame: Frame) -> Mask:
    """Chan and Vese's contour on the frame's grey levels, starting from `mask`."""
    grey = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY).astype(np.float32)
    smooth = cv2.GaussianBlur(cv2.resize(grey, mask.shape, interpolation=cv2.INTER_AREA), (0, 0), 1)
    # scikit-image's smoothing alternates two operators through a global, so with it one image's
    # mask would depend on the other threads'. The blur above stands in for it.
    return filled(morphological_chan_vese(smooth, CONTOUR_STEPS, mask, smoothing=0) > 0)
