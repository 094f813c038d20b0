"""The folders of ISIC 2016, 2017 and 2018, HAM10000 and PH2, as they download."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from trt_skin.errors import TrtSkinError
from trt_skin.sources.tables import read_table
from trt_skin_training.data.labels import group_of, label_of
from trt_skin_training.data.samples import Sample
from trt_skin_training.data.splits import SPLIT_NAMES

_PICTURES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff"}
_MASK = re.compile(r"(.+)_(?:segmentation|lesion)", re.IGNORECASE)
_ANNOTATION = re.compile(r".+_(?:superpixels|attribute_\w+|globules|streaks|R\d+_Label\d+)", re.I)
_ID_COLUMNS = ("image", "image_id")
_ISIC_2016_ROW = re.compile(r"^\W?(ISIC_\d+)[,;](benign|malignant|[01](?:\.0)?)\s*$", re.MULTILINE)
_PH2_ROW = re.compile(r"^\|\|\s*(IMD\d+)\s*\|\|[^|]*\|\|\s*([012])\s*\|\|", re.MULTILINE)

Facts = tuple[str, dict[str, str]]  # an image's name, and what one table says of it


def read_challenge(folder: Path) -> list[Sample]:
    """Match images, masks and labels by the image's name, wherever they lie below `folder`."""
    files = sorted(_files(folder, set()))
    images, masks = _pictures(files)
    if not images:
        raise TrtSkinError(f"{folder} holds no images and no manifest.csv: unpack the data there")
    facts = _all_facts(files)
    samples = [
        Sample(
            image=image,
            mask=masks.get(name),
            label=facts[name].get("label"),
            group=group_of(facts[name]) or name,
            split=SPLIT_NAMES.get(facts[name].get("split", "").lower())
            or _official_split(image, folder),
            columns=facts[name],
        )
        for name, image in images.items()
    ]
    # A download of the training part alone has no split yet.
    official = any(sample.split in ("val", "test") for sample in samples)
    return [replace(s, split=(s.split or "train") if official else "") for s in samples]


def with_side_tables(samples: list[Sample], folder: Path) -> list[Sample]:
    """Add the columns that tables in `folder`, such as HAM10000's metadata, give each image."""
    facts = _all_facts(sorted(folder.glob("[!.]*")))
    return [replace(s, columns=facts[s.image.stem] | s.columns) for s in samples]


def _all_facts(files: list[Path]) -> dict[str, dict[str, str]]:
    facts: dict[str, dict[str, str]] = defaultdict(dict)
    for path in files:
        for name, cells in _facts(path):
            facts[name] |= {key: value for key, value in cells.items() if value}
    return facts


def _pictures(files: list[Path]) -> tuple[dict[str, Path], dict[str, Path]]:
    images: dict[str, Path] = {}
    masks: dict[str, Path] = {}
    for path in files:
        if path.suffix.lower() not in _PICTURES or _ANNOTATION.fullmatch(path.stem):
            continue
        mask = _MASK.fullmatch(path.stem)
        first = masks.setdefault(mask[1], path) if mask else images.setdefault(path.stem, path)
        if first != path and not filecmp.cmp(first, path, shallow=False):
            raise TrtSkinError(
                f"{first} and {path} share a name but differ: remove one, or write a manifest"
            )
    return images, masks


def _files(folder: Path, visited: set[Path]) -> Iterator[Path]:
    visited.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "__MACOSX")):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in visited:
            yield from _files(path, visited)


def _official_split(image: Path, folder: Path) -> str:
    own_name = folder.resolve().name
    names = [own_name] * own_name.startswith(("ISIC", "ISBI")) + [*image.relative_to(folder).parts]
    words = re.findall(r"[a-z]+", " ".join(names[:-1]).lower())
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), "")


def _facts(path: Path) -> Iterator[Facts]:
    # Harvard Dataverse serves HAM10000's table as .tab, or with no extension.
    if path.suffix.lower() not in (".csv", ".tab", ".txt", "") or not path.is_file():
        return
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(1 << 20)
    if re.search(r"^\W?image([ _]id)?\W?[,;\t]|[,;\t]\W?image[ _]id\b", text[:4096], re.I | re.M):
        for row in read_table(path, _ID_COLUMNS).rows:
            name = row.cells.get("image") or row.cells.get("image_id", "")
            yield Path(name).stem, {**row.cells, "label": label_of(row, path) or ""}
        return
    for name, value in _ISIC_2016_ROW.findall(text):
        yield name, {"label": "benign" if value[0] in "b0" else "malignant"}
    for name, value in _PH2_ROW.findall(text):
        yield name, {"label": "MEL" if value == "2" else "NV"}
