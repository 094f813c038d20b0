"""What every decoder returns, and the limits that they share."""

import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from trt_skin.errors import ImageError

MAX_PIXELS = 200_000_000
TOO_LARGE = f"the image is too large (over {MAX_PIXELS // 10**6} megapixels): shrink it first"

Pixels = NDArray[Any]  # uint8 RGB, [height, width, 3]
Spacing = tuple[float, float]  # a pixel's width and height in millimetres

# EXIF orientation: whether to transpose, and then which axes to flip, in OpenCV's code.
_TURNS = {
    2: (False, 1),
    3: (False, -1),
    4: (False, 0),
    5: (True, None),
    6: (True, 1),
    7: (True, -1),
    8: (True, 0),
}


@dataclass(frozen=True, slots=True)
class Picture:
    """Upright sRGB pixels, which may be fewer than the original's `width` × `height`."""

    pixels: Pixels
    width: int
    height: int
    spacing: Spacing | None = None


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ImageError(TOO_LARGE)
    if width * height == 0:
        raise ImageError(f"the image is empty ({width}×{height} pixels): check where it came from")


def upright_size(width: int, height: int, orientation: int) -> tuple[int, int]:
    return (height, width) if orientation in (5, 6, 7, 8) else (width, height)


def turn_upright(pixels: Pixels, orientation: int) -> Pixels:
    transpose, flip = _TURNS.get(orientation, (False, None))
    if transpose:
        pixels = cv2.transpose(pixels)
    return pixels if flip is None else cv2.flip(pixels, flip)


def halvings(ratio: float) -> int:
    """How often `shrink` halves an image that is `ratio` times too large."""
    return 0 if ratio < 1.5 else max(1, math.ceil(math.log2(ratio / 2.4)))


def shrink(pixels: Pixels, width: int, height: int) -> Pixels:
    """Resize by averaging, into a new array.

    This is within rounding of `INTER_AREA`, which is several times slower at ratios that are not
    whole: a bilinear step to a power of two times the size, and then exact halvings.
    """
    ratio = max(pixels.shape[1] / width, pixels.shape[0] / height)
    pixels = np.ascontiguousarray(pixels)
    for left in range(halvings(ratio), -1, -1):
        pixels = cv2.resize(pixels, (width << left, height << left), interpolation=cv2.INTER_LINEAR)
    return pixels
