import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from sklearn import metrics

from tests.tiny import trt_skin
from trt_skin.bundle import Bundle, Metadata, Thresholds
from trt_skin_training.data.seen import seen_in
from trt_skin_training.evaluation.answers import Answers
from trt_skin_training.evaluation.bootstrap import estimate
from trt_skin_training.evaluation.figures import confusion, figures, mean
from trt_skin_training.evaluation.overlap import overlap, pixel_counts

METADATA = Metadata(["a", "b", "c"], ["c"], [1] * 3, 0, 0, 0, Thresholds(0, 0, 0.3), {}, {})


def answers(p, true, counts=None):
    p, true = np.array(p, float), np.array(true)
    counts = np.zeros((len(p), 4)) if counts is None else np.array(counts, float)
    label = np.where(p.any(1), p.argmax(1), -1)
    status = np.where(p.any(1), "ok", "no_lesion")
    return Answers(status, counts, label, p, true, (true == 2) * 1, np.arange(len(p)))


def plain(found):
    return {
        name: value[0]
        for name, value in figures(found, METADATA, np.ones((1, len(found.label)))).items()
    }


def test_overlap_of_known_shapes():
    found, true = np.zeros((2, 10, 10), bool)
    found[:4], true[1:6] = True, True
    assert overlap(pixel_counts(found, true)) == pytest.approx(
        {
            "iou": 3 / 6,
            "dice": 6 / 9,
            "accuracy": 0.7,
            "sensitivity": 3 / 5,
            "specificity": 4 / 5,
            "thresholded_jaccard": 0,
        }
    )


def test_pooling_weighs_large_lesions_more_than_the_mean_does():
    found = plain(answers([[1, 0, 0]] * 3, [0] * 3, [[90, 10, 0, 0], [1, 0, 9, 90], [0] * 4]))
    assert found["mask.iou"] == pytest.approx(0.5)
    assert found["mask.thresholded_jaccard"] == pytest.approx(0.45)
    assert found["pooled.iou"] == pytest.approx(91 / 110)


def test_weighted_figures_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    p, true = rng.dirichlet([1] * 3, 200).round(1), rng.integers(3, size=200)
    weights = rng.integers(3, size=(2, 200)).astype(float)
    found, by = figures(answers(p, true), METADATA, weights), {"sample_weight": weights[1]}
    expected = {
        "label.accuracy": metrics.accuracy_score(true, p.argmax(1), **by),
        "label.balanced_accuracy": metrics.balanced_accuracy_score(true, p.argmax(1), **by),
        "auc.b": metrics.roc_auc_score(true == 1, p[:, 1], **by),
        "malignant.sensitivity": metrics.recall_score(true == 2, p[:, 2] >= 0.3, **by),
        "malignant.specificity": metrics.recall_score(true != 2, p[:, 2] < 0.3, **by),
    }
    assert {name: found[name][1] for name in expected} == pytest.approx(expected)


def test_no_lesion_counts_as_a_wrong_label_and_calibration_has_its_known_value():
    given = answers([[0.9, 0.1, 0]] * 2 + [[0.3, 0.7, 0], [0, 0, 0]], [0, 1, 1, 2])
    assert plain(given)["label.accuracy"] == 0.5
    assert plain(given)["label.calibration_error"] == pytest.approx((2 * 0.4 + 0.3) / 3)
    assert confusion(given, 3).tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 0, 1]]


def test_more_images_of_the_same_lesions_do_not_narrow_an_interval():
    def width(copies):
        values, groups = np.repeat(np.arange(100) % 2, copies), np.repeat(np.arange(100), copies)
        found = estimate(lambda weights: {"mean": mean(weights, values)}, groups)["mean"]
        return found["high"] - found["low"]

    assert width(1) == width(5) == pytest.approx(2 * 1.96 * 0.05, abs=0.02)


