"""The inputs in a folder, or that match a pattern, in an order that is the same everywhere."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from trt_skin.decode.failures import unreadable
from trt_skin.errors import ImageError
from trt_skin.sources.inputs import Input
from trt_skin.sources.kinds import NOT_A_FILE, is_passed_over, kind_by_name, kind_of_file

if TYPE_CHECKING:
    from trt_skin.record.written import Written

Tally = Counter[str]  # what was left out, by reason
NOT_IMAGES = "files passed over as not images"
DEEPEST = 200  # folders below a source

_Patterns = set[tuple[str, ...]]  # what is left to match below a folder, part by part
_EVERYTHING: _Patterns = {("**",)}
_Within = list[tuple["Written", str]]  # the output folders around a folder, and its path in each


def is_pattern(source: str) -> bool:
    return re.search(r"[*?[]", source) is not None


def split_pattern(pattern: str) -> tuple[str, list[str]]:
    """The deepest folder that the pattern names outright, brackets and all, and the rest."""
    parts = list(PurePath(pattern).parts)
    folder = ""
    while len(parts) > 1 and os.path.isdir(deeper := os.path.join(folder, parts[0])):
        folder, parts = deeper, parts[1:]
    return folder, parts


def files_below(folder: str) -> Iterator[str]:
    """Every file at any depth, whatever it holds, but for litter and what a run wrote."""
    return (path for path, error in Walker().files(folder) if error is None)


class Walker:
    """Leaves out what the record of each output folder that it meets calls ours.

    A source that lies inside an output folder is read whole, unless that is `output`.
    """

    def __init__(self, output: Path | None = None) -> None:
        self._output = output and output.resolve()
        self._written: dict[str, Written] = {}

    def inputs(self, folder: str, tally: Tally) -> Iterator[Input]:
        return _inputs(self.files(folder), tally)

    def matches(self, pattern: str, tally: Tally) -> Iterator[Input]:
        """As in a shell, with `**` for any depth, but blind to letter case."""
        folder, parts = split_pattern(pattern)
        return _inputs(self.files(folder, {tuple(part.lower() for part in parts)}), tally)

    def files(
        self, folder: str, patterns: _Patterns = _EVERYTHING
    ) -> Iterator[tuple[str, ImageError | None]]:
        """Each path, with the reason if it cannot be read."""
        return self._walk(folder, patterns, self._within_output(folder), set(), 0)

    def _walk(
        self,
        folder: str,
        patterns: _Patterns,
        within: _Within,
        visited: set[tuple[int, int]],
        depth: int,
    ) -> Iterator[tuple[str, ImageError | None]]:
        if depth > DEEPEST:
            cause = f"it lies over {DEEPEST} folders deep: give this folder as a source"
            yield folder, ImageError(cause)
            return
        try:
            status = os.stat(folder or ".")
            if (identity := (status.st_dev, status.st_ino)) in visited:
                return
            visited.add(identity)
            names, odd = _entries(folder or ".")
        except OSError as error:
            yield folder, unreadable(error)
            return
        if any(name.startswith("journal.") and name.endswith(".jsonl") for name in names):
            within = [*within, (self._written_in(folder), "")]
        for written, inside in within:
            written.catch_up()
            names = [n for n in names if odd.get(n, "pipe") != "pipe" or inside + n not in written]
        prefix = os.path.join(folder, "")
        for name in names:
            rest = patterns if patterns is _EVERYTHING else _after(patterns, name.lower())
            what, path = odd.get(name), prefix + name
            if what is None or what == "pipe":
                if rest is _EVERYTHING:
                    yield path, ImageError(NOT_A_FILE) if what else None
            elif rest:
                below = [(written, f"{inside}{name}/") for written, inside in within]
                below += self._within_output(path) if what == "link" else []
                yield from self._walk(path, rest, below, visited, depth + 1)

    def _within_output(self, folder: str) -> _Within:
        if self._output is None or self._output not in (real := Path(folder).resolve()).parents:
            return []
        inside = real.relative_to(self._output).as_posix()
        return [(self._written_in(str(self._output)), f"{inside}/")]

    def _written_in(self, folder: str) -> "Written":
        from trt_skin.record.written import Written

        real = os.path.realpath(folder)
        return self._written.setdefault(real, Written(real))


def _inputs(files: Iterator[tuple[str, ImageError | None]], tally: Tally) -> Iterator[Input]:
    for path, error in files:
        if error is not None:
            yield Input(path, error)
        elif kind := kind_by_name(path) or kind_of_file(path):
            yield Input(path, path, kind)
        else:
            tally[NOT_IMAGES] += 1


def _entries(folder: str) -> tuple[list[str], dict[str, str]]:
    """The sorted names, and which of them are a `folder`, a `link` to one, or a `pipe`."""
    names, odd = [], {}
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if is_passed_over(name):
                continue
            if not entry.is_file(follow_symlinks=False):
                if os.path.isdir(entry):
                    link = entry.is_symlink() or entry.is_junction()
                    if link and Path(folder).resolve().is_relative_to(Path(entry).resolve()):
                        continue  # a link back up
                    odd[name] = "link" if link else "folder"
                elif os.path.exists(entry) and not os.path.isfile(entry):
                    if not kind_by_name(name):
                        continue
                    odd[name] = "pipe"  # or a device: it would block its reader
            names.append(name)
    names.sort()
    return names, odd


def _after(patterns: _Patterns, name: str) -> _Patterns:
    """What is left of the patterns after `name`. A folder that matches in full is read in full."""
    rest: _Patterns = set()
    for pattern in patterns:
        if pattern[0] == "**":
            rest |= {pattern, *(_after({pattern[1:]}, name) if pattern[1:] else [()])}
        elif name == pattern[0] or fnmatchcase(name, pattern[0]):
            rest.add(pattern[1:])
    return _EVERYTHING if () in rest or rest > _EVERYTHING else rest
