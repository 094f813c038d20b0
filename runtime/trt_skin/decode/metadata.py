"""What a file's header says about its colours and its orientation."""

import re
import struct
from collections.abc import Mapping
from typing import Any

from PIL import ExifTags, Image

from trt_skin.decode import colour
from trt_skin.decode.picture import Conversion

# Pillow's `info`, to which our own readers add what it passes over: "codes", for the primaries and
# the transfer of ITU-T H.273; "narrow", for television's range; "colour_space", for DICOM's name of
# one; "bits", for a sample's size; "white", for the largest value that a sample can have; and
# "white_is_zero", for TIFF's inverted grey.
Info = Mapping[Any, Any]

_Tag = ExifTags.Base
_ADOBE_RGB = 2  # EXIF's ColorSpace
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')


def conversion_of(info: Info, exif: Image.Exif | None) -> Conversion | None:
    """The first statement that a file makes decides, in the order of PNG's specification."""
    codes = info.get("codes")
    if nclx := info.get("nclx_profile"):
        codes = codes or (nclx["color_primaries"], nclx["transfer_characteristics"])
    if codes and (codes != (2, 2) or info.get("narrow")):  # 2 means "unspecified"
        to_srgb = colour.from_codes(*codes)
        return colour.from_narrow_range(to_srgb) if info.get("narrow") else to_srgb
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
    table = exif.get(_Tag.TransferFunction, ())
    table = table if len(table) % 3 else table[: len(table) // 3]  # red's stands for all three
    curve = float(details.get(_Tag.Gamma, 0)) or tuple(light / 65535 for light in table)
    return colour.from_primaries(tuple(map(float, primaries)), curve)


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
