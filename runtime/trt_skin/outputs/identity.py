"""Whether an input is one that a run has met before: by its place, and by its content."""

import filecmp
import os
import stat
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache

from xxhash import xxh3_64

from trt_skin.outputs.naming import HashSet, split_path
from trt_skin.record.index import Record, identity
from trt_skin.record.journal import Listed
from trt_skin.sources.item import Input
from trt_skin.sources.listing import Listing, ManifestInput

_LARGEST_HASHED = 1 << 28  # bytes; a larger file is known by its stamp alone
_COARSEST_CLOCK = 2_000_000_000  # nanoseconds between the times that FAT can store
_COMPARED = 50  # files that are compared to tell a copy of a folder from another folder


def file_of(given: Input) -> str:
    """The input's file, or its archive."""
    if isinstance(given, ManifestInput):
        return given.path
    return given.source[: -len(given.member) - 1] if given.member else given.source


def stamp_of(path: str) -> str:
    """Cheap, and another after any change to the file, as after a copy. Empty for no file."""
    try:
        return _stamp(os.stat(path))
    except (OSError, ValueError):
        return ""


def marks_of(path: str) -> tuple[str, str]:
    """The file's stamp, and its size and hash. Either is empty if it cannot be trusted."""
    try:
        status = os.stat(path)
        # A second change within one tick of the file system's clock would leave the stamp as it is.
        age = time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns)
        stamp = _stamp(status) if abs(age) > _COARSEST_CLOCK else ""
        if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_HASHED:
            return stamp, ""
        content = xxh3_64()
        with open(path, "rb", buffering=0) as file:
            while piece := file.read(1 << 17):
                content.update(piece)
    except (OSError, ValueError):
        return "", ""
    return stamp, f"{status.st_size} {content.hexdigest()}"


def _stamp(status: os.stat_result) -> str:
    if not stat.S_ISREG(status.st_mode):
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


class Places:
    """Where a listing's inputs really are, however they were named.

    A link to a file is a place of its own, since it may come to lead to another picture.
    """

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._real = lru_cache(maxsize=256)(lambda f: os.path.join(os.path.realpath(f), ""))

    def of(self, path: str) -> str:
        folder, name = split_path(path)
        return self._real(folder) + name

    def is_listed(self, place: str) -> bool:
        return os.path.normcase(place) in self._listed

    @cached_property
    def _listed(self) -> HashSet:
        listed = HashSet()
        for given in self._listing.preview():
            listed.add(os.path.normcase(self.of(file_of(given))))
        return listed


class Links:
    """Finds the earlier input that is now named through a link to its file, or no longer is."""

    def __init__(self, record: Record, places: Places) -> None:
        self._record, self._places = record, places
        self._adopted: set[int] = set()

    def earlier(self, place: str, member: str) -> Listed | None:
        target = os.path.realpath(place) if os.path.islink(place) else place
        for other in (target, *self._to.get(target, ())):
            found = self._record.find(identity(other, member)) if other != place else None
            if found and found.key not in self._adopted and not self._places.is_listed(other):
                self._adopted.add(found.key)
                return found
        return None

    @cached_property
    def _to(self) -> dict[str, dict[str, None]]:
        links: dict[str, dict[str, None]] = defaultdict(dict)
        for listed in self._record.inputs():
            if os.path.islink(listed.path):
                links[os.path.realpath(listed.path)][listed.path] = None
        return links


class Move:
    """The output folder was at `old` and is at `new`. Which inputs have come along with it?

    Inputs share that fate by their branch: the topmost folder that holds them and not `old`.
    """

    def __init__(self, old: str, new: str, places: Places, inputs: Iterable[Listed]) -> None:
        self._old, self._new, self._places = old, new, places
        self._fork = lru_cache(maxsize=256)(self._fork_of)
        self._in_use: set[str] = set()  # branches that today's sources name at their old place
        self._left: set[str] = set()  # that still have files there
        self._arrived: set[str] = set()  # that have files at the new place
        pairs: dict[str, list[tuple[Listed, str]]] = defaultdict(list)
        for listed in inputs:
            top, branch, moved = self._moved(listed.path)
            stays, arrived = os.path.exists(listed.path), os.path.exists(moved)
            if stays:
                self._left.add(branch)
                if places.is_listed(listed.path):
                    self._in_use.add(branch)
            if arrived:
                self._arrived.add(branch)
            if len(pairs[top]) < _COMPARED:
                pairs[top].append((listed, moved))
        self._copied = {top for top, both in pairs.items() if any(self._copies(both))}

    def place_of(self, path: str) -> str:
        top, branch, moved = self._moved(path)
        if branch in self._in_use:
            return path
        if branch in self._left:
            return moved if top in self._copied and branch in self._arrived else path
        came = branch in self._arrived or top in self._copied or not os.path.isdir(top)
        return moved if came else path

    def _copies(self, pairs: list[tuple[Listed, str]]) -> Iterator[bool]:
        """A copy has the same bytes or, if all have changed since, is named as before."""
        for listed, moved in pairs:
            named = listed.source.removesuffix(f"/{listed.member}")
            yield os.path.isdir(self._old) and self._places.of(named) == moved
            yield have_same_bytes(listed.path, moved)

    def _moved(self, path: str) -> tuple[str, str, str]:
        """The folder that it shared with the output folder, its branch, and its possible place."""
        folder, name = os.path.split(path)
        top, branch, moved = self._fork(folder)
        return top, branch, os.path.join(moved, name)

    def _fork_of(self, folder: str) -> tuple[str, str, str]:
        try:
            top = os.path.commonpath([folder, self._old])
            branch = os.path.join(top, os.path.relpath(folder, top).split(os.sep)[0])
            moved = os.path.join(self._new, os.path.relpath(folder, self._old))
        except ValueError:  # another drive, or no file's path
            return folder, folder, folder
        return top, branch, os.path.normpath(moved)


def have_same_bytes(first: str, second: str) -> bool:
    try:
        return filecmp.cmp(first, second, shallow=False)
    except (OSError, ValueError):
        return False
