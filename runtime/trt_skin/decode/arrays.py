"""Arrays of any sensible shape and type as uint8 RGB."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from trt_skin.decode.picture import Picture, Pixels, check_size
from trt_skin.errors import ImageError

_CHANNELS = (1, 2, 3, 4)  # grey, grey with alpha, RGB, RGBA


def from_array(array: NDArray[Any], bgr: bool = False) -> Picture:
    array = _channels_last(array)
    height, width, channels = array.shape
    check_size(width, height)
    pixels = np.ascontiguousarray(_eight_bits(array))
    if channels in (2, 4):
        pixels = _over_white(pixels)
    if channels < 3:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    elif bgr:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
    return Picture(pixels, width, height)


def _channels_last(array: NDArray[Any]) -> NDArray[Any]:
    shape = array.shape
    if array.ndim == 4 and shape[0] == 1:
        array = array[0]
    if array.ndim == 2:
        return array[..., None]
    if array.ndim == 3 and array.shape[2] in _CHANNELS:
        return array
    if array.ndim == 3 and array.shape[0] in (1, 3):
        return array.transpose(1, 2, 0)
    raise ImageError(
        f"an array of shape {shape} is not one image: expected (height, width, 3), "
        "(height, width, 4), (3, height, width) or (height, width); give a batch to stream()"
    )


def _eight_bits(array: NDArray[Any]) -> Pixels:
    kind, size = array.dtype.kind, array.dtype.itemsize
    if (kind, size) == ("u", 1):
        return array
    if (kind, size) == ("u", 2):
        native = np.ascontiguousarray(array, np.uint16)
        return cv2.convertScaleAbs(native, alpha=1 / 257).reshape(array.shape)
    found = f"dtype {array.dtype}"
    if kind in "iuf":
        low, high = array.min(), array.max()
        if kind == "f" and low > -1e-3 and high < 1 + 1e-3:
            return np.rint(array * np.float32(255)).astype(np.uint8)
        if low >= 0 and high <= 255 and (kind != "f" or np.array_equal(array, np.rint(array))):
            return array.astype(np.uint8)
        found += f" with values from {low:g} to {high:g}"
    raise ImageError(
        f"pixels of {found} have no clear scale: expected uint8, uint16, "
        "floats from 0 to 1, or whole numbers from 0 to 255"
    )


def _over_white(pixels: Pixels) -> Pixels:
    """Drop the alpha channel, so that what is transparent looks as it does on a page."""
    colour, alpha = np.ascontiguousarray(pixels[..., :-1]), pixels[..., -1:]
    # Screen grabbers and frame buffers leave the fourth channel at zero.
    if alpha.min() == 255 or alpha.max() == 0:
        return colour
    ink = cv2.multiply(255 - colour, np.repeat(alpha, colour.shape[2], axis=2), scale=1 / 255)
    return 255 - ink
