"""A data set: what `train`, `export` and `evaluate` take as DATA."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from trt_skin.errors import TrtSkinError
from trt_skin_training.data.challenges import read_challenge
from trt_skin_training.data.labels import HAM10000_CLASSES
from trt_skin_training.data.manifest import read_manifest
from trt_skin_training.data.samples import Sample
from trt_skin_training.data.splits import hold_out, refuse_leaks, with_val

_RANKS = {"train": 0, "val": 1, "test": 2}


@dataclass(frozen=True)
class Dataset:
    name: str
    samples: list[Sample]

    def summary(self) -> dict[str, Any]:
        """What a checkpoint records of its data. It names no file or folder above the set's own."""
        listing = sorted((s.image.name, s.label or "", s.split) for s in self.samples)
        return {
            "name": self.name,
            "images": dict(sorted(Counter(sample.split for sample in self.samples).items())),
            "listing": hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16],
        }


def load_dataset(path: Path) -> Dataset:
    """Read a manifest, a folder that holds `manifest.csv`, or a public set's own folder."""
    if (path / "manifest.csv").is_file():
        path /= "manifest.csv"
    samples = read_challenge(path) if path.is_dir() else read_manifest(path)
    samples = _one_spelling(samples, {})
    if not any(sample.split for sample in samples):
        samples = hold_out(samples, ("val", "test"))
    refuse_leaks(samples, path)
    absolute = path.resolve()
    name = absolute.parent.name if path.name == "manifest.csv" else absolute.stem
    return Dataset(name, [replace(sample, dataset=name) for sample in samples])


def load_for_training(paths: Iterable[Path]) -> list[Dataset]:
    """Data sets that each have a `val` split, and of which none learns what another holds out."""
    spellings: dict[str, str] = {}
    datasets = [
        replace(dataset, samples=with_val(_one_spelling(dataset.samples, spellings)))
        for dataset in map(load_dataset, paths)
    ]
    rank: Counter[object] = Counter()  # the public sets share many images
    for sample in (sample for dataset in datasets for sample in dataset.samples):
        rank[sample.identity] = max(rank[sample.identity], _RANKS[sample.split])
    kept = []
    for dataset in datasets:
        leaking = {s.group for s in dataset.samples if _RANKS[s.split] < rank[s.identity]}
        kept.append(
            replace(dataset, samples=[s for s in dataset.samples if s.group not in leaking])
        )
    return kept


def _one_spelling(samples: list[Sample], spellings: dict[str, str]) -> list[Sample]:
    """Make "Benign" and "benign" one class."""
    return [
        replace(s, label=spellings.setdefault(s.label.lower(), s.label)) if s.label else s
        for s in samples
    ]


def select(
    datasets: Iterable[Dataset], split: str, having: Literal["image", "mask", "label"]
) -> list[Sample]:
    samples = [s for d in datasets for s in d.samples if s.split == split and getattr(s, having)]
    if not samples:
        raise TrtSkinError(
            f"no image in the '{split}' split has a {having}: add some, or check the "
            f"'{having}' and 'split' columns"
        )
    return samples


def class_names(train: list[Sample], val: list[Sample]) -> list[str]:
    """The training labels: HAM10000's in the challenge's order, then any others by name."""
    labels, split = {sample.label or "" for sample in train}, val[0].split
    if unseen := sorted({sample.label or "" for sample in val} - labels):
        raise TrtSkinError(f"the label '{unseen[0]}' is in {split} but not in train: add it there")
    if len(labels) < 2 or len({sample.label for sample in val}) < 2:
        raise TrtSkinError(f"train and {split} each need two or more classes: add labelled images")
    known = [name for name in HAM10000_CLASSES if name in labels]
    return known + sorted(labels - set(known))
