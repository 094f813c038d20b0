"""What Pillow passes over in JPEG 2000, BMP and GIF, and the holes that decoders conceal."""

import io
import re
import struct
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from trt_skin.decode.boxes import MOST_BOXES, boxes_in, coded_items, top_box
from trt_skin.decode.colour import SRGB
from trt_skin.decode.metadata import Info

BLOCK = 1 << 20
_CODESTREAM = b"\xff\x4f\xff\x51"  # JPEG 2000's start mark, and its segment of sizes


def blocks(file: IO[bytes], length: int) -> Iterator[bytes]:
    while length and (block := file.read(min(length, BLOCK))):
        length -= len(block)
        yield block


def _coded_spans(file: IO[bytes], kind: str) -> Iterator[tuple[int, int, bytes]]:
    """The offset, the length and the codec of pixels whose decoder takes any bytes at all."""
    if kind in ("AVIF", "HEIF"):
        size = file.seek(0, io.SEEK_END)
        for offset, length, codec in coded_items(file):
            if offset + length > size:  # libheif leaves such a tile black
                raise ValueError("part of it lies past the file's end")
            yield offset, length, codec
    elif kind == "WEBP":
        if chunk := re.search(rb"(VP8 )(.{4})", _head(file), re.DOTALL):  # lossless has any run
            yield chunk.end(), int.from_bytes(chunk[2], "little"), chunk[1]
    elif kind == "JPEG2000":
        head = _head(file)
        if (tile := head.find(b"\xff\x90\0\x0a")) >= 0:
            box = head.rfind(b"jp2c", 0, tile)
            length = int.from_bytes(head[box - 4 : box]) if box >= 4 else 0
            yield tile, length - (tile - box + 4) if length > 1 else 1 << 62, b"jp2c"


def _head(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read(BLOCK)


def check_holes(file: IO[bytes], kind: str, pixels: int) -> None:
    """A failed copy leaves zeros. HEVC forbids a run of them, and elsewhere a run is short."""
    unread = file.seek(0, io.SEEK_END)
    for offset, length, codec in list(islice(_coded_spans(file, kind), MOST_BOXES)):
        # WebP's quick encoders spend up to five zero bits on each plain block of 256 pixels.
        longest = max(1024, pixels // (256 if kind == "WEBP" else 2000))
        hole = bytes(64 if codec == b"hvc1" else longest)
        file.seek(offset)
        for block in blocks(file, max(0, min(length, unread))):
            unread -= len(block)
            if hole in block:
                raise ValueError("part of it is zeros")


def read_jp2(file: IO[bytes]) -> Info:
    info: dict[str, Any] = {"bits": jpeg2000_samples(_head(file))[1]}
    data = dict(boxes_in(top_box(file, b"jp2h"))).get(b"colr", b"")
    if data[:1] in (b"\2", b"\3"):
        info["icc_profile"] = data[3:]
    elif data == b"\1\0\0\0\0\0\x15":
        info["colour_space"] = "ROMMRGB"
    return info


def jpeg2000_samples(data: bytes) -> tuple[int, int, bool]:
    """How many a pixel has, their bits, and whether they are signed. Zeros if it does not say."""
    start = data.find(_CODESTREAM)
    if start < 0:
        return 0, 0, False
    count, depth = struct.unpack_from(">HB", data, start + 40)
    return count, (depth & 127) + 1, depth > 127


def read_bmp(file: IO[bytes]) -> Info:
    """The primaries and the gamma in a header of version 4 or 5, or its profile."""
    file.seek(14)
    header = file.read(124)
    if len(header) < 124 or header[0] not in (108, 124):
        return {}
    if header[56:60] == bytes(4):  # "calibrated RGB", which browsers take to have sRGB's white
        *points, gamma = struct.unpack_from("<9iI", header, 60)
        colours = [points[at : at + 3] for at in (0, 3, 6)]
        xy = [value / (sum(xyz) or 1) for xyz in colours for value in xyz[:2]]
        return (
            {"chromaticity": (*SRGB[:2], *xy), "gamma": gamma and 65536 / gamma} if any(xy) else {}
        )
    if header[0] != 124 or header[56:60] != b"DEBM":
        return {}
    offset, length = struct.unpack_from("<II", header, 112)
    file.seek(14 + offset)
    return {"icc_profile": file.read(min(length, 16 * BLOCK))}


def read_gif(file: IO[bytes]) -> Info:
    """The profile in an application's extension, which comes in pieces."""
    rest, pieces = io.BytesIO(_head(file).partition(b"!\xff\x0bICCRGBG1012")[2]), []
    while piece := rest.read(int.from_bytes(rest.read(1))):
        pieces.append(piece)
    return {"icc_profile": b"".join(pieces)}
