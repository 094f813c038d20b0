"""What Pillow passes over in a PNG: its colours, and signs of damage."""

import struct
import zlib
from collections.abc import Iterator
from typing import IO, Any

from trt_skin.decode.containers import BLOCK, blocks
from trt_skin.decode.metadata import Info


def read_header(file: IO[bytes]) -> Info:
    """Also checks the pixels' checksums, which Pillow skips."""
    info: dict[str, Any] = {}
    for kind, length in _chunks(file):
        if kind == b"cICP" and length == 4:
            primaries, transfer, _, full_range = file.read(4)
            info.update(codes=(primaries, transfer), narrow=not full_range)
        elif kind == b"sBIT" and 0 < length <= 4:
            info["white"] = (1 << min(16, *file.read(1))) - 1
        elif kind == b"IDAT":
            checksum = zlib.crc32(kind)
            for block in blocks(file, length):
                checksum = zlib.crc32(block, checksum)
            if file.read(4) != checksum.to_bytes(4):
                raise ValueError("the pixels do not match their checksum")
    return info


def check_rows(file: IO[bytes]) -> None:
    """Pillow leaves the rows black that a short stream does not reach."""
    file.seek(16)
    width, height, bits, kind = struct.unpack(">IIBB", file.read(10))
    missing = height * (1 + -(-width * bits * {2: 3, 4: 2, 6: 4}.get(kind, 1) // 8))
    stream = zlib.decompressobj()
    for name, length in _chunks(file):
        for block in blocks(file, length) if name == b"IDAT" else ():
            while missing > 0 and not stream.eof and (rows := stream.decompress(block, BLOCK)):
                missing, block = missing - len(rows), stream.unconsumed_tail
    if missing > 0:
        raise ValueError("the last rows are missing")


def _chunks(file: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """Those up to the end of the first picture, each with the file placed at its data."""
    offset, seen_pixels = 8, False
    while file.seek(offset) and len(head := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", head)
        if seen_pixels and kind != b"IDAT":
            return
        seen_pixels = kind == b"IDAT"
        yield kind, length
        offset += length + 12
