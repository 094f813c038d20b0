"""A data set: what `train`, `export`, `refit` and `evaluate` take as DATA."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from trt_skin.errors import TrtSkinError
from trt_skin.sources.manifests import (
    COLUMNS,
    NO_GLOSSARY,
    Glossary,
    NoColumnError,
    describe_columns,
)
from trt_skin.sources.tables import column_key, some
from trt_skin_training.data import labels, listings
from trt_skin_training.data.folders import from_folder
from trt_skin_training.data.listings import Listing, class_columns
from trt_skin_training.data.samples import Sample
from trt_skin_training.data.splits import hold_out, refuse_leaks, with_val
from trt_skin_training.data.truth import refuse_lost_labels, samples_of, without_repeats

_RANKS = {"train": 0, "val": 1, "test": 2}


@dataclass(frozen=True)
class Dataset:
    name: str
    samples: list[Sample]
    sources: list[str] = field(default_factory=list)  # lines on its tables and their columns
    ignored: Counter[str] = field(default_factory=Counter)  # how many of what
    cut_by_us: bool = False  # it came with no split
    columns: list[str] = field(default_factory=list)  # their titles

    def summary(self) -> dict[str, Any]:
        """What a checkpoint records of its data. It names no file or folder above the set's own."""
        rows = sorted(
            (s.image.name, s.written_label or s.label or "", s.split) for s in self.samples
        )
        return {
            "name": self.name,
            "images": dict(sorted(Counter(sample.split for sample in self.samples).items())),
            "listing": hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16],
        }

    def describe(self) -> Iterator[str]:
        """What was understood, to be shown before the work starts."""
        samples = self.samples
        masks, groups = sum(bool(s.mask) for s in samples), len({s.group for s in samples})
        yield some([self.name]) + f": {len(samples):,} images in {groups:,} groups, {masks:,} masks"
        yield from self.sources
        yield from _describe_labels(samples)
        if stated := Counter(s.malignant for s in samples if s.malignant is not None):
            yield f"  stated   malignant {stated[True]:,}, benign {stated[False]:,}"
        splits = Counter(sample.split for sample in samples)
        counts = ", ".join(f"{name} {splits[name]:,}" for name in _RANKS if splits[name])
        yield f"  splits   {counts}" + (" (it has none of its own)" if self.cut_by_us else "")
        for what, count in (+self.ignored).items():
            yield f"  ignored  {count:,} {what}"

    def advice(self, role: str) -> str:
        """What to do when no image has a mask, or a label."""
        if self.columns:
            return f"give --column {role}=NAME with one of {some(self.columns, 30)}"
        folders = "a masks folder" if role == "mask" else "a folder for each class"
        return f"add a table, or {folders}"

    def with_val(self) -> "Dataset":
        return replace(self, samples=_cut(self.samples, with_val))


def load_dataset(
    path: Path,
    glossary: Glossary = NO_GLOSSARY,
    classes: Sequence[str] = (),
    also: Iterable[str] = (),
) -> Dataset:
    """Read a table or a folder. A label that means one of `classes` takes that one's name.

    Columns in `also` that a manifest lacks are looked for in the tables beside it.
    """
    if (path / listings.MANIFEST).is_file():
        path /= listings.MANIFEST
    if path.is_dir():
        listing = from_folder(path, glossary)
    else:
        listing = listings.from_table(path, glossary, also)
    absolute = path.resolve()
    name = absolute.parent.name if path.name == listings.MANIFEST else absolute.stem
    samples = samples_of(listing, glossary, classes, name)
    if not samples:
        raise TrtSkinError(f"{path} has no dermoscopy: give --column type= to take every image")
    refuse_lost_labels(listing, samples, glossary, path)
    # A download of the training part alone has no split yet.
    given = {"val", "test"} if path.is_dir() else set(_RANKS)
    if cut := not any(sample.split in given for sample in samples):
        samples = _cut(samples, lambda written: hold_out(written, ("val", "test")))
    samples = [sample if sample.split else replace(sample, split="train") for sample in samples]
    refuse_leaks(samples, path)
    rows, samples = len(samples), without_repeats(samples, path)
    listing.ignored["rows that repeat an image"] += rows - len(samples)
    sources = list(_describe_tables(listing, glossary))
    return Dataset(name, samples, sources, listing.ignored, cut, list(listing.columns.values()))


