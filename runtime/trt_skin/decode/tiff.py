"""Finding the picture in a TIFF, whose first page may be a thumbnail or one colour of three."""

import io
import math
import re
import zlib
from itertools import islice
from typing import IO, Any

from PIL import TiffImagePlugin as tiff

from trt_skin.decode import jpeg
from trt_skin.decode.formats import RAW_FILE
from trt_skin.decode.metadata import Info
from trt_skin.errors import ImageError

_SUBFILE_TYPE, _OLD_SUBFILE_TYPE = 254, 255
_MAX_SAMPLE, _S_MAX_SAMPLE, _DNG_VERSION = 281, 341, 50706
_GREY, _YCBCR, _SENSOR = (0, 1), 6, (32803, 34892)  # photometric interpretations
_JPEG, _DEFLATE, _PACKBITS = 7, (8, 32946), 32773
_PACKED_HOLE = bytes(512)  # PackBits would have made a run of these
_BLOCK = 1 << 14  # inflates to 16 MB at most
# None, fax, LZW, JPEG, Deflate, PackBits, LZMA and Zstandard: what Pillow's wheels decode.
_COMPRESSIONS = (1, 2, 3, 4, 5, 6, _JPEG, *_DEFLATE, 32771, _PACKBITS, 34925, 50000)
_MOST_PAGES = 8  # that are looked at
_LARGEST_THUMBNAIL = 320  # pixels on a side, of one that is not marked
_CHANNELS = re.compile(r'^channels=(\d+)|SizeC="(\d+)"', re.MULTILINE)  # ImageJ's, and OME's
_ADVICE = "export it as an 8-bit RGB TIFF or PNG"

Page = tiff.ImageFileDirectory_v2


def open_tiff(file: IO[bytes]) -> tuple[tiff.TiffImageFile, Info]:
    pages = _pages(file)
    places = (at for page in pages for at in _values(page, tiff.SUBIFD))
    children = [_page(file, at) for at in islice(places, _MOST_PAGES)]
    pictures = pages + children
    if _DNG_VERSION in pages[0] or any(_colours(one) in _SENSOR for one in pictures):
        raise ImageError(RAW_FILE)
    number = next((at for at, page in enumerate(pages) if not _is_preview(page, pictures)), None)
    page = pages[number or 0]
    if number is None and children:
        raise ImageError(f"the TIFF's pages are only previews of a picture inside it: {_ADVICE}")
    if _colours(page) in _GREY and _has_planes(page, pages):
        raise ImageError(f"the TIFF holds its colours as separate grey planes: {_ADVICE}")
    if (compression := page.get(tiff.COMPRESSION, 1)) not in _COMPRESSIONS:
        raise ImageError(f"the TIFF's compression ({compression}) is not supported: {_ADVICE}")
    file.seek(0)
    try:
        image = tiff.TiffImageFile(file)
        image.seek(number or 0)
    except SyntaxError as error:
        if "unknown pixel mode" not in str(error) or _colours(page) is None:
            raise
        raise ImageError(f"TIFF with {_samples(page)} is not supported: {_ADVICE}") from error
    if image.mode == "P" and image.palette and max(page[tiff.COLORMAP]) < 256:
        image.palette.palette = bytes(page[tiff.COLORMAP])  # 8 bits where 16 belong
    return image, {"white": _white(page), "white_is_zero": _colours(page) == 0}


def check_strips(file: IO[bytes], page: Page) -> Info:
    """libtiff only warns of damaged JPEG and skips Deflate's checksum. Lost strips stay black.

    Returns the profile of a JPEG inside, which libtiff passes over.
    """
    tiled = tiff.TILEOFFSETS in page
    starts = _values(page, tiff.TILEOFFSETS if tiled else tiff.STRIPOFFSETS)
    lengths = _values(page, tiff.TILEBYTECOUNTS if tiled else tiff.STRIPBYTECOUNTS)
    height, compression = page[tiff.IMAGELENGTH], page.get(tiff.COMPRESSION)
    if not tiled and len(starts) * page.get(tiff.ROWSPERSTRIP, height) < height:
        raise ValueError("some of its strips are missing")
    if compression not in (_JPEG, _PACKBITS, *_DEFLATE):
        return {}
    if sum(lengths) > file.seek(0, io.SEEK_END):
        raise ValueError("its strips are longer than the file")
    profile = None
    for number, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        file.seek(start)
        data = file.read(length)
        if compression == _JPEG:
            profile = _check_jpeg(data, page, number).info.get("icc_profile", profile)
        elif compression in _DEFLATE:
            _check_deflated(data)
        elif _PACKED_HOLE in data.rstrip(b"\0"):
            raise ValueError("part of it is zeros")
    return {"icc_profile": profile} if profile else {}


