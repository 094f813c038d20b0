"""The inputs in a folder, or that match a pattern, in an order that is the same everywhere."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePath

from trt_skin.decode.read import unreadable
from trt_skin.outputs.layout import FOLDERS, is_journal
from trt_skin.sources.item import Item
from trt_skin.sources.kinds import is_passed_over, kind_of_file

Tally = Counter[str]  # what was left out, by reason
NOT_IMAGES = "files passed over as not images"

_Patterns = set[tuple[str, ...]]  # what is left to match below a folder, part by part
_EVERYTHING: _Patterns = {("**",)}


def walk(folder: str, tally: Tally) -> Iterator[Item]:
    return _walk(folder, _EVERYTHING, tally, set())


def is_pattern(source: str) -> bool:
    return re.search(r"[*?[]", source) is not None


def split_pattern(pattern: str) -> tuple[str, list[str]]:
    """The deepest folder that the pattern names outright, brackets and all, and the rest."""
    parts = list(PurePath(pattern).parts)
    folder = ""
    while len(parts) > 1 and os.path.isdir(deeper := os.path.join(folder, parts[0])):
        folder, parts = deeper, parts[1:]
    return folder, parts


def matches(pattern: str, tally: Tally) -> Iterator[Item]:
    """As in a shell, with `**` for any depth, but blind to letter case."""
    folder, parts = split_pattern(pattern)
    return _walk(folder, {tuple(part.lower() for part in parts)}, tally, set())


def _walk(
    folder: str, patterns: _Patterns, tally: Tally, visited: set[tuple[int, int]]
) -> Iterator[Item]:
    try:
        status = os.stat(folder or ".")
        if (identity := (status.st_dev, status.st_ino)) in visited:
            return
        visited.add(identity)
        names, subfolders = _entries(folder or ".")
    except OSError as error:
        yield Item(folder, unreadable(error))
        return
    prefix = os.path.join(folder, "")
    for name in names:
        rest = patterns if patterns is _EVERYTHING else _after(patterns, name.lower())
        if rest and name in subfolders:
            yield from _walk(prefix + name, rest, tally, visited)
        elif rest is _EVERYTHING:
            if kind := kind_of_file(path := prefix + name):
                yield Item(path, path, kind)
            else:
                tally[NOT_IMAGES] += 1


def _entries(folder: str) -> tuple[list[str], set[str]]:
    """The sorted names, and which of them are folders. What a run wrote here is left out."""
    names, subfolders = [], set()
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_passed_over(entry.name):
                continue
            if entry.is_symlink():
                if os.path.isdir(entry):
                    if Path(folder).resolve().is_relative_to(Path(entry).resolve()):
                        continue  # a link back up
                    subfolders.add(entry.name)
            elif entry.is_dir():
                subfolders.add(entry.name)
            elif not entry.is_file():
                continue  # a pipe or a device would block its reader
            names.append(entry.name)
    if subfolders.intersection(FOLDERS) and any(map(is_journal, names)):
        names = [name for name in names if name not in FOLDERS]
    names.sort()
    return names, subfolders


def _after(patterns: _Patterns, name: str) -> _Patterns:
    """What is left of the patterns after `name`. A folder that matches in full is read in full."""
    rest: _Patterns = set()
    for pattern in patterns:
        if pattern[0] == "**":
            rest |= {pattern, *(_after({pattern[1:]}, name) if pattern[1:] else [()])}
        elif name == pattern[0] or fnmatchcase(name, pattern[0]):
            rest.add(pattern[1:])
    return _EVERYTHING if () in rest or rest > _EVERYTHING else rest
