"""PNG, TIFF and the other formats that Pillow decodes."""

import math
import sys
from collections.abc import Callable
from contextlib import closing
from functools import cache, partial
from importlib import import_module
from typing import IO, Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

from trt_skin.decode import boxes, budget, colour, containers, metadata, png
from trt_skin.decode.arrays import as_rgb, eight_bits, white_level
from trt_skin.decode.metadata import Info
from trt_skin.decode.picture import (
    FEW_PIXELS,
    MAX_PIXELS,
    Conversion,
    Fit,
    Pixels,
    Raster,
    check_size,
)
from trt_skin.errors import ImageError, needs_extra

# For each format: Pillow's plug-in, and the most bytes that it takes for a pixel while it decodes.
_FORMATS = {
    "PNG": ("Png", 4),
    "TIFF": ("Tiff", 8),
    "BMP": ("Bmp", 4),
    "WEBP": ("WebP", 16),
    "AVIF": ("Avif", 16),
    "HEIF": ("", 16),
    "GIF": ("Gif", 4),
    "JPEG2000": ("Jpeg2K", 28),
    "PPM": ("Ppm", 4),
}
_HEADER_READERS = {
    "PNG": png.read_header,
    "AVIF": boxes.read_heif,
    "HEIF": boxes.read_heif,
    "JPEG2000": containers.read_jp2,
    "BMP": containers.read_bmp,
    "GIF": containers.read_gif,
}
_ROW_BYTES = 8  # Pillow's pointer to each row
_BAND_PIXELS = 1 << 20
_LARGEST_TEXT = 16 << 20

Rows = Callable[[int, int], NDArray[Any]]  # from a first row and an end to [rows, width, channels]

# Pillow refuses twice this many pixels. Its default falls short of a 200-megapixel phone's photos.
if Image.MAX_IMAGE_PIXELS == 2**30 // 12:
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
# glibc keeps freed blocks of up to 32 MiB for the thread that had them, outside any budget.
if Image.core.get_block_size() == 16 << 20:
    Image.core.set_block_size(64 << 20)


def from_file(file: IO[bytes], kind: str, fit: Fit) -> Raster:
    image, info = _open(file, kind)
    width, height = image.size
    deep = _has_deep_colour(image)
    with budget.reserve(_memory_for(image, kind, fit)), closing(image):
        if kind == "PPM" and image.tile[0].codec_name == "ppm":
            return _from_deep_ppm(file, image, fit)
        if kind == "TIFF":
            from trt_skin.decode.tiff import check_strips

            info = {**check_strips(file, image.tag_v2), **info}
        containers.check_holes(file, kind, width * height)
        tags = _exif(image) if kind == "TIFF" else None  # loading turns a TIFF, and drops its file
        to_srgb = metadata.conversion_of({**image.info, **info}, tags) if tags else None
        image.load()
        if kind == "PNG" and not _rows(image, image.height - 1, image.height, raw=True).any():
            png.check_rows(file)
        rows = partial(_rows, image)
        # Pillow keeps the upper 8 of 16 bits, which is too few if the picture does not fill them.
        if deep and _brightest(image) < (128 if info.get("white") == 32767 else 64):
            rows = partial(_deep_rows, image, _lower_bytes(file, kind))
        elif info.get("bits") == 16 and image.mode in ("RGB", "RGBA"):
            white_level(_brightest(image) << 8)  # which refuses such a picture
        # Pillow inverts grey only of up to 8 bits.
        if info.get("white_is_zero") and image.mode.startswith("I;16"):
            rows = partial(_inverted_rows, image, info["white"] or 65535)
        return _raster(image, rows, info, fit, to_srgb)


def memory_for(file: IO[bytes], kind: str, fit: Fit) -> int:
    return _memory_for(_open(file, kind)[0], kind, fit)


def _memory_for(image: ImageFile.ImageFile, kind: str, fit: Fit) -> int:
    width, height = image.size
    decoded = width * height * _FORMATS[kind][1] * (2 if _has_deep_colour(image) else 1)
    return decoded + height * _ROW_BYTES + 6 * math.prod(fit.size(width, height))


def _brightest(image: Any) -> int:
    return int(max(high for _, high in image.getextrema()[:3]))


def size_of(file: IO[bytes], kind: str) -> tuple[int, int]:
    width, height = _open(file, kind)[0].size
    return width, height


def from_pillow(image: Image.Image, fit: Fit) -> Raster:
    check_size(*image.size)
    with budget.reserve(image.width * image.height * 8):
        image.load()
        return _raster(image, partial(_rows, image), {}, fit)


def in_bands(rows: Rows, width: int, height: int, fit: Fit, white: int | None = None) -> Pixels:
    """Convert a band of rows at a time, so that a large picture is never copied whole."""
    step = height if width * height <= FEW_PIXELS else max(1, _BAND_PIXELS // width)
    tops = range(0, height, step)
    first = rows(0, step)

    def band(top: int) -> NDArray[Any]:
        return rows(top, min(height, top + step)) if top else first

    colours = 3 if first.shape[2] > 2 else 1
    level = 65535
    if (first.dtype.kind, first.dtype.itemsize) == ("u", 2):
        level = white_level(max(int(band(top)[..., :colours].max()) for top in tops), white)
    # Screen grabbers leave the fourth channel at zero.
    use_alpha = first.shape[2] > colours and any(band(top)[..., -1].any() for top in tops)
    if len(tops) == 1:
        return as_rgb(eight_bits(first, level), use_alpha)
    across, down = fit.size(width, height)
    pixels = np.empty((height, min(width, across), 3), np.uint8)
    for top in tops:
        part = as_rgb(eight_bits(band(top), level), use_alpha)
        pixels[top : top + step] = _average(part, pixels.shape[1], len(part))
    return _average(pixels, pixels.shape[1], min(height, down))


def _average(pixels: Pixels, width: int, height: int) -> Pixels:
    if pixels.shape[:2] == (height, width):
        return pixels
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)


