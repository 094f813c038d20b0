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
Flags = NDArray[np.bool_]
Shares = dict[str, tuple[Flags, Flags]]  # the images that count for a figure, and among which
BINS = 15
CALIBRATION = "label.calibration_error"


@np.errstate(invalid="ignore", divide="ignore")
def figures(answers: Answers, metadata: Metadata, weights: Values) -> Figures:
    found = of_shares(shares(answers, metadata), weights)
    if (rows := answers.counts.any(1)).any():
        found |= _masks(answers.counts[rows], weights[:, rows])
    if (rows := answers.true_label >= 0).any():
        recalls = {name: values for name, values in found.items() if name.startswith("recall.")}
        found["label.balanced_accuracy"] = _over_classes(recalls)
        found |= _probabilities(answers[rows], metadata.classes, weights[:, rows])
    if (rows := answers.true_malignant >= 0).any() and metadata.malignant:
        score, true = malignant_probability(answers, metadata), answers.true_malignant == 1
        found = {"malignant.auc": auc(weights[:, rows], score[rows], true[rows])} | found
    return found


def shares(answers: Answers, metadata: Metadata) -> Shares:
    """The figures that are a share of some of the images."""
    every, right = np.ones(len(answers.label), bool), answers.label == answers.true_label
    found = {f"status.{s}": (answers.status == s, every) for s in ("unfamiliar", "no_lesion")}
    found["label.accuracy"] = right, answers.true_label >= 0
    for c, name in enumerate(metadata.classes):
        found[f"recall.{name}"] = right, answers.true_label == c
    if metadata.malignant and (threshold := metadata.thresholds.malignant) is not None:
        suspicious = (malignant_probability(answers, metadata) >= threshold) & (answers.label >= 0)
        decided = decisions(suspicious, answers.true_malignant)
        found |= {f"malignant.{name}": share for name, share in decided.items()}
    return {name: share for name, share in found.items() if share[1].any()}


def decisions(suspicious: Flags, truth: NDArray[np.int64]) -> Shares:
    malignant, benign = truth == 1, truth == 0
    found = {"sensitivity": (suspicious, malignant), "specificity": (~suspicious, benign)}
    if malignant.any() and benign.any():
        found["ppv"] = malignant, suspicious & (truth >= 0)
        found["npv"] = benign, ~suspicious & (truth >= 0)
    return found


def of_shares(named: Shares, weights: Values) -> Figures:
    return {name: mean(weights, *share) for name, share in named.items()}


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


def _probabilities(answers: Answers, classes: list[str], weights: Values) -> Figures:
    aucs = {
        f"auc.{classes[c]}": auc(weights, answers.probabilities[:, c], answers.true_label == c)
        for c in np.unique(answers.true_label)
    }
    confidence, top_right, bins = confidence_bins(answers)
    gaps = weights @ (bins * (confidence - top_right)[:, None])
    return {
        "label.mean_auc": _over_classes(aucs),
        CALIBRATION: np.abs(gaps).sum(1) / (weights @ bins.any(1)),
        **aucs,
    }


def _over_classes(by_class: Figures) -> Values:
    values = np.array(list(by_class.values()))
    return np.nansum(values, 0) / np.isfinite(values).sum(0)
