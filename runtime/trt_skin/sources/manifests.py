"""What a table of images means: which column has which role, and which file each row names."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from trt_skin.sources.finder import FileFinder, pictures_near, why_no_file
from trt_skin.sources.tables import (
    NoHeaderError,
    Row,
    Source,
    Table,
    TableError,
    column_key,
    read_list,
    read_table,
    some,
    spelt_alike,
    whole_number,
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
        keys = column_key(written), whole_number(written) or ""
        return next((self._labels[key] for key in keys if key in self._labels), None)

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
        found = [entry for entry in self.entries if entry.path]
        text = f"{self.path}: {len(found):,} images"
        if lesions := {entry.lesion_key for entry in found if entry.lesion}:
            text += f" of {len(lesions):,} lesions"
        if missing := len(self.entries) - len(found):
            text += f", and {missing:,} rows whose file was not found"
        yield text
        if len(self.columns) > 1:
            yield from describe_columns(self.columns, {r: [key] for r, key in self.roles.items()})
        if key := self.roles.get("label"):
            counts = Counter(entry.cells[key] or "(none)" for entry in found).most_common()
            yield f"  labels   {some([f'{label[:40]} {count:,}' for label, count in counts])}"


def read_manifest(path: Source, glossary: Glossary = NO_GLOSSARY) -> Manifest:
    """Read a table of images, or a list with one path to a line."""
    path = os.fspath(path)
    table = _image_table(path, glossary)
    glossary.check(path, table.columns)
    finder = FileFinder(pictures_near(os.path.dirname(path)))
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
    images, lesions, patients = (
        [row.cells.get(roles.get(role, ""), "") for row in table.rows]
        for role in ("image", "lesion", "patient")
    )
    find = finder.for_column(images, folder)

    def entry(row: Row, written: str, lesion: str, patient: str) -> Entry:
        found, doubt = None, ""
        try:
            found = find(written)
        except TableError as error:
            doubt = f"is ambiguous, as {error}"
        cause = None if found else doubt or why_no_file(written, folder)
        error_text = cause and f"{path}, line {row.line} {cause}"
        return Entry(row.line, written, found, error_text, row.cells, lesion, patient, bool(doubt))

    entries = map(entry, table.rows, images, spelt_alike(lesions), spelt_alike(patients))
    return Manifest(path, table.columns, roles, list(entries))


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


def _image_table(path: str, glossary: Glossary) -> Table:
    images = glossary.names("image")
    try:
        wanted = [name for role in COLUMNS for name in glossary.names(role)]
        table = read_table(path, wanted, needed=images)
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
        cells = [row.cells[key] for row in table.rows]
        try:
            if any(map(finder.for_column(cells, folder), cells)):
                return key
        except TableError:
            return key
    return keys[0]
