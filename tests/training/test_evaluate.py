import csv
import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from PIL import Image, ImageOps
from sklearn import metrics

from tests.tiny import draw, trt_skin
from trt_skin.bundle import Bundle, Metadata, Thresholds
from trt_skin.errors import BundleError
from trt_skin_training.data import seen
from trt_skin_training.data.dataset import Dataset
from trt_skin_training.data.samples import Sample
from trt_skin_training.evaluation.answers import Answers
from trt_skin_training.evaluation.bootstrap import bounded, estimate
from trt_skin_training.evaluation.figures import confusion, figures, mean, shares
from trt_skin_training.evaluation.operating_points import TARGETS, operating_points, threshold_for
from trt_skin_training.evaluation.overlap import overlap, pixel_counts
from trt_skin_training.evaluation.terminal import verdict

METADATA = Metadata(["a", "b", "c"], ["c"], [1] * 3, 0, 0, 0, Thresholds(0, 0, 0.3), {}, {})


def answers(p, true, counts=None):
    p, true = np.array(p, float), np.array(true)
    counts = np.zeros((len(p), 4)) if counts is None else np.array(counts, float)
    label = np.where(p.any(1), p.argmax(1), -1)
    status = np.where(p.any(1), "ok", "no_lesion")
    return Answers(status, counts, label, p, true, (true == 2) * 1, np.arange(len(p)).astype(str))


def report_in(folder):
    return json.loads((folder / "evaluation.json").read_text())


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

    report = report_in(tmp_path)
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
    assert "holds evaluation.json" in trt_skin(*command, status=2)


def test_evaluate_names_an_unknown_column_and_counts_unknown_labels(
    tiny_data, tiny_bundle, tmp_path
):
    model = ("--model", tiny_bundle.folder)
    assert "no column 'sex'" in trt_skin("evaluate", tiny_data, *model, "--by=sex", status=2)
    manifest = tiny_data.with_name("renamed.csv")
    manifest.write_text(tiny_data.read_text().replace("VASC", "SCC").replace("NV", "Fleck"))
    printed = trt_skin("evaluate", manifest, *model, "-o", tmp_path)
    assert "malignancy alone: SCC (6)" in printed and "not scored: Fleck (6)" in printed
    assert report_in(tmp_path)["malignant_images"] == 12
    assert "Fleck (6)" not in trt_skin("evaluate", manifest, *model, "--map", "fleck=naevus")


def test_true_masks_that_were_copied_from_the_models_results_are_pointed_out(
    tiny_data, tiny_bundle, tmp_path
):
    clinic, model = tmp_path / "clinic", ("--model", tiny_bundle.folder)
    (clinic / "images").mkdir(parents=True)
    for name in ("4.png", "9.png"):
        shutil.copy(tiny_data.parent / "images" / name, clinic / "images")
    trt_skin("infer", clinic / "images", *model, "-o", tmp_path / "out")
    shutil.copytree(tmp_path / "out/masks", clinic / "masks")
    (clinic / "manifest.csv").write_text(
        "image,mask,split\n"
        + "".join(f"images/{n}.png,masks/{n}_segmentation.png,val\n" for n in (4, 9))
    )
    printed = trt_skin("evaluate", clinic, *model, "--split=val")
    assert "2 true masks are the model's own" in printed


def test_a_figure_from_a_few_lesions_has_no_interval():
    values, few = np.ones(50), np.arange(50) < 2
    found = estimate(
        lambda w: {"rare": mean(w, values, few), "all": mean(w, values)}, np.arange(50)
    )
    assert (found["rare"]["low"], found["all"]["low"]) == (None, 1)


def test_lesions_that_the_model_learnt_from_are_left_out(tiny_data, tmp_path):
    numbers = [min(seen.seen_in(Bundle.open().metadata.training)), 9_000_001, 9_000_002]
    lines = ["image,label,group"]
    for number, group in zip(numbers, "aab", strict=True):
        shutil.copy(tiny_data.parent / "images/0.png", tmp_path / f"ISIC_{number:07}.png")
        lines.append(f"ISIC_{number:07}.png,NV,{group}")
    (tmp_path / "manifest.csv").write_text("\n".join(lines))
    printed = trt_skin("evaluate", tmp_path, "--split=all")
    assert "1 of 3 images" in printed and "their lesions: 2 images" in printed
    (tmp_path / "manifest.csv").write_text(f"{lines[0]},split\n{lines[1]},val\n{lines[3]},val")
    assert "trained or tuned on 1 of them" in trt_skin("evaluate", tmp_path, "--split=val")


