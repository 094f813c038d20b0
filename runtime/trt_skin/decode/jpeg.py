"""JPEG, wherever it is found, with the damage reported that libjpeg would fill in with grey."""

import io
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import cv2
import numpy as np
import simplejpeg

from trt_skin.decode import budget, colour, metadata
from trt_skin.decode.picture import FULL_SIZE, Fit, Pixels, Raster, check_size
from trt_skin.errors import ImageError

_HUFFMAN, _END, _SCAN, _JFIF, _EXIF, _ICC, _ADOBE = 0xC4, 0xD9, 0xDA, 0xE0, 0xE1, 0xE2, 0xEE
_BASELINE, _EXTENDED, _PROGRESSIVE, LOSSLESS = 0xC0, 0xC1, 0xC2, 0xC3
LS = 0xF7
_SEQUENTIAL_KINDS = (_BASELINE, _EXTENDED, 0xC9)  # the last, and 0xCA, have arithmetic coding
_PROGRESSIVE_KINDS = (_PROGRESSIVE, 0xCA)
_KINDS = {*range(0xC0, 0xD0), LS} - {0xC4, 0xC8, 0xCC}  # the markers that state the size
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # but those that have no segment after them
_LARGEST_HEADER = 32 << 20
_MOST_SEGMENTS = 10_000
_MOST_SCANS = 100  # each is a pass over the whole picture; encoders write about ten
_LARGEST_PLAIN = 64_000_000  # pixels

# What libjpeg says when pixels are lost.
_LOST_PIXELS = ("premature end", "bad huffman", "bad arithmetic", "instead of rst", "progression")
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
_HOLE = bytes(256)
_FEW_BYTES = 16  # some cameras leave so many after their last pixel


@dataclass(slots=True)
class Header:
    kind: int = 0
    length: int = 0  # up to the first scan's pixels
    bits: int = 0
    width: int = 0
    height: int = 0
    components: bytes = b""  # three bytes for each: its name, its sampling and its table
    marked: bool = False  # whether a marker tells RGB from YCbCr
    one_scan: bool = True
    tidy: bool = True  # whether it is free of what libjpeg warns of
    info: dict[str, Any] = field(default_factory=dict)

    @property
    def subsampled(self) -> bool:
        return len(set(self.components[1::3])) > 1

    @property
    def is_rgb(self) -> bool | None:
        """Whether three components are RGB and not YCbCr, as libjpeg decides it. None if unsaid."""
        if "adobe_transform" in self.info:
            return bool(self.info["adobe_transform"] == b"\0")
        return False if self.marked else self.components[::3] == b"RGB" or None

    @property
    def readable(self) -> bool:
        return self.bits == 8 and self.kind in (*_SEQUENTIAL_KINDS, *_PROGRESSIVE_KINDS, LOSSLESS)


def read_header(data: bytes) -> Header:
    header, profile, expected = Header(), [], 2
    for marker, start, end in _segments(data):
        header.tidy &= start == expected
        expected, body = end, data[start + 4 : end]
        if marker in _KINDS and not header.kind:
            header.bits, header.height, header.width, count = struct.unpack_from(">BHHB", body)
            header.kind, header.components = marker, body[6 : 6 + 3 * count]
        elif marker == _JFIF and body.startswith(b"JFIF\0") and len(body) >= 14:
            header.marked = True
        elif marker == _ADOBE and body.startswith(b"Adobe") and len(body) >= 12:  # as in libjpeg
            header.marked, header.info["adobe_transform"] = True, body[11:12]
        elif marker == _EXIF and body.startswith(b"Exif\0\0"):
            header.info["exif"] = header.info.get("exif", body[:6]) + body[6:]
        elif marker == _EXIF and body.startswith(b"http://ns.adobe.com/xap/1.0/\0"):
            header.info["xmp"] = body
        elif marker == _ICC and body.startswith(b"ICC_PROFILE\0"):
            profile.append(body)
        elif marker == _SCAN and header.components and body:
            header.length, whole = end, 3 * body[0] == len(header.components)
            header.one_scan = whole and header.kind not in _PROGRESSIVE_KINDS
            if profile:
                header.info["icc_profile"] = b"".join(part[14:] for part in sorted(profile))
            if header.width and not header.height and b"\xff\xdc\0\4" in data:
                raise ImageError("JPEG that states its height last is not supported: save it again")
            check_size(header.width, header.height)
            return header
    raise ValueError("no pixels after the header")


