"""Fitting the head on features: the KELM, its calibration and the thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from numpy.typing import NDArray

from trt_skin.bundle import Thresholds
from trt_skin_training.data.mixes import Mixes, balanced, draw_epoch
from trt_skin_training.evaluation.operating_points import DEFAULT_SENSITIVITY, threshold_for
from trt_skin_training.head import familiarity
from trt_skin_training.head.familiarity import Others
from trt_skin_training.head.features import Features
from trt_skin_training.head.kelm import Kelm, calibrate, log_losses
from trt_skin_training.head.selection import Selection
from trt_skin_training.head.weights import HeadWeights, direction, rbf, softmax

GAMMAS, CS = (0.06, 0.25, 1.0), (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
LESION_AREA = 0.001
LEAST_MALIGNANT = 10  # fewer images cannot show where that lies
ANCHORS = 2.0  # in a refit, the least that the old landmarks weigh beside the new images

Setting = tuple[float, float]  # gamma and C


@dataclass(frozen=True)
class Plan:
    """What the user chose."""

    classes: int
    malignant: list[int]
    select: Selection
    landmarks: int


@dataclass(frozen=True)
class Fit:
    head: HeadWeights
    thresholds: Thresholds
    curve: list[list[float]]
    settings: dict[str, float]
    mix: NDArray  # of the classes, which the probabilities assume


class Solution:
    """The KELMs that follow from labelled features, for every setting.

    With a `start`, they learn what that head gets wrong.
    """

    def __init__(self, known: Features, plan: Plan, centre: NDArray, start: HeadWeights | None):
        self.centre, self.start = centre, start
        self.selected = plan.select(known) if start is None else start.selected
        x = self._directions(known)
        share = balanced(known.labels, 0.5)
        chosen = np.unique(draw_epoch(share, plan.landmarks, np.random.default_rng(0)))
        marks = x if len(x) <= plan.landmarks else x[chosen]
        self.landmarks = marks = marks.astype(np.float16).astype(np.float32)
        targets, weights = np.eye(plan.classes)[known.labels], share * len(x)
        if start is not None:
            targets -= softmax(start.logits(known.values))
            # The start's landmarks are images of its own clinics, where nothing should change.
            anchor = max(1, ANCHORS * len(x) / len(start.landmarks))
            x = np.concatenate([x, start.landmarks])
            targets = np.pad(targets, [(0, len(start.landmarks)), (0, 0)])
            weights = np.append(weights, np.full(len(start.landmarks), anchor))
        self._kelms = {
            g: Kelm(rbf(x, marks, g), rbf(marks, marks, g), targets, weights)
            for g in (GAMMAS if start is None else start.gamma.tolist())
        }

    def _directions(self, features: Features) -> NDArray:
        return direction((features.values - self.centre)[:, self.selected])

    def scores(self, features: Features) -> dict[Setting, NDArray]:
        """For each setting, [terms, N, classes]: the KELM's scores, and the start's logits."""
        x = self._directions(features)
        kernels = {gamma: rbf(x, self.landmarks, gamma) for gamma in self._kelms}
        before = [] if self.start is None else [self.start.logits(features.values)]
        return {
            (gamma, c): np.array([kernels[gamma] @ self._kelms[gamma].beta(c), *before])
            for gamma, c in product(self._kelms, CS)
        }

    def tensors(self, choice: "Choice") -> dict[str, NDArray]:
        (gamma, c), scales = choice.setting, choice.scales
        marks, beta, bias = self.landmarks, scales[0] * self._kelms[gamma].beta(c), choice.bias
        if (start := self.start) is not None:
            marks = np.concatenate([start.landmarks, marks])
            beta = np.concatenate([scales[1] * start.beta, beta])
            bias = bias + scales[1] * start.bias
        floats = {"landmarks": marks, "gamma": [gamma], "beta": beta, "bias": bias}
        tensors = {name: np.asarray(array, np.float32) for name, array in floats.items()}
        return {"centre": self.centre, "selected": self.selected, **tensors}


@dataclass(frozen=True)
class Choice:
    """A setting of the KELM, with its calibration."""

    setting: Setting
    scales: NDArray
    bias: NDArray

    def logits(self, scores: dict[Setting, NDArray]) -> NDArray:
        return np.tensordot(self.scales, scores[self.setting], 1) + self.bias


def choose(scores: dict[Setting, NDArray], labels: NDArray, offsets: NDArray) -> Choice:
    """The choice under which held-out images are likeliest, with rare classes counting more."""
    worth, choices = balanced(labels, 0.5), []
    for setting, terms in scores.items():
        # A correction is assumed to be needless until the images show otherwise.
        expected, firmness = ([5.0], 1.0) if len(terms) == 1 else ([0.0, 1.0], 0.5)
        choices.append(
            Choice(setting, *calibrate(list(terms), labels, offsets, expected, firmness))
        )
    return min(choices, key=lambda c: log_losses(c.logits(scores) + offsets, labels) @ worth)


def assumed_mix(known: Features, held: Features, classes: int) -> tuple[NDArray, NDArray]:
    """The mix that the probabilities assume, and the offsets from it for the `held` images' sets.

    It goes by the square root of each class's count, so that the most probable class is a label
    that neither ignores rare diagnoses nor runs after them.
    """
    mixes = Mixes(known.sets, known.labels, np.ones(len(known)), classes)
    mix = np.sqrt(mixes.pooled) / np.sqrt(mixes.pooled).sum()
    with np.errstate(invalid="ignore"):
        return mix, np.nan_to_num(mixes.offsets(held.sets, mix))


def fit_head(train: Features, val: Features, plan: Plan, others: Others | None = None) -> Fit:
    """Solve on `train`, and choose the KELM's settings, calibration and thresholds on `val`."""
    known, held = train.labelled(), val.labelled()
    solution = Solution(known, plan, train.values.mean(0), None)
    mix, offsets = assumed_mix(known.originals(), held, plan.classes)
    choice = choose(solution.scores(held), held.labels, offsets)
    head = HeadWeights(**solution.tensors(choice), **familiarity.gaussian_around(train.values))
    least = familiarity.least_familiar(head.nearness(val.values))
    if others:
        head = familiarity.gated(head, least, train.values, val.values, others)
    curve = operating_curve(softmax(head.logits(held.values)), held, plan.malignant)
    return _fit(head, least, curve, choice, mix)


