"""Telling a file's format from its first bytes."""

import re

HEAD_SIZE = 1024  # a transport stream is known only by several packets in a row

RAW_FILE = "the file is a camera's raw data, not yet a picture: export it as JPEG, PNG or TIFF"
_NOT_SUPPORTED = "{} is not supported: export the image as JPEG, PNG or TIFF"

# DICOM comes first, since its preamble may imitate TIFF. Without one, it starts at its first tag.
_MARKS = {
    "DICOM": rb".{128}DICM|(?:DICM)?[\x02\x08]\x00[\x00-\x18]\x00(?:[A-Z]{2}|.\x00\x00\x00)",
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "RAW": rb"II\*\x00.{4}CR\x02|II(?:R[OS]|U\x00)|MMOR|FUJIFILMCCD|.{4}ftypcrx |.{6}HEAPCCDR|FOVb",
    "TIFF": rb"II[*+]\x00|MM\x00[*+]",
    "BMP": rb"BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\x00{3}",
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
# Pictures that are not read here, and that a folder's listing leaves out.
_OTHERS = {
    "JPEG XL": rb"\xff\x0a|\x00{3}\x0cJXL ",
    "JPEG XR": rb"II\xbc",
    "Photoshop's format": rb"8BPS",
    "OpenEXR": rb"v/1\x01",
    "Radiance HDR": rb"#\?R(?:ADIANCE|GBE)",
    "Netpbm of this kind": rb"P[1-47Ff]\s+[\d#W]",
    "QOI": rb"qoif",
    "PDF": rb"%PDF-",
}
_VIDEO = re.compile(
    rb"\x00.{3}(?:ftyp(?:iso|mp4|avc|qt|M4V|3g|XAVC|MSNV)|moov|mdat|wide)"  # MP4 and QuickTime
    rb"|RIFF.{4}AVI|\x1a\x45\xdf\xa3|\x30\x26\xb2\x75|FLV\x01"  # AVI, Matroska, WMV and Flash
    rb"|\x06\x0e\x2b\x34|DKIF|\x1f\x07\x00[\x3f\xbf]"  # MXF, IVF and DV
    rb"|OggS.{24}(?:\x80theora|OVP8|fishead)"
    rb"|\x00\x00\x01[\xb0\xb3\xba]"  # MPEG's bare streams, and its program stream
    rb"|\x00\x00\x00\x01(?:[\x09\x27\x67]|[\x40\x46]\x01)"  # bare H.264 and HEVC
    # Its transport stream, alone or with a camcorder's time before each packet. Text has no NUL.
    rb"|(?=.*\x00)(?:(?:G.{187}){4}|(?:.{4}G.{187}){4})",
    re.DOTALL,
)
_ARCHIVE = re.compile(  # zip, gzip, bzip2, xz, Zstandard, 7-Zip, RAR and tar
    rb"PK\x03\x04|\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!|.{257}ustar", re.DOTALL
)


def format_of(head: bytes) -> str | None:
    """The format under Pillow's name for it, or None for what is not an image."""
    match = _PATTERN.match(head)
    return match.lastgroup if match else None


def is_video(head: bytes) -> bool:
    return _VIDEO.match(head[:HEAD_SIZE]) is not None


def why_unknown(head: bytes) -> str:
    """What to say of a file that `format_of` does not know."""
    if not head:
        return "the file is empty: copy or export it again"
    if is_video(head):
        return (
            "the file is a video, not an image: name it as one (*.mp4), "
            "and give its path to stream() or `trt-skin infer`"
        )
    if _ARCHIVE.match(head):
        return (
            "the file is compressed or an archive, not an image: unpack it, "
            "or give `trt-skin infer` a *.zip, *.tar or *.tar.gz file"
        )
    if name := next((name for name, mark in _OTHERS.items() if re.match(mark, head)), None):
        return _NOT_SUPPORTED.format(name)
    return (
        "the file is not an image of a known format: "
        "expected JPEG, PNG, TIFF, BMP, WebP, AVIF, HEIC or DICOM"
    )
