"""A data set's images with what its tables say of them, joined by image or by lesion."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from trt_skin.sources.finder import FileFinder, at_path
from trt_skin.sources.folders import files_below
from trt_skin.sources.manifests import (
    COLUMNS,
    Entry,
    Glossary,
    Manifest,
    manifest_of,
    read_manifest,
)
from trt_skin.sources.tables import (
    WORKBOOKS,
    NoHeaderError,
    Table,
    TableError,
    id_key,
    is_blank,
    read_table,
    some,
)
from trt_skin_training.data.labels import BENIGN, MALIGNANT, diagnosis_of
from trt_skin_training.data.splits import split_named

MANIFEST = "manifest.csv"
_TABLES = (".csv", ".tsv", ".tab", *WORKBOOKS)
_TEXTS, _LARGEST_TEXT = (".txt", ""), 1 << 26  # Harvard Dataverse gives HAM10000's no extension
# The two label files that have no header.
_ISIC_2016_ROW = re.compile(r"^\W?(ISIC_\d+)[,;](benign|malignant|[01](?:\.0)?)\s*$", re.MULTILINE)
_PH2_ROW = re.compile(r"^\|\|\s*(IMD\d+)\s*\|\|[^|]*\|\|\s*([012])\s*\|\|", re.MULTILINE)
_BARE_LABELS = {
    _ISIC_2016_ROW: lambda value: BENIGN if value[0] in "b0" else MALIGNANT,
    _PH2_ROW: lambda value: "MEL" if value == "2" else "NV",
}


@dataclass
class Listed:
    """An image with what its tables say, and what its place says where they do not."""

    image: Path
    mask: Path | None = None
    cells: dict[str, str] = field(default_factory=dict)
    where: str = ""  # a table and its line, for messages; "" if no table lists it
    label: str = ""
    group: str = ""
    split: str = ""


@dataclass
class Listing:
    images: list[Listed] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)  # of all its tables; key: title
    image_columns: list[str] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    ignored: Counter[str] = field(default_factory=Counter)  # how many of what
    unread: list[str] = field(default_factory=list)  # why a table that may hold labels is unused


def from_table(path: Path, glossary: Glossary, also: Iterable[str] = ()) -> Listing:
    """A manifest. Tables beside it add the columns in `also`, or all if it names images by id."""
    manifest = read_manifest(path, Glossary(glossary.columns))  # labels stay as written, for now
    if not manifest.entries:
        raise TableError(f"{path} lists no images: it needs an 'image' column with paths in it")
    if _is_answers(manifest.columns, glossary):
        raise TableError(
            f"{path} holds a model's answers, not the truth: add a column of diagnoses, and "
            "give --column label=NAME"
        )
    listing = Listing()
    _note_columns(listing, manifest)
    _refuse_missing_files(manifest, glossary)
    mask_for = _mask_finder(manifest)
    for entry in manifest.entries:
        where = f"{path}, line {entry.line}"
        image = Path(os.path.normpath(entry.path or entry.written))
        cells = _truths(manifest, entry.cells)
        if "split" in manifest.roles and not cells[manifest.roles["split"]]:
            raise TableError(f"{where}: the split is '': write train, val or test")
        mask = mask_for(cells, where)
        group = relative(image, path.parent).as_posix()
        listing.images.append(Listed(image, mask, cells, where, group=group))
    by_id = not any(at_path(entry.written, str(path.parent)) for entry in manifest.entries)
    if (absent := set(also) - set(listing.columns)) or by_id:
        _add_side_tables(listing, path, glossary, None if by_id else absent)
    return listing


def _refuse_missing_files(manifest: Manifest, glossary: Glossary) -> None:
    lost = [e for e in manifest.entries if e.path is None and is_dermoscopy(e.cells, glossary)]
    if not lost:
        return
    text = _why_missing(lost[0])
    if len(lost) > 1:
        text += f". So it is with {len(lost):,} of its {len(manifest.entries):,} rows"
    # A folder stands for its manifest.csv, and with no file found there is nothing to go on.
    if os.path.basename(manifest.path) != MANIFEST and any(e.path for e in manifest.entries):
        text += ". Give the folder to pass over such rows"
    raise TableError(text)


def _why_missing(entry: Entry) -> str:
    return f"{entry.error} ('{some([entry.written])}')"


def cell_for(role: str, cells: dict[str, str], glossary: Glossary) -> str:
    """The first cell with that role that is not blank."""
    return next((cells[key] for key in glossary.names(role) if cells.get(key)), "")


def is_dermoscopy(cells: dict[str, str], glossary: Glossary) -> bool:
    """False for the ISIC Archive's other types of image, such as `clinical: close-up`."""
    return not cell_for("type", cells, glossary).lower().startswith(("clinical", "rcm"))


