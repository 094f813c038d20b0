import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trt_skin
from trt_skin import synthetic
from trt_skin.backends.openvino import _Runner, has_bf16
from trt_skin.backends.select import open_backend
from trt_skin.bundle import Bundle
from trt_skin.decode import read_frame
from trt_skin_benchmarks.robustness import blanks_and_noise
from trt_skin_training.data.frames import read_mask
from trt_skin_training.evaluation.overlap import iou

SHIPPED = Bundle.open()


@pytest.fixture(scope="module")
def frames():
    return [read_frame(synthetic.draw(seed, 320, 240)[0], 224).frame for seed in range(5)]


@pytest.fixture(scope="module")
def reference(frames):
    return open_backend(SHIPPED, "torch", ["cpu"]).run(frames)


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_fp32_agrees_with_pytorch_in_batches_alone_and_from_threads(name, frames, reference):
    backend = open_backend(SHIPPED, name, ["cpu"], "fp32")
    with ThreadPoolExecutor(4) as pool:
        singly = list(pool.map(backend.run, [[frame] for frame in frames]))
    threaded = [np.concatenate(rows) for rows in zip(*singly, strict=True)]
    for outputs in (backend.run(frames), backend.run_alone(frames), threaded):
        for found, expected in zip(outputs, reference, strict=True):
            np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.skipif(not has_bf16(), reason="this CPU has no bf16")
def test_bf16_stays_close_to_pytorch(frames, reference):
    outputs = open_backend(SHIPPED, "openvino", precision="bf16").run(frames)
    assert iou(outputs.mask_logits > 0, reference.mask_logits > 0) > 0.99
    np.testing.assert_allclose(outputs.probabilities, reference.probabilities, atol=0.06)
    np.testing.assert_allclose(outputs.probabilities.sum(1), 1, atol=1e-5)
    assert not np.allclose(outputs.features, reference.features, atol=1e-3)


def test_openvino_compiles_again_when_its_cache_is_damaged(frames, tmp_path, monkeypatch):
    monkeypatch.setenv("TRT_SKIN_CACHE", str(tmp_path))
    first = open_backend(SHIPPED, "openvino").run(frames[:1])
    (cached,) = (tmp_path / "openvino").iterdir()
    blob = cached.read_bytes()
    cached.write_bytes(blob[:1_000_000] + bytes(1_000_000) + blob[2_000_000:])
    for _ in ("compiled", "read back"):
        again = open_backend(SHIPPED, "openvino").run(frames[:1])
        np.testing.assert_array_equal(again.features, first.features)


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_a_runtime_does_not_report_to_its_maker(name):
    script = f"""
import os, sys
def check(event, arguments):
    if event == "import" and arguments[0].startswith("onnxruntime"):
        assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    assert not event.startswith(("socket.connect", "socket.getaddrinfo", "urllib")), event
sys.addaudithook(check)
import trt_skin
trt_skin.load(backend="{name}", device="cpu")
assert "{name}" in sys.modules and "openvino_telemetry" not in sys.modules
"""
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


def test_blank_frames_and_noise_get_no_confident_answer():
    lens_cap = np.random.default_rng(0).integers(12, size=(450, 600, 3), dtype=np.uint8)
    with trt_skin.load() as model:
        assert model.predict(lens_cap).status == "no_lesion"
        assert {r.status for r in model.stream(blanks_and_noise())} <= {"no_lesion", "unfamiliar"}


def test_landscape_photos_get_no_confident_answer(real_data):
    with trt_skin.load() as model:
        statuses = {result.status for result in model.stream(real_data / "formats/exif")}
    assert statuses and statuses <= {"no_lesion", "unfamiliar"}


def test_the_shipped_model_outlines_real_full_size_images(real_data):
    folder = real_data / "isic2017-fullres"
    with trt_skin.load() as model:
        results = list(model.stream(folder / "images"))
    truths = map(read_mask, sorted((folder / "masks").iterdir()))
    assert np.mean([iou(r.mask, true) for r, true in zip(results, truths, strict=True)]) > 0.75
    assert all(sum(r.probabilities.values()) == pytest.approx(1, abs=1e-4) for r in results)


def test_openvinos_first_run_is_never_shared_between_threads(frames, monkeypatch):
    events, run = [], _Runner.run

    def slow_run(self, batch):
        events.append("start")
        time.sleep(0.05)
        events.append("end")
        return run(self, batch)

    monkeypatch.setattr(_Runner, "run", slow_run)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(open_backend(SHIPPED, "openvino").run, [frames[:1]] * 4))
    assert events[:2] == ["start", "end"]
