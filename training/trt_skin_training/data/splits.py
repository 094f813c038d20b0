"""Train, validation and test splits that keep each lesion's images together."""

import hashlib
from collections import defaultdict
from dataclasses import replace

from trt_skin.errors import TrtSkinError
from trt_skin_training.data.samples import Sample

SHARES = {"val": 0.1, "test": 0.2}
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def hold_out(samples: list[Sample], splits: tuple[str, ...]) -> list[Sample]:
    """Cut the samples that have no split into `train` and `splits`, by group within each class."""
    known = {sample.group: sample.split for sample in samples if sample.split}
    labels: dict[str, str] = {}
    for sample in samples:
        if sample.group not in known:
            labels[sample.group] = max(labels.get(sample.group, ""), sample.label or "")
    by_class = defaultdict(list)
    for group in sorted(labels, key=lambda group: hashlib.sha256(group.encode()).digest()):
        by_class[labels[group]].append(group)
    for groups in by_class.values():
        total = len(groups)
        for split in splits:
            for _ in range(min(max(1, round(SHARES[split] * total)), len(groups) - 1)):
                known[groups.pop()] = split
    return [replace(s, split=s.split or known.get(s.group, "train")) for s in samples]


def refuse_leaks(samples: list[Sample], where: object) -> None:
    seen: dict[str, str] = {}
    for sample in samples:
        for what in (f"the image {sample.image}", f"the group '{sample.group}'"):
            if seen.setdefault(what, sample.split) != sample.split:
                raise TrtSkinError(
                    f"{where}: {what} is in both {seen[what]} and {sample.split}, which would "
                    "inflate every score: keep it in one split"
                )