def _check_jpeg(strip: bytes, page: Page, number: int) -> jpeg.Header:
    """libtiff goes by the tags alone, whatever the JPEG says of its size and its components."""
    data = page.get(tiff.JPEGTABLES, b"\xff\xd8\xff\xd9")[:-2] + strip[2:]
    header = jpeg.read_header(data)
    if header.width * header.height > 4 * max(math.prod(_size(page)), 1 << 20):
        raise ValueError("a strip is larger than the picture")
    # Colours that lie in planes of their own may be subsampled.
    whole = number == 0 or page.get(tiff.PLANAR_CONFIGURATION, 1) == 1
    width, height = _shown_size(page, number)
    too_small = whole and (header.width < width or header.height < height)
    coloured = len(header.components) == 9
    if too_small or (coloured and header.is_rgb not in (None, _colours(page) != _YCBCR)):
        tags = "size" if too_small else "colours"
        raise ImageError(f"the TIFF's tags ({tags}) disagree with its JPEG: export it again")
    if not jpeg.is_whole(data):
        raise ValueError("part of a JPEG strip is lost")
    return header


def _shown_size(page: Page, number: int) -> tuple[int, int]:
    """Of a strip or a tile, without what lies past the picture's edge."""
    width, height = _size(page)
    across = page.get(tiff.TILEWIDTH, width)
    down = page.get(tiff.TILELENGTH) or page.get(tiff.ROWSPERSTRIP, height)
    row, column = divmod(number, math.ceil(width / across))
    return min(across, width - column * across), min(down, height - row * down)


def _check_deflated(data: bytes) -> None:
    stream = zlib.decompressobj()
    for start in range(0, len(data), _BLOCK):
        stream.decompress(data[start : start + _BLOCK])
    if data and not stream.eof:
        raise ValueError("a strip does not reach its checksum")


def _pages(file: IO[bytes]) -> list[Page]:
    pages = [_page(file, None)]
    while pages[-1].next and len(pages) < _MOST_PAGES:
        pages.append(_page(file, pages[-1].next))
    return [pages[0], *(page for page in pages[1:] if tiff.IMAGEWIDTH in page)]


def _page(file: IO[bytes], offset: int | None) -> Page:
    file.seek(0)
    head = file.read(16)
    page = Page(head if b"+" in head[2:4] else head[:8])
    file.seek(page.next if offset is None else offset)
    page.next = 0
    page.load(file)
    return page


def _values(page: Page, tag: int) -> tuple[Any, ...]:
    value = page.get(tag, ())
    return value if isinstance(value, tuple) else (value,)


def _colours(page: Page) -> Any:
    return page.get(tiff.PHOTOMETRIC_INTERPRETATION)


def _is_preview(page: Page, pictures: list[Page]) -> bool:
    """It says so, or it is small and another has its proportions at twice the size or more."""
    if page.get(_SUBFILE_TYPE, 0) & 1 or page.get(_OLD_SUBFILE_TYPE) == 2:
        return True
    width, height = _size(page)
    return (
        width > 0
        and max(width, height) <= _LARGEST_THUMBNAIL
        and any(
            across >= 2 * width and abs(down * width / across - height) <= 1
            for across, down in map(_size, pictures)
        )
    )


def _size(page: Page) -> tuple[int, int]:
    return page.get(tiff.IMAGEWIDTH, 0), page.get(tiff.IMAGELENGTH, 0)


def _has_planes(page: Page, pages: list[Page]) -> bool:
    stated = _CHANNELS.search(str(page.get(tiff.IMAGEDESCRIPTION, "")))
    if page.get(tiff.SAMPLESPERPIXEL, 1) > 2 or (stated and (stated[1] or stated[2]) != "1"):
        return True
    alike = [one for one in pages if (_size(one), _colours(one)) == (_size(page), _colours(page))]
    return len(alike) in (3, 4)


def _white(page: Page) -> int | None:
    if _values(page, tiff.BITSPERSAMPLE)[:1] == (12,):
        return 4095
    stated = _values(page, _MAX_SAMPLE) or _values(page, _S_MAX_SAMPLE)
    shown = re.search(r"^max=(\d{1,5})\b", str(page.get(tiff.IMAGEDESCRIPTION, "")), re.MULTILINE)
    return int(max(stated)) if stated else int(shown[1]) if shown else None  # the last is ImageJ's


def _samples(page: Page) -> str:
    form = {2: "signed", 3: "floating-point"}.get((*_values(page, tiff.SAMPLEFORMAT), 1)[0], "")
    bits = (*_values(page, tiff.BITSPERSAMPLE), 1)[0]
    return " ".join(f"{page.get(tiff.SAMPLESPERPIXEL, 1)} {form} samples of {bits} bits".split())
