"""Finding a data set's images, masks and tables, however they lie in their folders."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path

from trt_skin.errors import TrtSkinError
from trt_skin.files import sha256
from trt_skin.sources.kinds import kind_of_file
from trt_skin.sources.manifests import (
    COLUMNS,
    FileFinder,
    Glossary,
    Manifest,
    at_path,
    files_below,
    is_mask_folder,
    manifest_of,
    read_manifest,
)
from trt_skin.sources.tables import (
    WORKBOOKS,
    NoHeaderError,
    Table,
    TableError,
    folded,
    read_table,
    some,
)
from trt_skin_training.data.labels import BENIGN, MALIGNANT, diagnosis_of
from trt_skin_training.data.splits import SPLIT_NAMES

_TABLES = (".csv", ".tsv", ".tab", *WORKBOOKS)
_TEXTS, _LARGEST_TEXT = (".txt", ""), 1 << 26  # Harvard Dataverse gives HAM10000's no extension
_MASK_NAME = re.compile(r"(.+?)[\s_.-](mask|segmentation|seg|gt|lesion)", re.IGNORECASE)
_ANNOTATION = re.compile(r".+_(?:attribute_\w+|globules|streaks|R\d+_Label\d+)", re.IGNORECASE)
_AUGMENTED = re.compile(r"_[a-z]{3,4}\.rf\.\w+$")  # Roboflow's mark on each copy of an image
_CONTAINERS = {"image", "images", "img", "imgs", "photos", "pictures", "data", "input", "part"}
_FEWEST_CASES = 10  # fewer folders inside the classes' are years or sites, not patients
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
class Layout:
    images: list[Listed] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)  # of all its tables; key: title
    image_columns: list[str] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    ignored: Counter[str] = field(default_factory=Counter)  # how many of what
    unread: list[str] = field(default_factory=list)  # why a table that may hold labels is unused


def from_table(path: Path, glossary: Glossary, also: Iterable[str] = ()) -> Layout:
    """A manifest. Tables beside it add the columns in `also`, or all if it names images by id."""
    manifest = read_manifest(path, Glossary(glossary.columns))  # labels stay as written, for now
    if not manifest.entries:
        raise TableError(f"{path} lists no images: it needs an 'image' column with paths in it")
    if _is_answers(manifest.columns, glossary):
        raise TableError(
            f"{path} holds a model's answers, not the truth: add a column of diagnoses, and "
            "give --column label=NAME"
        )
    layout = Layout()
    _note_columns(layout, manifest)
    for entry in manifest.entries:
        if entry.path is None and is_dermoscopy(entry.cells, glossary):
            raise TableError(
                f"{entry.error} ('{some([entry.written])}'). Give the folder to pass over such rows"
            )
        where = f"{path}, line {entry.line}"
        image = Path(os.path.normpath(entry.path or entry.written))
        cells = _truths(manifest, entry.cells)
        if "split" in manifest.roles and not cells[manifest.roles["split"]]:
            raise TableError(f"{where}: the split is '': write train, val or test")
        mask = _listed_mask(manifest, cells, where)
        group = _relative(image, path.parent).as_posix()
        layout.images.append(Listed(image, mask, cells, where, group=group))
    by_id = not any(at_path(entry.written, str(path.parent)) for entry in manifest.entries)
    if (absent := set(also) - set(layout.columns)) or by_id:
        _add_side_tables(layout, path, glossary, None if by_id else absent)
    return layout


def from_folder(folder: Path, glossary: Glossary) -> Layout:
    """Match images, masks and the rows of every table, wherever they lie below `folder`."""
    pictures, tables = [], []
    for name in files_below(str(folder)):
        if _may_be_table(path := Path(name)):
            tables.append(path)
        if path.suffix.lower() not in (*_TABLES, ".txt") and not _ANNOTATION.fullmatch(path.stem):
            pictures += [path] * (kind_of_file(name) in ("image", "dicom"))
    places = _places(pictures, folder)
    images, masks = _part_masks(places)
    if not images:
        raise TrtSkinError(f"{folder} holds no images and no manifest.csv: unpack the data there")
    layout = Layout([Listed(image) for image in images])
    _join(layout, tables, glossary)
    glossary.check(folder, layout.columns)
    for item in layout.images:
        item.split = _split_named(_relative(item.image, folder).parts[:-1], folder) or item.split
    if not _has_labels(layout, glossary):
        _label_by_folder(layout.images, places)
    _drop_copies(layout)
    _pair_masks(layout, masks, places)
    _name_groups(layout.images, folder)
    if any(item.where for item in layout.images):
        kept = [item for item in layout.images if item.where or item.mask or item.label]
        layout.ignored["images that no table lists"] += len(layout.images) - len(kept)
        layout.images = kept
    return layout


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


def _may_be_table(path: Path) -> bool:
    suffix = path.suffix.lower()
    if path.name.startswith(("~$", ".")) or not path.is_file():  # Excel's mark on an open file
        return False
    return suffix in _TABLES or (suffix in _TEXTS and path.stat().st_size < _LARGEST_TEXT)


def _is_ours(columns: dict[str, str]) -> bool:
    """Whether `infer` or `evaluate` wrote the table, wherever it has been copied to since."""
    marks = {"familiarity", "malignant_probability"}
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


def _note_columns(layout: Layout, manifest: Manifest) -> None:
    layout.columns |= _truths(manifest, manifest.columns)
    layout.tables.append(os.path.basename(manifest.path))
    layout.image_columns = list(dict.fromkeys([*layout.image_columns, manifest.roles["image"]]))


def _listed_mask(manifest: Manifest, cells: dict[str, str], where: str) -> Path | None:
    if not (written := cells.get(manifest.roles.get("mask", ""))):
        return None
    folder = os.path.dirname(manifest.path)
    found = at_path(written, folder) or at_path(os.path.join("masks", written), folder)
    if found is None:
        raise TableError(
            f"{where}: the mask '{some([written])}' is not a file: "
            "give its path from the manifest's folder"
        )
    return Path(os.path.normpath(found))


def _add_side_tables(layout: Layout, path: Path, glossary: Glossary, only: set[str] | None) -> None:
    beside = [p for p in sorted(path.parent.iterdir()) if p != path and _may_be_table(p)]
    side = Layout([replace(item, cells=dict(item.cells)) for item in layout.images])
    _join(side, beside, glossary, strict=False)
    added = {k: title for k, title in side.columns.items() if only is None or k in only}
    added = {key: title for key, title in added.items() if key not in layout.columns}
    for item, joined in zip(layout.images, side.images, strict=False):
        item.cells = {key: cell for key, cell in joined.cells.items() if key in added} | item.cells
    layout.columns |= added
    layout.tables += side.tables if added else []


def _join(layout: Layout, tables: list[Path], glossary: Glossary, strict: bool = True) -> None:
    """Add each table's cells to its images: by the image's name, or else by its lesion's."""
    by_path = {os.path.abspath(item.image): item for item in layout.images}
    finder = FileFinder(list(by_path))
    keys = [*glossary.names("image"), *glossary.names("lesion")]
    decisive = {key for role in COLUMNS if role != "image" for key in glossary.names(role)}
    by_lesion: list[tuple[Path, Table]] = []

    def add(item: Listed, cells: dict[str, str], where: str) -> None:
        for key in cells.keys() & item.cells.keys() if strict else ():
            old, new = item.cells[key], cells[key]
            if (
                old
                and new
                and folded(old) != folded(new)
                and (key in decisive or diagnosis_of(key))
            ):
                raise TableError(
                    f"{item.where} and {where} give {item.image.name} different values of "
                    f"{key}: correct one, or give one table as the data"
                )
        item.cells = cells | {key: cell for key, cell in item.cells.items() if cell}
        item.where = item.where or where

    for path in tables:
        try:
            table = read_table(path, keys)
        except TableError as error:
            if labels := _bare_labels(path):
                layout.tables.append(path.name)
                layout.columns.setdefault("label", "label")
                for name, label in labels.items():
                    if found := finder.find(name, str(path.parent)):
                        add(by_path[os.path.abspath(found)], {"label": label}, str(path))
            elif path.suffix.lower() in _TABLES:
                _note_unread(layout, path, error, finder)
            continue
        if _is_answers(table.columns, glossary):
            layout.ignored[f"table of a model's answers ({path.name})"] += 1
        elif table.columns.keys().isdisjoint(glossary.names("image")):
            by_lesion.append((path, table))
        else:
            manifest = manifest_of(str(path), table, glossary, finder)
            _note_columns(layout, manifest)
            for entry in manifest.entries:
                if entry.path is None:
                    if strict and "ambiguous" in (entry.error or ""):
                        raise TableError(entry.error)
                    layout.ignored[f"rows of {path.name} whose image was not found"] += 1
                    continue
                if (key := os.path.abspath(entry.path)) not in by_path:
                    layout.images.append(by_path.setdefault(key, Listed(Path(entry.path))))
                item, where = by_path[key], f"{path}, line {entry.line}"
                add(item, cells := _truths(manifest, entry.cells), where)
                item.mask = item.mask or (_listed_mask(manifest, cells, where) if strict else None)
                item.split = item.split or _split_named([path.stem])
    lesions = defaultdict(list)
    for item in layout.images:
        lesions[cell_for("lesion", item.cells, glossary)].append(item)
    lesions.pop("", None)
    for path, table in by_lesion:
        rows = [(row, lesions.get(cell_for("lesion", row.cells, glossary))) for row in table.rows]
        if not any(items for _, items in rows):
            _note_unread(
                layout, path, NoHeaderError(path, "image", [*table.columns.values()]), finder
            )
            continue
        layout.tables.append(path.name)
        layout.columns |= table.columns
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


