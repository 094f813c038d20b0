"""Khan et al.'s classification tables on a split by lesion, and under their own protocol."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from trt_skin_benchmarks.report import Table
from trt_skin_benchmarks.reproduce.classifiers import CLASSIFIERS, predictions
from trt_skin_benchmarks.reproduce.scores import percent, with_interval
from trt_skin_benchmarks.reproduce.stages import Stages
from trt_skin_benchmarks.reproduce.study import log
from trt_skin_training.evaluation.figures import balanced_accuracy
from trt_skin_training.head.features import Features
from trt_skin_training.head.moths import moth_flame
from trt_skin_training.head.selection import Columns, columns_of, mmca


class Experiment:
    """Selection and classification for one way of dividing the features."""

    def __init__(self, stages: Stages, name: str, train: Features, new: Features) -> None:
        self._study, self._key, self.train, self.new = stages.study, [stages.key, name], train, new
        self.parts = list(zip(stages.config.backbones, columns_of(stages.sizes), strict=True))

    def selected(self, part: Columns, improved: bool) -> Columns:
        def search() -> NDArray:
            log.info("%s on %d features", "IMFO" if improved else "MFO", len(part))
            return part[moth_flame(self.train.columns(part), improved)]

        key = [self._key, part.tolist(), improved]
        return self._study.array("selection", key, search)

    def right(self, columns: Columns, classifiers: Sequence[str]) -> NDArray[np.bool_]:
        """Whether each classifier is right about each new image."""

        def classify() -> NDArray:
            log.info("Classifying with %d features", len(columns))
            return predictions(self.train.columns(columns), self.new.columns(columns), classifiers)

        key = [self._key, columns.tolist(), list(classifiers), self.new.groups.tolist()]
        return self._study.array("labels", key, classify) == self.new.labels


def classification(stages: Stages) -> Iterator[Table]:
    """The paper's tables 4, 6 to 9 and 11, with a random choice as each selection's control."""
    (_, train), (_, new) = stages.features("train"), stages.features(stages.study.split)
    experiment, rng = Experiment(stages, "train", train, new), np.random.default_rng(0)

    def at_random(part: Columns, like: Columns) -> Columns:
        return part[np.sort(rng.choice(len(part), len(like), replace=False))]

    sets: dict[str, Columns] = {}
    kept, pairs = [], []
    for name, part in experiment.parts:
        kept.append(experiment.selected(part, improved=True))
        sets |= {name: part, f"{name}, MFO": experiment.selected(part, improved=False)}
        sets |= {f"{name}, IMFO": kept[-1], f"{name}, random": at_random(part, kept[-1])}
        pairs += [(f"{name}, IMFO", other) for other in (name, f"{name}, MFO", f"{name}, random")]
    if len(kept) > 1:
        everything, fused = np.arange(sum(stages.sizes)), mmca(train.values, *kept)
        sets |= {"Joined": everything, "Joined, IMFO": np.concatenate(kept)}
        sets |= {"Fused: IMFO and MMCA": fused, "Joined, random": at_random(everything, fused)}
        plain = [sets[f"{name}, MFO"] for name, _ in experiment.parts]
        sets |= {"Fused: MFO and MMCA": mmca(train.values, *plain)}
        others = ("Joined", "Joined, IMFO", "Joined, random", "Fused: MFO and MMCA")
        pairs += [("Fused: IMFO and MMCA", other) for other in others]

    names, true = list(CLASSIFIERS), new.labels
    right = {name: experiment.right(columns, names) for name, columns in sets.items()}
    rows = [
        [name, str(len(sets[name]))]
        + [f"{percent(each.mean())} / {percent(balanced_accuracy(each, true))}" for each in found]
        for name, found in right.items()
    ]
    title = f"Accuracy / balanced accuracy on {stages.study.split} ({len(new)}), %"
    yield Table([title, "Features", *names], rows)
    kelm = {name: found[names.index("KELM")].astype(float) for name, found in right.items()}
    rows = [[a, b, with_interval(kelm[a] - kelm[b], new.groups, "+")] for a, b in pairs]
    yield Table(["KELM with", "minus KELM with", "Accuracy, points"], rows)


def leakage(stages: Stages) -> Table:
    """The whole method on three halvings of the balanced `train`, which differ in what leaks."""
    samples, pool = stages.features("train")
    images = np.array([str(sample.image) for sample in samples])
    units = {
        "At random, as in the paper": np.arange(len(pool)),
        "By image": np.array([f"{s.group} {s.image.name}" for s in samples]),
        "By lesion": pool.groups,
    }
    rows = []
    for name, unit in units.items():
        member = np.unique(unit, return_inverse=True)[1]
        first = (np.random.default_rng(0).permutation(member.max() + 1) % 2 == 0)[member]
        # A protocol that ignores lesions ignores them when it selects and tunes too.
        train = replace(pool, groups=unit)[first]
        experiment = Experiment(stages, name, train, pool[~first])
        kept = [experiment.selected(part, improved=True) for _, part in experiment.parts]
        (right,) = experiment.right(mmca(train.values, *kept), ["KELM"])
        seen = [np.isin(each[~first], each[first]).mean() for each in (images, pool.groups)]
        accuracy = with_interval(right, pool.groups[~first])
        balanced = balanced_accuracy(right, experiment.new.labels)
        rows.append([name, *map(percent, seen), accuracy, percent(balanced)])
    header = ["Image seen in training", "Lesion seen", "Accuracy", "Balanced accuracy"]
    return Table([f"50/50 split of {len(pool)} balanced images, %", *header], rows)
