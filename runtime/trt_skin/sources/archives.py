"""The images in zip and tar archives, read in place."""

import os
import tarfile
import zipfile
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

from trt_skin.decode.formats import HEAD_SIZE
from trt_skin.decode.read import decoding
from trt_skin.errors import ImageError
from trt_skin.sources.folders import NOT_IMAGES, Tally
from trt_skin.sources.item import Item, LazyContent
from trt_skin.sources.kinds import is_passed_over, kind_of

_LARGEST_MEMBER = 1 << 30
_TOO_LARGE = "the archive's member is too large (over 1 GB): unpack it first"


def members(path: str, tally: Tally) -> Iterator[Item]:
    """A damaged archive gives the members before the damage, and then an error of its own."""
    is_zip = path.lower().endswith(".zip")
    try:
        with decoding("zip" if is_zip else "tar"):
            for name, size, content in _zip(path) if is_zip else _tar(path):
                if item := _item(path, name, size, content):
                    yield item
                else:
                    tally[NOT_IMAGES] += 1
    except ImageError as error:
        yield Item(path, error)


def _item(path: str, name: str, size: int, content: "partial[bytes]") -> Item | None:
    try:
        kind = kind_of(name, partial(content, HEAD_SIZE))
    except ImageError:
        kind = "image"
    if kind is None or kind == "video":
        return None
    later = LazyContent(content) if size <= _LARGEST_MEMBER else ImageError(_TOO_LARGE)
    return Item(f"{path}/{name}", later, kind, member=name)


def _wanted(name: str) -> bool:
    parts = name.replace("\\", "/").split("/")
    return not any(is_passed_over(part) for part in parts if part not in (".", ".."))


class _ZipFile(zipfile.ZipFile):
    """Sent to another process, it is opened there once, and not for each member."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (os.path.abspath(str(self.filename)),)


@lru_cache(maxsize=4)
def _reopened(path: str) -> zipfile.ZipFile:
    return zipfile.ZipFile(path)


def _zip(path: str) -> Iterator[tuple[str, int, "partial[bytes]"]]:
    # Members are read later, on other threads. The archive closes when the last lets go of it.
    archive = _ZipFile(path)
    for info in sorted(archive.infolist(), key=lambda info: info.filename.split("/")):
        if not info.is_dir() and _wanted(info.filename):
            yield info.filename, info.file_size, partial(_read_zipped, archive, info)


def _read_zipped(archive: zipfile.ZipFile, info: zipfile.ZipInfo, size: int = -1) -> bytes:
    if info.flag_bits & 1:
        raise ImageError("the archive needs a password: unpack it first")
    with decoding("zip"), archive.open(info) as member:
        return member.read(size)


def _tar(path: str) -> Iterator[tuple[str, int, "partial[bytes]"]]:
    """A compressed tar file can only be read from front to back, so members are read at once."""
    with tarfile.open(path) as archive:
        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # or every header is kept
            if not _wanted(info.name):
                continue
            if info.islnk() or info.issym():
                yield info.name, 0, partial(_refuse_link)
            elif info.isfile() and (member := archive.extractfile(info)):
                data = member.read(-1 if info.size <= _LARGEST_MEMBER else HEAD_SIZE)
                yield info.name, info.size, partial(_first, data)
        # tarfile takes a file that stops at or inside a header for one that is complete.
        if archive.fileobj.tell() < archive.offset + tarfile.BLOCKSIZE:
            raise EOFError("no end-of-archive mark")


def _first(data: bytes, size: int | None = None) -> bytes:
    return data[:size]


def _refuse_link(size: int = -1) -> bytes:
    raise ImageError("the archive's member is a link: pack the file itself (tar --dereference)")
