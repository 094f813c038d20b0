"""Engines: the cache, the checks at loading, and the choice of FARM's form."""

import json
import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from tests.backends.graphs import edit_graph_code
from tests.gpu.fake import spec
from tests.gpu.helpers import assert_rows
from tests.kernels.test_plugin import run_with_tensorrt
from tests.tiny import trt_skin
from trt_skin.backends.base import input_shape
from trt_skin.backends.cuda import library, presence
from trt_skin.backends.cuda.engine_file import EngineFile
from trt_skin.backends.cuda.executor import Executor
from trt_skin.backends.cuda.verify import run_on_cpu
from trt_skin.backends.select import open_backend
from trt_skin.errors import BackendError
from trt_skin_export.engine import build as builder


@pytest.fixture
def rtx(tiny_bundle, fake):
    return fake.add_tensorrt()


@pytest.fixture
def standard(tiny_bundle, fake, monkeypatch):
    monkeypatch.setattr(Executor.replay_seconds, "__defaults__", (1, 1))
    return fake.add_tensorrt(library.STANDARD)


@pytest.fixture
def build(tiny_bundle, tmp_path):
    def run(*options):
        output = trt_skin("build", "--model", tiny_bundle.folder, "-o", tmp_path / "out", *options)
        return Path(output.splitlines()[-1]), output

    return run


def cached_engines():
    return list(Path(os.environ["TRT_SKIN_CACHE"]).glob("engines/*.engine"))


def test_the_fakes_calls_are_those_of_tensorrt_for_rtx():
    real = pytest.importorskip("tensorrt_rtx")
    from tests.gpu.fake.tensorrt import CLASSES

    assert [spec.mismatches(each, getattr(real, each.__name__)) for each in CLASSES] == [[]] * 12

    class Wrong:
        def execute_async_v2(self, stream_handle): ...
        def execute_async_v3(self, bindings, stream_handle): ...

    assert len(spec.mismatches(Wrong, real.IExecutionContext)) == 2


def test_the_fakes_calls_are_those_of_tensorrt_11():
    script = """
import tensorrt as trt
from tests.gpu.fake.spec import mismatches
from tests.gpu.fake.tensorrt import CLASSES, RTX_ONLY
from trt_skin.backends.cuda.library import load_library
shared = [each for each in CLASSES if each.__name__ not in RTX_ONLY]
library = load_library()
library.logger.log(trt.ILogger.Severity.ERROR, "heard")
trt.BuilderFlag.TF32, trt.ExecutionContextAllocationStrategy.USER_MANAGED
trt.LayerInformationFormat.JSON, trt.IProgressMonitor.step_complete
found = sum((mismatches(each, getattr(trt, each.__name__), RTX_ONLY) for each in shared), [])
print(library.name, library.take_error(), found)
"""
    result = run_with_tensorrt("-c", script)
    assert result.stdout.splitlines()[-1:] == ["tensorrt heard []"], result.stderr


def test_the_first_load_builds_verifies_and_compiles_and_the_second_does_not(
    rtx, tiny_bundle, caplog, monkeypatch
):
    open_backend(tiny_bundle).close()
    assert "building the fp16 engine with TensorRT for RTX" in caplog.text
    assert "TF32" not in rtx.builds[0]["flags"]
    monkeypatch.setattr("trt_skin.backends.cuda.verify.verify", None)
    monkeypatch.setattr("trt_skin.graph.precision.derive_graph", None)
    open_backend(tiny_bundle).close()
    assert (len(rtx.builds), rtx.compilations) == (1, 1)


def test_the_cache_is_keyed_on_all_that_decides_an_engine(rtx, fake, tiny_bundle):
    def opens_anew(bundle=tiny_bundle, **options):
        before = len(cached_engines())
        open_backend(bundle, "tensorrt", **options).close()
        return len(cached_engines()) == before + 1

    assert opens_anew()
    assert opens_anew(precision="int8")
    assert opens_anew(replace(tiny_bundle, metadata=replace(tiny_bundle.metadata, malignant=["x"])))
    fake.driver.gpus[1] = ("Fake Turing", 7, 5)
    assert opens_anew(devices=["cuda:1"])
    rtx.__version__ = "1.99"
    library.load_library.cache_clear()
    assert opens_anew()
    assert not opens_anew()