def _note_unread(layout: Layout, path: Path, error: TableError, finder: FileFinder) -> None:
    layout.ignored[f"table that was not understood ({path.name})"] += 1
    if not isinstance(error, NoHeaderError):
        layout.unread.append(str(error))
        return
    try:
        rows = read_table(path, error.titles).rows[:20] if error.titles else []
        names_images = any(finder.find(c, str(path.parent)) for r in rows for c in r.cells.values())
    except TableError:
        names_images = True
    if names_images:
        layout.unread.append(f"{error}. Give --column image=NAME, and --column label=NAME")


def _has_labels(layout: Layout, glossary: Glossary) -> bool:
    named = any(key in layout.columns for key in glossary.names("label"))
    return named or "label" in glossary.columns or bool(class_columns(layout.columns, glossary))


def _relative(path: Path, folder: Path) -> Path:
    try:
        return Path(os.path.relpath(path, folder))
    except ValueError:  # on another drive
        return path


def _places(pictures: list[Path], folder: Path) -> dict[Path, tuple[str, ...]]:
    """The folders above each picture, below those that hold them all."""
    parts = {path: path.relative_to(folder).parts[:-1] for path in pictures}
    levels = zip(*parts.values(), strict=False)
    shared = sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, levels))
    # The one folder there is may still be a diagnosis.
    named = [i for i, part in enumerate(next(iter(parts.values()), ())) if diagnosis_of(part)]
    return {path: place[min([shared, *named]) :] for path, place in parts.items()}


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def _split_named(names: Iterable[str], root: Path | None = None) -> str:
    own = root.resolve().name if root else ""
    words = _words(" ".join([own if own.startswith(("ISIC", "ISBI")) else "", *names]))
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), "")


