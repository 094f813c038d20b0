"""What a table of images means: which column has which role, and where each file lies."""

import filecmp
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from trt_skin.sources.folders import files_below
from trt_skin.sources.tables import (
    NoHeaderError,
    Row,
    Source,
    Table,
    TableError,
    column_key,
    folded,
    is_picture,
    read_list,
    read_table,
    some,
    unquote,
)

# The names that a role's column goes by, best first: ours, then those of the public sets.
COLUMNS = {
    "image": (
        *("image", "path", "file", "filename", "file_name", "image_path", "source"),
        *("image_name", "image_id", "isic_id", "img_id", "derm"),
    ),
    "mask": ("mask", "mask_path", "mask_file_name"),
    "label": ("label", "dx", "diagnosis", "diagnostic", "diagnosis_3", "diagnosis_2", "class"),
    "malignant": ("malignant", "benign_malignant", "diagnosis_1"),
    "lesion": ("lesion_id", "lesion", "case_num"),
    "patient": ("patient_id", "patient"),
    "group": ("group",),
    "split": ("split",),
    "type": ("image_type",),
}
_MASK_FOLDER = re.compile(r"(?:.*[\s_-])?(?:masks?|segmentations?|ground_?truth|gt|labels)", re.I)
_DEEPEST = 8  # parts in a path that is looked for by name
_NOT_PICTURES = (".json", ".xml", ".txt", ".csv", ".xmp")  # notes that share an image's name


class NoColumnError(TableError):
    """The user named a column that the data lacks."""

    def __init__(self, where: Source, title: str, titles: Collection[str]) -> None:
        seen = f"choose from {some(titles, 30)}" if titles else "add a table that has it"
        super().__init__(f"{where} has no column '{title}': {seen}")
        self.title = title


@dataclass(frozen=True)
class Glossary:
    """The user's own words: `--column` and `--map`."""

    columns: Mapping[str, str] = field(default_factory=dict)  # role: title, or "" for no column
    labels: Mapping[str, str] = field(default_factory=dict)  # as written: as the bundle has it

    def names(self, role: str) -> tuple[str, ...]:
        """The keys that a role's column may have. One that the user gave a role has no other."""
        if role in self.columns:
            return tuple(filter(None, [column_key(self.columns[role])]))
        taken = set(map(column_key, self.columns.values()))
        return tuple(name for name in COLUMNS[role] if name not in taken)

    def mapped(self, written: str) -> str | None:
        return self._labels.get(column_key(written))

    def check(self, where: Source, columns: Mapping[str, str]) -> None:
        """Refuse a `--column` that names none of `columns`."""
        for title in self.columns.values():
            if title and column_key(title) not in columns:
                raise NoColumnError(where, title, columns.values())

    @cached_property
    def _labels(self) -> dict[str, str]:
        return {column_key(old): new for old, new in self.labels.items()}


NO_GLOSSARY = Glossary()


@dataclass(frozen=True, slots=True)
class Entry:
    line: int
    written: str  # the image's cell
    path: str | None
    error: str | None  # why there is no path
    cells: dict[str, str]
    lesion: str
    patient: str
    ambiguous: bool = False  # several files fit its name

    @property
    def lesion_key(self) -> tuple[str, str]:
        """Clinics number lesions within each patient, so a lesion's own name may repeat."""
        return self.patient, self.lesion


@dataclass(frozen=True)
class Manifest:
    path: str
    columns: dict[str, str]  # key: title
    roles: dict[str, str]  # role: key
    entries: list[Entry]

    def key(self, title: str) -> str:
        """The key in `Entry.cells` of a column that the user named."""
        if (key := column_key(title)) not in self.columns:
            raise NoColumnError(self.path, title, self.columns.values())
        return key

    def describe(self) -> Iterator[str]:
        """What was understood, to be shown before the work starts."""
        missing = sum(entry.path is None for entry in self.entries)
        yield f"{self.path}: {len(self.entries) - missing:,} images" + (
            f", and {missing:,} rows whose file was not found" if missing else ""
        )
        if len(self.columns) > 1:
            yield from describe_columns(self.columns, {r: [key] for r, key in self.roles.items()})


class FileFinder:
    """Finds the file that a cell names, by its path or else by its name among `files`.

    Names match in any letter case, with or without their extension, and from any folder on.
    """

    def __init__(self, files: Iterable[str], working_folder: bool = True) -> None:
        self._files = files  # not listed until a path fails
        self._working_folder = working_folder
        self._by_tail: dict[int, dict[str, list[tuple[str, str]]]] = {}

    def find(self, written: str, folder: str, anywhere: bool = True) -> str | None:
        """Without `anywhere`, only the letter case may differ, or the extension be left off."""
        if path := self.at_path(written, folder):
            return path
        tail = posixpath.normpath(_comparable(unquote(written)))
        named = self._ending_in(tail)
        if not named and anywhere and is_picture(tail):  # all were converted to another format
            named = self._ending_in(posixpath.splitext(tail)[0])
        here = posixpath.join(_comparable(os.path.abspath(folder)), "")
        found = [path for path, above in named if above == here]
        found = found or [path for path, _ in named if anywhere]
        for other in found[1:]:
            if not filecmp.cmp(found[0], other, shallow=False):
                raise TableError(f"'{written}' could be {found[0]} or {other}: give its full path")
        return found[0] if found else None

    def at_path(self, written: str, folder: str) -> str | None:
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
        return [
            (path, form)
            for path in self._files
            if not (full := _comparable(os.path.abspath(path))).endswith(_NOT_PICTURES)
            for form in {full, posixpath.splitext(full)[0]}
        ]


