"""Fitting the head on features: selection, the KELM, calibration and thresholds."""

from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from trt_skin.bundle import Thresholds
from trt_skin_training.data.mixes import balanced, draw_epoch
from trt_skin_training.head.features import Features
from trt_skin_training.head.kelm import Kelm
from trt_skin_training.head.selection import Selection
from trt_skin_training.networks.head import Head, direction, rbf

GAMMAS, CS = (0.06, 0.25, 1.0), (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
AXES = 256
UNFAMILIAR_SHARE = 0.012  # of validation images
MOST_WEIGHT = 5.0  # or a rare benign class at 5% would outvote a far likelier melanoma
LESION_AREA = 0.001
MALIGNANT_SENSITIVITY = 0.9
LEAST_MALIGNANT = 10  # fewer images cannot show where 90% lies


@dataclass(frozen=True)
class Fit:
    head: Head
    label_weights: list[float]
    thresholds: Thresholds
    settings: dict[str, float]


class Solution:
    """All that follows from training features alone, for every setting of the KELM."""

    def __init__(self, train: Features, classes: int, select: Selection, landmarks: int) -> None:
        known = train.labelled()
        centre, selected = train.values.mean(0), select(known)
        x = direction((known.values - centre)[:, selected])
        share = balanced(known.labels.tolist(), 0.5)
        chosen = np.unique(draw_epoch(share, landmarks, np.random.default_rng(0)))
        marks = (x if len(x) <= landmarks else x[chosen]).half().float()
        targets, weights = F.one_hot(known.labels, classes), torch.from_numpy(share * len(x))
        self.kelms = {
            g: Kelm(rbf(x, marks, g), rbf(marks, marks, g), targets, weights) for g in GAMMAS
        }
        self.tensors = {"centre": centre, "selected": selected, "landmarks": marks}
        self.tensors |= principal_axes(train.values)

    def head(self, gamma: float, c: float, scale: float = 1, bias: Tensor | None = None) -> Head:
        beta = self.kelms[gamma].beta(c) * scale
        bias = torch.zeros(beta.shape[1]) if bias is None else bias
        return Head({**self.tensors, "gamma": torch.tensor([gamma]), "beta": beta, "bias": bias})


def fit_head(
    train: Features,
    val: Features,
    malignant: list[int],
    select: Selection,
    landmarks: int,
    folds: Tensor | None = None,
) -> Fit:
    """Solve on `train`, and choose the KELM's settings, calibration and thresholds on `val`.

    With `folds`, a fold for each image of both, they are chosen by cross-validation instead.
    """
    counts = train.originals().labelled().labels.bincount()
    solve = partial(Solution, classes=len(counts), select=select, landmarks=landmarks)
    final, both = solve(train), train + val
    trials = [(final, val)]
    if folds is not None:
        trials = [
            (solve(both[folds != fold]), both[folds == fold].originals()) for fold in folds.unique()
        ]
    labels = torch.cat([held.labelled().labels for _, held in trials])
    worth = torch.from_numpy(balanced(labels.tolist(), 0.5)).float()

    candidates = []
    for gamma, c in product(GAMMAS, CS):
        scores = torch.cat([s.head(gamma, c).scores(held.labelled().values) for s, held in trials])
        scale, bias = calibrate(scores, labels)
        loss = F.cross_entropy(scores * scale + bias, labels, reduction="none") @ worth
        candidates.append((float(loss), gamma, c, scale, bias, scores))
    _, gamma, c, scale, bias, scores = min(candidates, key=lambda candidate: candidate[0])

    p = (scores * scale + bias).softmax(1)
    familiarity = torch.cat([s.head(gamma, c).familiarity(held.values) for s, held in trials])
    thresholds = Thresholds(
        LESION_AREA, familiarity_threshold(familiarity), malignant_threshold(p, labels, malignant)
    )
    weights = label_weights(counts).tolist()
    return Fit(final.head(gamma, c, scale, bias), weights, thresholds, {"gamma": gamma, "c": c})


def calibrate(scores: Tensor, labels: Tensor) -> tuple[float, Tensor]:
    """The one scale and the bias for each class under which softmax fits `labels` best.

    A weak prior keeps both finite when a small `val` is classified perfectly, or lacks a class.
    """
    start = torch.zeros(scores.shape[1] + 1)
    start[0] = 5.0
    parameters = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([parameters], max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        fit = F.cross_entropy(scores * parameters[0] + parameters[1:], labels, reduction="sum")
        total = (fit + 0.5 * (parameters - start).square().sum()) / len(labels)
        total.backward()
        return total

    optimizer.step(loss)
    return parameters[0].item(), parameters[1:].detach()


def label_weights(counts: Tensor) -> Tensor:
    """The Bayes rule for plain accuracy plus twice the balanced accuracy.

    A search on `val` would hang on the few images of the rarest class.
    """
    weights = 1 + 2 * counts.sum() / (len(counts) * counts)
    return (weights / weights.min()).clamp(max=MOST_WEIGHT)


def familiarity_threshold(scores: Tensor) -> float:
    low = float(scores.quantile(UNFAMILIAR_SHARE))
    # Too few images do not show the tail, so the threshold goes as far below them again.
    return low if len(scores) * UNFAMILIAR_SHARE > 2 else low * low / float(scores.median())


def malignant_threshold(p: Tensor, labels: Tensor, malignant: list[int]) -> float | None:
    scores = p[torch.isin(labels, torch.tensor(malignant))][:, malignant].sum(1)
    if len(scores) < LEAST_MALIGNANT:
        return None
    return float(scores.quantile(1 - MALIGNANT_SENSITIVITY, interpolation="lower"))


def principal_axes(values: Tensor) -> dict[str, Tensor]:
    """A Gaussian with its own variance along each leading axis, and one variance for the rest."""
    count = max(1, min(AXES, len(values) // 4, values.shape[1] // 2))
    variances, axes = torch.linalg.eigh(values.T.double().cov())
    variances = torch.cat([variances[-count:], variances[:-count].mean(0, keepdim=True)])
    precisions = 1 / (variances + 1e-3 * variances.mean())
    return {"axes": axes[:, -count:].half().float(), "precisions": precisions.float()}
