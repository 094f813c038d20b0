"""The example in docs/embedding.md, which has ONNX Runtime alone, answers as `infer` does."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.runtime.pictures import encoded, read_rows, save
from tests.tiny import trt_skin
from trt_skin.bundle import SHIPPED
from trt_skin.synthetic import draw

PAGE = Path(__file__).parents[2] / "docs/embedding.md"
WITHOUT_US = "import sys; sys.modules['trt_skin'] = None\n"


@pytest.mark.parametrize(
    "thresholds", [{}, {"familiarity": 1, "malignant": None}, {"lesion_area": 1}], ids=str
)
def test_the_example_agrees_with_infer(tmp_path, thresholds):
    bundle = tmp_path / "bundle"
    save(bundle / "model.onnx", (SHIPPED / "model.onnx").read_bytes())
    model = json.loads((SHIPPED / "model.json").read_bytes())
    model["thresholds"] |= thresholds
    save(bundle / "model.json", json.dumps(model).encode())
    exif = Image.Exif()
    exif[0x0112] = 6
    save(tmp_path / "in/turned.jpg", encoded(draw(0, 600, 450)[0], "JPEG", exif=exif))
    if not thresholds:
        save(tmp_path / "in/large.png", encoded(draw(1, 1500, 1000)[0]))
        save(tmp_path / "in/small.png", encoded(draw(2, 150, 200)[0]))
    options = ["--model", bundle, "--backend", "onnxruntime"]
    trt_skin("infer", tmp_path / "in", "-o", tmp_path / "out", *options)

    (example,) = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    script = save(tmp_path / "embed.py", (WITHOUT_US + example).encode())
    for row in read_rows(tmp_path / "out"):
        command = [sys.executable, script, bundle, row["source"], tmp_path / "mask.png"]
        answer = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        assert (answer["status"], answer.get("label", "")) == (row["status"], row["label"])
        assert answer.get("suspicious") == json.loads(row["suspicious"] or "null")
        scores = {**answer.get("probabilities", {}), "malignant": answer.get("malignant")}
        near = 0.01 if "turned" in row["source"] else 1e-4  # turning first rounds pixels otherwise
        for name in [*model["classes"], "malignant"]:
            assert scores.get(name) == pytest.approx(json.loads(row[name] or "null"), abs=near)
        with (
            Image.open(tmp_path / "mask.png") as one,
            Image.open(tmp_path / "out" / row["mask"]) as other,
        ):
            assert np.mean(np.asarray(one) != np.asarray(other)) < 2e-4