def refit_head(
    base: HeadWeights, least: float, clinic: Features, folds: NDArray, plan: Plan, continued: bool
) -> tuple[Fit, NDArray]:
    """A head for a clinic's images, and cross-validated probabilities for the labelled originals.

    It corrects `base` if `continued`, and else replaces it. `least` is `base`'s threshold of
    familiarity. An image's fold has no part in the KELM or the calibration that scores it.
    """
    head = familiarity.widened(base, least, clinic, folds % 2 == 0)
    known, folds = clinic.labelled(), folds[clinic.labels >= 0]
    held, held_folds = known.originals(), folds[~known.copies]

    def solve(rows: Features) -> Solution:
        return Solution(rows, plan, base.centre, base if continued else None)

    scores: dict[Setting, NDArray] = {}
    for fold in np.unique(held_folds):
        rows = held_folds == fold
        for setting, terms in solve(known[folds != fold]).scores(held[rows]).items():
            whole = scores.setdefault(setting, np.zeros((len(terms), len(held), plan.classes)))
            whole[:, rows] = terms
    mix, offsets = assumed_mix(held, held, plan.classes)
    unseen = np.zeros((len(held), plan.classes))
    for fold in np.unique(held_folds):
        rest = held_folds != fold
        others = {setting: terms[:, rest] for setting, terms in scores.items()}
        unseen[~rest] = choose(others, held.labels[rest], offsets[rest]).logits(scores)[~rest]
    choice = choose(scores, held.labels, offsets)
    head = replace(head, **solve(known).tensors(choice))
    curve = operating_curve(softmax(choice.logits(scores)), held, plan.malignant)
    return _fit(head, least, curve, choice, mix), softmax(unseen)


def _fit(
    head: HeadWeights, least: float, curve: list[list[float]], choice: Choice, mix: NDArray
) -> Fit:
    thresholds = Thresholds(LESION_AREA, least, {s: t for s, t in curve}.get(DEFAULT_SENSITIVITY))
    return Fit(head, thresholds, curve, dict(zip(("gamma", "c"), choice.setting, strict=True)), mix)


def operating_curve(p: NDArray, held: Features, malignant: Sequence[int]) -> list[list[float]]:
    """For each sensitivity from 0.5 up, the threshold that reaches it in every data set.

    One threshold for the pooled images would follow the set with the most easy cases. The
    curve ends where the smallest set can show no more: at n / (n + 1), for n malignant images.
    """
    sick = np.isin(held.labels, malignant)
    scores, sets = p[sick][:, malignant].sum(1), held.sets[sick]
    if len(scores) < LEAST_MALIGNANT:
        return []
    names, counts = np.unique(sets, return_counts=True)
    groups = [scores[sets == name] for name in names[counts >= LEAST_MALIGNANT]] or [scores]
    fewest = min(map(len, groups))
    wanted = np.arange(50, 100 * fewest // (fewest + 1) + 1)
    lowest = [min(1, *(threshold_for(g, int(percent)) for g in groups)) for percent in wanted]
    return np.column_stack([wanted / 100, lowest]).tolist()