def _own_names(place: Iterable[str]) -> tuple[str, ...]:
    """Without the folders that only say what kind of file, or which split, is inside."""
    plain = _CONTAINERS | SPLIT_NAMES.keys()
    return tuple(n for n in place if not is_mask_folder(n) and plain.isdisjoint(_words(n)))


def _part_masks(places: dict[Path, tuple[str, ...]]) -> tuple[list[Path], dict[Path, str]]:
    """The images, and each mask with its image's name."""
    stems = {folded(path.stem) for path in places}
    images, masks = [], {}
    for path, place in places.items():
        kinds = [is_mask_folder(n) for n in place if is_mask_folder(n) or n.lower() in _CONTAINERS]
        match = _MASK_NAME.fullmatch(stem := folded(path.stem))
        # "back_lesion.jpg" is a photograph, unless there is a "back.jpg".
        if match and (match[1] in stems or match[2] in ("mask", "segmentation")):
            masks[path] = match[1]
        elif kinds and kinds[-1]:
            masks[path] = stem
        else:
            images.append(path)
    return images, masks


def _label_by_folder(images: list[Listed], places: dict[Path, tuple[str, ...]]) -> None:
    """The classes are the folders at the depth that has most diagnoses, or else the uppermost."""
    names = [_own_names(places.get(item.image, ())) for item in images]
    known = Counter(i for own in names for i, name in enumerate(own) if diagnosis_of(name))
    # "malignant/melanoma" has two, and the lower one says more.
    depth = max((i for i in known if 2 * known[i] >= max(known.values())), default=0)
    classes = {own[depth] for own in names if len(own) > depth}
    if not known and not 1 < len(classes) <= len(images) / 2:
        return
    above = {own[:depth] for own in names if own[:depth] and not diagnosis_of(own[0])}
    below = {own[: depth + 2] for own in names if len(own) > depth + 1}
    for item, own in zip(images, names, strict=True):
        item.label = own[min(depth, len(own) - 1)] if own else ""
        for cases, case in ((below, own[: depth + 2]), (above, own[:depth])):
            if len(cases) >= _FEWEST_CASES and case in cases:
                item.group = "/".join(case)


