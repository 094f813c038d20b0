"""Arrays of any sensible shape and type as uint8 RGB."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from trt_skin.decode.picture import Pixels, Raster, check_size
from trt_skin.errors import ImageError

_CHANNELS = (1, 2, 3, 4)  # grey, grey with alpha, RGB, RGBA


def from_array(array: NDArray[Any], bgr: bool = False) -> Raster:
    array = _channels_last(array)
    height, width, _ = array.shape
    check_size(width, height)
    white = 65535
    if (array.dtype.kind, array.dtype.itemsize) == ("u", 2):
        white = white_level(int(array[..., : 3 if array.shape[2] > 2 else 1].max()))
    pixels = eight_bits(array, white)
    # Screen grabbers and frame buffers leave the fourth channel at zero.
    pixels = as_rgb(pixels, use_alpha=pixels.shape[2] in (2, 4) and bool(pixels[..., -1].any()))
    return Raster(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB) if bgr else pixels, width, height)


def white_level(brightest: int, declared: int | None = None) -> int:
    """Which 16-bit value is white. Cameras store 10, 12 or 14 bits in 16 without scaling them."""
    if declared and declared & (declared + 1) == 0 and brightest <= declared < 65535:
        return declared
    if 0 < brightest < 1 << 14:
        raise ImageError(
            f"the 16-bit pixels reach only {brightest} of 65535, and nothing says whether they "
            "have 10, 12 or 14 bits: expected the full range, so export the image with 8 bits"
        )
    return 65535


def as_rgb(pixels: Pixels, use_alpha: bool = True) -> Pixels:
    """From [height, width, channels]. What is transparent looks as it does on a white page."""
    pixels = np.ascontiguousarray(pixels)
    if pixels.shape[2] == 2:
        pixels = np.ascontiguousarray(pixels[..., [0, 0, 0, 1]])
    if pixels.shape[2] == 1:
        return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    if pixels.shape[2] == 3:
        return pixels
    colour, alpha = cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB), cv2.extractChannel(pixels, 3)
    if not use_alpha or alpha.min() == 255:
        return colour
    return 255 - cv2.multiply(255 - colour, cv2.cvtColor(alpha, cv2.COLOR_GRAY2RGB), scale=1 / 255)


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


def eight_bits(array: NDArray[Any], white: int = 65535) -> Pixels:
    kind, size = array.dtype.kind, array.dtype.itemsize
    if (kind, size) == ("u", 1):
        return array
    if (kind, size) == ("u", 2):
        native = np.ascontiguousarray(array, np.uint16)
        return cv2.convertScaleAbs(native, alpha=255 / white).reshape(array.shape)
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
