import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image
from safetensors.numpy import load_file

import trt_skin as api
from tests.tiny import TINY_CLASSIFIER, trt_skin
from trt_skin.bundle import Bundle
from trt_skin_export.graph import bundling, refitting


@pytest.fixture(params=["tiny", "shipped"])
def bundle(request):
    return request.getfixturevalue("tiny_bundle") if request.param == "tiny" else Bundle.open()


def test_generated_data_goes_through_train_export_build_and_infer(tiny_data, tiny_bundle, tmp_path):
    model = ("--model", tiny_bundle.folder)
    trt_skin("build", *model, "--arch", "sm86", "-o", tmp_path / "engines")
    (engine,) = (tmp_path / "engines").glob("*.engine")
    assert engine.stat().st_size > 10_000

    trt_skin("infer", tiny_data, *model, "-o", tmp_path / "out")
    truths, rows = (
        list(csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines()))
        for table in (tiny_data, tmp_path / "out/results.csv")
    )
    held = [
        (truth, row) for truth, row in zip(truths, rows, strict=True) if truth["split"] == "test"
    ]
    assert np.mean([truth["label"] == row["label"] for truth, row in held]) > 0.9
    for truth, row in held:
        true = np.array(Image.open(tiny_data.parent / truth["mask"]))
        assert np.mean(np.array(Image.open(tmp_path / "out" / row["mask"])) == true) > 0.95


def test_the_attention_is_one_node_with_what_the_parser_needs_to_choose_the_plugin(bundle):
    model = onnx.load(bundle.graphs()[0].path)
    (node,) = (node for node in model.graph.node if node.domain)
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    assert (node.domain, node.op_type, len(node.input)) == ("trt_skin", "FarmAttention", 4)
    assert attributes == {"plugin_namespace": b"trt_skin", "aot": 1}
    assert [(f.domain, f.name) for f in model.functions] == [("trt_skin", "FarmAttention")]


def test_the_graph_has_a_dynamic_batch_and_no_batch_norm(bundle):
    graph = onnx.load(bundle.graphs()[0].path).graph
    assert all(v.type.tensor_type.shape.dim[0].dim_param for v in (*graph.input, *graph.output))
    assert "BatchNormalization" not in {node.op_type for node in graph.node}
    parts = {node.name.partition("/")[0] for node in graph.node}
    assert parts == {"input", "segmenter", "box", "crop", "backbone", "head"}


def test_the_shipped_weights_are_stored_in_fp16():
    bundle = Bundle.open()
    initializers = onnx.load(bundle.graphs()[0].path).graph.initializer
    for weights in (
        load_file(bundle.weights_path).values(),
        map(onnx.numpy_helper.to_array, initializers),
    ):
        sizes = [(each.size, each.dtype == np.float16) for each in weights]
        assert sum(size for size, half in sizes if half) > 0.95 * sum(size for size, _ in sizes)


def test_a_bundle_names_no_folder_of_the_machine_that_made_it(bundle, tiny_data):
    for file in bundle.folder.iterdir():
        for folder in (sys.prefix, "site-packages", "trt_skin_training", str(tiny_data.parent)):
            assert folder.encode() not in file.read_bytes()


def test_refit_takes_a_clinics_own_classes_and_keeps_the_masks(
    tiny_data, tiny_bundle, tmp_path, caplog
):
    manifest = tiny_data.with_name("clinic.csv")
    text = tiny_data.read_text().replace("MEL", "Mélanome").replace("NV", "bénin")
    manifest.write_text(text.replace("VASC", "bénin"), encoding="utf-8")
    command = ("refit", manifest, "--model", tiny_bundle.folder, "-o", tmp_path / "new")
    assert "are malignant?" in trt_skin(*command, status=2)
    assert "no class 'MEL'" in trt_skin(*command, "--malignant=MEL", status=2)
    trt_skin(*command, "--malignant=mélanome")
    assert "A new head is made" in caplog.text and "has no class Mélanome, bénin" in caplog.text
    images = [tiny_data.parent / f"images/{index}.png" for index in (9, 4, 14)]
    with api.load(tmp_path / "new") as new, api.load(tiny_bundle.folder) as old:
        results = list(new.stream(images))
        np.testing.assert_array_equal(results[0].mask, old.predict(images[0]).mask)
    assert [result.label for result in results] == ["Mélanome", "bénin", "bénin"]
    assert results[0].malignant == results[0].probabilities["Mélanome"]
    trt_skin("build", "--model", tmp_path / "new", "--arch=sm86", "-o", tmp_path / "engines")
    assert "already holds model.json" in trt_skin(*command, status=2)


def test_refit_needs_no_pytorch_and_keeps_the_classes_that_a_clinic_lacks(
    tiny_data, tiny_bundle, tmp_path
):
    manifest = tiny_data.with_name("no-vasc.csv")
    rows = tiny_data.read_text().replace("MEL", "melanoma").splitlines(keepends=True)
    manifest.write_text("".join(row for row in rows if "VASC" not in row))
    script = "import sys; sys.modules['torch'] = None; from trt_skin.cli.main import main; main()"
    command = ("refit", manifest, "--model", tiny_bundle.folder, "-o", tmp_path / "new")
    printed = subprocess.check_output([sys.executable, "-c", script, *command], text=True)
    stored = Bundle.open(tmp_path / "new").metadata.training["head"]["cross_validation"]
    assert stored["images"] == 48 and stored["figures"]["accuracy.after"]["value"] > 0.9
    assert f"{stored['figures']['malignant_auc.before']['value']:.3f}" in printed
    image = tiny_data.parent / "images/14.png"
    with api.load(tmp_path / "new") as new, api.load(tmp_path / "new", backend="torch") as twin:
        result = new.predict(image)
        assert twin.predict(image).probabilities == pytest.approx(result.probabilities, abs=0.05)
    assert (result.label, result.status) == ("VASC", "ok")


