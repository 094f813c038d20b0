"""What Pillow passes over in PNG, HEIF, JPEG 2000 and BMP: their colours, and signs of damage."""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from trt_skin.decode.metadata import Info

_BLOCK = 1 << 20
_MOST_BOXES = 4096
_CODESTREAM = b"\xff\x4f\xff\x51"  # JPEG 2000's start mark, and its segment of sizes


def read_png(file: IO[bytes]) -> Info:
    """Also checks the pixels' checksums, which Pillow skips."""
    info: dict[str, Any] = {}
    for kind, length in _png_chunks(file):
        if kind == b"cICP" and length == 4:
            primaries, transfer, _, full_range = file.read(4)
            info.update(codes=(primaries, transfer), narrow=not full_range)
        elif kind == b"sBIT" and 0 < length <= 4:
            info["white"] = (1 << min(16, *file.read(1))) - 1
        elif kind == b"IDAT":
            checksum = zlib.crc32(kind)
            for block in _blocks(file, length):
                checksum = zlib.crc32(block, checksum)
            if file.read(4) != checksum.to_bytes(4):
                raise ValueError("the pixels do not match their checksum")
    return info


def check_png_rows(file: IO[bytes]) -> None:
    """Pillow leaves the rows black that a short stream does not reach."""
    file.seek(16)
    width, height, bits, kind = struct.unpack(">IIBB", file.read(10))
    missing = height * (1 + -(-width * bits * {2: 3, 4: 2, 6: 4}.get(kind, 1) // 8))
    stream = zlib.decompressobj()
    for name, length in _png_chunks(file):
        for block in _blocks(file, length) if name == b"IDAT" else ():
            while missing > 0 and not stream.eof and (rows := stream.decompress(block, _BLOCK)):
                missing, block = missing - len(rows), stream.unconsumed_tail
    if missing > 0:
        raise ValueError("the last rows are missing")


def _png_chunks(file: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """Those up to the end of the first picture, each with the file placed at its data."""
    offset, seen_pixels = 8, False
    while file.seek(offset) and len(head := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", head)
        if seen_pixels and kind != b"IDAT":
            return
        seen_pixels = kind == b"IDAT"
        yield kind, length
        offset += length + 12


def _blocks(file: IO[bytes], length: int) -> Iterator[bytes]:
    while length and (block := file.read(min(length, _BLOCK))):
        length -= len(block)
        yield block


def read_heif(file: IO[bytes]) -> Info:
    """The nclx box of the primary picture in HEIC and AVIF. A gain map beside it has its own."""
    meta = dict(_boxes(_top_box(file, b"meta")[4:]))
    groups = dict(_boxes(meta.get(b"iprp", b"")))
    properties = list(_boxes(groups.get(b"ipco", b"")))
    names = [*_item_types(meta).values(), *(data for kind, data in properties if kind == b"auxC")]
    if not all(name[4:].partition(b"\0")[0].isascii() and name[:4].isascii() for name in names):
        raise ValueError("an item's type is not text")  # on which pi-heif crashes the process
    primary = int.from_bytes(meta.get(b"pitm", b"")[4:])
    own = [
        properties[index - 1]
        for index in _properties_of(primary, groups.get(b"ipma", b""))
        if 0 < index <= len(properties)
    ]
    colours = {data[:4]: data[4:] for kind, data in own if kind == b"colr"}
    if len(nclx := colours.pop(b"nclx", b"")) < 4:
        return {}
    codes = struct.unpack_from(">HH", nclx)
    # Beside a profile, the box is there for the matrix. It still tells of HDR.
    return {} if colours and codes[1] not in (16, 18) else {"codes": codes}


def _coded_spans(file: IO[bytes], kind: str) -> Iterator[tuple[int, int, bytes]]:
    """The offset, the length and the codec of pixels whose decoder takes any bytes at all."""
    if kind in ("AVIF", "HEIF"):
        meta = dict(_boxes(_top_box(file, b"meta")[4:]))
        codecs = _item_types(meta)
        for item, offset, length in _extents(meta.get(b"iloc", b"")):
            if (codec := codecs.get(item, b"")[:4]) in (b"hvc1", b"av01"):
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
    return file.read(_BLOCK)


def check_holes(file: IO[bytes], kind: str, pixels: int) -> None:
    """A failed copy leaves zeros. HEVC forbids a run of them, and elsewhere a run is short."""
    unread = file.seek(0, io.SEEK_END)
    for offset, length, codec in list(islice(_coded_spans(file, kind), _MOST_BOXES)):
        # WebP's quick encoders spend up to five zero bits on each plain block of 256 pixels.
        longest = max(1024, pixels // (256 if kind == "WEBP" else 2000))
        hole = bytes(64 if codec == b"hvc1" else longest)
        file.seek(min(offset, 1 << 48))
        for block in _blocks(file, max(0, min(length, unread))):
            unread -= len(block)
            if hole in block:
                raise ValueError("part of it is zeros")


def _item_types(meta: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """By each item's number: its four letters, followed by its media type if it has one."""
    items, types = meta.get(b"iinf") or b"\0", {}
    for _, entry in _boxes(items[8 if items[0] else 6 :]):
        start = 10 if entry[:1] > b"\2" else 8
        media = entry[start + 4 :].partition(b"\0")[2]
        types[entry[4 : start - 2]] = entry[start : start + 4] + media
    return types


def _extents(locations: bytes) -> Iterator[tuple[bytes, int, int]]:
    """From an iloc box: each item's name, and an offset and a length of it in the file."""
    data = io.BytesIO(locations)

    def number(size: int) -> int:
        return int.from_bytes(data.read(size))

    version = number(4) >> 24
    (offset_size, length_size), (base_size, index_size) = (
        divmod(number(1), 16),
        divmod(number(1), 16),
    )
    for _ in range(number(2) if version < 2 and length_size else 0):
        item, in_file = data.read(2), not (version and number(2) & 15)
        base = number(2 + base_size) & ((1 << 8 * base_size) - 1)  # after a data reference
        for _ in range(number(2)):
            number(index_size if version else 0)
            offset, length = base + number(offset_size), number(length_size)
            if not length:
                break
            if in_file:
                yield item, offset, length


def _properties_of(item: int, associations: bytes) -> list[int]:
    if len(associations) < 8:
        return []
    id_size, index_size = 4 if associations[0] else 2, 1 + (associations[3] & 1)
    offset = 8
    while (start := offset + id_size + 1) <= len(associations):
        end = start + associations[start - 1] * index_size
        if int.from_bytes(associations[offset : start - 1]) == item:
            mask = (1 << 8 * index_size - 1) - 1  # the top bit says "essential"
            places = range(start, end, index_size)
            return [int.from_bytes(associations[at : at + index_size]) & mask for at in places]
        offset = end
    return []


def read_jp2(file: IO[bytes]) -> Info:
    info: dict[str, Any] = {"bits": jpeg2000_samples(_head(file))[1]}
    data = dict(_boxes(_top_box(file, b"jp2h"))).get(b"colr", b"")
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


def _top_box(file: IO[bytes], wanted: bytes) -> bytes:
    offset = 0
    for _ in range(_MOST_BOXES):
        file.seek(offset)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        if kind == wanted and not 0 < length < 8:
            file.seek(offset + 8)
            return file.read(min(length - 8, 16 * _BLOCK) if length else 16 * _BLOCK)
        offset += long_length if length == 1 else length
        if not length or offset >> 48:
            break
    return b""


def _boxes(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    offset = 0
    # A length of zero means "up to the end".
    while (length := int.from_bytes(data[offset : offset + 4]) or len(data) - offset) >= 8:
        yield data[offset + 4 : offset + 8], data[offset + 8 : offset + length]
        offset += length


def read_bmp(file: IO[bytes]) -> Info:
    """The profile that a header of version 5 may point to."""
    file.seek(14)
    header = file.read(124)
    if len(header) < 124 or header[0] != 124 or header[56:60] != b"DEBM":
        return {}
    offset, length = struct.unpack_from("<II", header, 112)
    file.seek(14 + offset)
    return {"icc_profile": file.read(min(length, 16 * _BLOCK))}