def _open(file: IO[bytes], kind: str) -> tuple[Any, Info]:
    """Read the header alone. `Image.open` would hide why that fails."""
    _register(kind)
    image: ImageFile.ImageFile
    if kind == "TIFF":
        from trt_skin.decode.tiff import open_tiff

        image, info = open_tiff(file)
    else:
        info = _HEADER_READERS[kind](file) if kind in _HEADER_READERS else {}
        file.seek(0)
        image = Image.OPEN[kind][0](file, "")
    check_size(*image.size)
    return image, info


@cache
def _register(kind: str) -> None:
    if kind == "HEIF":
        with needs_extra("heic"):
            import pi_heif
        pi_heif.register_heif_opener()
        return
    plugin: Any = import_module(f"PIL.{_FORMATS[kind][0]}ImagePlugin")
    if kind == "PNG":  # an editor's history in XMP outgrows Pillow's 1 MiB
        plugin.MAX_TEXT_CHUNK = max(plugin.MAX_TEXT_CHUNK, _LARGEST_TEXT)


def _raster(
    image: Image.Image, rows: Rows, info: Info, fit: Fit, to_srgb: Conversion | None = None
) -> Raster:
    info, exif = {**image.info, **info}, _exif(image)
    to_srgb = to_srgb or metadata.conversion_of(info, exif)
    pixels = in_bands(rows, *image.size, fit, info.get("white"))
    return Raster(pixels, *image.size, to_srgb, metadata.orientation_of({}, exif))


def _exif(image: Image.Image) -> Image.Exif | None:
    try:
        return image.getexif()
    except (SyntaxError, TypeError, ValueError):  # viewers show such a file as if it had none
        return None


def _rows(image: Image.Image, top: int, end: int, raw: bool = False) -> NDArray[Any]:
    band = image if end - top == image.height else image.crop((0, top, image.width, end))
    if raw:
        return np.asarray(band)
    if band.mode == "CMYK":
        band = colour.cmyk_to_srgb(band, image.info.get("icc_profile"))
    elif not band.mode.startswith(("I", "F")):
        mode = "RGBA" if band.has_transparency_data else "RGB"
        band = band if band.mode == mode else band.convert(mode)
    values = np.atleast_3d(np.asarray(band))
    return values.astype(np.uint16) if (band.mode, image.format) == ("I", "PPM") else values


def _inverted_rows(image: Image.Image, black: int, top: int, end: int) -> NDArray[Any]:
    return black - _rows(image, top, end).clip(max=black)


def _raw_mode(tile: Any) -> str:
    return str(tile.args if isinstance(tile.args, str) else tile.args[0] if tile.args else "")


def _has_deep_colour(image: ImageFile.ImageFile) -> bool:
    colours = image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA")
    return colours and any(";16" in _raw_mode(tile) for tile in image.tile[:1])


def _lower_bytes(file: IO[bytes], kind: str) -> Image.Image:
    """Decode again with the byte order reversed, which gives the half that Pillow drops."""
    image, _ = _open(file, kind)
    if (
        image.tile[0].codec_name == "libtiff"
        and image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2
    ):
        raise ImageError(  # libtiff's planes are unpacked in one byte order, whatever is asked
            "TIFF with compressed planes of 10 to 14 bits is not supported: export it as 8-bit RGB"
        )
    if _raw_mode(image.tile[0]).startswith("LA"):  # which Pillow has in one byte order only
        raise ImageError(
            "grey with alpha of 10 to 14 bits is not supported: export it as 8-bit RGB"
        )
    opposite = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    for at, tile in enumerate(image.tile):
        mode = _raw_mode(tile)[:-1] + opposite[_raw_mode(tile)[-1]]
        args = mode if isinstance(tile.args, str) else (mode, *tile.args[1:])
        image.tile[at] = tile._replace(args=args)
    image.load()
    return image


def _deep_rows(upper: Image.Image, lower: Image.Image, top: int, end: int) -> NDArray[Any]:
    high, low = (_rows(image, top, end, raw=True) for image in (upper, lower))
    return high.astype(np.uint16) << 8 | low


def _from_deep_ppm(file: IO[bytes], image: Any, fit: Fit) -> Raster:
    """Where white is not 255, Pillow's decoder is a Python loop over every sample."""
    _, _, offset, (_, white) = image.tile[0]
    dtype, channels = np.dtype(">u2" if int(white) > 255 else "u1"), len(image.getbands())
    row = image.width * channels * dtype.itemsize

    def rows(top: int, end: int) -> NDArray[Any]:
        file.seek(offset + top * row)
        values = np.frombuffer(file.read((end - top) * row), dtype).astype(np.uint16)
        values = values.reshape(end - top, image.width, channels)
        return values if white == 65535 else eight_bits(values, int(white))

    width, height = image.size
    return Raster(in_bands(rows, width, height, fit), width, height)