def test_evaluate_reports_breaks_down_and_compares(tiny_data, tiny_bundle, tmp_path):
    manifest = tiny_data.with_name("marked-up.csv")
    manifest.write_text(tiny_data.read_text().replace(",arm", ",=<script>"))
    command = ("evaluate", manifest, "--model", tiny_bundle.folder, "-o", tmp_path)
    printed = trt_skin(*command, "--by", "Site", "--against", tiny_bundle.folder)

    report = json.loads((tmp_path / "evaluation.json").read_text())
    rows = list(csv.DictReader((tmp_path / "evaluation.csv").read_text().splitlines()))
    iou = report["figures"]["mask.iou"]
    assert report["images"] == len(rows) == 18
    assert 0.85 < iou["low"] < iou["value"] < iou["high"]
    assert iou["value"] == pytest.approx(np.mean([float(row["iou"]) for row in rows]), abs=1e-5)
    assert f"{iou['value']:.4f}" in printed
    assert {name: part["images"] for name, part in report["by"]["site"].items()} == {
        "=<script>": 9,
        "back": 9,
    }
    assert report["against"]["same_label"] == 18
    assert report["against"]["difference"]["mask.iou"] == {"value": 0, "low": 0, "high": 0}

    page = (tmp_path / "evaluation.html").read_text()
    assert {row["site"] for row in rows} == {"'=<script>", "back"}
    assert "<script>" not in page and "=&lt;script&gt;" in page
    assert page.count("<img") == page.count('src="data:') >= 13
    assert "holds an evaluation" in trt_skin(*command, status=2)


def test_evaluate_names_an_unknown_column_or_label(tiny_data, tiny_bundle):
    model = ("--model", tiny_bundle.folder)
    assert "no column 'sex'" in trt_skin("evaluate", tiny_data, *model, "--by=sex", status=2)
    manifest = tiny_data.with_name("renamed.csv")
    manifest.write_text(tiny_data.read_text().replace("VASC", "wart"))
    assert "labelled 'wart'" in trt_skin("evaluate", manifest, *model, status=2)


def test_a_figure_from_a_few_lesions_has_no_interval():
    values, few = np.ones(50), np.arange(50) < 2
    found = estimate(
        lambda w: {"rare": mean(w, values, few), "all": mean(w, values)}, np.arange(50)
    )
    assert (found["rare"]["low"], found["all"]["low"]) == (None, 1)


def test_lesions_that_the_model_learnt_from_are_left_out(tiny_data, tmp_path):
    numbers = [min(seen_in(Bundle.open().metadata.training)), 9_000_001, 9_000_002]
    lines = ["image,label,group"]
    for number, group in zip(numbers, "aab", strict=True):
        shutil.copy(tiny_data.parent / "images/0.png", tmp_path / f"ISIC_{number:07}.png")
        lines.append(f"ISIC_{number:07}.png,NV,{group}")
    (tmp_path / "manifest.csv").write_text("\n".join(lines))
    printed = trt_skin("evaluate", tmp_path, "--split=all")
    assert "1 of 3 images" in printed and "their lesions: 2 images" in printed
    (tmp_path / "manifest.csv").write_text(f"{lines[0]},split\n{lines[1]},val\n{lines[3]},val")
    assert "trained or tuned on 1 of them" in trt_skin("evaluate", tmp_path, "--split=val")


def test_bundles_that_differ_on_what_is_malignant_are_not_compared_on_it(
    tiny_data, tiny_bundle, tmp_path
):
    other = shutil.copytree(tiny_bundle.folder, tmp_path / "other")
    Bundle.seal(other, replace(tiny_bundle.metadata, malignant=["MEL", "VASC"]))
    models = ("--model", tiny_bundle.folder, "--against", other)
    assert "not compared" in trt_skin("evaluate", tiny_data, *models, "-o", tmp_path)
    compared = json.loads((tmp_path / "evaluation.json").read_text())["against"]["difference"]
    assert "label.accuracy" in compared and "malignant.auc" not in compared
