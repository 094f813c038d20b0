"""From a table's cell to the file that it names."""

import filecmp
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property, partial

from trt_skin.sources.folders import files_below
from trt_skin.sources.tables import TableError, folded, is_picture, unquote, whole_number

_MASK_FOLDER = re.compile(r"(?:.*[\s_-])?(?:masks?|segmentations?|ground_?truth|gt|labels)", re.I)
_ANCHOR = re.compile(r"^(?:[a-z]:)?/+")  # how a full path starts
_NUMBER_MARK = "\0"  # sets a file's number apart from its name, which cannot hold this
_DEEPEST = 8  # parts in a path that is looked for by name
_NOT_PICTURES = (".json", ".xml", ".txt", ".csv", ".xmp")  # notes that share an image's name


class FileFinder:
    """Finds the file that a cell names, by its path or else by its name among `files`.

    Names match in any letter case, with or without their extension, and from any folder on.
    """

    def __init__(self, files: Iterable[str], working_folder: bool = True) -> None:
        self._files = files  # not listed until a path fails
        self._working_folder = working_folder
        self._by_tail: dict[int, dict[str, list[tuple[str, str]]]] = {}

    def for_column(
        self, cells: Collection[str], folder: str, by_name: bool = True
    ) -> Callable[[str], str | None]:
        """How to find the file for one of a column's `cells`, which depends on all of them."""
        if any(self._at_path(cell, folder) for cell in cells):
            # Beside true paths, a file of the same name elsewhere is another picture.
            return partial(self.find, folder=folder, anywhere=False)
        if tails := _from_shared_folder(cells):
            return lambda cell: self.find(tails.get(cell, cell), folder)
        return partial(self.find, folder=folder, anywhere=by_name)

    def find(self, written: str, folder: str, anywhere: bool = True) -> str | None:
        """Without `anywhere`, only the letter case may differ, or the extension be left off."""
        if path := self._at_path(written, folder):
            return path
        tail = _tidied(written)
        named = self._ending_in(tail)
        if not named and anywhere and is_picture(tail):  # all were converted to another format
            named = self._ending_in(posixpath.splitext(tail)[0])
        if not named and anywhere and (number := whole_number(tail)):
            named = self._ending_in(f"{_NUMBER_MARK}{number}")
        here = posixpath.join(_comparable(os.path.abspath(folder)), "")
        found = [path for path, above in named if above == here]
        found = found or [path for path, _ in named if anywhere]
        for other in found[1:]:
            if not filecmp.cmp(found[0], other, shallow=False):
                raise TableError(f"'{written}' could be {found[0]} or {other}: give its full path")
        return found[0] if found else None

    def _at_path(self, written: str, folder: str) -> str | None:
        return at_path(written, folder, self._working_folder)

    def _ending_in(self, tail: str) -> list[tuple[str, str]]:
        """Each such file, with the part of its path before `tail`."""
        if (depth := tail.count("/") + 1) > _DEEPEST:
            return []
        if depth not in self._by_tail:
            index = self._by_tail[depth] = defaultdict(list)
            for path, form in self._forms:
                above, *parts = form.rsplit("/", depth)
                index["/".join(parts)].append((path, f"{above}/"))
        return self._by_tail[depth].get(tail, [])

    @cached_property
    def _forms(self) -> list[tuple[str, str]]:
        return [(path, form) for path in self._files for form in _forms_of(path)]


def at_path(written: str, folder: str, working_folder: bool = True) -> str | None:
    """The file at a path from a table's `folder` or, failing that, from the working folder."""
    return next(filter(os.path.isfile, _places(written, folder, working_folder)), None)


def why_no_file(written: str, folder: str) -> str:
    """What a cell names, when no file was found for it."""
    place = next(filter(os.path.exists, _places(written, folder)), None)
    if place is None or os.path.isfile(place):
        return "names no file that exists: check the path"
    if os.path.isdir(place):
        return "names a folder: give each image a row of its own"
    return "names a pipe or a device: save the image as a file"


def _places(written: str, folder: str, working_folder: bool = True) -> Iterator[str]:
    spellings = dict.fromkeys([written, written.replace("\\", "/")]) if written else ()
    bases = (folder, "") if working_folder else (folder,)
    return (os.path.join(base, path) for base in bases for path in spellings)


def pictures_near(folder: str) -> Iterator[str]:
    """Below the table, and in `images` beside its folder, as Derm7pt has them."""
    beside = os.path.normpath(os.path.join(folder, os.pardir, "images"))
    for root in (folder, *[beside] * os.path.isdir(beside)):
        for path in files_below(root):
            if not any(map(is_mask_folder, os.path.relpath(path, root or ".").split(os.sep)[:-1])):
                yield path


def is_mask_folder(name: str) -> bool:
    return _MASK_FOLDER.fullmatch(name) is not None


def _from_shared_folder(cells: Iterable[str]) -> dict[str, str]:
    """Full paths, as of another computer, cut to start at the deepest folder that holds all."""
    paths = {cell: _tidied(cell) for cell in cells if cell}
    if not (paths and all(map(_ANCHOR.match, paths.values()))):
        return {}
    paths = {cell: _ANCHOR.sub("", path) for cell, path in paths.items()}
    shared = posixpath.commonpath([posixpath.dirname(path) for path in paths.values()])
    above = posixpath.join(posixpath.dirname(shared), "")
    return {cell: path.removeprefix(above) for cell, path in paths.items()}


def _forms_of(path: str) -> set[str]:
    """In full, without its extension and, if its name is a number, as that."""
    if (full := _comparable(os.path.abspath(path))).endswith(_NOT_PICTURES):
        return set()
    bare = posixpath.splitext(full)[0]
    folder, name = posixpath.split(bare)
    number = whole_number(name)
    return {full, bare, f"{folder}/{_NUMBER_MARK}{number}"} if number else {full, bare}


def _tidied(written: str) -> str:
    return posixpath.normpath(_comparable(unquote(written)))


def _comparable(path: str) -> str:
    return folded(path.replace("\\", "/"))
