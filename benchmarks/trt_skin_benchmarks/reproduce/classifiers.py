"""The KELM in the paper's closed form, and the classifiers that it is compared with."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solve
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

from trt_skin_training.head.features import Features
from trt_skin_training.head.weights import direction, rbf

Labels = NDArray[np.int64]

GAMMA = 1.0  # on rows of unit length, which is scikit-learn's default width
NEIGHBOURS, HIDDEN = 10, 2000
TRIAL = 3000  # images on each side, when a setting is chosen


class Problem:
    """Training and new rows, each feature standardised and each row then of unit length."""

    def __init__(self, train: Features, new: Features) -> None:
        centre, spread = train.values.mean(0), train.values.std(0, ddof=1)
        spread = spread + 1e-3 * spread.mean()
        self.x, self.new = (direction((each.values - centre) / spread) for each in (train, new))
        self.labels = train.labels

    @cached_property
    def kernels(self) -> tuple[NDArray, NDArray]:
        return rbf(self.x, self.x, GAMMA), rbf(self.new, self.x, GAMMA)


def naive_bayes(p: Problem, _: float) -> Labels:
    return GaussianNB().fit(p.x, p.labels).predict(p.new)


def elm(p: Problem, c: float) -> Labels:
    """A random hidden layer that is never trained, under ridge regression."""
    layer = np.random.default_rng(0).standard_normal((p.x.shape[1] + 1, HIDDEN), np.float32)
    x, new = (expit(rows @ layer[:-1] + layer[-1]) for rows in (p.x, p.new))
    return RidgeClassifier(1 / c).fit(x, p.labels).predict(new)


def exact_beta(omega: NDArray, targets: NDArray, c: float) -> NDArray:
    """The paper's `β = (I/C + Ω)⁻¹ T`, in the memory and time that 20,000 images allow."""
    system = omega.copy()
    system.flat[:: len(system) + 1] += 1 / c
    return solve(system.T, targets.astype(omega.dtype), assume_a="pos", overwrite_a=True)


def kelm(p: Problem, c: float) -> Labels:
    omega, kernel = p.kernels
    return (kernel @ exact_beta(omega, np.eye(p.labels.max() + 1)[p.labels], c)).argmax(1)


def svm(p: Problem, c: float) -> Labels:
    omega, kernel = (each.astype(np.float64) for each in p.kernels)
    return OneVsRestClassifier(SVC(C=c, kernel="precomputed")).fit(omega, p.labels).predict(kernel)


def knn(p: Problem, _: float) -> Labels:
    return KNeighborsClassifier(min(NEIGHBOURS, len(p.x))).fit(p.x, p.labels).predict(p.new)


def softmax(p: Problem, c: float) -> Labels:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return LogisticRegression(alpha=1 / c).fit(p.x, p.labels).predict(p.new)


@dataclass(frozen=True)
class Classifier:
    predict: Callable[[Problem, float], Labels]
    settings: Sequence[float] = ()  # the values of C to choose from, if it has one


CLASSIFIERS = {
    "Naive Bayes": Classifier(naive_bayes),
    "ELM": Classifier(elm, (0.003, 0.03, 0.3)),
    "KELM": Classifier(kelm, (1, 10, 100)),
    "MSVM": Classifier(svm, (1, 10)),
    "Fine KNN": Classifier(knn),
    "Softmax": Classifier(softmax, (1, 10, 100)),
}


def predictions(train: Features, new: Features, names: Sequence[str]) -> Labels:
    """Each classifier's labels for `new`. Its setting is chosen on lesions within `train`."""
    fit, score = train.trial(TRIAL, TRIAL)
    trial, problem = Problem(fit, score), Problem(train, new)

    def predict(classifier: Classifier) -> Labels:
        def right(c: float) -> int:
            return int(np.sum(classifier.predict(trial, c) == score.labels))

        return classifier.predict(problem, max(classifier.settings, key=right, default=0))

    return np.array([predict(CLASSIFIERS[name]) for name in names])