def class_columns(keys: Iterable[str], glossary: Glossary) -> list[str]:
    """The columns that are named for a diagnosis, as one-hot tables have them."""
    codes = ("unk", "ben_oth", "mal_oth", "inf")
    named = [key for key in keys if key in codes or diagnosis_of(glossary.mapped(key) or key)]
    named = [key for key in named if key not in (BENIGN, MALIGNANT)]
    return named if len(named) > 1 and "label" not in glossary.columns else []


def may_be_table(path: Path) -> bool:
    suffix = path.suffix.lower()
    if path.name.startswith(("~$", ".")) or not path.is_file():  # Excel's mark on an open file
        return False
    return suffix in _TABLES or (suffix in _TEXTS and path.stat().st_size < _LARGEST_TEXT)


def _is_ours(columns: dict[str, str]) -> bool:
    """Whether `infer` or `evaluate` wrote the table, wherever it has been copied to since."""
    marks = {"familiarity", "malignant_probability", "images_used"}
    return {"source", "status", "label"} <= columns.keys() and not marks.isdisjoint(columns)


def _is_answers(columns: dict[str, str], glossary: Glossary) -> bool:
    named = [
        key for role in {"label", "malignant"} & {*glossary.columns} for key in glossary.names(role)
    ]
    return _is_ours(columns) and not any(key in columns for key in named)


def _truths(manifest: Manifest, cells: dict[str, str]) -> dict[str, str]:
    """Without the model's own answers, in a table of ours to which the user has added labels."""
    if not _is_ours(manifest.columns):
        return cells
    answers = {"mask", "label", "malignant"}
    return {
        key: cell for key, cell in cells.items() if key not in answers and not diagnosis_of(key)
    }


def _note_columns(listing: Listing, manifest: Manifest) -> None:
    listing.columns |= _truths(manifest, manifest.columns)
    listing.tables.append(os.path.basename(manifest.path))
    listing.image_columns = list(dict.fromkeys([*listing.image_columns, manifest.roles["image"]]))


def _mask_finder(manifest: Manifest) -> Callable[[dict[str, str], str], Path | None]:
    """Gives the mask that a row's cells name. Never by its name alone, which its image shares."""
    folder, key = os.path.dirname(manifest.path), manifest.roles.get("mask", "")
    column = [cell for entry in manifest.entries if not is_blank(cell := entry.cells.get(key, ""))]
    images = {os.path.abspath(entry.path) for entry in manifest.entries if entry.path}
    others = (path for path in files_below(folder) if os.path.abspath(path) not in images)
    find = FileFinder(others).for_column(column, folder, by_name=False)

    def mask_for(cells: dict[str, str], where: str) -> Path | None:
        if is_blank(written := cells.get(key, "")):
            return None
        found = at_path(written, folder) or at_path(os.path.join("masks", written), folder)
        if not (found := found or find(written)):
            raise TableError(
                f"{where}: the mask '{some([written])}' is not a file: "
                "give its path from the manifest's folder"
            )
        return Path(os.path.normpath(found))

    return mask_for


def _add_side_tables(
    listing: Listing, path: Path, glossary: Glossary, only: set[str] | None
) -> None:
    beside = [p for p in sorted(path.parent.iterdir()) if p != path and may_be_table(p)]
    side = Listing([replace(item, cells=dict(item.cells)) for item in listing.images])
    join_tables(side, beside, glossary, strict=False)
    added = {k: title for k, title in side.columns.items() if only is None or k in only}
    added = {key: title for key, title in added.items() if key not in listing.columns}
    for item, joined in zip(listing.images, side.images, strict=False):
        item.cells = {key: cell for key, cell in joined.cells.items() if key in added} | item.cells
    listing.columns |= added
    listing.tables += side.tables if added else []


