"""A name for each input's files, which no other input has and which stays inside the folder."""

import hashlib
import os
import posixpath
import re
import unicodedata
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from itertools import count

from trt_skin.outputs.layout import ENDINGS
from trt_skin.sources.inputs import Input

_LONGEST_PART = 200  # bytes: file systems allow 255, and endings are added
_UNSAFE = re.compile(r'[\x00-\x1f<>:"|?*\\\ud800-\udfff]')
_NUMBERED = re.compile(r"(.*)/\d{6,}", re.DOTALL)  # as the stills of a video are
_FILE_ENDINGS = tuple(ENDINGS.values())


class Naming:
    """Names follow from the listing alone: of two inputs that want one, the earlier gets it.

    `a.jpg` is `a`; an `a.png` beside it is `a.png`; a further claim is `a.png~2`. Names that a
    file system may not tell apart, by letter case or by Unicode form, count as the same. An input
    that may have several stills needs the numbers below its name as well.
    """

    def __init__(self, root: str) -> None:
        self._root = os.path.join(root, "")
        self._taken = HashSet()
        self._with_stills = HashSet()
        self._with_numbers = HashSet()  # folders that hold a name such as 000012
        self._numbers: dict[str, Iterator[int]] = {}
        self._mirror = lru_cache(maxsize=64)(self._mirror_of)

    def keep(self, name: str, stills: bool) -> None:
        """Hold on to a name that an earlier run gave."""
        self._take(name, stills)

    def give(self, given: Input, path: str) -> str:
        """A new name for the input whose file is at `path`."""
        if given.kind == "camera":
            whole = _safe(re.sub(r"[^\w.]+", "-", given.source).strip("-."))
        else:
            folder, name = split_path(path)
            if given.member:
                inside = given.member.replace("\\", "/").split("/")
                *parts, name = [name, *(part for part in inside if part not in ("", ".", ".."))]
                whole = self._mirror(folder) + _as_folders(parts) + _safe(name)
            else:
                whole = self._mirror(folder) + _safe(name)
        stills = given.kind != "image"
        stem, ending = posixpath.splitext(whole)
        # Stills go in a folder under the file's whole name. The last number of a UID is no ending.
        short = given.kind in ("image", "dicom") and not ending[1:].isdigit()
        if short and self._take(stem, stills):
            return stem
        if self._take(whole, stills):
            return whole
        choices = (f"{whole}~{number}" for number in self._numbers.setdefault(whole, count(2)))
        return next(name for name in choices if self._take(name, stills))

    def _mirror_of(self, folder: str) -> str:
        below = os.path.join(os.path.abspath(folder), "").removeprefix(self._root)
        return _as_folders([part for part in below.split(os.sep) if part])

    def _take(self, name: str, stills: bool) -> bool:
        name = name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()
        numbered = _NUMBERED.fullmatch(name) if name[-6:].isdigit() else None
        if numbered and numbered[1] in self._with_stills:
            return False
        if stills and (name in self._with_numbers or name.endswith(_FILE_ENDINGS)):
            return False
        if not self._taken.add(name):
            return False
        if stills:
            self._with_stills.add(name)
        if numbered:
            self._with_numbers.add(numbered[1])
        return True


class HashSet:
    """A set at 8 bytes a member. Python's own takes over 100, and there is one for each input."""

    def __init__(self) -> None:
        self._buckets = [array("q") for _ in range(1024)]

    def __contains__(self, member: object) -> bool:
        bucket = self._buckets[(number := hash(member)) % 1024]
        place = bisect_left(bucket, number)
        return place < len(bucket) and bucket[place] == number

    def add(self, member: object) -> bool:
        """Whether it was new."""
        bucket = self._buckets[(number := hash(member)) % 1024]
        place = bisect_left(bucket, number)
        new = place == len(bucket) or bucket[place] != number
        if new:
            bucket.insert(place, number)
        return new


def is_name(name: str) -> bool:
    """Whether a name from a journal, which anybody may have written, could be one of ours."""
    return not _UNSAFE.search(name) and "/../" not in f"/{name}/"


def split_path(path: str) -> tuple[str, str]:
    """As `os.path.split`, in a third of the time, but the folder keeps its last separator."""
    if os.altsep:
        return os.path.split(path)
    folder, separator, name = path.rpartition("/")
    return folder + separator, name


def _as_folders(parts: list[str]) -> str:
    """No folder may be called as one of our files is."""
    return "".join(
        f"{part}~/" if part.lower().endswith(_FILE_ENDINGS) else f"{part}/"
        for part in map(_safe, parts)
    )


def _safe(part: str) -> str:
    part = _UNSAFE.sub("_", part)
    if len(encoded := part.encode()) > _LONGEST_PART:
        stem, ending = posixpath.splitext(part)
        start = stem.encode()[: _LONGEST_PART - 50].decode(errors="ignore")
        return f"{start}~{hashlib.blake2b(encoded, digest_size=4).hexdigest()}{ending[:8]}"
    return part if part not in ("", ".", "..") else "input"