def test_bundles_with_other_classes_are_compared_on_malignancy(tiny_data, tiny_bundle, tmp_path):
    other = shutil.copytree(tiny_bundle.folder, tmp_path / "other")
    Bundle.seal(other, replace(tiny_bundle.metadata, classes=["x", "y", "z"], malignant=["y", "z"]))
    models = ("--model", tiny_bundle.folder, "--against", other)
    assert "not compared" in trt_skin("evaluate", tiny_data, *models, "-o", tmp_path)
    report = report_in(tmp_path)
    compared, auc = report["against"]["difference"], report["figures"]["malignant.auc"]["value"]
    assert "label.accuracy" not in compared
    # The other's scores are 1 - ours.
    assert compared["malignant.auc"]["value"] == pytest.approx(2 * auc - 1)


def test_several_sets_are_reported_apart_at_the_threshold_given(tiny_data, tiny_bundle, tmp_path):
    for index, label in enumerate(["melanoma", "naevus"] * 3):
        (folder := tmp_path / "folders" / label).mkdir(parents=True, exist_ok=True)
        image, _ = draw(np.random.default_rng(100 + index), ["MEL", "NV"][index % 2])
        Image.fromarray(image).save(folder / f"{index}.png")
    options = ("--split=all", "--by=site", "--threshold=0", "-o", tmp_path / "scores")
    trt_skin("evaluate", tiny_data, tmp_path / "folders", "--model", tiny_bundle.folder, *options)
    first, second = report_in(tmp_path / "scores")["sets"]
    assert (first["images"], first["learnt_from"], list(first["by"])) == (18, 72, ["site"])
    assert (second["images"], second["malignant_images"], second["by"]) == (6, 3, {})
    assert second["figures"]["malignant.specificity"]["value"] == 0
    rows = csv.DictReader((tmp_path / "scores/evaluation.csv").read_text().splitlines())
    assert [row["data"] for row in rows] == [first["data"]] * 18 + ["folders"] * 6


def texture(seed):
    noise = np.random.default_rng(seed).integers(40, 220, (30, 40, 3), np.uint8)
    return Image.fromarray(noise).resize((400, 300), Image.Resampling.BICUBIC)


def test_a_learnt_image_is_known_by_its_content_until_its_fingerprint_is_deleted(tmp_path):
    def saved(name, image):
        image.save(tmp_path / name, quality=60)
        return Sample(tmp_path / name)

    learnt = [saved(f"{seed}.png", texture(seed)) for seed in range(4)]
    seen.write(tmp_path, learnt[:1], public=True)
    (refit := tmp_path / "refit").mkdir()
    seen.write(refit, learnt[1:], [Bundle(tmp_path, METADATA)])
    tried = [
        saved("squashed.jpg", texture(0).resize((224, 224))),
        saved("larger.jpg", texture(1).resize((640, 640))),
        saved("turned.jpg", ImageOps.mirror(texture(2)).rotate(90, expand=True)),
        saved("padded.jpg", ImageOps.pad(texture(3), (416, 416))),
        *(saved(f"new{seed}.jpg", texture(seed)) for seed in range(4, 10)),
    ]
    ask = partial(seen.learnt_from, [Bundle(refit, METADATA)], Dataset("new", tried), tried)
    assert ask() == [True] * 4 + [False] * 6
    (refit / seen.PRIVATE).unlink()
    assert ask() == [True] + [False] * 9
    (refit / seen.PUBLIC).write_bytes((refit / seen.PUBLIC).read_bytes()[:-1])
    with pytest.raises(BundleError, match="damaged"):
        ask()


def test_without_fingerprints_a_bundle_still_knows_its_own_data_set(tmp_path):
    samples = [Sample(tmp_path / f"{split}.png", split=split) for split in ("train", "val", "test")]
    dataset = Dataset("clinic", samples)
    bundle = Bundle(tmp_path, replace(METADATA, training={"head": {"data": [dataset.summary()]}}))
    assert seen.learnt_from([bundle], dataset, samples) == [True, True, False]
    assert not any(seen.learnt_from([bundle], Dataset("another", samples), samples))


