"""Synthetic pictures that resemble dermoscopy, for a first run and for tests. No patient's skin."""

import cv2
import numpy as np
from numpy.typing import NDArray

Field = NDArray[np.float32]  # a value for each pixel

_DETAIL = 1024  # larger pictures are drawn at this size and enlarged
_SKINS = [(226, 178, 168), (214, 160, 150), (232, 190, 186), (206, 164, 140), (222, 170, 176)]
_PIGMENTS = [(0.62, 0.44, 0.33), (0.50, 0.36, 0.30), (0.72, 0.54, 0.42), (0.44, 0.35, 0.36)]


def draw(seed: int, width: int, height: int) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """An RGB picture of one lesion and its true mask. The same seed gives the same picture."""
    random = np.random.default_rng(seed)
    scale = min(1.0, _DETAIL / max(width, height))
    shape = (max(1, round(height * scale)), max(1, round(width * scale)))
    depth = _lesion_depth(random, shape)
    picture = _skin(random, shape) * _pigment(random, depth)
    picture *= _hairs(random, shape)[..., None]
    cv2.GaussianBlur(picture, (0, 0), max(shape) / 900, dst=picture)
    picture += 1.6 * random.standard_normal(picture.shape, np.float32)
    pixels = cv2.resize(picture.clip(0, 255).astype(np.uint8), (width, height))
    return np.asarray(pixels, np.uint8), cv2.resize(depth, (width, height)) > 0


def _noise(random: np.random.Generator, shape: tuple[int, ...], cells: float) -> Field:
    """Smooth noise of about unit spread, with `cells` bumps along the longer side."""
    grid = [max(2, round(cells * side / max(shape))) for side in shape]
    coarse = random.standard_normal(grid, np.float32)
    return np.asarray(cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC), np.float32)


def _lesion_depth(random: np.random.Generator, shape: tuple[int, int]) -> Field:
    """1 at the lesion's centre, 0 on its border, negative outside."""
    y, x = np.indices(shape, np.float32)
    centre = random.uniform(0.42, 0.58, 2) * shape
    offset = (x - centre[1] + 1j * (y - centre[0])) * np.exp(1j * random.uniform(0, np.pi))
    radius = random.uniform(0.2, 0.32) * min(shape)
    distance = np.hypot(offset.real / random.uniform(1.0, 1.35), offset.imag) / radius
    ragged = 0.08 * _noise(random, shape, 7) + 0.035 * _noise(random, shape, 24)
    return (1 - distance + ragged).astype(np.float32)


def _skin(random: np.random.Generator, shape: tuple[int, int]) -> Field:
    tone = np.array(_SKINS[random.integers(len(_SKINS))], np.float32)
    y, x = np.indices(shape, np.float32)
    light = 1 - 0.25 * ((x / shape[1] - 0.5) ** 2 + (y / shape[0] - 0.5) ** 2)
    light += 0.008 * _noise(random, shape, 40) + 0.008 * _noise(random, shape, 180)
    flush = 0.015 * _noise(random, shape, 9) + 0.008 * _noise(random, shape, 60)
    return tone * np.stack([light, light - flush, light - flush], axis=2)


def _pigment(random: np.random.Generator, depth: Field) -> Field:
    """The share of each colour that the lesion lets through."""
    shape = depth.shape
    cover = 1 / (1 + np.exp(np.clip(-depth * random.uniform(14, 24), -30, 30)))
    network = np.exp(-4 * _noise(random, shape, random.uniform(80, 120)) ** 2)
    blotches = 0.16 * _noise(random, shape, 10) + 0.09 * _noise(random, shape, 34)
    dots = np.clip(_noise(random, shape, 70) - 1.6, 0, 1)
    density = cover * (0.55 + 0.9 * depth.clip(0, 0.7) + 0.3 * network + blotches + dots)
    colour = np.array(_PIGMENTS[random.integers(len(_PIGMENTS))], np.float32)
    return np.exp(np.log(colour) * density.clip(0)[..., None])


def _hairs(random: np.random.Generator, shape: tuple[int, int]) -> Field:
    strands = np.zeros(shape, np.uint8)
    along = np.linspace(0, 1, 40)[:, None]
    for _ in range(random.integers(0, 7)):
        root, bend, tip = random.uniform(-0.1, 1.1, (3, 2)) * shape[::-1]
        curve = (1 - along) ** 2 * root + 2 * along * (1 - along) * bend + along**2 * tip
        shade = float(random.uniform(70, 170) * min(1, max(shape) / 600))
        cv2.polylines(strands, [(curve * 16).astype(np.int32)], False, shade, 1, cv2.LINE_AA, 4)
    return (1 - strands / 255).astype(np.float32)