def from_file(file: IO[bytes], fit: Fit) -> Raster:
    data = file.read(_LARGEST_HEADER)
    header = read_header(data)
    with budget.reserve(memory_for(header, fit, file.seek(0, io.SEEK_END))):
        if len(data) == _LARGEST_HEADER:
            file.seek(0)
            data = file.read()
        exif = metadata.parse_exif(header.info.get("exif"))
        to_srgb = metadata.conversion_of(header.info, exif)
        orientation = metadata.orientation_of(header.info, exif)
        pixels = decode(data, header, fit)
        return Raster(pixels, header.width, header.height, to_srgb, orientation).lightened(fit)


def is_plain(data: bytes) -> bool:
    """Whether a decoder that knows only the usual kinds, and no metadata, reads it rightly."""
    header = read_header(data)
    exif = metadata.parse_exif(header.info.get("exif"))
    return (
        header.kind in (_BASELINE, _EXTENDED, _PROGRESSIVE)
        and header.bits == 8
        and header.tidy
        and header.components[::3] in (b"\1\2\3", b"\0\1\2")
        and header.info.get("adobe_transform", b"\1") == b"\1"
        and header.width * header.height <= _LARGEST_PLAIN
        and data.endswith(b"\xff\xd9")
        and metadata.orientation_of(header.info, exif) == 1
        and metadata.conversion_of(header.info, exif) is None
        and (header.one_scan or _has_every_scan(data, header))
        and not _has_hole(data, header)
    )


def is_whole(data: bytes) -> bool:
    """For JPEG that another library decodes, and whose losses it would conceal."""
    try:
        header = read_header(data)
        if header.readable and len(header.components) != 6:  # libjpeg has no grey with alpha
            decode(data + b"\xff\xd9", header, Fit(1))
    except (ImageError, OSError, SyntaxError, ValueError, struct.error):
        return False
    return True


def as_rgb_inside(data: bytes) -> bytes:
    """With Adobe's marker for components that are red, green and blue, and not YCbCr."""
    return data[:2] + b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\0" + data[2:]


def memory_for(header: Header, fit: Fit, file_size: int = 0) -> int:
    """With several scans, libjpeg holds every coefficient, whatever the size it decodes to."""
    pixels, count = header.width * header.height, len(header.components) // 3
    coefficients = 0 if header.one_scan else pixels * (3 if header.subsampled else 2 * count)
    decoded = pixels // _scale(header, fit) ** 2 * (16 if count == 4 else 6)
    return coefficients + decoded + 3 * file_size


