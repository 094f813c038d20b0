"""Which files are inputs, and of what kind."""

import os
import stat
from collections.abc import Callable

from trt_skin.decode.formats import HEAD_SIZE, format_of, is_video
from trt_skin.sources.inputs import Kind

ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
NOT_A_FILE = "it is a pipe or a device, and not a file: save the image as a file"

_ENDINGS: dict[Kind, str] = {
    "image": "jpg jpeg jpe jfif mpo png tif tiff bmp webp avif heic heif hif gif jp2 j2k jxl "
    "ppm pgm pnm dng cr2 cr3 nef nrw arw orf rw2 raf pef srw",
    "dicom": "dcm dicom",
    "video": "mp4 m4v mov avi mkv webm mpg mpeg wmv mts m2ts m2t flv 3gp",
}
_KINDS = {ending: kind for kind, endings in _ENDINGS.items() for ending in endings.split()}
_LITTER = {"thumbs.db", "desktop.ini", ".ds_store", "__macosx", "@eadir", "dicomdir"}
# Downloads in progress, and the superpixel maps that lie among ISIC's images.
_NOT_PHOTOS = (".part", ".partial", ".crdownload", ".filepart", ".tmp", "_superpixels.png")


def is_litter(name: str) -> bool:
    """What operating systems leave beside files. Passed over even when a shell's `*` names it."""
    return name.startswith("._") or name.lower() in _LITTER


def is_passed_over(name: str) -> bool:
    """Whether a file or folder is left alone when it is found, and not named."""
    lower = name.lower()
    return name.startswith(".") or lower in _LITTER or lower.endswith(_NOT_PHOTOS)


def kind_by_name(name: str) -> Kind | None:
    _, dot, ending = name.rpartition(".")
    return _KINDS.get(ending.lower()) if dot else None


def kind_of(name: str, head: Callable[[], bytes]) -> Kind | None:
    """By the name's extension, or else by the first bytes. None for what is not an input."""
    if kind := kind_by_name(name):
        return kind
    start = head()
    if found := format_of(start):
        return "dicom" if found == "DICOM" else "image"
    return "video" if is_video(start) else None


def kind_of_file(path: str) -> Kind | None:
    def head() -> bytes:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return b""  # a pipe can be read only once
        with open(path, "rb") as file:
            return file.read(HEAD_SIZE)

    try:
        return kind_of(path, head)
    except (OSError, ValueError):
        return "image"  # so that it gets a row with the cause
