"""Fitting what a head takes for familiar: a Gaussian around its images, and gates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from trt_skin_training.head.features import Features
from trt_skin_training.head.weights import HeadWeights

AXES = 256
UNFAMILIAR_SHARE = 0.008  # of validation images
TOLERATED_SHARE = 0.03  # of a clinic's images, flagged after a refit
# How much of a clinic's spread a refit adds: the first that leaves at most the second flagged.
# Past the second, pictures of other things begin to pass, so it takes more to go on.
WIDENINGS = {0.02: 0.04, 0.07: 0.25, 0.2: 0.25, 1.0: 1.0}
LET_THROUGH = 0.05  # of the held-out pictures that a gate is to stop
TAKEN_FOR_CLUTTER = 0.005  # of validation images
CLUTTER_NEEDS = round(2 / TAKEN_FOR_CLUTTER)  # fewer validation images cannot place that gate
# Added to each feature's variance, in mean variances. Generated clutter shows only roughly where
# real pictures lie, and a gate that heeds its details stops an unseen clinic's dermoscopy.
RIDGE, CLUTTER_RIDGE = 0.01, 5.0
GATE_OPEN = 2.0  # a logit at which a gate takes little from the familiarity


@dataclass(frozen=True)
class Others:
    """The features of pictures to flag."""

    given: Sequence[NDArray] = ()  # the user's: some to fit on, and some held out
    clutter: NDArray | None = None


def gaussian(covariance: NDArray, count: int, floor: float = 0) -> dict[str, NDArray]:
    """A variance of its own along each of `count` leading axes, and one for all the rest."""
    variances, axes = np.linalg.eigh(covariance)
    variances = np.append(variances[-count:], variances[:-count].mean())
    return {
        "axes": axes[:, -count:].astype(np.float16).astype(np.float32),
        "precisions": (1 / (variances + floor * variances.mean())).astype(np.float32),
    }


def gaussian_around(values: NDArray) -> dict[str, NDArray]:
    count = max(1, min(AXES, len(values) // 4, values.shape[1] // 2))
    return gaussian(np.cov(values.T), count, floor=1e-3)


def least_familiar(scores: NDArray) -> float:
    """The threshold, from held-out images' `nearness`."""
    low = float(np.quantile(scores, UNFAMILIAR_SHARE))
    # Too few images do not show the tail, so the threshold goes as far below them again.
    return low if len(scores) * UNFAMILIAR_SHARE > 2 else low * low / float(np.median(scores))


def gated(
    head: HeadWeights, threshold: float, known: NDArray, held: NDArray, others: Others
) -> HeadWeights:
    """`head` with a gate against each kind of other picture. `held` are more images like `known`.

    A network that has learnt only from skin makes many other things look like skin to the Gaussian.
    """

    def passing(gate: NDArray, values: NDArray) -> NDArray:
        """The bias at which each picture's familiarity would just reach the threshold."""
        share = (threshold / head.nearness(values)).clip(max=1 - 1e-6)
        return np.log(share / (1 - share)) - (values - head.centre) @ gate

    gates, biases = [], []
    if others.given:
        examples, more = others.given
        gates.append(gate := _discriminant(known, examples, RIDGE))
        biases.append(np.quantile(passing(gate, more), LET_THROUGH))
    if others.clutter is not None:
        # Real pictures lie between clutter and dermoscopy, so this gate stands close to the latter.
        gates.append(gate := _discriminant(known, others.clutter, CLUTTER_RIDGE))
        near = held[head.nearness(held) > threshold]
        biases.append(np.quantile(passing(gate, near), 1 - TAKEN_FOR_CLUTTER))
    if not gates:
        return head
    return replace(head, gates=np.stack(gates, 1), gate_biases=np.array(biases, np.float32))


def _discriminant(known: NDArray, strange: NDArray, ridge: float) -> NDArray[np.float32]:
    """Fisher's."""
    spread = np.cov(np.concatenate([x - x.mean(0) for x in (known, strange)]).T)
    spread += ridge * spread.diagonal().mean() * np.eye(len(spread))
    return np.linalg.solve(spread, known.mean(0) - strange.mean(0)).astype(np.float32)


def widened(head: HeadWeights, threshold: float, clinic: Features, halves: NDArray) -> HeadWeights:
    """`head`, reaching to a clinic's mean, with as little of its spread as its new images need.

    Each of the two `halves` stands in for new images once. The threshold stays, so that pictures
    of other things are flagged as before.
    """
    values = clinic.values
    if head.gates is not None:
        lack = GATE_OPEN - np.quantile(head.gate_logits(values), TOLERATED_SHARE, axis=0)
        head = replace(head, gate_biases=head.gate_biases + lack.clip(0).astype(np.float32))
    *along, across = 1 / head.precisions.astype(np.float64)
    own = head.axes * (np.array(along) - across) @ head.axes.T + across * np.eye(len(head.centre))

    def adding(share: float, rows: NDArray) -> HeadWeights:
        shift = rows.mean(0) - head.centre
        spread = np.cov(rows.T, bias=True)
        added = gaussian(own + np.outer(shift, shift) + share * spread, len(along))
        return replace(head, axes=added["axes"], precisions=added["precisions"])

    def suffices(share: float) -> bool:
        scores = [adding(share, values[h]).familiarity(values[~h]) for h in (halves, ~halves)]
        return bool(np.mean(np.concatenate(scores) < threshold) <= WIDENINGS[share])

    if np.mean(head.familiarity(values) < threshold) <= TOLERATED_SHARE:
        return head
    return adding(next(filter(suffices, WIDENINGS)), values)