def load_datasets(
    paths: Sequence[Path], glossary: Glossary, classes: Sequence[str], also: Sequence[str] = ()
) -> list[Dataset]:
    """Each `--column` holds for the sets that have that column, of which there must be one."""
    lacking: Counter[str] = Counter()

    def load(path: Path, own: Glossary) -> Dataset:
        try:
            return load_dataset(path, own, classes, also)
        except NoColumnError as error:
            lacking[error.title] += 1
            if lacking[error.title] == len(paths):
                raise
            rest = {role: title for role, title in own.columns.items() if title != error.title}
        return load(path, replace(own, columns=rest))

    return [load(path, glossary) for path in paths]


def load_for_training(
    paths: Iterable[Path], glossary: Glossary = NO_GLOSSARY, classes: Sequence[str] = ()
) -> list[Dataset]:
    """Data sets that each have a `val` split, and of which none learns what another holds out."""
    spellings: dict[str, str] = {}
    datasets = [dataset.with_val() for dataset in load_datasets(list(paths), glossary, classes)]
    rank: Counter[object] = Counter()  # the public sets share many images
    for sample in (sample for dataset in datasets for sample in dataset.samples):
        rank[sample.identity] = max(rank[sample.identity], _RANKS[sample.split])
    kept = []
    for dataset in datasets:
        leaking = {s.group for s in dataset.samples if _RANKS[s.split] < rank[s.identity]}
        samples = [
            replace(s, label=s.label and spellings.setdefault(column_key(s.label), s.label))
            for s in dataset.samples
            if s.group not in leaking
        ]
        lost = Counter({"images that another set holds out": len(dataset.samples) - len(samples)})
        kept.append(replace(dataset, samples=samples, ignored=dataset.ignored + lost))
    return kept


def select(
    datasets: Sequence[Dataset], split: str, having: Literal["image", "mask", "label"]
) -> list[Sample]:
    samples = [s for d in datasets for s in d.samples if s.split == split and getattr(s, having)]
    if datasets and not any(getattr(s, having) for d in datasets for s in d.samples):
        raise TrtSkinError(f"no image has a {having}: {datasets[0].advice(having)}")
    if not samples:
        raise TrtSkinError(
            f"no image in the '{split}' split has a {having}: add some, or check the "
            f"'{having}' and 'split' columns"
        )
    return samples


def class_names(train: list[Sample], val: list[Sample]) -> list[str]:
    """The training labels: HAM10000's in the challenge's order, then any others by name."""
    names, split = {sample.label or "" for sample in train}, val[0].split
    if unseen := sorted({sample.label or "" for sample in val} - names):
        raise TrtSkinError(f"the label '{unseen[0]}' is in {split} but not in train: add it there")
    if len(names) < 2 or len({sample.label for sample in val}) < 2:
        raise TrtSkinError(f"train and {split} each need two or more classes: add labelled images")
    known = [name for name in labels.HAM10000_CLASSES if name in names]
    return known + sorted(names - set(known))


def _cut(samples: list[Sample], cut: Callable[[list[Sample]], list[Sample]]) -> list[Sample]:
    """By the labels as written, so that neither `--map` nor a bundle's classes move an image."""
    done = cut([replace(s, label=s.written_label or s.label) for s in samples])
    return [replace(sample, split=d.split) for sample, d in zip(samples, done, strict=True)]


def _describe_tables(listing: Listing, glossary: Glossary) -> Iterator[str]:
    if listing.tables:
        yield f"  tables   {some(listing.tables)}"
    roles = {role: [k for k in glossary.names(role) if k in listing.columns] for role in COLUMNS}
    roles["image"] = listing.image_columns
    roles["label"] += class_columns(listing.columns, glossary)
    yield from describe_columns(listing.columns, roles)
    if any(item.label for item in listing.images):
        yield "  classes  from the folders' names"


def _describe_labels(samples: list[Sample]) -> Iterator[str]:
    counts = Counter(sample.label for sample in samples if sample.label)
    if not counts:
        yield "  labels   none found: --column label=NAME names their column"
        return
    spellings: dict[str | None, dict[str, None]] = defaultdict(dict)
    for sample in samples:
        if sample.written_label and sample.written_label != sample.label:
            spellings[sample.label][sample.written_label] = None
    rows = [(some([label]), count, spellings[label]) for label, count in counts.most_common(30)]
    if unlabelled := len(samples) - counts.total():
        rows.append(("(none)", unlabelled, spellings[None]))
    width = max(len(label) for label, _, _ in rows)
    for place, (label, count, written) in enumerate(rows):
        origin = f"  from {some(written, 4)}" if written else ""
        yield f"  {'' if place else 'labels':<8} {label:<{width}} {count:>7,}{origin}"
    if len(counts) > 30:
        yield f"           and {len(counts) - 30:,} more"