def _drop_copies(layout: Layout) -> None:
    """Downloads often hold one file twice under one name."""
    names = Counter(item.image.name for item in layout.images)
    kept: dict[object, Listed] = {}
    for item in sorted(layout.images, key=lambda item: not item.where):
        name = item.image.name
        key = (name, sha256(item.image)) if names[name] > 1 else name
        first = kept.setdefault(key, item)
        if first.label != item.label or (item.where and first.cells != item.cells):
            kept[item.image] = item  # two accounts of one picture, for `refuse_leaks` to judge
            item.group = first.group = first.group or item.image.stem
    staying = set(map(id, kept.values()))
    layout.ignored["second copies of a file"] += len(layout.images) - len(staying)
    layout.images = [item for item in layout.images if id(item) in staying]


def _pair_masks(
    layout: Layout, masks: dict[Path, str], places: dict[Path, tuple[str, ...]]
) -> None:
    """By name and, where several images share one, by their folders too."""

    def place(path: Path) -> tuple[str, ...]:
        return _split_named(places.get(path, ())), *map(folded, _own_names(places.get(path, ())))

    named = Counter(folded(item.image.stem) for item in layout.images)
    found = defaultdict(list)
    for path, stem in masks.items():
        found[(stem, place(path)) if named[stem] > 1 else (stem, ())].append(path)
    for item in layout.images:
        stem = folded(item.image.stem)
        paths = found.pop((stem, place(item.image) if named[stem] > 1 else ()), [])
        if item.mask or not paths:
            continue
        if len(paths) > 1 and len(set(map(sha256, paths))) > 1:
            raise TrtSkinError(
                f"{paths[0]} and {paths[-1]} are both masks of {item.image.name}, but differ: "
                "remove one, or write a manifest"
            )
        item.mask = paths[0]
    layout.ignored["masks with no image"] += sum(map(len, found.values()))


def _name_groups(images: list[Listed], folder: Path) -> None:
    stems = Counter(item.image.stem for item in images)
    for item in images:
        own = item.image.stem if stems[item.image.stem] == 1 else ""
        if (original := _AUGMENTED.sub("", item.image.stem)) != item.image.stem:
            own = _relative(item.image.parent / original, folder).as_posix()
        item.group = item.group or own or _relative(item.image, folder).as_posix()
