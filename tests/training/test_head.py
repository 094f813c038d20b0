from dataclasses import replace

import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge

from trt_skin_training.head.familiarity import Others
from trt_skin_training.head.features import Features
from trt_skin_training.head.fitting import Plan, fit_head, operating_curve, refit_head
from trt_skin_training.head.kelm import Kelm, calibrate
from trt_skin_training.head.selection import Selection, fisher
from trt_skin_training.head.weights import direction, rbf, softmax


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def clusters(rng, count, mix=(0.7, 0.2, 0.1), gap=4, name="a"):
    """Three unequal classes that differ in features 3, 10 and 17 alone."""
    labels = rng.choice(3, count, p=mix)
    values = rng.standard_normal((count, 24), np.float32)
    values[np.arange(count), 3 + 7 * labels] += gap
    return Features(values, labels, np.arange(count), np.zeros(count, bool), np.full(count, name))


def shifted(features, by):
    return replace(features, values=features.values + np.float32(by))


def plan(features=24, landmarks=64):
    return Plan(3, [2], Selection([24], "fisher", features), landmarks)


def probabilities(fit, features):
    return softmax(fit.head.logits(features.values))


def flagged(fit, values):
    return np.mean(fit.head.familiarity(values) < fit.thresholds.familiarity)


def refitted(base, clinic, continued=True):
    folds = clinic.groups % 5
    return refit_head(base.head, base.thresholds.familiarity, clinic, folds, plan(), continued)


@pytest.fixture
def base(rng):
    return fit_head(clusters(rng, 900), clusters(rng, 600), plan())


def test_the_kelm_is_weighted_kernel_ridge_regression(rng):
    x, new = np.split(direction(rng.normal(size=(69, 12))), [60])
    targets, weights = np.eye(3)[np.arange(60) % 3], 0.5 + rng.random(60)
    omega = rbf(x, x, 1.5)
    ours = rbf(new, x, 1.5) @ Kelm(omega, omega, targets, weights).beta(10)
    ridge = KernelRidge(alpha=1 / 10, kernel="rbf", gamma=1.5).fit(x, targets, weights)
    np.testing.assert_allclose(ours, ridge.predict(new), atol=1e-3)


def test_selection_finds_the_informative_features(rng):
    assert fisher(clusters(rng, 400), 3).tolist() == [3, 10, 17]


def test_calibration_recovers_the_scale_and_the_bias_beside_known_offsets(rng):
    scores, offsets = rng.random((2, 20_000, 3))
    bias = np.array([1.0, 0.0, -1.0])
    labels = rng.multinomial(1, softmax(7 * scores + bias + offsets)).argmax(1)
    (scale,), found = calibrate([scores], labels, offsets, [5])
    assert scale == pytest.approx(7, abs=0.2)
    assert found == pytest.approx(bias, abs=0.08)


def test_a_reduced_head_classifies_new_images_and_meets_its_thresholds(rng):
    val, new = clusters(rng, 600), clusters(rng, 2000)
    fit = fit_head(clusters(rng, 900), val, plan(6, 40))
    assert fit.head.landmarks.shape == (40, 6)
    assert np.mean(probabilities(fit, new).argmax(1) == new.labels) > 0.97
    assert flagged(fit, new.values) < 0.03
    assert np.median(fit.head.familiarity(new.values)) == pytest.approx(0.5, abs=0.05)
    assert flagged(fit, 3 * rng.normal(size=(100, 24))) == 1
    assert np.mean(probabilities(fit, val)[val.labels == 2, 2] >= fit.thresholds.malignant) >= 0.9


def test_the_probabilities_assume_the_stated_mix(rng):
    fit = fit_head(clusters(rng, 2000, gap=1), clusters(rng, 2000, gap=1), plan())
    assert fit.mix == pytest.approx([0.52, 0.28, 0.2], abs=0.02)
    new = clusters(rng, 4000, fit.mix, gap=1)
    assert probabilities(fit, new).mean(0) == pytest.approx(fit.mix, abs=0.02)


def test_the_threshold_follows_the_hardest_set_and_not_the_largest(rng):
    held = clusters(rng, 1000, (0, 0, 1), name="easy") + clusters(rng, 100, (0, 0, 1), name="hard")
    scores = np.where(held.sets == "easy", rng.uniform(0.8, 1, 1100), rng.uniform(0, 0.5, 1100))
    curve = operating_curve(np.outer(scores, [0, 0, 1]), held, [2])
    assert [curve[0][0], curve[-1][0]] == [0.5, 0.99]
    assert all(np.mean(scores[1000:] >= threshold) >= wanted for wanted, threshold in curve)
    assert curve[0][1] > 0.1 and operating_curve(np.ones((9, 3)), held[np.arange(9)], [2]) == []


