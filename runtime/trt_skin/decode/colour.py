"""Conversions to sRGB, from ICC profiles and from the ways to name a colour space without one.

Each function returns None where there is nothing to convert.
"""

import io
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from trt_skin.decode.picture import Conversion, Pixels
from trt_skin.errors import ImageError

Primaries = tuple[float, ...]  # x and y of white, red, green and blue
Curve = float | str | tuple[float, ...]  # a gamma, a name that `_linear` knows, or a table of light

_D65, _D50, _C = (0.3127, 0.329), (0.3457, 0.3585), (0.31, 0.316)
SRGB = (*_D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_P3 = (0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
# By their numbers in ITU-T H.273, which nclx, cICP and videos use. Those of standard-definition
# television are within a few levels of sRGB, and encoders state them along with the matrix.
_PRIMARIES = {
    **dict.fromkeys((0, 1, 2, 3, 5, 6, 7), SRGB),
    4: (*_C, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),
    8: (*_C, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),
    9: (*_D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, *_P3),
    12: (*_D65, *_P3),
    22: (*_D65, 0.63, 0.34, 0.295, 0.605, 0.155, 0.077),
}
# Television's curves describe a camera. Screens show those values as they show sRGB's.
_CURVES: dict[int, Curve] = {
    **dict.fromkeys((0, 1, 2, 3, 6, 7, 11, 12, 13, 14, 15), "sRGB"),
    **{4: 2.2, 5: 2.8, 8: 1.0, 16: "PQ", 18: "HLG"},
}
_NAMED: dict[str, tuple[Primaries, Curve]] = {
    "ADOBERGB": ((*_D65, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06), 563 / 256),
    "ROMMRGB": ((*_D50, 0.7347, 0.2653, 0.1596, 0.8404, 0.0366, 0.0001), 1.8),
    "DISPLAYP3": (_PRIMARIES[12], "sRGB"),
}
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
_HDR = ("PQ", "HLG")
_PAPER_WHITE = 203  # cd/m², where ITU-R BT.2408 puts white in HDR
_KNEE = 0.85  # of white; brighter HDR light is compressed
_SPACES = {"RGB": "RGB ", "L": "GRAY", "CMYK": "CMYK"}
_PIXELS_AT_ONCE = 1 << 18


def from_codes(primaries: int, transfer: int, *, tone_map: bool = False) -> Conversion | None:
    """HDR is refused unless `tone_map`: a photograph can be exported as its camera meant it."""
    if primaries not in _PRIMARIES or transfer not in _CURVES:
        raise ImageError(
            f"the colour space is not supported (primaries {primaries} and transfer {transfer} "
            "of ITU-T H.273): export it as sRGB"
        )
    curve = _CURVES[transfer]
    if curve in _HDR and not tone_map:
        raise ImageError(f"the image is HDR ({curve}): export it as an sRGB JPEG or PNG")
    return from_primaries(_PRIMARIES[primaries], curve)


def from_name(name: str) -> Conversion | None:
    """The names are those of DICOM's Color Space."""
    name = re.sub(r"\W|_", "", name).upper()
    if name in ("", "SRGB"):
        return None
    if name not in _NAMED:
        raise ImageError("the colour space is not supported: export the image as sRGB")
    return from_primaries(*_NAMED[name])


@lru_cache(maxsize=16)
def from_primaries(primaries: Primaries | None, curve: Curve | None) -> Conversion | None:
    """What is missing or impossible is taken to be sRGB's."""
    matrix = np.eye(3)
    if primaries and len(primaries) == 8 and all(-1 < value < 2 for value in primaries):
        with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
            matrix = np.linalg.solve(_to_cones(SRGB), _to_cones(primaries))
    if not curve or (isinstance(curve, float) and not 0.1 < curve < 10):
        curve = "sRGB"
    if not np.isfinite(matrix).all() or np.abs(matrix - np.eye(3)).max() < 0.005:
        # With sRGB's primaries, a gamma of 2.2 is how many programs spell sRGB itself.
        if curve == "sRGB" or (isinstance(curve, float) and 2.15 < curve < 2.25):
            return None
        matrix = np.eye(3)
    return _Matrix(matrix.astype(np.float32), curve)


def from_narrow_range(then: Conversion | None) -> Conversion:
    """Television's range has black at 16 and white at 235."""
    table = np.rint((np.arange(256) - 16) * 255 / 219).clip(0, 255).astype(np.uint8)
    return lambda pixels: then(table[pixels]) if then else table[pixels]


def from_profile(profile: bytes) -> Conversion | None:
    """Like a browser, ignore a profile that is damaged or does not fit."""
    mode = _mode_of(profile)
    return partial(_apply_profile, profile, mode) if mode else None


def cmyk_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    transform = _transform(profile, "CMYK") if profile else None
    return image.convert("RGB") if transform is None else transform.apply(image)


@dataclass(frozen=True, eq=False)
class _Matrix:
    matrix: NDArray[np.float32]  # from linear RGB to linear sRGB
    curve: Curve

    def __call__(self, pixels: Pixels) -> Pixels:
        converted = np.empty(pixels.shape, np.uint8)
        rows = max(1, _PIXELS_AT_ONCE // pixels.shape[1])
        for top in range(0, len(pixels), rows):
            converted[top : top + rows] = self._convert(pixels[top : top + rows])
        return converted

    def _convert(self, pixels: Pixels) -> Pixels:
        light: NDArray[Any] = _linear(self.curve, np.iinfo(pixels.dtype).max).take(pixels)
        light = cv2.transform(light, self.matrix)
        if self.curve in _HDR:  # all three channels alike, which keeps the hue
            peak = np.maximum(np.maximum(light[..., :1], light[..., 1:2]), light[..., 2:])
            over = np.maximum(peak - _KNEE, 0)
            kept = _KNEE + (1 - _KNEE) * np.tanh(over / (1 - _KNEE))
            light = light * (kept / (_KNEE + over))
        return _encoded().take((light.clip(0, 1) * 65535 + 0.5).astype(np.uint16))


@lru_cache(maxsize=16)
def _linear(curve: Curve, white: int) -> NDArray[np.float32]:
    """The light that each stored value stands for."""
    value = np.arange(white + 1) / white
    if curve == "sRGB":
        light = np.where(value <= 0.04045, value / 12.92, ((value + 0.055) / 1.055) ** 2.4)
    elif curve == "PQ":
        root = value ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        light = ratio ** (1 / 0.1593017578125) * 10_000 / _PAPER_WHITE
    elif curve == "HLG":
        upper = (np.exp((value - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(value <= 0.5, value**2 / 3, upper)
        # On a screen of 1,000 cd/m², with the system's gamma for each channel alike.
        light = light**1.2 * 1000 / _PAPER_WHITE
    elif isinstance(curve, tuple):
        light = np.interp(value, np.linspace(0, 1, len(curve)), curve)
    else:
        light = value ** float(curve)
    return light.astype(np.float32)


@cache
def _encoded() -> Pixels:
    """sRGB's value for each of 65,536 steps of light."""
    edges = _linear("sRGB", 510)[1::2]  # the light halfway between neighbouring values
    return np.searchsorted(edges, np.arange(65536) / 65535).astype(np.uint8)


def _to_cones(primaries: Primaries) -> NDArray[Any]:
    """From linear RGB to cone responses in which white is (1, 1, 1): Bradford's adaptation."""
    x, y = np.reshape(primaries, (4, 2)).T
    cones = _BRADFORD @ np.array([x, y, 1 - x - y])
    white, colours = cones[:, 0], cones[:, 1:]
    return np.asarray(colours * np.linalg.solve(colours, white) / white[:, None])


@lru_cache(maxsize=16)
def _mode_of(profile: bytes) -> str | None:
    if hdr := re.search(rb"cicp\0{4}(.)([\x10\x12])\0", profile, re.DOTALL):
        from_codes(hdr[1][0], hdr[2][0])  # refuses it
    return next((mode for mode in ("RGB", "L") if _transform(profile, mode) is not None), None)


def _apply_profile(profile: bytes, mode: str, pixels: Pixels) -> Pixels:
    transform = _transform(profile, mode)
    assert transform is not None
    return np.asarray(transform.apply(Image.fromarray(pixels if mode == "RGB" else pixels[..., 0])))


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where there is nothing to do, as for the many spellings of sRGB itself."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if source.profile.xcolor_space != _SPACES[mode]:
            return None
        # LittleCMS's one-pixel cache is the only part of a transform that threads cannot share.
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError):
        return None
    return None if mode == "RGB" and _changes_nothing(transform) else transform


def _changes_nothing(transform: ImageCms.ImageCmsTransform) -> bool:
    colours = (np.indices((6, 6, 6)).reshape(3, 1, -1).T * 51).astype(np.uint8)
    converted = np.asarray(transform.apply(Image.fromarray(colours)), dtype=int)
    return bool(np.abs(converted - colours).max() <= 1)