def test_refit_says_when_its_figures_rest_on_images_that_the_bundle_knew(
    tiny_data, tiny_bundle, tmp_path, caplog
):
    printed = trt_skin("refit", tiny_data, "--model", tiny_bundle.folder, "-o", tmp_path / "new")
    stored = Bundle.open(tmp_path / "new").metadata.training["head"]["cross_validation"]
    assert stored["learnt_from"] == stored["images"]
    assert f"already learnt from {stored['images']} of" in printed
    assert "keeps all its classes" in caplog.text
    assert "do not show that the refit tells malignant from benign any better" in printed
    renamed = shutil.copy(tiny_data, tiny_data.with_name("another-name.csv"))
    command = ("evaluate", renamed, "--model", tmp_path / "new", "--split=all")
    printed = trt_skin(*command)
    assert "18 of 90 images" in printed and "lacks fingerprints" not in printed
    (tmp_path / "new/your-images.fingerprints").unlink()
    printed = trt_skin(*command)
    assert "90 of 90 images" in printed and "lacks fingerprints" in printed


def test_a_transformer_is_exported_beside_a_bundles_segmenter_with_a_gate(
    tiny_data, tiny_bundle, tmp_path
):
    run, inverted = tmp_path / "run", tmp_path / "inverted"
    trt_skin("train", "classifier", tiny_data, *TINY_CLASSIFIER, "--backbone=test_vit", "-o", run)
    shutil.copytree(tiny_data.parent, inverted)
    for path in inverted.glob("images/*"):
        Image.fromarray(255 - np.array(Image.open(path))).save(path)
    networks = ("--segmenter", tiny_bundle.folder, "--classifier", run, "--unfamiliar", inverted)
    trt_skin("export", tiny_data, *networks, "--name=MEL=Mole cancer", "-o", tmp_path / "b")
    with api.load(tmp_path / "b") as new, api.load(tiny_bundle.folder) as old:
        image = tiny_data.parent / "images/9.png"
        result = new.predict(image)
        np.testing.assert_array_equal(result.mask, old.predict(image).mask)
        assert new.predict(inverted / "images/9.png").status != "ok"
        assert new.bundle.metadata.full_name("MEL") == "Mole cancer"
    assert result.status == "ok"
    assert result.label == max(result.probabilities, key=result.probabilities.get) == "MEL"


@pytest.mark.parametrize(
    ("command", "module", "name"),
    [("export", bundling, "trace_extractor"), ("refit", refitting, "without_head")],
)
def test_a_graph_that_disagrees_with_the_model_is_not_written(
    command, module, name, tiny_data, tiny_bundle, tmp_path, monkeypatch
):
    sound = getattr(module, name)

    def swap_q_and_v(given):
        model = sound(given)
        node = next(node for node in model.graph.node if node.domain)
        node.input[0], node.input[2] = node.input[2], node.input[0]
        return model

    monkeypatch.setattr(module, name, swap_q_and_v)
    options = ("--segmenter", "--classifier") if command == "export" else ("--model",)
    given = [f"{option}={tiny_bundle.folder}" for option in options]
    printed = trt_skin(command, tiny_data, *given, "-o", tmp_path / "b", status=2)
    assert "mask_logits differs from the model's" in printed
    assert list(tmp_path.iterdir()) == []


def test_data_that_a_run_learnt_from_and_export_lacks_is_named(tmp_path):
    def recipe(*names, **more):
        return {"data": [{"name": name, "images": {"train": 1}} for name in names], **more}

    run = bundling.Trained(None, recipe("a", "b", teachers=[recipe("c")]), [], tmp_path)
    run.record["data"].append({"name": "only scored", "images": {"val": 1}})
    with_fingerprints = bundling.Trained(None, recipe("d"), [], Bundle.open())
    assert bundling.unrecorded([run, with_fingerprints], ["a"]) == ["b", "c"]
    assert bundling.unrecorded([run, with_fingerprints], ["a", "b", "c"]) == []


def test_the_wrong_kind_of_checkpoint_is_named(tiny_data, tiny_runs, tmp_path):
    command = ("export", tiny_data, "-o", tmp_path, "--classifier", tiny_runs / "classifier")
    assert "holds a classifier" in trt_skin(
        *command, "--segmenter", tiny_runs / "classifier", status=2
    )
    assert "not a checkpoint" in trt_skin(*command, "--segmenter", tiny_data, status=2)


def test_a_damaged_or_later_bundle_is_refused_by_name(tiny_bundle, tmp_path):
    folder = shutil.copytree(tiny_bundle.folder, tmp_path / "bundle")
    fields = json.loads((folder / "model.json").read_text())
    (folder / "model.onnx").write_bytes((folder / "model.onnx").read_bytes()[:-1])
    with pytest.raises(api.TrtSkinError, match=r"model\.onnx is missing or damaged"):
        api.load(folder, device="cpu")
    for change, cause in [
        ({"format_version": 3}, "bundle format 3"),
        ({"label_weights": [1]}, r"model\.json is damaged"),
        ({"frame_size": 65}, r"model\.json is damaged"),
        ({"mask_size": 2**40}, "a size is out of range"),
        ({"classes": "ABC"}, "Expected `array`, got `str`"),
        ({"curve": [[0.9]]}, "needs two numbers"),
        ({"thresholds": fields["thresholds"] | {"malignant": float("nan")}}, "between 0 and 1"),
    ]:
        (folder / "model.json").write_text(json.dumps(fields | change))
        with pytest.raises(api.TrtSkinError, match=cause):
            api.load(folder)
