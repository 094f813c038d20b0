"""Whether an input is one that a run has met before: by its place, and by its content."""

import filecmp
import os
import stat
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import islice

from msgspec.structs import replace as revised
from xxhash import xxh3_64

from trt_skin.outputs.naming import HashSet, split_path
from trt_skin.record.index import Record, identity
from trt_skin.record.journal import Brief, Listed
from trt_skin.sources.inputs import Input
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


class FormerPlaces:
    """Finds the earlier line of an input that the record has at another place.

    Either a link joins the two places, or the old one has gone and the input is named as before.
    """

    def __init__(self, record: Record, places: Places) -> None:
        self._record, self._places = record, places
        self._adopted: set[int] = set()

    def earlier(self, today: Listed, is_same: Callable[[Listed], bool]) -> Listed | None:
        """`is_same` says whether a line is of today's content, which no link vouches for."""
        target = os.path.realpath(today.path) if os.path.islink(today.path) else today.path
        linked, gone = self._displaced
        at_target = identity(target, today.member, today.repeat)
        own = [at_target] if target != today.path else []
        found = next(self._unlisted([*own, *linked.get(at_target, ())]), None)
        if found is None:
            namesakes = gone.get(identity(today.source, today.member, today.repeat), ())
            found = next(filter(is_same, self._unlisted(namesakes)), None)
        if found:
            self._adopted.add(found.key)
        return found

    def _unlisted(self, identities: Sequence[int]) -> Iterator[Listed]:
        for line in filter(None, map(self._record.find, identities)):
            if line.key not in self._adopted and not self._places.is_listed(line.path):
                yield line

    @cached_property
    def _displaced(self) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
        """Identities: by where a link now takes them, and by their source if they have gone."""
        linked: dict[int, list[int]] = defaultdict(list)
        gone: dict[int, list[int]] = defaultdict(list)
        for line in self._record.inputs():
            path, rest = line.path, (line.member, line.repeat)
            try:
                is_link = stat.S_ISLNK(os.lstat(path).st_mode)
            except (OSError, ValueError):
                gone[identity(line.source, *rest)].append(identity(path, *rest))
                continue
            if (real := os.path.realpath(path) if is_link else self._places.of(path)) != path:
                linked[identity(real, *rest)].append(identity(path, *rest))
        return linked, gone


class Move:
    """The output folder was at `old` and is at `new`. Which inputs have come along with it?

    Inputs share that fate by their branch: the topmost folder that holds them and not `old`.
    """

    def __init__(self, old: str, new: str, places: Places, record: Record) -> None:
        self._old, self._new, self._places, self._record = old, new, places, record
        self._runs = [run.number for run in record.runs if run.folder == old]
        self._fork = lru_cache(maxsize=256)(self._fork_of)
        self._in_use: set[str] = set()  # branches that today's sources name at their old place
        self._left: set[str] = set()  # that still have files there
        self._arrived: set[str] = set()  # that have files at the new place
        samples: dict[str, dict[str, Listed]] = defaultdict(dict)  # by top, then by new place
        for listed in record.inputs_of(self._runs):
            top, branch, moved = self._moved(listed.path)
            stays, arrived = os.path.exists(listed.path), os.path.exists(moved)
            if stays:
                self._left.add(branch)
                if places.is_listed(listed.path):
                    self._in_use.add(branch)
            if arrived:
                self._arrived.add(branch)
                if len(samples[top]) < _COMPARED:
                    samples[top].setdefault(moved, listed)
        self._copied = {
            top for top, some in samples.items() if any(map(self._is_copy, some.values(), some))
        }

    def lines(self) -> Iterator[Listed]:
        """The inputs that were listed from `old`, each at its present place."""
        for listed in self._record.inputs_of(self._runs):
            yield revised(listed, path=self._place_of(listed.path))

    def _place_of(self, path: str) -> str:
        top, branch, moved = self._moved(path)
        if branch in self._in_use:
            return path
        if branch in self._left:
            return moved if top in self._copied and branch in self._arrived else path
        came = branch in self._arrived or top in self._copied or not os.path.isdir(top)
        return moved if came else path

    def _is_copy(self, listed: Listed, moved: str) -> bool:
        """It has the same bytes or, if all have changed since, is named as before."""
        named = listed.source.removesuffix(f"/{listed.member}")
        if os.path.isdir(self._old) and self._places.of(named) == moved:
            return True
        # The old place may hold other pictures by now, so the record is asked first.
        answer = next(self._record.answers(listed.key), None)
        was_read = answer is not None and _is_as_read(moved, listed.member, answer)
        return was_read or have_same_bytes(listed.path, moved)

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


def _is_as_read(path: str, member: str, answer: Brief) -> bool:
    """Whether the file, or one of an archive's first members, is what gave this answer."""
    if not member:
        return not {answer.stamp, answer.content}.isdisjoint(filter(None, marks_of(path)))
    from trt_skin.sources.archives import members

    first = islice(members(path, Counter()), _COMPARED if os.path.isfile(path) else 0)
    return any((given.member, given.version) == (member, answer.content) for given in first)


def have_same_bytes(first: str, second: str) -> bool:
    try:
        return filecmp.cmp(first, second, shallow=False)
    except (OSError, ValueError):
        return False