def test_the_gate_flags_a_kind_of_picture_that_is_too_near_for_the_gaussian(rng, base):
    def close_ups(count):
        return clusters(rng, count).values + np.float32(4 * np.eye(24)[0])

    gated = fit_head(
        clusters(rng, 900), clusters(rng, 600), plan(), Others([close_ups(400), close_ups(2000)])
    )
    assert flagged(base, close_ups(1000)) < 0.5 and flagged(gated, close_ups(1000)) > 0.9
    assert flagged(gated, clusters(rng, 1000).values) < 0.1
    own, _ = refitted(gated, shifted(clusters(rng, 200), 4 * np.eye(24)[0]))
    assert flagged(own, close_ups(1000)) < 0.1


def test_clutter_teaches_a_second_gate_to_flag_milder_pictures_too(rng, base):
    def pictures(axis, by):
        return clusters(rng, 1000).values + np.float32(by * np.eye(24)[axis])

    others = Others([pictures(0, 4), pictures(0, 4)], pictures(1, 12))
    fit = fit_head(clusters(rng, 900), clusters(rng, 600), plan(), others)
    assert flagged(base, pictures(1, 4)) < 0.5 and flagged(fit, pictures(1, 4)) > 0.8
    assert flagged(fit, pictures(0, 4)) > 0.9 and flagged(fit, pictures(0, 0)) < 0.1
    own, _ = refitted(fit, shifted(clusters(rng, 200), 4 * np.eye(24)[0]))
    assert flagged(own, pictures(1, 4)) > 0.7


def test_the_curve_promises_no_more_than_its_images_can_show(rng):
    held = clusters(rng, 38, (0, 0, 1))
    assert operating_curve(np.outer(rng.random(38), [0, 0, 1]), held, [2])[-1][0] == 0.97


def test_a_refit_makes_the_clinic_familiar_and_nothing_else(rng, base):
    tint = 6 * np.eye(24)[0]
    fit, _ = refitted(base, shifted(clusters(rng, 200), tint))
    new = shifted(clusters(rng, 1000), tint).values
    assert flagged(base, new) > 0.5 and flagged(fit, new) < 0.05
    assert flagged(fit, clusters(rng, 1000).values) < 0.03
    assert flagged(fit, 3 * rng.normal(size=(100, 24))) > 0.98


def test_a_refit_corrects_the_head_and_keeps_a_class_that_the_clinic_lacks(rng, base):
    def clinic(count):
        return shifted(clusters(rng, count, (0.7, 0, 0.3)), 3 * np.eye(24)[17])

    fit, _ = refitted(base, clinic(200))
    new, lacking = clinic(2000), clusters(rng, 500, (0, 1, 0))
    before, after = (np.mean(probabilities(f, new).argmax(1) == new.labels) for f in (base, fit))
    assert after > before + 0.05
    assert np.mean(probabilities(fit, lacking).argmax(1) == 1) > 0.9


def test_cross_validated_answers_do_not_flatter_labels_that_mean_nothing(rng, base):
    clinic = clusters(rng, 150, (1 / 3,) * 3, gap=0)
    _, unseen = refitted(base, clinic, continued=False)
    assert np.mean(unseen.argmax(1) == clinic.labels) < 0.45


def test_a_new_head_gets_a_sound_threshold_from_few_images(rng, base):
    fit, _ = refitted(base, clusters(rng, 200), continued=False)
    new = clusters(rng, 3000)
    assert np.mean(probabilities(fit, new)[new.labels == 2, 2] >= fit.thresholds.malignant) > 0.8


def test_flipped_copies_count_for_neither_the_mix_nor_the_threshold(rng, base):
    clinic = clusters(rng, 60)
    rare = clinic[clinic.labels == 2]
    copies = replace(rare, copies=~rare.copies)
    more = clinic + copies + copies + copies
    fit, unseen = refitted(base, more, continued=False)
    assert fit.mix == pytest.approx(refitted(base, clinic, continued=False)[0].mix)
    assert (more.labels == 2).sum() >= 10 and fit.thresholds.malignant is None
    assert len(unseen) == 60
