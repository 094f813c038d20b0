"""The khan preset and its parts, through the commands that the shipped model uses."""

import json
import shutil
import sys
from contextlib import closing

import numpy as np
import pytest

import trt_skin as api
from tests.tiny import KHAN_SEGMENTER, TINY_CLASSIFIER, TINY_SEGMENTER, draw, trt_skin
from trt_skin.backends.base import BackendOptions
from trt_skin.backends.host_steps.lcchiv import enhance
from trt_skin.backends.onnxruntime import OnnxRuntimeBackend
from trt_skin.backends.select import open_backend
from trt_skin.bundle import Bundle
from trt_skin.errors import BundleError
from trt_skin_training.evaluation.overlap import iou

LABELS = ["MEL", "NV", "VASC"] * 3
DRAWN = [draw(np.random.default_rng(seed), label) for seed, label in enumerate(LABELS)]


def test_the_bundle_has_two_graphs_and_names_its_host_steps(khan_bundle):
    files = sorted(path.name for path in khan_bundle.folder.iterdir())
    assert files[:4] == ["classify.onnx", "model.json", "model.safetensors", "segment.onnx"]
    assert khan_bundle.metadata.host_steps == ["lcchiv", "saliency_contour"]
    assert khan_bundle.metadata.training["head"]["selection"] == "imfo"
    assert "No problems" in trt_skin("doctor", "--model", khan_bundle.folder)


@pytest.mark.parametrize(
    ("backend", "precision"),
    [("onnxruntime", None), ("onnxruntime", "int8"), ("openvino", None), ("torch", None)],
)
def test_it_outlines_without_having_seen_a_mask_and_classifies(khan_bundle, backend, precision):
    with api.load(khan_bundle.folder, backend=backend, device="cpu", precision=precision) as model:
        results = list(model.stream([image for image, _ in DRAWN]))
        assert iou(model.predict(DRAWN[4][0]).mask, results[4].mask) > 0.98
        blank = np.random.default_rng(0).normal((220, 175, 160), 2, (72, 96, 3)).astype(np.uint8)
        assert model.predict(blank).status == "no_lesion"
    assert [result.label for result in results] == LABELS
    assert min(iou(r.mask, mask > 0) for r, (_, mask) in zip(results, DRAWN, strict=True)) > 0.8


def test_the_skin_is_blacked_out_before_the_backbones(khan_bundle):
    frame = np.full((64, 64, 4), (200, 200, 200, 0), np.uint8)
    frame[24:40, 24:40] = (90, 60, 40, 255)
    outside, inside = frame.copy(), frame.copy()
    outside[14:20, 14:50, :3] = inside[28:36, 28:36, :3] = 0
    classify = OnnxRuntimeBackend(khan_bundle.graphs()[1], BackendOptions())
    plain, *changed = classify.run([frame, outside, inside]).features
    gaps = [np.abs(each - plain).max() for each in changed]
    assert gaps[0] < 0.02 * gaps[1]


def test_evaluate_and_refit_take_it(khan_bundle, tiny_bundle, tiny_data, tmp_path):
    options = ("--model", khan_bundle.folder, "--selection=fisher", "--features=8")
    shutil.copytree(tiny_bundle.folder, tmp_path / "new")
    options += ("--fusion=concatenate", "--overwrite")
    trt_skin("refit", tiny_data, *options, "-o", tmp_path / "new")
    assert not (tmp_path / "new/model.onnx").exists()
    trt_skin("evaluate", tiny_data, "--model", tmp_path / "new", "-o", tmp_path)
    figures = json.loads((tmp_path / "evaluation.json").read_text())["figures"]
    assert figures["mask.iou"]["value"] > 0.85 and figures["label.accuracy"]["value"] > 0.9


def test_lcchiv_alone_keeps_one_graph_and_both_networks_must_agree_on_it(
    tiny_data, tiny_runs, tmp_path
):
    for kind, options in {"segmenter": TINY_SEGMENTER, "classifier": TINY_CLASSIFIER}.items():
        trt_skin(
            "train", kind, tiny_data, *options, "--lcchiv", "--epochs=2", "-o", tmp_path / kind
        )
    export = ("export", tiny_data, "--segmenter", tmp_path / "segmenter", "-o", tmp_path / "b")
    assert "with --lcchiv" in trt_skin(*export, "--classifier", tiny_runs / "classifier", status=2)
    trt_skin(*export, "--classifier", tmp_path / "classifier")

    bundle, frame = Bundle.open(tmp_path / "b"), DRAWN[0][0][:64, :64]
    assert (bundle.metadata.host_steps, bundle.metadata.graphs) == (["lcchiv"], ["model"])
    with closing(open_backend(bundle, "onnxruntime", ["cpu"])) as backend:
        bare = OnnxRuntimeBackend(*bundle.graphs(), BackendOptions()).run([enhance(frame)])
        assert np.array_equal(backend.run([frame]).features, bare.features)


def test_a_missing_extra_an_unknown_step_and_a_damaged_graph_are_named(
    khan_bundle, tiny_data, tmp_path, monkeypatch
):
    folder = shutil.copytree(khan_bundle.folder, tmp_path / "bundle")
    infer = ("infer", tiny_data.parent / "images/0.png", "--model", folder, "--device=cpu")
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "trt_skin.backends.host_steps.contour", raising=False)
        patch.setitem(sys.modules, "skimage.segmentation", None)
        assert "'saliency' extra" in trt_skin(*infer, status=2)
    (folder / "classify.onnx").write_bytes(b"")
    assert "classify.onnx is missing or damaged" in trt_skin(*infer, status=2)
    notes = folder / "model.json"
    notes.write_text(notes.read_text().replace("saliency_contour", "hair_removal"))
    with pytest.raises(BundleError, match=r"hair_removal.*upgrade"):
        Bundle.open(folder)


def test_an_option_of_the_other_segmenter_is_refused(tiny_data, tmp_path):
    command = ("train", "segmenter", tiny_data, *KHAN_SEGMENTER, "-o", tmp_path)
    assert "khan preset has no --farm" in trt_skin(*command, "--no-farm", status=2)
