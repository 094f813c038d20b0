"""What every decoder returns, and the limits that they share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from trt_skin.errors import ImageError

MAX_PIXELS = 200_000_000
FEW_PIXELS = 1 << 22  # a picture of up to so many is handled whole, and may be kept
TOO_LARGE = f"the image is too large (over {MAX_PIXELS // 10**6} megapixels): shrink it first"

Pixels = NDArray[Any]  # uint8 RGB, [height, width, 3]
Spacing = tuple[float, float]  # a pixel's width and height in millimetres
Conversion = Callable[[Pixels], Pixels]  # from a file's colours to sRGB, into a new array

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
    pixel_aspect: float = 1.0  # a pixel's width over its height


@dataclass(frozen=True, slots=True)
class Fit:
    """The size at which a picture is wanted, which lets a decoder save time and memory."""

    side: int | None = None  # None for the full size
    square: bool = False  # squashed to `side` × `side`, or else with no side longer than that

    def size(self, width: int, height: int) -> tuple[int, int]:
        if self.side is None:
            return width, height
        if self.square:
            return self.side, self.side
        scale = min(1.0, self.side / max(width, height))
        return max(1, round(width * scale)), max(1, round(height * scale))


FULL_SIZE = Fit()


@dataclass(frozen=True, slots=True)
class Raster:
    """Pixels as their file stores them, and what makes an upright sRGB picture of them."""

    pixels: Pixels
    width: int  # of the original as it is shown, before it is turned
    height: int
    to_srgb: Conversion | None = None
    orientation: int = 1  # in EXIF's code
    spacing: Spacing | None = None
    pixel_aspect: float = 1.0

    def picture(self, fit: Fit = FULL_SIZE) -> Picture:
        """Shrink first, so that colours and orientation are put right on few pixels."""
        pixels = self._resized(fit)
        if self.to_srgb:
            pixels = self.to_srgb(pixels)
        transpose, flip = _TURNS.get(self.orientation, (False, None))
        size = (self.height, self.width) if transpose else (self.width, self.height)
        if transpose:
            pixels = cv2.transpose(pixels)
        pixels = pixels if flip is None else cv2.flip(pixels, flip)
        return Picture(pixels, *size, self.spacing, self.pixel_aspect)

    def lightened(self, fit: Fit) -> "Raster":
        """Without the pixels that `fit` has no use for, if they are many."""
        if self.pixels.size <= 3 * FEW_PIXELS:
            return self
        return replace(self, pixels=self._resized(fit))

    def _resized(self, fit: Fit) -> Pixels:
        size = fit.size(self.width, self.height)
        return self.pixels if self.pixels.shape[1::-1] == size else shrink(self.pixels, *size)


class Undecoded(ABC):
    """A picture inside a file that has several, which is decoded by the thread that reads it."""

    __slots__ = ()

    @abstractmethod
    def raster(self, fit: Fit) -> Raster: ...


def plausible_aspect(stated: float) -> float:
    """No camera's pixels are further from square than this, so the tag is taken to be wrong."""
    return stated if 1 / 4 <= stated <= 4 else 1.0


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ImageError(TOO_LARGE)
    if min(width, height) <= 0:
        raise ImageError(f"the image is empty ({width}×{height} pixels): check where it came from")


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
    steps = halvings(ratio)
    if width * height << 2 * steps > max(4 * FEW_PIXELS, pixels.size // 3):
        return _shrink_strip(pixels, width, height)
    for left in range(steps, -1, -1):
        pixels = cv2.resize(pixels, (width << left, height << left), interpolation=cv2.INTER_LINEAR)
    return pixels


def _shrink_strip(pixels: Pixels, width: int, height: int) -> Pixels:
    """The long side first. Halving both would first blow the short side up to gigabytes."""
    rows, columns = pixels.shape[:2]
    halfway = (width, rows) if columns / width > rows / height else (columns, height)
    pixels = cv2.resize(pixels, halfway, interpolation=cv2.INTER_AREA)
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
