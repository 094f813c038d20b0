from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from torch.nn import functional as F

from trt_skin_training.head.features import Features
from trt_skin_training.head.fitting import calibrate, fit_head, label_weights
from trt_skin_training.head.kelm import Kelm, exact_beta
from trt_skin_training.head.selection import Selection
from trt_skin_training.head.selection.fisher import fisher
from trt_skin_training.networks.head import direction, rbf


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def clusters(count):
    """Three unequal classes that differ in features 3, 10 and 17 alone."""
    labels = torch.multinomial(torch.tensor([0.7, 0.2, 0.1]), count, replacement=True)
    values = torch.randn(count, 24)
    values[torch.arange(count), 3 + 7 * labels] += 4
    return Features(values, labels, np.arange(count), np.zeros(count, bool))


def best(count):
    return Selection([24], "fisher", count)


def test_the_kelm_is_weighted_kernel_ridge_regression():
    x, new = direction(torch.randn(60, 12)), direction(torch.randn(9, 12))
    targets, weights = F.one_hot(torch.arange(60) % 3), 0.5 + torch.rand(60)
    omega = rbf(x, x, 1.5)
    ours = rbf(new, x, 1.5) @ Kelm(omega, omega, targets, weights).beta(10)
    ridge = KernelRidge(alpha=1 / 10, kernel="rbf", gamma=1.5).fit(x, targets, weights.numpy())
    np.testing.assert_allclose(ours, ridge.predict(new), atol=1e-3)


def test_the_papers_closed_form_is_kernel_ridge_regression():
    x, new = direction(torch.randn(60, 12)), direction(torch.randn(9, 12))
    targets = F.one_hot(torch.arange(60) % 3)
    ours = rbf(new, x, 1.5) @ exact_beta(rbf(x, x, 1.5), targets, 10)
    ridge = KernelRidge(alpha=1 / 10, kernel="rbf", gamma=1.5).fit(x, targets)
    np.testing.assert_allclose(ours, ridge.predict(new), atol=1e-4)


def test_selection_finds_the_informative_features():
    assert fisher(clusters(400), 3).tolist() == [3, 10, 17]


def test_calibration_recovers_the_scale_and_the_bias():
    scores, bias = torch.rand(20_000, 3), torch.tensor([1.0, 0.0, -1.0])
    labels = torch.multinomial((7 * scores + bias).softmax(1), 1)[:, 0]
    scale, found = calibrate(scores, labels)
    assert scale == pytest.approx(7, abs=0.2)
    assert found.tolist() == pytest.approx(bias.tolist(), abs=0.08)


def test_a_reduced_head_classifies_new_images_and_meets_its_thresholds():
    val, new = clusters(600), clusters(2000)
    fit = fit_head(clusters(900), val, malignant=[2], select=best(6), landmarks=40)
    assert fit.head.landmarks.shape == (40, 6)
    p, familiarity = fit.head(new.values)
    assert (p.argmax(1) == new.labels).float().mean() > 0.97
    assert (familiarity < fit.thresholds.familiarity).float().mean() < 0.03
    assert familiarity.median() == pytest.approx(0.5, abs=0.05)
    assert (fit.head(3 * torch.randn(100, 24))[1] < fit.thresholds.familiarity).all()
    assert fit.label_weights == pytest.approx([1, 2.2, 3.9], rel=0.2)
    caught = fit.head(val.values)[0][val.labels == 2, 2] >= fit.thresholds.malignant
    assert 0.9 <= caught.float().mean() < 0.95


def test_a_rare_class_cannot_outvote_a_far_likelier_one():
    assert label_weights(torch.tensor([5000, 800, 50])).max() == 5


def test_cross_validation_sets_sound_thresholds_from_a_tiny_val_split():
    train, val, new = clusters(200), clusters(6), clusters(3000)
    assert fit_head(train, val, [2], best(24), 64).thresholds.malignant is None
    fit = fit_head(train, val, [2], best(24), 64, folds=torch.arange(206) % 5)
    p, familiarity = fit.head(new.values)
    assert (familiarity < fit.thresholds.familiarity).float().mean() < 0.03
    assert (p[new.labels == 2, 2] >= fit.thresholds.malignant).float().mean() > 0.8


def test_flipped_copies_count_for_neither_the_label_weights_nor_the_threshold():
    train, val = clusters(60), clusters(12)
    rare = train[train.labels == 2]
    copies = replace(rare, copies=~rare.copies)
    more = train + copies + copies + copies
    folds = torch.from_numpy((more + val).groups % 5)
    fit = fit_head(more, val, [2], best(24), 64, folds)
    assert fit.label_weights == label_weights(train.labels.bincount()).tolist()
    assert (more.labels == 2).sum() >= 10 and fit.thresholds.malignant is None
