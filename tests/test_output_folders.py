"""No command replaces a file in its output folder unasked."""

import pytest

from tests.tiny import TINY_CLASSIFIER, trt_skin


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["evaluate"], "evaluation.csv"),
        (["evaluate"], "evaluation.html"),
        (["bench"], "report.html"),
        (["refit"], "model.onnx"),
        (["refit"], "model.safetensors"),
        (["train", "classifier", *TINY_CLASSIFIER], "best.safetensors"),
        (["train", "classifier", *TINY_CLASSIFIER, "--resume"], "best.safetensors"),
    ],
)
def test_a_lone_file_of_an_outputs_name_stops_the_command(command, name, tiny_data, tmp_path):
    (tmp_path / name).write_text("mine")
    assert f"holds {name}" in trt_skin(*command, tiny_data, "-o", tmp_path, status=2)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}


def test_evaluate_never_replaces_the_table_that_it_reads(tmp_path):
    table, labels = tmp_path / "evaluation.csv", "image,label\na.png,MEL\n"
    table.write_text(labels)
    assert "is the data" in trt_skin("evaluate", table, "-o", tmp_path, "--overwrite", status=2)
    assert table.read_text() == labels
