"""Fitting what a head takes for familiar: a Gaussian around its images, and a gate."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from trt_skin_training.head.features import Features
from trt_skin_training.head.weights import HeadWeights

AXES = 256
UNFAMILIAR_SHARE = 0.012  # of validation images
TOLERATED_SHARE = 0.03  # of a clinic's images, flagged after a refit
# How much of a clinic's spread a refit adds: the first that leaves at most the second flagged.
# Past the second, pictures of other things begin to pass, so it takes more to go on.
WIDENINGS = {0.02: 0.04, 0.07: 0.25, 0.2: 0.25, 1.0: 1.0}
LET_THROUGH = 0.05  # of the held-out pictures that the gate is to stop
GATE_OPEN = 2.0  # a logit at which the gate takes little from the familiarity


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
    head: HeadWeights, threshold: float, known: NDArray, strange: NDArray, held: NDArray
) -> HeadWeights:
    """`head` with Fisher's discriminant between two kinds of picture as its gate.

    The gate is set to flag all but a few of the `held` ones of the `strange` kind.
    """
    spread = np.cov(np.concatenate([x - x.mean(0) for x in (known, strange)]).T)
    spread += 0.01 * spread.diagonal().mean() * np.eye(len(spread))
    gate = np.linalg.solve(spread, known.mean(0) - strange.mean(0)).astype(np.float32)
    head = replace(head, gate=gate, gate_bias=np.zeros(1, np.float32))
    # The bias at which each held picture's familiarity would just reach the threshold.
    share = (threshold / head.nearness(held)).clip(max=1 - 1e-6)
    needed = np.log(share / (1 - share)) - head.gate_logits(held)
    return replace(head, gate_bias=np.quantile(needed, [LET_THROUGH]).astype(np.float32))


def widened(head: HeadWeights, threshold: float, clinic: Features, halves: NDArray) -> HeadWeights:
    """`head`, reaching to a clinic's mean, with as little of its spread as its new images need.

    Each of the two `halves` stands in for new images once. The threshold stays, so that pictures
    of other things are flagged as before.
    """
    values = clinic.values
    if head.gate is not None:
        lack = GATE_OPEN - np.quantile(head.gate_logits(values), TOLERATED_SHARE)
        head = replace(head, gate_bias=head.gate_bias + max(0.0, float(lack)))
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