def decode(data: bytes, header: Header, fit: Fit = FULL_SIZE) -> Pixels:
    """RGB pixels, perhaps fewer than the header's, if `fit` allows."""
    if not header.readable:
        kind = f"{header.bits}-bit JPEG" if header.bits != 8 else "hierarchical JPEG"
        kind = "JPEG-LS" if header.kind == LS else kind
        raise ImageError(f"{kind} is not supported: export the image as PNG or as an 8-bit JPEG")
    if not (header.one_scan or _has_every_scan(data, header)):
        raise ValueError("some of its scans are missing")
    if _has_hole(data, header):
        raise ValueError("part of it is zeros")
    scale = _scale(header, fit)
    pixels, complaint = _strictly(data, header, scale)
    if complaint:
        # libjpeg reports only its first complaint, so a harmless one would hide a loss.
        data = tidied(data, header)
        pixels, complaint = _strictly(data, header, scale)
    if pixels is not None and len(header.components) != 12:
        return pixels
    _check_left_over(data, complaint)
    pixels = _leniently(data, header, scale)  # Pillow also knows Adobe's inverted inks
    if complaint and _has_grey_blocks(pixels, scale):
        raise ValueError("part of the picture is missing")
    return pixels


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each marker up to the end mark, with where it starts and where its segment ends."""
    end = 2
    for _ in range(_MOST_SEGMENTS):
        if not (found := _MARKER.search(data, end)):
            return
        start = found.start()
        marker = data[start + 1]
        end = start + 2 + (0 if marker == _END else int.from_bytes(data[start + 2 : start + 4]))
        yield marker, start, end
        if marker == _END:
            return
    raise ValueError(f"over {_MOST_SEGMENTS} segments")


def _scale(header: Header, fit: Fit) -> int:
    """How many times smaller the inverse DCT may make the image.

    It leaves twice a frame's size. With less, resampling blurs the frame enough to change labels.
    """
    if header.kind == LOSSLESS:
        return 1
    width, height = fit.size(header.width, header.height)
    spare = min(header.width / width, header.height / height) / (2 if fit.square else 1)
    return 8 if spare >= 8 else 4 if spare >= 4 else 2 if spare >= 2 else 1


def _strictly(data: bytes, header: Header, scale: int) -> tuple[Pixels | None, str]:
    """The pixels, or else a complaint that is not of lost pixels."""
    colours = "CMYK" if len(header.components) == 12 else "RGB"
    width, height = -(-header.width // scale), -(-header.height // scale)
    try:
        return simplejpeg.decode_jpeg(data, colours, min_width=width, min_height=height), ""
    except ValueError as error:
        complaint = str(error).lower()
        if "memory" in complaint or any(sign in complaint for sign in _LOST_PIXELS):
            raise
        return None, complaint


def _leniently(data: bytes, header: Header, scale: int) -> Pixels:
    from PIL.JpegImagePlugin import JpegImageFile

    image = JpegImageFile(io.BytesIO(data))
    image.draft(None, (max(1, header.width // scale), max(1, header.height // scale)))
    if image.mode == "CMYK":
        return np.asarray(colour.cmyk_to_srgb(image, header.info.get("icc_profile")))
    return np.asarray(image.convert("RGB"))


def tidied(data: bytes, header: Header, colour_markers: bool = True) -> bytes:
    """Without stray bytes, metadata, and the odd values that libjpeg warns of and then ignores."""
    parts, scan = [data[:2]], None
    for marker, start, end in _segments(data):
        if scan is not None:
            parts.append(data[scan:start])
        segment, scan = bytearray(data[start:end]), end if marker == _SCAN else None
        if marker >= _JFIF and not colour_markers:
            continue
        if marker == _JFIF and segment[4:9] == b"JFIF\0" and len(segment) >= 18:
            segment[9:10] = b"\1"  # the version
        elif marker == _ADOBE and segment[4:9] == b"Adobe" and len(segment) >= 16:
            if segment[15:16] != b"\0":
                segment[15:16] = b"\2" if len(header.components) == 12 else b"\1"
        elif marker == _SCAN and header.kind in _SEQUENTIAL_KINDS:
            segment[-3:] = b"\0\x3f\0"  # all coefficients at once
        elif marker >= _JFIF:
            continue
        parts.append(bytes(segment))
    return b"".join([*parts, data[scan:] if scan is not None else b""])


def _check_left_over(data: bytes, complaint: str) -> None:
    """Bytes after the last pixel are padding, unless a hole made the decoder finish early."""
    found = _LEFT_OVER.search(complaint)
    if not found or (count := int(found[1])) <= _FEW_BYTES:
        return
    if found[2] == "d9":
        scan = data[:-2].rstrip(b"\xff")
        zeros = len(scan) - len(scan.rstrip(b"\0"))
        # Coded pixels look random. Padding does not, and none of it was taken for pixels.
        varied = len(set(scan[-count:][:256])) > min(count, 256) // 3
        if not varied and zeros <= count + _FEW_BYTES:
            return
    raise ValueError(f"{count} bytes of its pixels are out of place")


def _has_hole(data: bytes, header: Header) -> bool:
    """Zeros decode without complaint if they happen to give as many blocks as they replaced.

    They are sound only where zero is the code for "end of block", as in a table made for a
    plain picture.
    """
    simple = header.one_scan and header.kind in (_BASELINE, _EXTENDED)
    if not simple or data.find(_HOLE, header.length) < 0:
        return False
    after = _MARKER.search(data, header.length)
    end = after.start() if after else len(data)
    if _HOLE not in data[header.length : end].rstrip(b"\0\xff"):  # at the end, they are padding
        return False
    for marker, start, end in _segments(data[: header.length]):
        tables = data[start + 4 : end] if marker == _HUFFMAN else b""
        while len(tables) > 17:  # its class, the count of codes of each length, and their symbols
            if tables[0] >> 4 and tables[17]:
                return True
            tables = tables[17 + sum(tables[1:17]) :]
    return False


def _has_grey_blocks(pixels: Pixels, scale: int) -> bool:
    """Whether there is a patch of the exact grey that libjpeg gives a block with no data."""
    grey = cv2.inRange(pixels, np.full(3, 128), np.full(3, 128))
    patch = np.ones((max(1, 6 // scale), max(2, 16 // scale)), np.uint8)
    return bool(cv2.erode(grey, patch, borderValue=0).any())


def _has_every_scan(data: bytes, header: Header) -> bool:
    """libjpeg says nothing if a file was cut between two scans and then closed."""
    missing = {name: set(range(64)) for name in header.components[::3]}
    scans = [data[start + 4 : end] for marker, start, end in _segments(data) if marker == _SCAN]
    if len(scans) > _MOST_SCANS:
        raise ImageError(f"the JPEG has over {_MOST_SCANS} scans: export it again")
    for scan in scans:
        first, last, bit = scan[-3:] if header.kind in _PROGRESSIVE_KINDS else (0, 63, 0)
        for name in scan[1:-3:2] if bit & 15 == 0 else ():
            missing.get(name, set()).difference_update(range(first, last + 1))
    return not any(missing.values())
