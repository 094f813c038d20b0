"""JPEG, PNG, TIFF and the other photographic formats."""

import io
from functools import cache
from importlib import import_module
from typing import IO

import numpy as np
import simplejpeg
from PIL import Image

from trt_skin.decode.arrays import from_array
from trt_skin.decode.picture import (
    MAX_PIXELS,
    Picture,
    Pixels,
    check_size,
    shrink,
    turn_upright,
    upright_size,
)
from trt_skin.errors import needs_extra

_ORIENTATION = 0x0112
_PLUGINS = {
    "JPEG": "Jpeg",
    "PNG": "Png",
    "TIFF": "Tiff",
    "BMP": "Bmp",
    "WEBP": "WebP",
    "AVIF": "Avif",
    "GIF": "Gif",
    "JPEG2000": "Jpeg2K",
    "PPM": "Ppm",
}
# What libjpeg says when pixels are lost. Pillow would fill them with grey and carry on.
_LOST_PIXELS = ("premature end", "bad huffman", "bad arithmetic", "instead of rst")

# Pillow refuses twice this many pixels. Its default falls short of a 200-megapixel phone's photos.
if Image.MAX_IMAGE_PIXELS == 2**30 // 12:
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2


def open_photo(file: IO[bytes], kind: str) -> Image.Image:
    """Read the header alone. `Image.open` would hide why that fails."""
    _register(kind)
    image = Image.OPEN[kind][0](file, "")
    check_size(*image.size)
    return image


def from_file(file: IO[bytes], kind: str, size: int | None) -> Picture:
    image = open_photo(file, kind)
    if kind != "JPEG":
        return from_pillow(image, size)
    width, height = image.size
    scale = _jpeg_scale(width, height, size)
    cmyk = image.mode == "CMYK"
    pixels = _decode_jpeg(file, "CMYK" if cmyk else "RGB", -(-width // scale), -(-height // scale))
    if pixels is None or cmyk:  # CMYK was only checked: Pillow knows Adobe's inverted inks
        image.draft(None, (width // scale, height // scale))
        pixels = _pixels_of(image)
    return _finish(pixels, image, width, height, size)


def from_pillow(image: Image.Image, size: int | None) -> Picture:
    check_size(*image.size)
    pixels = _pixels_of(image)  # loading turns a TIFF upright, so its size is read afterwards
    return _finish(pixels, image, image.width, image.height, size)


def is_plain_jpeg(data: bytes) -> bool:
    """Whether a JPEG is whole, and needs no turning and no colour conversion."""
    image = open_photo(io.BytesIO(data), "JPEG")
    plain = image.mode == "RGB" and _orientation(image) == 1 and not image.info.get("icc_profile")
    return plain and data.endswith(b"\xff\xd9")


@cache
def _register(kind: str) -> None:
    if kind == "HEIF":
        with needs_extra("heic"):
            import pi_heif
        pi_heif.register_heif_opener()
    else:
        import_module(f"PIL.{_PLUGINS[kind]}ImagePlugin")


def _jpeg_scale(width: int, height: int, size: int | None) -> int:
    """How many times smaller the inverse DCT may make the image.

    It leaves twice the frame's size. With less, resampling blurs the frame enough to change labels.
    """
    if size is None:
        return 1
    return next((scale for scale in (8, 4, 2) if min(width, height) >= 2 * size * scale), 1)


def _decode_jpeg(file: IO[bytes], colours: str, width: int, height: int) -> Pixels | None:
    """None for a JPEG with a harmless oddity, which Pillow reads."""
    file.seek(0)
    try:
        return simplejpeg.decode_jpeg(file.read(), colours, min_width=width, min_height=height)
    except ValueError as error:
        if any(sign in str(error).lower() for sign in _LOST_PIXELS):
            raise
        return None


def _pixels_of(image: Image.Image) -> Pixels:
    image.load()
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from trt_skin.decode.profiles import to_srgb

        return np.asarray(to_srgb(image, profile).convert("RGB"))
    if image.mode == "I" and image.format == "PPM":  # Pillow has scaled it to 16 bits
        return from_array(np.asarray(image).astype(np.uint16)).pixels
    if not image.mode.startswith(("I", "F")):
        mode = "RGBA" if image.has_transparency_data else "RGB"
        image = image if image.mode == mode else image.convert(mode)
    return from_array(np.asarray(image)).pixels


def _finish(
    pixels: Pixels, image: Image.Image, width: int, height: int, size: int | None
) -> Picture:
    """Shrink first, so that colours and orientation are put right on few pixels."""
    if size is not None:
        pixels = shrink(pixels, size, size)
    if profile := image.info.get("icc_profile"):
        from trt_skin.decode.profiles import pixels_to_srgb

        pixels = pixels_to_srgb(pixels, profile)
    orientation = _orientation(image)
    return Picture(turn_upright(pixels, orientation), *upright_size(width, height, orientation))


def _orientation(image: Image.Image) -> int:
    if image.format == "JPEG" and not image.info.keys() & {"exif", "xmp"}:
        return 1
    try:
        return int(image.getexif().get(_ORIENTATION, 1))
    except (SyntaxError, TypeError, ValueError):  # viewers show such a file unturned
        return 1
