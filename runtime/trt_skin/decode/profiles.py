"""Embedded ICC profiles."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from trt_skin.decode.picture import Pixels

_SPACES = {"RGB": "RGB ", "L": "GRAY", "CMYK": "CMYK"}


def to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Convert an RGB, grey or CMYK image. Like a browser, ignore a profile that does not fit."""
    transform = _transform(profile, image.mode)
    return image if transform is None else transform.apply(image)


def pixels_to_srgb(pixels: Pixels, profile: bytes) -> Pixels:
    if _transform(profile, "RGB") is not None:
        return np.asarray(to_srgb(Image.fromarray(pixels), profile))
    if _transform(profile, "L") is not None:
        return np.asarray(to_srgb(Image.fromarray(pixels[..., 0]), profile))
    return pixels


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