def test_the_cache_follows_the_derived_graph_and_not_the_version(
    rtx, tiny_bundle, monkeypatch, tmp_path
):
    open_backend(tiny_bundle, "tensorrt").close()
    monkeypatch.setattr(builder, "version", lambda _: "99")
    edit_graph_code(monkeypatch, tmp_path, changes_the_graph=False)
    open_backend(tiny_bundle, "tensorrt").close()
    assert len(rtx.builds) == 1
    edit_graph_code(monkeypatch, tmp_path, changes_the_graph=True)
    open_backend(tiny_bundle, "tensorrt").close()
    assert len(rtx.builds) == 2


def test_models_that_load_at_once_share_one_build(rtx, tiny_bundle):
    rtx.building = lambda: time.sleep(0.1)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: open_backend(tiny_bundle, "tensorrt").close(), range(2)))
    assert len(rtx.builds) == 1


def test_a_machine_with_no_gpu_fills_the_cache_for_one_with(rtx, fake, tiny_bundle):
    gpus, fake.driver.gpus = fake.driver.gpus, []
    trt_skin("build", "--model", tiny_bundle.folder)
    fake.driver.gpus = gpus
    open_backend(tiny_bundle, "tensorrt").close()
    assert len(rtx.builds) == 1


def test_a_damaged_or_refused_cached_engine_is_built_again(
    rtx, keep, tiny_bundle, frames, expected
):
    open_backend(tiny_bundle, "tensorrt").close()
    (path,) = cached_engines()
    path.write_bytes(path.read_bytes()[:-9])
    open_backend(tiny_bundle, "tensorrt").close()
    rtx.refusals = 1
    backend = keep(open_backend(tiny_bundle, "tensorrt"))
    assert len(rtx.builds) == 3
    assert_rows(backend.run(frames[:2]), expected, range(2))


def test_a_cache_that_cannot_be_written_costs_only_time(rtx, tiny_bundle, caplog):
    Path(os.environ["TRT_SKIN_CACHE"]).write_text("a file in the folder's place")
    open_backend(tiny_bundle, "tensorrt").close()
    assert "cannot keep the engine" in caplog.text


def test_infer_runs_the_engine_that_build_wrote(tiny_bundle, machine, build, tiny_data, tmp_path):
    if machine:
        machine.add_tensorrt()
    elif not any(map(presence.installed, presence.TENSORRT_MODULES)):
        pytest.skip("needs TensorRT")
    path, _ = build("--precision", "fp32")
    images, model = tiny_data.parent / "images" / "1?.png", ("--model", tiny_bundle.folder)
    output = trt_skin("infer", images, *model, "--engine", path, "-o", tmp_path / "gpu")
    assert "tensorrt on cuda:0, fp32" in output
    trt_skin(
        "infer",
        images,
        *model,
        "--backend",
        "onnxruntime",
        "--device",
        "cpu",
        "-o",
        tmp_path / "cpu",
    )
    gpu, cpu = (
        np.genfromtxt(tmp_path / each / "results.csv", None, delimiter=",", names=True)
        for each in ("gpu", "cpu")
    )
    assert len(gpu) == 10 and gpu["label"].tolist() == cpu["label"].tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bundle": "0"}, "built from another model"),
        ({"library_version": "1.0"}, "is for version 1.0"),
        ({"architectures": ["sm120"]}, "is for sm120, and Fake RTX is sm86"),
        ({"gpu": "Other"}, "was tuned on Other"),
        ({"sha256": "0"}, "is damaged"),
        ({"surprise": 1}, "from another version"),
        ({"library": "os"}, "no TensorRT"),
        ({"library": "tensorrt"}, "TensorRT is not installed"),
        ({"batch_sizes": [1, 8, 16]}, "outside the profile"),
        ({"batch_sizes": [1, 8, 32, 64]}, "could not set up a batch"),
        ({"batch_sizes": []}, "is damaged"),
        ({"batch_sizes": [1, 10**9]}, "is damaged"),
        ({"precision": "fp8"}, "is damaged"),
        ({"architectures": [86]}, "is damaged"),
        ({"library": ["tensorrt"]}, "is damaged"),
    ],
)
def test_an_engine_that_does_not_suit_is_refused(rtx, fake, tiny_bundle, build, change, message):
    path, _ = build()
    beside = path.with_suffix(".json")
    beside.write_text(json.dumps(json.loads(beside.read_text()) | change))
    with pytest.raises(BackendError, match=message):
        open_backend(tiny_bundle, engine=path)
    assert (len(rtx.builds), fake.driver.in_use()) == (1, 0)


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"[" * 60_000, b"\xff\xfe{", b" " * 2**20 + b"{}"], ids=len
)
def test_a_description_that_is_not_one_is_refused(tmp_path, content):
    (tmp_path / "a.engine").write_bytes(b"plan")
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(BackendError, match="is damaged"):
        EngineFile.read(tmp_path / "a.engine")


