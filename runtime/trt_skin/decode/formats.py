"""Telling a file's format from its first bytes."""

import re

HEAD_SIZE = 132  # DICOM's mark comes after a preamble of 128 bytes

# DICOM comes first, since its preamble may imitate TIFF.
_MARKS = {
    "DICOM": rb".{128}DICM|[\x02\x08]\x00[\x00\x01\x05\x08\x16]\x00(?:[A-Z]{2}|.\x00\x00\x00)",
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "TIFF": rb"II[*+]\x00|MM\x00[*+]",
    "BMP": rb"BM.{4}\x00{4}",
    "WEBP": rb"RIFF.{4}WEBP",
    "AVIF": rb".{4}ftyp(?:.{4}){0,6}?avi[fs]",
    "HEIF": rb".{4}ftyp(?:hei[cxms]|hev[cx]|mif1|msf1)",
    "GIF": rb"GIF8[79]a",
    "JPEG2000": rb"\x00{3}\x0cjP  |\xffO\xffQ",
    "PPM": rb"P[56]\s+[\d#]",
}
_PATTERN = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), mark) for name, mark in _MARKS.items()), re.DOTALL
)


def format_of(head: bytes) -> str | None:
    """The format under Pillow's name for it, or None for what is not an image."""
    match = _PATTERN.match(head)
    return match.lastgroup if match else None
