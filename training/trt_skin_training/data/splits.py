"""Train, validation and test splits that keep each lesion's images together."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

from trt_skin.errors import TrtSkinError
from trt_skin_training.data.samples import Sample

SHARES = {"val": 0.1, "test": 0.2}
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def split_named(names: Iterable[str]) -> str:
    """The split that the last of these folders or files to name one stands for, or ""."""
    words = reversed(words_in(" ".join(names)))
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), "")


def words_in(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def hold_out(samples: list[Sample], splits: tuple[str, ...]) -> list[Sample]:
    """Cut `samples` into `train` and `splits`, by group within each class."""
    chosen = {}
    for groups in _groups_by_class(samples):
        total = len(groups)
        for split in splits:
            for _ in range(min(max(1, round(SHARES[split] * total)), len(groups) - 1)):
                chosen[groups.pop()] = split
    return [replace(sample, split=chosen.get(sample.group, "train")) for sample in samples]


def with_val(samples: list[Sample]) -> list[Sample]:
    """Take `val` out of `train` for the masks, or the labels, that it has none of."""
    for needed in ("mask", "label"):
        having = [sample for sample in samples if getattr(sample, needed)]
        if all(sample.split != "val" for sample in having):
            cut = hold_out([sample for sample in having if sample.split == "train"], ("val",))
            moved = {sample.group for sample in cut if sample.split == "val"}
            samples = [replace(s, split="val") if s.group in moved else s for s in samples]
    return samples


def folds_of(samples: list[Sample], count: int) -> list[int]:
    """A fold for each sample, with whole groups dealt out class by class."""
    place = {group: i for i, group in enumerate(chain.from_iterable(_groups_by_class(samples)))}
    return [place[sample.group] % count for sample in samples]


def _groups_by_class(samples: list[Sample]) -> list[list[str]]:
    """In an order that the samples' own does not change. A group counts for its rarest class."""
    counts = Counter(sample.label for sample in samples)
    rarest: dict[str, str] = {}
    for sample in sorted(samples, key=lambda s: (not s.label, counts[s.label], s.label or "")):
        rarest.setdefault(sample.group, sample.label or "")
    by_class = defaultdict(list)
    for group in sorted(rarest, key=lambda group: hashlib.sha256(os.fsencode(group)).digest()):
        by_class[rarest[group]].append(group)
    return list(by_class.values())


def refuse_leaks(samples: list[Sample], where: object) -> None:
    seen: dict[str, str] = {}
    for sample in samples:
        for what in (f"the image {sample.image}", f"the group '{sample.group}'"):
            if seen.setdefault(what, sample.split) != sample.split:
                raise TrtSkinError(
                    f"{where}: {what} is in both {seen[what]} and {sample.split}, which would "
                    "inflate every score: keep it in one split"
                )
