"""Which files in an output folder are ours to replace or delete.

Ours is a file that the record says we wrote and that is unchanged since, or one under a name that
an unfinished run had claimed. Nothing else is ever touched.
"""

import hashlib
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64

from trt_skin.errors import TrtSkinError
from trt_skin.outputs import layout
from trt_skin.record.index import Record
from trt_skin.record.journal import any_still

_ACCESS_SEES_LINKS = os.access in os.supports_follow_symlinks
_SPARE_BITS = 11  # what is left is exact in any reader of JSON


def hash_of(content: bytes) -> int:
    return xxh3_64(content).intdigest() >> _SPARE_BITS


def hash_of_file(path: str) -> int | None:
    """None for what is no plain file. We write no links."""
    try:
        if not stat.S_ISREG(os.lstat(path).st_mode):
            return None
        with open(path, "rb", buffering=0) as file:
            digest = hashlib.file_digest(file, xxh3_64).digest()
    except (OSError, ValueError):
        return None
    return int.from_bytes(digest) >> _SPARE_BITS


_EMPTY = hash_of(b"")


class ForeignFileError(TrtSkinError):
    def __init__(self, folder: Path, names: list[str]) -> None:
        others = f" (and {len(names) - 1} more)" * (len(names) > 1)
        super().__init__(
            f"{folder / names[0]}{others} is in the way, and is not as trt-skin wrote it, so no "
            "option replaces it: move it elsewhere, or choose another folder with -o"
        )


class Ownership:
    """Paths are those of the record: relative to the output folder, with forward slashes."""

    def __init__(self, folder: Path, record: Record) -> None:
        self._prefix, self._record = os.path.join(folder, ""), record

    def is_ours(self, name: str) -> bool:
        content, record = hash_of_file(self._prefix + name), self._record
        if content is None:
            return False
        lost_in_a_power_cut = content == _EMPTY and record.is_live(name)
        return record.wrote(name, content) or record.is_claimed(name) or lost_in_a_power_cut

    def present(self, names: Iterable[str]) -> Iterator[str]:
        """The files that have these names now, where a `*` is any still's number."""
        for name in names:
            if "*" in name:
                folder = name.rpartition("/")[0]
                stills = (f"{folder}/{entry}" for entry in self._entries(folder))
                yield from (still for still in stills if any_still(still) == name)
            elif _exists(self._prefix + name):
                yield name

    def remove(self, names: Iterable[str]) -> list[str]:
        """Delete those that are ours, and the folders that this leaves empty. Return the others."""
        emptied, others = set(), []
        for name in self.present(filter(layout.is_inside, names)):
            if self.is_ours(name):
                os.unlink(self._prefix + name)
                emptied.add(name.rpartition("/")[0])
            else:
                others.append(name)
        self._prune(emptied)
        return others

    def remove_partial(self, names: Iterable[str]) -> None:
        """Delete what a kill left of the files that were being written under these claims."""
        claimed = set(filter(layout.is_inside, names))
        folders = {name.rpartition("/")[0] for name in claimed}
        for folder in folders:
            for entry in self._entries(folder):
                name = f"{folder}/{entry[1:].removesuffix('.part')}"
                if entry == layout.partial_name(name) and claimed & {name, any_still(name)}:
                    os.unlink(f"{self._prefix}{folder}/{entry}")
        self._prune(folders)

    def _entries(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(self._prefix + folder))
        except OSError:
            return []

    def _prune(self, folders: set[str]) -> None:
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):
                while folder:
                    os.rmdir(self._prefix + folder)
                    folder = folder.rpartition("/")[0]


def _exists(path: str) -> bool:
    """As `os.path.lexists`, at half the cost where the system allows it."""
    if _ACCESS_SEES_LINKS:
        return os.access(path, os.F_OK, follow_symlinks=False)
    return os.path.lexists(path)
