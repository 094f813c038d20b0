import re

import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge

from tests.tiny import short_search, trt_skin, write_dataset
from trt_skin_benchmarks.reproduce import stages
from trt_skin_benchmarks.reproduce.classifiers import CLASSIFIERS, exact_beta, predictions
from trt_skin_training.head.features import Features
from trt_skin_training.head.weights import direction, rbf
from trt_skin_training.train.loop import Trainer

SMALL = ["--backbone=test_resnet,test_efficientnet", "--no-pretrained", "--device=cpu"]
SMALL += ["--saliency-size=32", "--saliency-epochs=1"]


def cells(output, start):
    (line,) = (line for line in output.splitlines() if line.startswith(f"{start}  "))
    return re.split(r"\s{2,}", line)[1:]


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_each_classifier_learns(name):
    labels = np.arange(300) % 3
    values = np.random.default_rng(0).standard_normal((300, 12), np.float32)
    values[np.arange(300), labels] += 5
    features, fitted = (
        Features(values, labels, np.arange(300), np.zeros(300, bool), np.zeros(300)),
        np.arange(300) < 200,
    )
    (found,) = predictions(features[fitted], features[~fitted], [name])
    assert np.mean(found == labels[200:]) > 0.9


def test_the_ablation_trains_six_networks_once(tmp_path, monkeypatch):
    data = write_dataset(tmp_path / "data", count=20)
    command = ("reproduce", "afcf", data, "--size=32", "--epochs=1", "-o", tmp_path, "--device=cpu")
    output = trt_skin(*command)
    assert cells(output, "All: AFCF-Net")[0] == "0.41 M"
    assert len(list(tmp_path.glob("cache/*/segmenter-*"))) == 6
    monkeypatch.delattr(Trainer, "run")
    assert trt_skin(*command).strip() in (tmp_path / "afcf.txt").read_text()


def test_khans_tables_resume_share_their_features_and_never_read_test(tmp_path, monkeypatch):
    data = write_dataset(tmp_path / "data", count=60)
    rows = [r for i, r in enumerate(data.read_text().splitlines()) if i < 16 or "VASC" not in r]
    data.write_text("\n".join(rows))
    for row in (row for row in rows if ",test," in row):
        (data.parent / row.split(",")[0]).write_bytes(b"not an image")
    command = ("reproduce", "khan", data, *SMALL, "--epochs=0", "-o", tmp_path)
    extract, calls = stages.Stages._extract, []

    def stop_at_the_second(self, images):
        calls.append(images)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return extract(self, images)

    monkeypatch.setattr(stages, "CHUNK", 16)
    monkeypatch.setattr(stages.Stages, "_extract", stop_at_the_second)
    with short_search(1):
        trt_skin(*command, status=130)
        output = trt_skin(*command).partition("minus KELM")[0]
        assert calls.count(calls[0]) == 1
        assert cells(output, "Joined")[0] == "352"
        assert cells(output, "test_resnet, random")[0] == cells(output, "test_resnet, IMFO")[0]
        calls.clear()
        output = trt_skin("reproduce", "leakage", data, *SMALL, "-o", tmp_path)
    assert float(cells(output, "At random, as in the paper")[0]) > 0
    assert cells(output, "By lesion")[:2] == ["0.0", "0.0"]
    assert not calls


def test_the_papers_closed_form_is_kernel_ridge_regression():
    x, new = np.split(direction(np.random.default_rng(0).normal(size=(69, 12))), [60])
    targets = np.eye(3)[np.arange(60) % 3]
    ours = rbf(new, x, 1.5) @ exact_beta(rbf(x, x, 1.5), targets, 10)
    ridge = KernelRidge(alpha=1 / 10, kernel="rbf", gamma=1.5).fit(x, targets)
    np.testing.assert_allclose(ours, ridge.predict(new), atol=1e-4)
