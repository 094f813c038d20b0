"""The boxes that HEIC, AVIF and JPEG 2000 files are made of."""

import io
import struct
from collections.abc import Iterator
from typing import IO

from trt_skin.decode import bitstreams
from trt_skin.decode.metadata import Info

MOST_BOXES = 4096
_LARGEST_BOX = 16 << 20
_UNSPECIFIED = (2, 2)  # primaries and transfer, in ITU-T H.273


def top_box(file: IO[bytes], wanted: bytes) -> bytes:
    offset = 0
    for _ in range(MOST_BOXES):
        file.seek(offset)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        if kind == wanted and not 0 < length < 8:
            file.seek(offset + 8)
            return file.read(min(length - 8, _LARGEST_BOX) if length else _LARGEST_BOX)
        offset += long_length if length == 1 else length
        if not length or offset >> 48:
            break
    return b""


def boxes_in(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    offset = 0
    # A length of zero means "up to the end".
    while (length := int.from_bytes(data[offset : offset + 4]) or len(data) - offset) >= 8:
        yield data[offset + 4 : offset + 8], data[offset + 8 : offset + length]
        offset += length


def read_heif(file: IO[bytes]) -> Info:
    """The colour space of the primary picture in HEIC and AVIF. A gain map has its own."""
    meta = dict(boxes_in(top_box(file, b"meta")[4:]))
    groups = dict(boxes_in(meta.get(b"iprp", b"")))
    properties = list(boxes_in(groups.get(b"ipco", b"")))
    names = [*_item_types(meta).values(), *(data for kind, data in properties if kind == b"auxC")]
    if not all(name[4:].partition(b"\0")[0].isascii() and name[:4].isascii() for name in names):
        raise ValueError("an item's type is not text")  # on which pi-heif crashes the process
    primary = meta.get(b"pitm", b"")[4:]
    items = [primary, *_first_tile(primary, meta.get(b"iref", b""))]
    own = [
        properties[index - 1]
        for item in items
        for index in _properties_of(int.from_bytes(item), groups.get(b"ipma", b""))
        if 0 < index <= len(properties)
    ]
    colours = {data[:4]: data[4:] for kind, data in reversed(own) if kind == b"colr"}
    nclx = colours.pop(b"nclx", b"")
    codes = struct.unpack_from(">HH", nclx) if len(nclx) >= 4 else _UNSPECIFIED
    if codes == _UNSPECIFIED:
        codes = _coded_colours(file, meta, items[-1], dict(own)) or codes
    # Beside a profile, the codes are there for the matrix. They still tell of HDR.
    is_silent = codes == _UNSPECIFIED or (colours and codes[1] not in (16, 18))
    return {} if is_silent else {"codes": codes}


def _first_tile(item: bytes, references: bytes) -> list[bytes]:
    """What a grid is made from. A plain picture has none."""
    for kind, data in boxes_in(references[4:]):
        if kind == b"dimg" and item and data.startswith(item):
            return [data[len(item) + 2 :][: len(item)]]
    return []


def _coded_colours(
    file: IO[bytes], meta: dict[bytes, bytes], item: bytes, properties: dict[bytes, bytes]
) -> bitstreams.Codes | None:
    if b"hvcC" in properties:
        return bitstreams.hevc_colours(properties[b"hvcC"])
    for name, offset, length in _extents(meta.get(b"iloc", b"")) if b"av1C" in properties else ():
        if name == item and not offset >> 48:
            file.seek(offset)
            return bitstreams.av1_colours(file.read(min(length, bitstreams.LONGEST_HEADER)))
    return None


def coded_items(file: IO[bytes]) -> Iterator[tuple[int, int, bytes]]:
    """The offset, the length and the codec of each picture or tile in HEIC and AVIF."""
    meta = dict(boxes_in(top_box(file, b"meta")[4:]))
    codecs = _item_types(meta)
    for item, offset, length in _extents(meta.get(b"iloc", b"")):
        if (codec := codecs.get(item, b"")[:4]) in (b"hvc1", b"av01"):
            yield offset, length, codec


def _item_types(meta: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """By each item's number: its four letters, followed by its media type if it has one."""
    items, types = meta.get(b"iinf") or b"\0", {}
    for _, entry in boxes_in(items[8 if items[0] else 6 :]):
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
