"""The thresholds that reach a sensitivity on the user's data, and what each costs."""

import math
from decimal import ROUND_FLOOR, Context
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_skin.bundle import Metadata
from trt_skin_training.data.samples import Sample
from trt_skin_training.data.splits import folds_of
from trt_skin_training.evaluation.answers import Answers
from trt_skin_training.evaluation.bootstrap import bounded, estimate
from trt_skin_training.evaluation.figures import Values, decisions, malignant_probability, of_shares

DEFAULT_SENSITIVITY = 0.9  # what a bundle's own threshold is set for
TARGETS = (80, 90, 95)  # per cent
FOLDS = 10


def operating_points(answers: Answers, metadata: Metadata) -> list[dict[str, Any]]:
    """Each threshold comes from all the images. Its figures come from cross-validation by group."""
    answers = answers[answers.true_malignant >= 0]
    true = answers.true_malignant == 1
    if not (metadata.malignant and true.any() and not true.all()):
        return []
    # No threshold makes an image with no lesion suspicious.
    scores = np.where(answers.label >= 0, malignant_probability(answers, metadata), -1)
    folds, points = _folds(answers), []
    for target in TARGETS:
        point: dict[str, Any] = {"sensitivity": target / 100, "threshold": None, "figures": {}}
        points.append(point)
        if len(set(answers.group[true])) < (needed := math.ceil(target / (100 - target))):
            point["why_not"] = f"needs {needed} or more malignant groups"
        elif (threshold := threshold_for(scores[true], target)) < 0:
            point["why_not"] = "no lesion was found in too many malignant images"
        else:
            chosen = [threshold_for(scores[true & (folds != k)], target) for k in range(FOLDS)]
            shares = decisions(scores >= np.maximum(chosen, 0)[folds], answers.true_malignant)
            found = estimate(partial(of_shares, shares), answers.group)
            # Rounded down, so that the printed number leaves out no image that chose it.
            point["threshold"] = float(Context(3, ROUND_FLOOR).create_decimal(threshold))
            point["figures"] = bounded(found, shares, answers.group)
    return points


def threshold_for(malignant_scores: Values, target: int) -> float:
    """The highest score that a new malignant image reaches with at least `target` per cent chance.

    A new score is equally likely to fall in any of the n + 1 gaps among n others.
    """
    ordered = np.sort(malignant_scores)
    below = (len(ordered) + 1) * (100 - target) // 100
    return float(ordered[max(below, 1) - 1]) if len(ordered) else 0.0


def _folds(answers: Answers) -> NDArray[np.int64]:
    pairs = zip(answers.true_malignant, answers.group, strict=True)
    return np.array(folds_of([Sample(Path(), label=str(t), group=g) for t, g in pairs], FOLDS))
