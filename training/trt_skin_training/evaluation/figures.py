"""Every figure as a function of image weights, so that one pass computes many resamples.

`weights` is [resamples, images]. A figure that a resample cannot give is NaN.
"""

import numpy as np
from numpy.typing import NDArray

from trt_skin.bundle import Metadata
from trt_skin_training.evaluation.answers import Answers
from trt_skin_training.evaluation.overlap import overlap

Values = NDArray[np.float64]
Figures = dict[str, Values]
BINS = 15


@np.errstate(invalid="ignore", divide="ignore")
def figures(answers: Answers, metadata: Metadata, weights: Values) -> Figures:
    found = {f"status.{s}": mean(weights, answers.status == s) for s in ("unfamiliar", "no_lesion")}
    if (rows := answers.counts.any(1)).any():
        found |= _masks(answers.counts[rows], weights[:, rows])
    if (rows := answers.true_label >= 0).any():
        found |= _labels(answers[rows], metadata.classes, weights[:, rows])
    if (rows := answers.true_malignant >= 0).any() and metadata.malignant:
        found |= _malignancy(answers[rows], metadata, weights[:, rows])
    return found


@np.errstate(invalid="ignore")
def mean(weights: Values, values: NDArray, among: NDArray | None = None) -> Values:
    counted = np.ones(len(values)) if among is None else among.astype(float)
    return weights @ (values * counted) / (weights @ counted)


def balanced_accuracy(right: NDArray[np.bool_], true: NDArray[np.int64]) -> float:
    """For one set of images, with no resampling."""
    return float(np.mean([right[true == label].mean() for label in np.unique(true)]))


def auc(weights: Values, scores: Values, positive: NDArray[np.bool_]) -> Values:
    """How often a positive image outscores a negative one, with ties counted as half."""
    order = np.argsort(scores)
    ties = np.unique(scores[order], return_index=True)[1]
    yes, no = (np.add.reduceat((weights * c)[:, order], ties, 1) for c in (positive, ~positive))
    return (yes * (no.cumsum(1) - no / 2)).sum(1) / (yes.sum(1) * no.sum(1))


def confidence_bins(answers: Answers) -> tuple[Values, Values, NDArray[np.bool_]]:
    """Each image's top probability, whether that class is right, and its bin as [N, BINS]."""
    confidence = answers.probabilities.max(1)
    right = (answers.probabilities.argmax(1) == answers.true_label).astype(float)
    bins = np.ceil(confidence * BINS)[:, None] == np.arange(1, BINS + 1)  # `no_lesion` is in none
    return confidence, right, bins


def malignant_probability(answers: Answers, metadata: Metadata) -> Values:
    return answers.probabilities[:, np.isin(metadata.classes, metadata.malignant)].sum(1)


def confusion(answers: Answers, classes: int) -> NDArray[np.int64]:
    """True classes down, labels across, and `no_lesion` in a last column."""
    known = answers[answers.true_label >= 0]
    matrix = np.zeros((classes, classes + 1), np.int64)
    np.add.at(matrix, (known.true_label, known.label), 1)
    return matrix


def _masks(counts: Values, weights: Values) -> Figures:
    by_image = {f"mask.{name}": mean(weights, value) for name, value in overlap(counts).items()}
    any_drawn = np.where(weights.any(1), 1, np.nan)
    pooled = overlap(weights @ counts)
    return by_image | {f"pooled.{name}": value * any_drawn for name, value in pooled.items()}


def _labels(answers: Answers, classes: list[str], weights: Values) -> Figures:
    right = answers.label == answers.true_label
    members = {classes[c]: (c, answers.true_label == c) for c in np.unique(answers.true_label)}
    recalls = {f"recall.{name}": mean(weights, right, rows) for name, (_, rows) in members.items()}
    aucs = {
        f"auc.{name}": auc(weights, answers.probabilities[:, c], rows)
        for name, (c, rows) in members.items()
    }
    confidence, top_right, bins = confidence_bins(answers)
    gaps = weights @ (bins * (confidence - top_right)[:, None])
    return {
        "label.accuracy": mean(weights, right),
        "label.balanced_accuracy": _over_classes(recalls),
        "label.mean_auc": _over_classes(aucs),
        "label.calibration_error": np.abs(gaps).sum(1) / (weights @ bins.any(1)),
        **recalls,
        **aucs,
    }


def _over_classes(by_class: Figures) -> Values:
    values = np.array(list(by_class.values()))
    return np.nansum(values, 0) / np.isfinite(values).sum(0)


def _malignancy(answers: Answers, metadata: Metadata, weights: Values) -> Figures:
    score, true = malignant_probability(answers, metadata), answers.true_malignant == 1
    found = {"malignant.auc": auc(weights, score, true)}
    if (threshold := metadata.thresholds.malignant) is not None:
        found["malignant.sensitivity"] = mean(weights, score >= threshold, true)
        found["malignant.specificity"] = mean(weights, score < threshold, ~true)
    return found
