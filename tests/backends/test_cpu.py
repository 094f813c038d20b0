import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trt_skin
from tests.backends.graphs import edit_graph_code, with_unknown_operator
from tests.tiny import trt_skin as command
from trt_skin import synthetic
from trt_skin.backends.openvino import _Runner, has_bf16
from trt_skin.backends.select import open_backend
from trt_skin.bundle import Bundle
from trt_skin.decode import read_frame
from trt_skin.errors import BackendError
from trt_skin_benchmarks.robustness import blanks_and_noise
from trt_skin_training.data.frames import read_mask
from trt_skin_training.evaluation.overlap import iou

SHIPPED = Bundle.open()


@pytest.fixture(scope="module")
def frames():
    size = SHIPPED.metadata.frame_size
    return [read_frame(synthetic.draw(seed, 320, 240)[0], size).frame for seed in range(5)]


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
    cached.write_bytes(blob[: len(blob) // 4].ljust(len(blob) // 2, b"\0") + blob[len(blob) // 2 :])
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


def test_openvinos_cache_follows_the_derived_graph(tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("TRT_SKIN_CACHE", str(tmp_path))
    size = tiny_bundle.metadata.frame_size

    def compiled():
        open_backend(tiny_bundle, "openvino").run([np.zeros((size, size, 3), np.uint8)])
        return len(list((tmp_path / "openvino").iterdir()))

    assert compiled() == 1
    with monkeypatch.context() as warm:
        warm.setitem(sys.modules, "trt_skin.graph.precision", None)
        assert compiled() == 1
    edit_graph_code(monkeypatch, tmp_path, changes_the_graph=False)
    assert compiled() == 1
    edit_graph_code(monkeypatch, tmp_path, changes_the_graph=True)
    assert compiled() == 2


@pytest.mark.parametrize(
    ("name", "precision"), [("openvino", "fp32"), ("openvino", None), ("onnxruntime", None)]
)
def test_a_graph_that_cannot_be_compiled_fails_at_loading(tiny_bundle, tmp_path, name, precision):
    broken = with_unknown_operator(tiny_bundle, tmp_path / "broken")
    for _ in ("cold", "warm"):
        with pytest.raises(BackendError, match=r"^.*Mystery.*export the bundle again$"):
            open_backend(broken, name, ["cpu"], precision)


def test_doctor_fails_a_graph_that_cannot_be_compiled(tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("trt_skin.backends.cuda.presence.gpu_count", lambda: 0)
    broken = with_unknown_operator(tiny_bundle, tmp_path / "broken")
    output = command("doctor", "--model", broken.folder, status=1)
    assert "Mystery" in output and "infer will use" not in output


_FORKING = """
import os, signal, sys, trt_skin
from trt_skin.synthetic import draw
image, model = draw(1, 90, 60)[0], trt_skin.load(sys.argv[1], backend=sys.argv[2], device="cpu")
for _ in ("before the parent's first image", "after it"):
    if not os.fork():
        signal.alarm(60)
        try:
            model.predict(image)
            print("ran", flush=True)
        except trt_skin.TrtSkinError as error:
            print(error, flush=True)
            print(trt_skin.load(sys.argv[1], device="cpu").predict(image).width, flush=True)
        model.close()
        sys.exit()
    assert os.wait()[1] == 0
    model.predict(image)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
@pytest.mark.parametrize(
    ("name", "after"), [("onnxruntime", "ran"), ("openvino", "OpenVINO has run.*'spawn'.*\n90")]
)
def test_a_forked_child_runs_or_raises_and_always_exits(tiny_bundle, name, after):
    script = [sys.executable, "-c", _FORKING, tiny_bundle.folder, name]
    environment = os.environ | {"TRT_SKIN_THREADS": "2"}
    output = subprocess.check_output(script, text=True, env=environment)
    assert re.fullmatch(f"ran\n{after}\n", output)