def test_a_folder_is_no_engine():
    with pytest.raises(BackendError, match=r"give a \.engine file"):
        EngineFile.read(Path())


def test_auto_passes_over_a_tensorrt_that_raises(rtx, fake, keep, tiny_bundle, caplog):
    fake.add_torch()
    rtx.refuses_profiles = True
    assert keep(open_backend(tiny_bundle, precision="fp32")).name == "torch"
    assert "could not set up a batch (Error in set optimization profile" in caplog.text


def test_an_engine_needs_its_description_and_its_own_precision(rtx, tiny_bundle, build):
    path, _ = build()
    with pytest.raises(BackendError, match="is fp16, not fp32"):
        open_backend(tiny_bundle, precision="fp32", engine=path)
    path.with_suffix(".json").unlink()
    with pytest.raises(BackendError, match=r"with its \.json file beside it"):
        open_backend(tiny_bundle, engine=path)


@pytest.mark.parametrize("value", [-3.0, np.nan])
def test_an_engine_that_is_wrong_in_one_row_never_serves(rtx, tiny_bundle, value):
    rtx.spoil = lambda outputs, _: outputs[0][31:].fill(value)
    for _ in range(2):
        with pytest.raises(BackendError, match="disagrees with ONNX Runtime at batch 32"):
            open_backend(tiny_bundle, "tensorrt")


def test_an_engine_whose_features_are_a_twentieth_off_never_serves(rtx, tiny_bundle):
    rtx.spoil = lambda outputs, _: np.multiply(outputs[4], 1.05, out=outputs[4])
    with pytest.raises(BackendError, match=r"5\.\d% of the features.*where rounding explains"):
        open_backend(tiny_bundle, "tensorrt")


def test_an_engine_that_overflows_only_on_a_blank_frame_never_serves(rtx, tiny_bundle):
    (graph,) = tiny_bundle.graphs()
    blank = np.zeros(input_shape(graph), np.uint8)
    features = run_on_cpu(graph.path, graph, [blank]).features

    def overflow(outputs, _):
        outputs[4][np.isclose(outputs[4], features, atol=1e-4).all(axis=1)] = np.inf

    rtx.spoil = overflow
    with pytest.raises(BackendError, match="overflows on a blank or noisy image"):
        open_backend(tiny_bundle, "tensorrt", precision="fp32")


def test_an_engine_that_cannot_be_captured_runs_and_says_so(
    rtx, keep, tiny_bundle, frames, expected, caplog
):
    rtx.capturable = False
    backend = keep(open_backend(tiny_bundle, "tensorrt"))
    assert not backend.executor.captured and "without a CUDA graph" in caplog.text
    assert_rows(backend.run(frames[:5]), expected, range(5))