def read_manifest(path: Source, glossary: Glossary = NO_GLOSSARY) -> Manifest:
    """Read a table of images, or a list with one path to a line."""
    path = os.fspath(path)
    table = _image_table(path, glossary)
    glossary.check(path, table.columns)
    finder = FileFinder(_pictures_near(os.path.dirname(path)))
    manifest = manifest_of(path, table, glossary, finder)
    if key := manifest.roles.get("label"):
        for entry in manifest.entries if glossary.labels else ():
            label = glossary.mapped(entry.cells[key])
            entry.cells[key] = entry.cells[key] if label is None else label
    return manifest


def manifest_of(path: str, table: Table, glossary: Glossary, finder: FileFinder) -> Manifest:
    """Give roles to the columns of a `table` that has one for images, and find its files."""
    folder = os.path.dirname(path)
    present = {role: [n for n in glossary.names(role) if n in table.columns] for role in COLUMNS}
    roles = {role: names[0] for role, names in present.items() if names}
    roles["image"] = _image_column(table, present["image"], folder, finder)
    # Where other rows give true paths, a file of the same name elsewhere is another picture.
    anywhere = not any(finder.at_path(row.cells[roles["image"]], folder) for row in table.rows)

    def entry(row: Row) -> Entry:
        cells, found, doubt = row.cells, None, ""
        written, lesion, patient = (
            cells[roles[role]] if role in roles else "" for role in ("image", "lesion", "patient")
        )
        try:
            found = finder.find(written, folder, anywhere)
        except TableError as error:
            doubt = f"is ambiguous, as {error}"
        cause = doubt or "names no file that exists: check the path"
        error_text = None if found else f"{path}, line {row.line} {cause}"
        return Entry(row.line, written, found, error_text, cells, lesion, patient, bool(doubt))

    return Manifest(path, table.columns, roles, list(map(entry, table.rows)))


def at_path(written: str, folder: str, working_folder: bool = True) -> str | None:
    """The file at a path from a table's `folder` or, failing that, from the working folder."""
    spellings = dict.fromkeys([written, written.replace("\\", "/")]) if written else ()
    bases = (folder, "") if working_folder else (folder,)
    places = (os.path.join(base, path) for base in bases for path in spellings)
    return next(filter(os.path.isfile, places), None)


def describe_columns(columns: Mapping[str, str], roles: Mapping[str, list[str]]) -> Iterator[str]:
    used = [
        f"{role}={'/'.join(columns[key] for key in roles[role])}"
        for role in COLUMNS
        if roles.get(role)
    ]
    if used:
        yield f"  columns  {some(used)}"
    taken = {key for keys in roles.values() for key in keys}
    if others := [title for key, title in columns.items() if key not in taken]:
        yield f"  others   {some(others)}"


def is_mask_folder(name: str) -> bool:
    return _MASK_FOLDER.fullmatch(name) is not None


def _image_table(path: str, glossary: Glossary) -> Table:
    images = glossary.names("image")
    try:
        table = read_table(path, [name for role in COLUMNS for name in glossary.names(role)])
        if any(name in table.columns for name in images):
            return table
        titles, lines = list(table.columns.values()), None
    except NoHeaderError as error:
        titles, lines = error.titles, read_list(path)
    if "image" in glossary.columns:
        raise NoColumnError(path, glossary.columns["image"], titles)
    if lines is None:
        raise TableError(
            f"{path} has columns, but none is named image: "
            f"give --column image=NAME with one of {some(titles, 30)}"
        )
    return Table({"image": "image"}, [Row(line, {"image": cell}) for line, cell in lines])


def _image_column(table: Table, keys: list[str], folder: str, finder: FileFinder) -> str:
    """The first that names files: `source` may as well be a hospital, beside an `isic_id`."""
    if len(keys) < 2:
        return next(iter(keys), "image")
    for key in keys:
        try:
            if any(finder.find(row.cells[key], folder) for row in table.rows):
                return key
        except TableError:
            return key
    return keys[0]


def _pictures_near(folder: str) -> Iterator[str]:
    """Below the table, and in `images` beside its folder, as Derm7pt has them."""
    beside = os.path.normpath(os.path.join(folder, os.pardir, "images"))
    for root in (folder, *[beside] * os.path.isdir(beside)):
        for path in files_below(root):
            if not any(map(is_mask_folder, os.path.relpath(path, root or ".").split(os.sep)[:-1])):
                yield path


def _comparable(path: str) -> str:
    return folded(path.replace("\\", "/"))
