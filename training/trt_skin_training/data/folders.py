"""A data set as a folder: its classes, masks and splits by where the files lie."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path

from trt_skin.errors import TrtSkinError
from trt_skin.files import sha256
from trt_skin.sources.finder import is_mask_folder
from trt_skin.sources.folders import files_below
from trt_skin.sources.kinds import kind_of_file
from trt_skin.sources.manifests import Glossary
from trt_skin.sources.tables import folded
from trt_skin_training.data.labels import diagnosis_of
from trt_skin_training.data.listings import (
    Listed,
    Listing,
    class_columns,
    join_tables,
    may_be_table,
    relative,
)
from trt_skin_training.data.splits import SPLIT_NAMES, split_named, words_in

_MASK_NAME = re.compile(r"(.+?)[\s_.-](mask|segmentation|seg|gt|lesion)", re.IGNORECASE)
_ANNOTATION = re.compile(r".+_(?:attribute_\w+|globules|streaks|R\d+_Label\d+)", re.IGNORECASE)
_AUGMENTED = re.compile(r"_[a-z]{3,4}\.rf\.\w+$")  # Roboflow's mark on each copy of an image
_CONTAINERS = {"image", "images", "img", "imgs", "photos", "pictures", "data", "input", "part"}
_FEWEST_CASES = 10  # fewer folders inside the classes' are years or sites, not patients


def from_folder(folder: Path, glossary: Glossary) -> Listing:
    """Match images, masks and the rows of every table, wherever they lie below `folder`."""
    pictures, tables = [], []
    for name in files_below(str(folder)):
        path = Path(name)
        if kind_of_file(name) in ("image", "dicom"):
            pictures += [] if _ANNOTATION.fullmatch(path.stem) else [path]
        elif may_be_table(path):
            tables.append(path)
    places = _places(pictures, folder)
    images, masks = _part_masks(places)
    if not images:
        raise TrtSkinError(f"{folder} holds no images and no manifest.csv: unpack the data there")
    listing = Listing([Listed(image) for image in images])
    join_tables(listing, tables, glossary)
    glossary.check(folder, listing.columns)
    official = [name for name in [folder.resolve().name] if name.startswith(("ISIC", "ISBI"))]
    for item in listing.images:
        item.split = (
            split_named([*official, *relative(item.image, folder).parts[:-1]]) or item.split
        )
    if not _has_labels(listing, glossary):
        _label_by_folder(listing.images, places)
    _drop_copies(listing)
    _pair_masks(listing, masks, places)
    _name_groups(listing.images, folder)
    if any(item.where for item in listing.images):
        kept = [item for item in listing.images if item.where or item.mask or item.label]
        listing.ignored["images that no table lists"] += len(listing.images) - len(kept)
        listing.images = kept
    return listing


def _has_labels(listing: Listing, glossary: Glossary) -> bool:
    named = any(key in listing.columns for key in glossary.names("label"))
    return named or "label" in glossary.columns or bool(class_columns(listing.columns, glossary))


def _places(pictures: list[Path], folder: Path) -> dict[Path, tuple[str, ...]]:
    """The folders above each picture, below those that hold them all."""
    parts = {path: path.relative_to(folder).parts[:-1] for path in pictures}
    levels = zip(*parts.values(), strict=False)
    shared = sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, levels))
    # The one folder there is may still be a diagnosis.
    named = [i for i, part in enumerate(next(iter(parts.values()), ())) if diagnosis_of(part)]
    return {path: place[min([shared, *named]) :] for path, place in parts.items()}


def _own_names(place: Iterable[str]) -> tuple[str, ...]:
    """Without the folders that only say what kind of file, or which split, is inside."""
    plain = _CONTAINERS | SPLIT_NAMES.keys()
    names = []
    for name in place:
        rest = " ".join(word for word in words_in(name) if word not in plain)
        if plain.isdisjoint(words_in(name)):
            names += [] if is_mask_folder(name) else [name]
        elif diagnosis_of(rest):  # as in "melanoma_images"
            names.append(rest)
    return tuple(names)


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


def _drop_copies(listing: Listing) -> None:
    """Downloads often hold one file twice under one name."""
    names = Counter(item.image.name for item in listing.images)
    kept: dict[object, Listed] = {}
    for item in sorted(listing.images, key=lambda item: not item.where):
        name = item.image.name
        key = (name, sha256(item.image)) if names[name] > 1 else name
        first = kept.setdefault(key, item)
        if first.label != item.label or (item.where and first.cells != item.cells):
            kept[item.image] = item  # two accounts of one picture, for `refuse_leaks` to judge
            item.group = first.group = first.group or item.image.stem
    staying = set(map(id, kept.values()))
    listing.ignored["second copies of a file"] += len(listing.images) - len(staying)
    listing.images = [item for item in listing.images if id(item) in staying]


def _pair_masks(
    listing: Listing, masks: dict[Path, str], places: dict[Path, tuple[str, ...]]
) -> None:
    """By name and, where several images share one, by their folders too."""

    def place(path: Path) -> tuple[str, ...]:
        return split_named(places.get(path, ())), *map(folded, _own_names(places.get(path, ())))

    named = Counter(folded(item.image.stem) for item in listing.images)
    found = defaultdict(list)
    for path, stem in masks.items():
        found[(stem, place(path)) if named[stem] > 1 else (stem, ())].append(path)
    for item in listing.images:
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
    listing.ignored["masks with no image"] += sum(map(len, found.values()))


def _name_groups(images: list[Listed], folder: Path) -> None:
    stems = Counter(item.image.stem for item in images)
    for item in images:
        own = item.image.stem if stems[item.image.stem] == 1 else ""
        if (original := _AUGMENTED.sub("", item.image.stem)) != item.image.stem:
            own = relative(item.image.parent / original, folder).as_posix()
        item.group = item.group or own or relative(item.image, folder).as_posix()
