"""The images in zip and tar archives, read in place."""

import io
import os
import tarfile
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

from trt_skin.decode.failures import decoding
from trt_skin.decode.formats import HEAD_SIZE
from trt_skin.decode.read import READ_AT_ONCE
from trt_skin.errors import ImageError
from trt_skin.sources.folders import NOT_IMAGES, Tally
from trt_skin.sources.inputs import Input, LazyContent
from trt_skin.sources.kinds import is_passed_over, kind_of

_LARGEST_MEMBER = 1 << 30
_TOO_LARGE = "the archive's member is too large (over 1 GiB): unpack it first"
_LINK = "the archive's member is a link: pack the file itself (tar --dereference)"
_ZIP_METHODS = {1: "Shrink", 6: "Implode", 9: "Deflate64", 95: "XZ", 98: "PPMd"}

# A name, a mark that changes with the content, what gives the first bytes, and the content.
_Member = tuple[str, str, "partial[bytes]", Any]


def members(path: str, tally: Tally) -> Iterator[Input]:
    """A damaged archive gives the members before the damage, and then an error of its own."""
    try:
        with decoding("zip" if path.lower().endswith(".zip") else "tar"):
            # By content, since a name can be wrong. A tar file may end with a zip member.
            with open(path, "rb") as file:
                is_zip = file.read(4) == b"PK\3\4"
            is_zip = is_zip or (path.lower().endswith(".zip") and not tarfile.is_tarfile(path))
            for name, version, head, content in _zip(path) if is_zip else _tar(path):
                try:
                    kind = kind_of(name, head)
                except ImageError:
                    kind = "image"
                if kind is None or kind == "video":
                    tally[NOT_IMAGES] += 1
                else:
                    yield Input(f"{path}/{name}", content, kind, member=name, version=version)
    except ImageError as error:
        yield Input(path, error)


def _wanted(name: str) -> bool:
    parts = name.replace("\\", "/").split("/")
    return not any(is_passed_over(part) for part in parts if part not in (".", ".."))


class _ZipFile(zipfile.ZipFile):
    """Sent to another process, it is opened there once, and not for each member."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (os.path.abspath(str(self.filename)),)


@lru_cache(maxsize=4)
def _reopened(path: str) -> _ZipFile:
    return _ZipFile(path)  # a Ray actor sends it on to its own workers


class _Unpacked(os.PathLike[str]):
    """A large member in a temporary file, which lasts as long as this does.

    A decoder reads a file only once it has its share of the memory budget.
    """

    def __init__(self, member: IO[bytes]) -> None:
        handle, self._path = tempfile.mkstemp(prefix="trt-skin-")
        weakref.finalize(self, os.remove, self._path)
        self.checksum = 0
        with open(handle, "wb") as file:
            while block := member.read(1 << 20):
                file.write(block)
                self.checksum = zlib.crc32(block, self.checksum)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process may be on another machine, so it gets the bytes."""
        return _unpacked_again, (Path(self._path).read_bytes(),)

    def itself(self) -> "_Unpacked":
        return self

    def __fspath__(self) -> str:
        return self._path


def _unpacked_again(data: bytes) -> _Unpacked:
    return _Unpacked(io.BytesIO(data))


def _zip(path: str) -> Iterator[_Member]:
    # Members are read later, on other threads. The archive closes when the last lets go of it.
    archive = _ZipFile(path)
    for info in sorted(archive.infolist(), key=lambda info: info.filename.split("/")):
        if not info.is_dir() and _wanted(info.filename):
            read = partial(_read_zipped, archive, info)
            fits = info.file_size <= _LARGEST_MEMBER
            content = LazyContent(read) if fits else ImageError(_TOO_LARGE)
            yield (
                info.filename,
                f"{info.file_size} {info.CRC:08x}",
                partial(read, HEAD_SIZE),
                content,
            )


def _read_zipped(archive: zipfile.ZipFile, info: zipfile.ZipInfo, size: int | None = None) -> Any:
    if info.flag_bits & 1:
        raise ImageError("the archive needs a password: unpack it first")
    with decoding("zip"):
        try:
            member = archive.open(info)
        except NotImplementedError as error:
            method = _ZIP_METHODS.get(info.compress_type, f"method {info.compress_type}")
            raise ImageError(
                f"the archive's compression ({method}) is not supported: unpack it first"
            ) from error
        with member:
            if size is None and info.file_size > READ_AT_ONCE:
                return _Unpacked(member)
            # Asked for all of it, zipfile would inflate more than the size that was stated.
            return member.read(size or info.file_size + 1)


def _tar(path: str) -> Iterator[_Member]:
    """A compressed tar file can only be read from front to back, so members are read at once."""
    with tarfile.open(path) as archive:
        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # or every header is kept
            if not _wanted(info.name):
                continue
            if info.islnk() or info.issym():
                yield info.name, "", partial(_refuse_link), ImageError(_LINK)
            elif info.isfile() and (member := archive.extractfile(info)):
                head, checksum, content = _read_tarred(member, info.size)
                yield info.name, f"{info.size} {checksum:08x}", partial(bytes, head), content
        # tarfile takes a file that stops at or inside a header for one that is complete.
        if archive.fileobj.tell() < archive.offset + tarfile.BLOCKSIZE:
            raise EOFError("no end-of-archive mark")


def _read_tarred(member: IO[bytes], size: int) -> tuple[bytes, int, Any]:
    """Its first bytes, its checksum and its content."""
    if READ_AT_ONCE < size <= _LARGEST_MEMBER:
        unpacked = _Unpacked(member)
        with open(unpacked, "rb") as file:
            return file.read(HEAD_SIZE), unpacked.checksum, LazyContent(unpacked.itself)
    fits = size <= _LARGEST_MEMBER
    data = member.read(-1 if fits else HEAD_SIZE)
    return data[:HEAD_SIZE], zlib.crc32(data), data if fits else ImageError(_TOO_LARGE)


def _refuse_link() -> bytes:
    raise ImageError(_LINK)