@pytest.mark.parametrize(
    ("files", "stages_public", "lacks"),
    [
        ([], [], True),
        ([seen.PUBLIC], [True], False),
        ([seen.PUBLIC, seen.PRIVATE], [True, False], False),
        ([seen.PUBLIC], [True, False], True),
        ([seen.PUBLIC], [False, True], True),
    ],
)
def test_a_bundle_knows_that_its_fingerprints_are_gone(files, stages_public, lacks, tmp_path):
    training = {}
    for public in stages_public:
        training = seen.record([], [training], public)
    for name in files:
        (tmp_path / name).touch()
    assert seen.lacks_fingerprints(Bundle(tmp_path, replace(METADATA, training=training))) is lacks


def test_the_fingerprints_format_stays_the_same(tmp_path):
    y, x = np.indices((64, 64))
    Image.fromarray(((x * x + 3 * x * y + 7 * y) % 251).astype(np.uint8)).save(tmp_path / "a.png")
    seen.write(tmp_path, [Sample(tmp_path / "a.png")])
    found = int.from_bytes((tmp_path / seen.PRIVATE).read_bytes()[-16:])
    assert (found ^ 0x66FE7D22E0B7FB5AD6B70D4235021F45).bit_count() <= 2


def scored(malignant, benign):
    scores = np.concatenate([malignant, benign])
    true = [2] * len(malignant) + [0] * len(benign)
    return answers(np.column_stack([1 - scores, 0 * scores, scores]), true)


def test_a_chosen_threshold_reaches_its_sensitivity_on_new_images():
    rng = np.random.default_rng(0)
    for target in TARGETS:
        reached = np.mean([1 - threshold_for(rng.random(25), target) for _ in range(2000)])
        assert target / 100 <= reached < target / 100 + 0.04


def test_no_image_scores_a_threshold_that_it_chose():
    given = scored(np.linspace(0.5, 0.9, 19), np.linspace(0, 0.6, 60))
    strictest = operating_points(given, METADATA)[-1]
    # It finds all 19, but the lowest did not choose its own.
    assert strictest["threshold"] == 0.5
    assert strictest["figures"]["sensitivity"]["value"] == pytest.approx(18 / 19)
    assert strictest["figures"].keys() == {"sensitivity", "specificity", "ppv", "npv"}
    few = operating_points(given[9:], METADATA)
    assert [point["threshold"] is None for point in few] == [False, False, True]


def test_no_threshold_is_offered_that_needs_images_with_no_lesion():
    given = scored(np.linspace(0.5, 0.9, 40), np.linspace(0, 0.6, 40))
    given.label[:5] = -1
    assert [p["threshold"] is None for p in operating_points(given, METADATA)] == [
        False,
        True,
        True,
    ]


@pytest.mark.parametrize(
    ("value", "high", "words"),
    [
        (0.7, 0.8, "falls short of the 90% that it was set for."),
        (0.85, 0.95, "chance"),
        (0.9, 1, "reaches"),
    ],
)
def test_a_threshold_that_falls_short_is_said_to(value, high, words):
    report = {"intended_sensitivity": 0.9, "malignant_threshold": 0.1, "malignant_images": 50}
    figure = {"malignant.sensitivity": {"value": value, "low": 0.6, "high": high}}
    assert words in verdict(report | {"figures": figure})


def test_every_interval_holds_its_estimate_and_a_full_score_has_a_width():
    rng = np.random.default_rng(0)
    p = rng.dirichlet([1] * 3, 150)
    p[:30] = [0, 0, 1]
    for seed in range(5):  # well calibrated, so that resampling can only add error
        true = np.random.default_rng(seed).multinomial(1, p).argmax(1)
        given = answers(p, true)
        found = estimate(partial(figures, given, METADATA), given.group)
        found = bounded(found, shares(given, METADATA), given.group)
        assert all(0 <= e["low"] <= e["value"] <= e["high"] <= 1 for e in found.values())
    assert found["status.no_lesion"]["high"] == pytest.approx(0.0243, abs=1e-4)
