"""The findings on one data set, as JSON and as a table of images."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from trt_skin import Model
from trt_skin.bundle import Metadata
from trt_skin.sources.tables import folded
from trt_skin_training.data.samples import Sample
from trt_skin_training.evaluation.answers import Answers
from trt_skin_training.evaluation.bootstrap import Estimate, bounded, estimate
from trt_skin_training.evaluation.figures import (
    Figures,
    Values,
    confusion,
    figures,
    malignant_probability,
    shares,
)
from trt_skin_training.evaluation.operating_points import operating_points
from trt_skin_training.evaluation.overlap import overlap

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Scored:
    model: Model
    answers: Answers

    @property
    def metadata(self) -> Metadata:
        """The bundle's, with the threshold that is in force."""
        bundle = self.model.bundle
        thresholds = replace(bundle.metadata.thresholds, malignant=bundle.threshold)
        return replace(bundle.metadata, thresholds=thresholds)

    def estimates(self, rows: Any = slice(None)) -> dict[str, Estimate]:
        answers, metadata = self.answers[rows], self.metadata
        found = estimate(partial(figures, answers, metadata), answers.group)
        return bounded(found, shares(answers, metadata), answers.group)

    def summary(self) -> dict[str, Any]:
        metadata = self.metadata
        return {
            "bundle": self.model.bundle.digest,
            "backend": str(self.model.backend),
            "classes": metadata.classes,
            "malignant_classes": metadata.malignant,
            "malignant_threshold": metadata.thresholds.malignant,
            "figures": self.estimates(),
            "operating_points": operating_points(self.answers, metadata),
            "confusion": confusion(self.answers, len(metadata.classes)).tolist(),
        }

    def labels(self) -> np.ndarray:
        return np.array([*self.metadata.classes, ""])[self.answers.label]

    def malignant(self) -> Values:
        scores = malignant_probability(self.answers, self.metadata)
        return np.where(self.answers.label >= 0, scores, np.nan)

    def ious(self) -> Values:
        counts = self.answers.counts
        return np.where(counts.any(1), overlap(counts)["iou"], np.nan)

    def identical_masks(self) -> int:
        """How many outlines equal their true mask, as one that was copied from `infer` does."""
        hits, extra, missed, skin = self.answers.counts.T
        return int(np.sum((hits > 0) & (skin > 0) & (extra + missed == 0)))


@dataclass(frozen=True)
class Evaluation:
    """One data set's images, with the answers of a bundle and perhaps of its rival."""

    samples: Sequence[Sample]
    scored: Scored
    rival: Scored | None
    by: Sequence[str]

    def findings(self) -> dict[str, Any]:
        answers = self.scored.answers
        report = {
            "format_version": FORMAT_VERSION,
            **_counts(answers),
            "groups": len(set(answers.group)),
            "unknown_labels": self._unknown_labels(),
            "identical_masks": self.scored.identical_masks(),
            **self.scored.summary(),
            "by": {column: self._breakdown(column) for column in self.by},
        }
        return report | ({"against": _comparison(self.scored, self.rival)} if self.rival else {})

    def rows(self, by: Sequence[str], name: str) -> Iterator[list[Any]]:
        """A header, then a row for each image. NaN marks what does not apply to it."""
        samples, scored, answers = self.samples, self.scored, self.scored.answers
        masked = answers.counts.any(1)
        scores = np.where(answers.label >= 0, answers.probabilities.T, np.nan)
        columns: list[tuple[str, Any]] = [
            ("source", [str(sample.image) for sample in samples]),
            ("group", answers.group),
            *((c, [cell_of(s, c) for s in samples]) for c in by if c not in ("group", "label")),
            ("status", answers.status),
            ("true_label", [sample.label or "" for sample in samples]),
            ("label", scored.labels()),
            *zip(scored.metadata.classes, scores, strict=True),
            ("malignant_probability", scored.malignant()),
            *((key, np.where(masked, v, np.nan)) for key, v in overlap(answers.counts).items()),
        ]
        if rival := self.rival:
            columns += [("against_label", rival.labels()), ("against_iou", rival.ious())]
            columns += [("against_malignant_probability", rival.malignant())]
        columns += [("true_malignant", np.array(["false", "true", ""])[answers.true_malignant])]
        columns += [("data", [name] * len(samples))]
        yield [title for title, _ in columns]
        yield from map(list, zip(*(values for _, values in columns), strict=True))

    def _unknown_labels(self) -> dict[str, dict[str, int]]:
        answers = self.scored.answers
        rows = [i for i, s in enumerate(self.samples) if s.label and answers.true_label[i] < 0]
        images = Counter(str(self.samples[i].label) for i in rows)
        judged = Counter(self.samples[i].label for i in rows if answers.true_malignant[i] >= 0)
        return {
            label: {"images": count, "scored_for_malignancy": judged[label]}
            for label, count in images.most_common()
        }

    def _breakdown(self, column: str) -> dict[str, Any]:
        written = [cell_of(sample, column) for sample in self.samples]
        _, first, kinds = np.unique([*map(folded, written)], return_index=True, return_inverse=True)
        parts = {written[row]: kinds == kind for kind, row in enumerate(first)}
        return {
            value: _counts(self.scored.answers[rows]) | {"figures": self.scored.estimates(rows)}
            for value, rows in sorted(parts.items(), key=lambda part: _in_order(part[0]))
        }


def cell_of(sample: Sample, column: str) -> str:
    """Class folders have no table, but still have these two."""
    own = {"label": sample.label or "", "split": sample.split}
    return sample.columns.get(column, own.get(column, ""))


def _in_order(value: str) -> tuple[bool, str]:
    """5 before 10, and blank last."""
    return not value, re.sub(r"\d+", lambda digits: digits[0].zfill(12), folded(value))


def _counts(answers: Answers) -> dict[str, Any]:
    truth = answers.true_malignant
    return {
        "images": len(truth),
        "malignant_images": int(np.sum(truth == 1)),
        "benign_images": int(np.sum(truth == 0)),
    }


def _comparison(scored: Scored, rival: Scored) -> dict[str, Any]:
    """Both models meet the same resamples, so the intervals are of paired differences."""
    ours, theirs = scored.metadata, rival.metadata
    same_classes = {*map(folded, ours.classes)} == {*map(folded, theirs.classes)}
    # Accuracy over seven classes and over two answer different questions.
    apart = () if same_classes else ("label.", "recall.", "auc.")

    def differences(weights: Values) -> Figures:
        first, second = (figures(s.answers, s.metadata, weights) for s in (scored, rival))
        return {n: first[n] - second[n] for n in first if n in second and not n.startswith(apart)}

    gain = scored.ious() - rival.ious()
    return {
        **rival.summary(),
        "difference": estimate(differences, scored.answers.group),
        "same_classes": same_classes,
        "same_malignant_classes": {*map(folded, ours.malignant)}
        == {*map(folded, theirs.malignant)},
        "same_label": int(np.sum(scored.labels() == rival.labels())),
        "better_masks": int(np.sum(gain > 0)),
        "worse_masks": int(np.sum(gain < 0)),
    }