@pytest.mark.parametrize("fused_is_faster", [True, False])
def test_tensorrt_11_times_both_forms_and_keeps_the_faster(
    standard, fake, keep, tiny_bundle, build, fused_is_faster
):
    # The fused build must find the plain one's timings, or it is spoilt.
    spoil = "trt.spoil = lambda outputs, _: trt.tunings and outputs[0].fill(0)"
    fake.in_the_fused_trial(f"{spoil}; trt.delays[True] = {0 if fused_is_faster else 0.1}")
    standard.delays[False] = 0.1 * fused_is_faster
    path, output = build()
    assert "With FARM as standard layers: " in output
    assert "With FARM as the fused kernel: " in output
    assert not standard.plugin_registered
    assert keep(open_backend(tiny_bundle, engine=path)).fused_farm == fused_is_faster


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("trt.drops_plugin = True", "lacks the FARM plugin"),
        ("trt.spoil = lambda outputs, _: outputs[0].fill(0)", "disagrees"),
        ("plugin.register = lambda: 1 / 0", "raised ZeroDivisionError"),
        ("plugin.register = lambda: os._exit(139)", "crashed, with status 139"),
        ("time.sleep(60)", "did not end in"),
    ],
)
def test_whatever_the_plugin_does_the_plain_engine_is_kept(
    standard, fake, tiny_bundle, statement, cause, caplog, monkeypatch
):
    if "sleep" in statement:
        monkeypatch.setattr(builder, "_TRIAL_SECONDS", 0.2)
        monkeypatch.setattr(builder, "time", SimpleNamespace(monotonic=lambda: 0))
    fake.in_the_fused_trial(statement)
    standard.delays[False] = 0.01
    backend = open_backend(tiny_bundle, "tensorrt")
    backend.close()
    assert cause in caplog.text and not backend.fused_farm
    assert [EngineFile.read(path).info.plugin for path in cached_engines()] == [False]


def test_the_plain_engine_is_on_disk_before_the_plugin_is_tried(standard, tiny_bundle, monkeypatch):
    monkeypatch.setattr(builder, "_fused_elsewhere", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        open_backend(tiny_bundle, "tensorrt")
    open_backend(tiny_bundle, "tensorrt").close()
    assert len(standard.builds) == 1


def test_the_fused_kernel_asked_for_by_name_is_built_or_fails(standard, tiny_bundle, build):
    assert "The engine runs FARM as the fused kernel" in build("--farm", "fused")[1]
    standard.drops_plugin = True
    output = trt_skin("build", "--model", tiny_bundle.folder, "--farm", "fused", status=2)
    assert "lacks the FARM plugin" in output


def test_tensorrt_11_tunes_once_for_each_kind_of_card(standard, fake, build):
    for _ in range(2):
        build("--farm", "layers")
    assert standard.tunings == 3
    fake.driver.gpus[0] = ("Fake RTX", 8, 9)  # the same name, so the old timings are offered
    for _ in range(2):
        build("--farm", "layers")
    assert standard.tunings == 6


def test_ctrl_c_stops_a_build_and_keeps_its_timings(standard, fake, tiny_bundle, build):
    standard.building = lambda: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        open_backend(tiny_bundle)
    assert (standard.tunings, standard.builds, fake.driver.in_use()) == (1, [], 0)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    standard.building = lambda: None
    build("--farm", "layers")
    assert standard.tunings == 3


def test_a_long_build_shows_its_progress_on_a_terminal(rtx, tiny_bundle, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    rtx.building = lambda: time.sleep(0.3)
    open_backend(tiny_bundle, "tensorrt").close()
    assert re.search(r"Building engine.* 2/3", capsys.readouterr().err)


def test_either_of_two_engines_leads_to_both(khan_bundle, rtx, keep, frames, tmp_path):
    trt_skin("build", "--model", khan_bundle.folder, "-o", tmp_path)
    first, second = sorted(tmp_path.glob("*.engine"))
    one, other = (keep(open_backend(khan_bundle, engine=path)) for path in (first, second))
    assert np.array_equal(one.run(frames[:2]).features, other.run(frames[:2]).features)
    assert not cached_engines()
    with pytest.raises(BackendError, match="runs as two engines"):
        open_backend(khan_bundle, engine=first.rename(tmp_path / "mine.engine"))
