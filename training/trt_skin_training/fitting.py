"""Fitting the head on features: selection, the KELM, calibration and thresholds."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from trt_skin.bundle import Thresholds
from trt_skin_training.kelm import Kelm
from trt_skin_training.loop import balanced, draw_epoch
from trt_skin_training.networks.head import Head, direction, rbf

GAMMAS, CS = (0.25, 0.5, 1.0, 2.0), (0.1, 0.3, 1.0, 3.0, 10.0)
AXES = 256
UNFAMILIAR_SHARE = 0.012  # of validation images
LESION_AREA = 0.001
MALIGNANT_SENSITIVITY = 0.9


@dataclass(frozen=True)
class Features:
    values: Tensor  # [N, F]
    labels: Tensor  # [N]: a class's index, or -1 for an image that only shows what is familiar

    def labelled(self) -> "Features":
        return Features(self.values[self.labels >= 0], self.labels[self.labels >= 0])


@dataclass(frozen=True)
class Fit:
    head: Head
    label_weights: list[float]
    thresholds: Thresholds
    settings: dict[str, float]


def fit_head(
    train: Features, val: Features, malignant: list[int], features: int, landmarks: int
) -> Fit:
    """Solve on `train`, and choose the KELM's settings, calibration and thresholds on `val`."""
    centre = train.values.mean(0)
    known, held = train.labelled(), val.labelled()
    selected = select_features(known, features)
    x, x_val = (direction((f.values - centre)[:, selected]) for f in (known, held))
    kelm, settings = search_kelm(Features(x, known.labels), Features(x_val, held.labels), landmarks)
    head = Head({"centre": centre, "selected": selected, **kelm, **principal_axes(train.values)})

    p = head(held.values)[0]
    prior = known.labels.bincount() / len(known.labels)
    thresholds = Thresholds(
        lesion_area=LESION_AREA,
        familiarity=float(head(val.values)[1].quantile(UNFAMILIAR_SHARE)),
        malignant=malignant_threshold(p, held.labels, malignant),
    )
    return Fit(head, label_weights(p, held.labels, prior).tolist(), thresholds, settings)


def select_features(train: Features, count: int) -> Tensor:
    """The features whose class means differ the most, for their spread within a class."""
    by_class = [train.values[train.labels == label] for label in train.labels.unique()]
    between = torch.stack([x.mean(0) for x in by_class]).var(0)
    within = torch.stack([x.var(0, correction=0) for x in by_class]).mean(0)
    return (between / (within + 1e-6)).argsort(descending=True, stable=True)[:count].sort().values


def search_kelm(
    train: Features, val: Features, count: int
) -> tuple[dict[str, Tensor], dict[str, float]]:
    """The calibrated KELM with the least class-weighted log loss on `val`."""
    share = balanced(train.labels.tolist(), 0.5)
    chosen = np.unique(draw_epoch(share, count, np.random.default_rng(0)))
    landmarks = (train.values if len(share) <= count else train.values[chosen]).half().float()
    targets, weights = F.one_hot(train.labels), torch.from_numpy(share * len(share))
    val_weights = torch.from_numpy(balanced(val.labels.tolist(), 0.5)).float()
    solvers = {
        g: Kelm(rbf(train.values, landmarks, g), rbf(landmarks, landmarks, g), targets, weights)
        for g in GAMMAS
    }
    candidates = []
    for gamma, c in product(GAMMAS, CS):
        beta = solvers[gamma].beta(c)
        scores = rbf(val.values, landmarks, gamma) @ beta
        scale, bias = calibrate(scores, val.labels)
        loss = F.cross_entropy(scores * scale + bias, val.labels, reduction="none") @ val_weights
        candidates.append((float(loss), gamma, c, beta * scale, bias))
    _, gamma, c, beta, bias = min(candidates, key=lambda candidate: candidate[0])
    tensors = {"landmarks": landmarks, "gamma": torch.tensor([gamma]), "beta": beta, "bias": bias}
    return tensors, {"gamma": gamma, "c": c, "landmarks": len(landmarks)}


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


def label_weights(p: Tensor, labels: Tensor, prior: Tensor) -> Tensor:
    """The power of the class frequencies that best serves plain and balanced accuracy together."""
    worth = torch.from_numpy(balanced(labels.tolist(), 1.0) + 1 / len(labels))
    options = [(prior.max() / prior) ** power for power in (0.0, 0.25, 0.5, 0.75, 1.0)]
    return max(options, key=lambda w: float(worth[(p * w).argmax(1) == labels].sum()))


def malignant_threshold(p: Tensor, labels: Tensor, malignant: list[int]) -> float | None:
    scores = p[torch.isin(labels, torch.tensor(malignant))][:, malignant].sum(1)
    if not len(scores):
        return None
    return float(scores.quantile(1 - MALIGNANT_SENSITIVITY, interpolation="lower"))


def principal_axes(values: Tensor) -> dict[str, Tensor]:
    """A Gaussian with its own variance along each leading axis, and one variance for the rest."""
    count = max(1, min(AXES, len(values) // 4, values.shape[1] // 2))
    variances, axes = torch.linalg.eigh(values.T.double().cov())
    variances = torch.cat([variances[-count:], variances[:-count].mean(0, keepdim=True)])
    precisions = 1 / (variances + 1e-3 * variances.mean())
    return {"axes": axes[:, -count:].half().float(), "precisions": precisions.float()}
