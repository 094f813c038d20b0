"""Balancing by flips, MFO, IMFO and MMCA."""

from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import hypergeom
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC

from tests.tiny import short_search
from trt_skin_training.data.flips import balance_by_flips, flipped
from trt_skin_training.data.samples import Sample
from trt_skin_training.head import moths
from trt_skin_training.head.features import Features
from trt_skin_training.head.moths import Fitness, moth_flame, switched_on
from trt_skin_training.head.selection import Selection, mmca

PLANTED = np.arange(0, 120, 8)


def features(values, labels, groups):
    return Features(values, labels, groups, np.zeros(len(labels), bool), np.zeros(len(labels)))


def planted(count=400):
    """Three classes that differ a little in each planted feature, and in no other."""
    rng = np.random.default_rng(0)
    labels, values = np.arange(count) % 3, rng.normal(size=(count, 120))
    values[:, PLANTED] += 0.9 * (labels[:, None] == np.arange(len(PLANTED)) % 3)
    return features(values.astype(np.float32), labels, np.arange(count))


def test_flips_fill_each_class_up_to_the_largest_with_six_different_views():
    labels = ["a"] * 20 + ["b"] * 8 + ["c"] * 2 + [None]
    samples = [Sample(Path(f"{i}"), label=label, group=f"{i}") for i, label in enumerate(labels)]
    balanced = balance_by_flips(samples)
    assert Counter(s.label for s in balanced) == {"a": 20, "b": 20, "c": 12, None: 1}
    assert len({(s.image, s.view) for s in balanced}) == len(balanced)
    assert all(s.group == s.image.name for s in balanced)
    assert len({flipped(np.arange(9).reshape(3, 3), view).tobytes() for view in range(6)}) == 6


def test_a_trial_keeps_each_group_on_one_side_and_fits_on_every_class():
    labels = np.array([0] * 150 + [1] * 48 + [2] * 2)
    fit, score = features(np.zeros((200, 1)), labels, np.arange(200) // 2).trial(10, 500)
    assert (len(fit), np.unique(fit.labels).tolist()) == (10, [0, 1, 2])
    assert len(score) > 80 and not set(fit.groups) & set(score.groups)


def test_the_fitness_is_scikit_learns_cubic_one_against_all_svm():
    train, chosen = planted(), np.arange(120) % 2 == 0
    fit, score = train.trial(700, 1400)
    x, new = (
        ((f.values - train.values.mean(0)) / train.values.std(0, ddof=1))[:, chosen]
        for f in (fit, score)
    )
    svm = OneVsRestClassifier(SVC(kernel="poly", degree=3, gamma="auto", coef0=1))
    error = 1 - svm.fit(x, fit.labels).score(new, score.labels)
    assert Fitness(train)(chosen) == pytest.approx(0.99 * error + 0.01 * 0.5, abs=0.006)


def test_the_entropy_gate_is_strict_while_a_moth_is_undecided():
    undecided, decided = [0.9, 0.3, -0.4, -0.8], [4.0, 0.3, -4.0, -4.0]
    pair = np.array([undecided, decided])
    assert switched_on(pair, improved=False).sum(1).tolist() == [2, 2]
    assert switched_on(pair, improved=True).sum(1).tolist() == [1, 2]
    assert switched_on(np.full((1, 4), -4.0), improved=False).sum() == 1


def test_the_entropy_gate_turns_features_away_in_a_real_search():
    with short_search(3), mock.patch.object(moths, "switched_on", wraps=switched_on) as gate:
        moth_flame(planted(90), improved=True)
    points = np.concatenate([call.args[0] for call in gate.call_args_list])
    above_the_mean = expit(points) > expit(points).mean(1, keepdims=True)
    assert np.mean(switched_on(points, True).sum(1) < above_the_mean.sum(1)) > 0.3


@pytest.mark.parametrize("improved", [False, True], ids=["MFO", "IMFO"])
def test_the_search_finds_more_planted_features_than_chance_does(improved):
    with short_search(25):
        chosen = moth_flame(planted(), improved)
    found = np.isin(chosen, PLANTED).sum()
    assert hypergeom.sf(found - 1, 120, len(PLANTED), len(chosen)) < 0.01


def test_the_search_gives_the_same_features_on_any_number_of_cores(monkeypatch):
    found = []
    for threads in "13":
        monkeypatch.setenv("TRT_SKIN_THREADS", threads)
        with short_search(3):
            found.append(moth_flame(planted(90), improved=True).tolist())
    assert found[0] == found[1]


def test_mmca_keeps_the_best_correlated_pairs():
    a, b, c, noise = np.random.default_rng(0).normal(size=(4, 500))
    longer = [a, b, a + 0.3 * noise, -a - b - c]
    shorter = [c, 5 * b + noise, a - 0.2 * noise + 9]
    values, first, second = np.stack(longer + shorter, 1), np.arange(4), np.arange(4, 7)
    assert mmca(values, first, second).tolist() == [0, 1, 2, 5, 6]
    assert mmca(values, second, first).tolist() == [0, 1, 2, 5, 6]


def test_each_backbone_is_selected_from_apart_and_then_fused():
    joined = Selection([40, 80], "fisher", 5, "concatenate")(planted())
    assert (joined < 40).sum() == (joined >= 40).sum() == 5 and np.isin(joined, PLANTED).all()
    assert set(Selection([40, 80], "fisher", 5)(planted()).tolist()) < set(joined.tolist())
