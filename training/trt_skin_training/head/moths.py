"""Selection by moth-flame optimisation: Mirjalili's MFO, and Khan et al.'s IMFO.

A moth is a point with a coordinate for each feature. The flames are the best points so far.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr, expit
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits
from tqdm import trange

from trt_skin.system import core_count
from trt_skin_training.head.features import Features

MOTHS, ITERATIONS = 20, 100
ERROR_WEIGHT = 0.99  # r in equation 21
REACH = 4.0  # of a coordinate, either way
FITTED, SCORED = 700, 1400  # images: the SVM is trained 2,000 times, so on a sample

Points = NDArray[np.float64]  # [moths, features]
Chosen = NDArray[np.bool_]


class Fitness:
    """Equation 21, where less is better: a cubic one-against-all SVM's error, and the size."""

    def __init__(self, train: Features) -> None:
        fit, score = train.trial(FITTED, SCORED)
        values = (fit + score).values
        values = (values - values.mean(0)) / values.std(0, ddof=1).clip(min=1e-6)
        self._columns = np.ascontiguousarray(values.T)
        self._fitted, self._true = fit.labels, score.labels

    def __call__(self, chosen: Chosen) -> float:
        return ERROR_WEIGHT * self.error(chosen) + (1 - ERROR_WEIGHT) * float(chosen.mean())

    def error(self, chosen: Chosen) -> float:
        columns, count = self._columns[chosen], len(self._fitted)
        kernel = 1 + columns.T @ columns[:, :count] / len(columns)
        kernel *= kernel * kernel
        classes, among = np.unique(self._fitted), kernel[:count].astype(np.float64)
        weights, biases = np.zeros((count, len(classes)), np.float32), np.zeros(len(classes))
        for index, label in enumerate(classes):
            svm = SVC(kernel="precomputed").fit(among, self._fitted == label)
            weights[svm.support_, index], biases[index] = svm.dual_coef_[0], svm.intercept_[0]
        found = classes[(kernel[count:] @ weights + biases).argmax(1)]
        return float(np.mean(found != self._true))


def switched_on(moths: Points, improved: bool) -> Chosen:
    """Each moth's features, at least one. IMFO's pass two gates: equations 22 and 24."""
    p = expit(moths)
    entropy = (entr(p) + entr(1 - p)).mean(1) / np.log(2)
    gate = np.maximum(p.mean(1), entropy)[:, None] if improved else 0.5
    return (p > gate) | (np.arange(p.shape[1]) == p.argmax(1, keepdims=True))


def moth_flame(train: Features, improved: bool) -> NDArray[np.int64]:
    """The features of the best flame. The same input gives the same ones on any number of cores."""
    fitness, rng = Fitness(train), np.random.default_rng(0)
    moths = rng.uniform(-REACH, REACH, (MOTHS, train.values.shape[1]))
    flames, costs = moths[:0], np.zeros(0)
    title = "IMFO" if improved else "MFO"
    with threadpool_limits(1), ThreadPoolExecutor(core_count()) as pool:
        for iteration in trange(ITERATIONS, desc=title, leave=False, disable=None):
            own = np.array(list(pool.map(fitness, switched_on(moths, improved))))
            flames, costs = np.concatenate([flames, moths]), np.concatenate([costs, own])
            best = costs.argsort(kind="stable")[:MOTHS]
            flames, costs = flames[best], costs[best]

            # The weaker flames go out one by one, and their moths circle the last that burns.
            done = iteration / ITERATIONS
            circled = flames[np.minimum(np.arange(MOTHS), round((MOTHS - 1) * (1 - done)))]
            turn = rng.uniform(-1 if improved else -1 - done, 1, moths.shape)
            spiral = np.abs(circled - moths) * np.exp(turn) * np.cos(2 * np.pi * turn)
            if improved:  # equation 23: the worse a moth, the more it heads for the best flame
                w = (costs[0] / own)[:, None]
                circled = w * circled + (1 - w) * flames[0]
            moths = (circled + spiral).clip(-REACH, REACH)
    return switched_on(flames[:1], improved)[0].nonzero()[0]
