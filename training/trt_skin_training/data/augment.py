"""Random changes that mimic other cameras, lighting and framing."""

from functools import cache

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Image = NDArray[np.uint8]
WHOLE_FRAME = np.array([0.0, 0.0, 1.0, 1.0])


def random_view(rng: Generator, box: NDArray, zoom: float, frame: int, size: int) -> NDArray:
    """The affine map from a `size` view's pixels to the frame's: `box`, turned and jittered."""
    # Half the views turn by right angles, which keeps the corners that real images have.
    angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.5 else rng.integers(4) * np.pi / 2
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    mirror = np.diag([rng.choice([-1, 1]), 1])
    sides = (box[2:] - box[:2]) * frame * np.exp(rng.uniform(-0.15, 0.15, 2)) / zoom
    centre = (box[:2] + box[2:]) / 2 * frame - 0.5 + rng.uniform(-0.07, 0.07, 2) * sides
    linear = np.diag(sides / size) @ turn @ mirror
    return np.column_stack([linear, centre - linear @ np.full(2, (size - 1) / 2)])


def rotation(rng: Generator, size: int) -> NDArray:
    """The view of a whole frame, turned about its centre."""
    return cv2.getRotationMatrix2D(((size - 1) / 2,) * 2, rng.uniform(0, 360), 1)


def warp(image: NDArray, view: NDArray, size: int) -> NDArray:
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, view, (size, size), flags=flags, borderMode=cv2.BORDER_REFLECT)


def recolour(rng: Generator, image: NDArray, strength: float) -> NDArray:
    """Shift saturation, white balance, exposure and gamma."""
    saturation = np.exp(rng.uniform(-0.3, 0.3) * strength)
    mix = saturation * np.eye(3) + (1 - saturation) / 3
    gain = np.exp((rng.uniform(-0.12, 0.12, 3) + rng.uniform(-0.2, 0.15)) * strength)
    gamma = np.exp(rng.uniform(-0.3, 0.3) * strength)
    curves = 255 * (np.arange(256)[:, None] / 255) ** gamma * gain
    table = curves.round().clip(0, 255).astype(np.uint8)[None]
    return cv2.LUT(cv2.transform(image, mix.astype(np.float32)), table)


@cache
def _grid(size: int) -> NDArray[np.float32]:
    return np.linspace(-1, 1, size, dtype=np.float32)


def vignette(rng: Generator, image: NDArray) -> NDArray:
    """Darken the corners, as a dermatoscope's barrel does."""
    x, y = (_grid(len(image)) - rng.uniform(-0.06, 0.06) for _ in "xy")
    distance = np.sqrt(x**2 + (y[:, None] * rng.uniform(0.7, 1.0)) ** 2)
    shade = ((distance - rng.uniform(0.9, 1.2)) / rng.uniform(0.03, 0.4) + 0.3).clip(0, 1)
    light = 1 - shade * min(rng.uniform(0.5, 1.4), 0.98)
    return cv2.multiply(image, cv2.merge([light] * 3), dtype=cv2.CV_8U)


def erase(rng: Generator, image: NDArray) -> NDArray:
    """Cover a patch with the mean colour, in place."""
    height, width = (rng.uniform(0.15, 0.4, 2) * len(image)).astype(int)
    top, left = rng.integers(len(image) - height), rng.integers(len(image) - width)
    image[top : top + height, left : left + width] = cv2.mean(image)[:3]
    return image


def noisy(rng: Generator, image: NDArray) -> NDArray:
    return rng.normal(image, rng.uniform(0, 8)).round().clip(0, 255).astype(np.uint8)


def blank(rng: Generator, size: int) -> NDArray:
    """One colour under faint or heavy noise: a frame with no lesion."""
    spread = 80 * rng.random() ** 3
    return rng.normal(rng.uniform(0, 255, 3), spread, (size, size, 3)).clip(0, 255).astype(np.uint8)


def degrade(rng: Generator, image: NDArray) -> NDArray:
    """Sometimes blur or sharpen, and sometimes save as a JPEG."""
    if rng.random() < 0.3:
        amount = rng.uniform(-0.7, 1.0)
        image = cv2.addWeighted(cv2.GaussianBlur(image, (3, 3), 0), amount, image, 1 - amount, 0)
    return resaved(rng, image) if rng.random() < 0.2 else image


def coarsened(rng: Generator, image: NDArray) -> NDArray:
    """Lose detail as a small copy or a heavily compressed video does.

    Lossy WebP is a video codec's key frame: it smooths texture away, where JPEG leaves blocks.
    """
    side = round(len(image) * rng.uniform(0.55, 1.0))
    small = cv2.resize(image, (side, side))
    if rng.random() < 0.7:
        small = _through(".webp", small, cv2.IMWRITE_WEBP_QUALITY, int(rng.integers(10, 91)))
    else:
        small = resaved(rng, small, least_quality=20)
    return cv2.resize(small, image.shape[1::-1])


def resaved(rng: Generator, image: NDArray, least_quality: int = 70) -> NDArray:
    return _through(".jpg", image, cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(least_quality, 98)))


def _through(suffix: str, image: NDArray, *setting: int) -> NDArray:
    saved = cv2.imencode(suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR), setting)[1]
    return np.asarray(cv2.imdecode(saved, cv2.IMREAD_COLOR_RGB))
