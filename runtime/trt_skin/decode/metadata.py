"""What a file's header says about its colours and its orientation."""

import re
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

from PIL import ExifTags, Image

from trt_skin.decode import colour
from trt_skin.decode.picture import Conversion

# Pillow's `info`, to which the readers here add what it passes over: "codes", for the primaries and
# the transfer of ITU-T H.273, and "white", for the largest value that a sample can have.
Info = Mapping[Any, Any]

_Tag = ExifTags.Base
_UNCALIBRATED, _ADOBE_RGB = 0xFFFF, 2  # EXIF's ColorSpace
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')
_BLOCK = 1 << 20
_MOST_BOXES = 4096


def conversion_of(info: Info, exif: Image.Exif | None) -> Conversion | None:
    """The first statement that a file makes decides, in the order of PNG's specification."""
    codes = info.get("codes")
    if nclx := info.get("nclx_profile"):
        codes = codes or (nclx["color_primaries"], nclx["transfer_characteristics"])
    if codes and codes != (2, 2):  # which means "unspecified"
        return colour.from_codes(*codes)
    if profile := info.get("icc_profile"):
        return colour.from_profile(profile) if isinstance(profile, bytes) else None
    if "srgb" in info:
        return None
    if info.get("gamma") or info.get("chromaticity"):
        gamma = 1 / info["gamma"] if info.get("gamma") else None
        return colour.from_primaries(info.get("chromaticity"), gamma)
    if name := info.get("colour_space"):
        return colour.from_name(name)
    try:
        return _from_exif(exif) if exif else None
    except Exception:  # viewers show a file with damaged EXIF as sRGB
        return None


def _from_exif(exif: Image.Exif) -> Conversion | None:
    """A camera that is set to Adobe RGB says "uncalibrated" and "R03", and embeds no profile."""
    details = exif.get_ifd(ExifTags.IFD.Exif)
    space = details.get(_Tag.ColorSpace)
    if space == 1:
        return None
    index = ExifTags.IFD.Interop in details and exif.get_ifd(ExifTags.IFD.Interop).get(1)
    if space == _ADOBE_RGB or index == "R03":
        return colour.from_name("ADOBERGB")
    if _Tag.PrimaryChromaticities not in exif:
        return None
    primaries = (*exif.get(_Tag.WhitePoint, colour.SRGB[:2]), *exif[_Tag.PrimaryChromaticities])
    gamma = float(details.get(_Tag.Gamma, 0)) or None
    return colour.from_primaries(tuple(map(float, primaries)), gamma)


def parse_exif(data: bytes | None) -> Image.Exif | None:
    if not data:
        return None
    exif = Image.Exif()
    try:
        exif.load(data)
    except (SyntaxError, TypeError, ValueError, struct.error):
        return None
    return exif


def orientation_of(info: Info, exif: Image.Exif | None) -> int:
    try:
        if exif is not None and _Tag.Orientation in exif:
            return int(exif[_Tag.Orientation])
    except (SyntaxError, TypeError, ValueError):  # viewers show such a file unturned
        return 1
    found = _XMP_ORIENTATION.search(xmp) if isinstance(xmp := info.get("xmp"), bytes) else None
    return int(found[1]) if found else 1


def read_png(file: IO[bytes]) -> Info:
    """Also checks the pixels' checksums, which Pillow skips."""
    info: dict[str, Any] = {}
    for kind, length in _png_chunks(file):
        if kind == b"cICP" and length == 4:
            info["codes"] = tuple(file.read(2))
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
    data = dict(_boxes(_top_box(file, b"jp2h"))).get(b"colr", b"")
    if data[:1] in (b"\2", b"\3"):
        return {"icc_profile": data[3:]}
    return {"colour_space": "ROMMRGB"} if data == b"\1\0\0\0\0\0\x15" else {}


def _top_box(file: IO[bytes], wanted: bytes) -> bytes:
    offset = 0
    for _ in range(_MOST_BOXES):
        file.seek(offset)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        if kind == wanted and length >= 8:
            file.seek(offset + 8)
            return file.read(min(length - 8, 16 * _BLOCK))
        offset += long_length if length == 1 else length
        if not length or offset >> 48:
            break
    return b""


def _boxes(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    offset = 0
    while (length := int.from_bytes(data[offset : offset + 4])) >= 8:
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