def join_tables(
    listing: Listing, tables: list[Path], glossary: Glossary, strict: bool = True
) -> None:
    """Add each table's cells to its images: by the image's name, or else by its lesion's."""
    by_path = {os.path.abspath(item.image): item for item in listing.images}
    finder = FileFinder(list(by_path), working_folder=False)
    keys = [*glossary.names("image"), *glossary.names("lesion"), "source"]  # the last is in ours
    decisive = {key for role in COLUMNS if role != "image" for key in glossary.names(role)}
    by_lesion: list[tuple[Path, Table]] = []

    def add(item: Listed, cells: dict[str, str], where: str) -> None:
        for key in cells.keys() & item.cells.keys() if strict else ():
            values = {id_key(item.cells[key]), id_key(cells[key])} - {""}
            if len(values) > 1 and (key in decisive or diagnosis_of(key)):
                raise TableError(
                    f"{item.where} and {where} give {item.image.name} different values of "
                    f"{key}: correct one, or give one table as the data"
                )
        item.cells |= {k: cell for k, cell in cells.items() if is_blank(item.cells.get(k, ""))}
        item.where = item.where or where

    def lesion_in(cells: dict[str, str]) -> str:
        return id_key(cell_for("lesion", cells, glossary))

    for path in tables:
        try:
            table = read_table(path, keys, needed=glossary.names("image"))
        except TableError as error:
            if labels := _bare_labels(path):
                listing.tables.append(path.name)
                listing.columns.setdefault("label", "label")
                for name, label in labels.items():
                    if found := finder.find(name, str(path.parent)):
                        add(by_path[os.path.abspath(found)], {"label": label}, str(path))
            elif path.suffix.lower() in _TABLES:
                _note_unread(listing, path, error, finder)
            continue
        if _is_answers(table.columns, glossary):
            listing.ignored[f"table of a model's answers ({path.name})"] += 1
        elif table.columns.keys().isdisjoint(glossary.names("image")):
            by_lesion.append((path, table))
        else:
            manifest = manifest_of(str(path), table, glossary, finder)
            _note_columns(listing, manifest)
            labelled = "label" in manifest.roles or class_columns(manifest.columns, glossary)
            if labelled and not any(entry.path for entry in manifest.entries):
                listing.unread += map(_why_missing, manifest.entries[:1])
            mask_for = _mask_finder(manifest)
            for entry in manifest.entries:
                if entry.path is None:
                    if strict and entry.ambiguous:
                        raise TableError(entry.error)
                    listing.ignored[f"rows of {path.name} whose image was not found"] += 1
                    continue
                if (key := os.path.abspath(entry.path)) not in by_path:
                    listing.images.append(by_path.setdefault(key, Listed(Path(entry.path))))
                item, where = by_path[key], f"{path}, line {entry.line}"
                add(item, cells := _truths(manifest, entry.cells), where)
                item.mask = item.mask or (mask_for(cells, where) if strict else None)
                item.split = item.split or split_named([path.stem])
    lesions = defaultdict(list)
    for item in listing.images:
        lesions[lesion_in(item.cells)].append(item)
    lesions.pop("", None)
    for path, table in by_lesion:
        rows = [(row, lesions.get(lesion_in(row.cells))) for row in table.rows]
        if not any(items for _, items in rows):
            _note_unread(
                listing, path, NoHeaderError(path, "image", [*table.columns.values()]), finder
            )
            continue
        listing.tables.append(path.name)
        listing.columns |= table.columns
        for row, items in rows:
            for item in items or ():
                add(item, row.cells, f"{path}, line {row.line}")


def _bare_labels(path: Path) -> dict[str, str]:
    if path.suffix.lower() in WORKBOOKS:
        return {}
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(1 << 20)
    return {
        name: label(value)
        for pattern, label in _BARE_LABELS.items()
        for name, value in pattern.findall(text)
    }


def _note_unread(listing: Listing, path: Path, error: TableError, finder: FileFinder) -> None:
    listing.ignored[f"table that was not understood ({path.name})"] += 1
    if not isinstance(error, NoHeaderError):
        listing.unread.append(str(error))
        return
    try:
        rows = read_table(path, error.titles).rows[:20] if error.titles else []
        names_images = any(finder.find(c, str(path.parent)) for r in rows for c in r.cells.values())
    except TableError:
        names_images = True
    if names_images:
        listing.unread.append(f"{error}. Give --column image=NAME, and --column label=NAME")


def relative(path: Path, folder: Path) -> Path:
    try:
        return Path(os.path.relpath(path, folder))
    except ValueError:  # on another drive
        return path
