"""The evaluation's findings, as JSON and as a table of images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from trt_skin import Model
from trt_skin_training.data.samples import Sample
from trt_skin_training.evaluation.answers import Answers
from trt_skin_training.evaluation.bootstrap import Estimate, estimate
from trt_skin_training.evaluation.figures import (
    Figures,
    Values,
    confusion,
    figures,
    malignant_probability,
)
from trt_skin_training.evaluation.overlap import overlap

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Scored:
    model: Model
    answers: Answers

    def estimates(self, rows: Any = slice(None)) -> dict[str, Estimate]:
        answers = self.answers[rows]
        return estimate(partial(figures, answers, self.model.bundle.metadata), answers.group)

    def summary(self) -> dict[str, Any]:
        metadata = self.model.bundle.metadata
        return {
            "bundle": self.model.bundle.digest,
            "backend": str(self.model.backend),
            "classes": metadata.classes,
            "malignant_threshold": metadata.thresholds.malignant,
            "figures": self.estimates(),
            "confusion": confusion(self.answers, len(metadata.classes)).tolist(),
        }

    def labels(self) -> np.ndarray:
        return np.array([*self.model.bundle.metadata.classes, ""])[self.answers.label]

    def ious(self) -> Values:
        counts = self.answers.counts
        return np.where(counts.any(1), overlap(counts)["iou"], np.nan)


def findings(
    samples: Sequence[Sample], scored: Scored, by: Sequence[str], rival: Scored | None
) -> dict[str, Any]:
    report = {
        "format_version": FORMAT_VERSION,
        "images": len(samples),
        "groups": len(set(scored.answers.group)),
        **scored.summary(),
        "by": {column: _breakdown(samples, scored, column) for column in by},
    }
    return report | ({"against": _comparison(scored, rival)} if rival else {})


def _breakdown(samples: Sequence[Sample], scored: Scored, column: str) -> dict[str, Any]:
    written = [sample.columns.get(column, "") for sample in samples]
    _, first, kinds = np.unique(np.char.lower(written), return_index=True, return_inverse=True)
    return {
        written[row]: {"images": int(rows.sum()), "figures": scored.estimates(rows)}
        for kind, row in enumerate(first)
        for rows in [kinds == kind]
    }


def _comparison(scored: Scored, rival: Scored) -> dict[str, Any]:
    """Both models meet the same resamples, so the intervals are of paired differences."""
    first, second = (
        {c.lower() for c in s.model.bundle.metadata.malignant} for s in (scored, rival)
    )
    alike = first == second  # or their malignant figures answer different questions

    def differences(weights: Values) -> Figures:
        ours, theirs = (
            figures(s.answers, s.model.bundle.metadata, weights) for s in (scored, rival)
        )
        shared = [name for name in ours if name in theirs]
        return {n: ours[n] - theirs[n] for n in shared if alike or not n.startswith("malignant.")}

    gain = scored.ious() - rival.ious()
    return {
        **rival.summary(),
        "difference": estimate(differences, scored.answers.group),
        "same_malignant_classes": alike,
        "same_label": int(np.sum(scored.labels() == rival.labels())),
        "better_masks": int(np.sum(gain > 0)),
        "worse_masks": int(np.sum(gain < 0)),
    }


def image_rows(
    samples: Sequence[Sample], scored: Scored, by: Sequence[str], rival: Scored | None
) -> Iterator[list[Any]]:
    """A header, then a row for each image. NaN marks what does not apply to it."""
    answers, metadata = scored.answers, scored.model.bundle.metadata
    masked, labelled = answers.counts.any(1), answers.label >= 0
    scores = [*answers.probabilities.T, malignant_probability(answers, metadata)]
    columns: list[tuple[str, Any]] = [
        ("source", [str(sample.image) for sample in samples]),
        ("group", answers.group),
        *((c, [s.columns.get(c, "") for s in samples]) for c in by if c not in ("group", "label")),
        ("status", answers.status),
        ("true_label", [sample.label or "" for sample in samples]),
        ("label", scored.labels()),
        *zip(
            [*metadata.classes, "malignant_probability"],
            np.where(labelled, scores, np.nan),
            strict=True,
        ),
        *((name, np.where(masked, v, np.nan)) for name, v in overlap(answers.counts).items()),
    ]
    if rival:
        columns += [("against_label", rival.labels()), ("against_iou", rival.ious())]
    yield [name for name, _ in columns]
    yield from map(list, zip(*(values for _, values in columns), strict=True))
