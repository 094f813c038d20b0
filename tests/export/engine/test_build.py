"""Real builds, by TensorRT for RTX, which needs no GPU for them."""

import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.tiny import trt_skin
from trt_skin.backends.cuda import library
from trt_skin.backends.cuda.engine_file import EngineFile
from trt_skin.bundle import Bundle

pytest.importorskip("tensorrt_rtx")

from trt_skin_export.engine.build import Target, build_engine

_WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["timm"] = None
from trt_skin.cli.main import main
main()
"""


def test_the_shipped_model_builds_for_three_generations_with_no_torch(tmp_path):
    architectures = ["--arch", "sm120", "--arch", "8.6", "--arch", "sm_89"]
    command = [sys.executable, "-c", _WITHOUT_TORCH, "build", *architectures, "-o", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout == f"{tmp_path / 'model-fp16-sm86-sm89-sm120.engine'}\n"
    assert "FARM as standard layers" in result.stderr
    engine, bundle = EngineFile.read(Path(result.stdout.strip())), Bundle.open()
    assert (engine.info.bundle, engine.info.plugin) == (bundle.digest, False)
    assert len(engine.plan) > bundle.graphs()[0].path.stat().st_size
    assert len(list(tmp_path.iterdir())) == 2


def test_the_shipped_model_can_be_named(tmp_path):
    (tmp_path / "model-fp16-sm86.engine").touch()  # refused once the bundle is open: no build
    output = trt_skin("build", "--model", "shipped", "--arch=sm86", "-o", tmp_path, status=2)
    assert "--overwrite" in output


def test_a_bundle_of_two_graphs_builds_two_engines(khan_bundle, tmp_path):
    trt_skin("build", "--model", khan_bundle.folder, "--arch=sm86", "-o", tmp_path)
    for graph in khan_bundle.graphs():
        assert (
            EngineFile.read(tmp_path / f"{graph.name}-fp16-sm86.engine").info.bundle == graph.digest
        )


@pytest.mark.parametrize(
    ("precision", "architecture"), [("fp16", "sm75"), ("fp32", "sm89"), ("int8", "sm86")]
)
def test_turing_and_the_other_precisions_build(tiny_bundle, tmp_path, precision, architecture):
    options = ["--precision", precision, "--arch", architecture, "-o", tmp_path]
    trt_skin("build", "--model", tiny_bundle.folder, *options)
    info = EngineFile.read(tmp_path / f"model-{precision}-{architecture}.engine").info
    assert (info.precision, info.architectures) == (precision, [architecture])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--arch", "sm90"], "not sm90"),
        (["--arch", "sm70"], "Turing"),
        (["--arch", "banana"], "not 'banana'"),
        (["--arch", "sm75", "--precision", "fp32"], "cannot build fp32 for sm75"),
        (["--arch", "sm86", "--device", "cuda:0"], "give one of them"),
        (["--arch", "sm86", "--farm", "fused"], "needs TensorRT 11"),
    ],
)
def test_a_wrong_call_is_one_line_and_writes_nothing(tiny_bundle, tmp_path, options, message):
    output = trt_skin("build", "--model", tiny_bundle.folder, "-o", tmp_path, *options, status=2)
    assert message in output.splitlines()[-1]
    assert not list(tmp_path.iterdir())


def test_another_models_engine_is_replaced_only_when_asked(tiny_bundle, tmp_path):
    shutil.copytree(tiny_bundle.folder, tmp_path / "other")
    other = Bundle.seal(tmp_path / "other", replace(tiny_bundle.metadata, malignant=["NV"]))
    path, options = tmp_path / "model-fp16-sm86.engine", ("--arch=sm86", "-o", tmp_path)
    for _ in range(2):
        trt_skin("build", "--model", tiny_bundle.folder, *options)
    output = trt_skin("build", "--model", other.folder, *options, status=2)
    assert "is another model's engine: give another folder, or --overwrite" in output
    assert EngineFile.read(path).info.bundle == tiny_bundle.digest
    trt_skin("build", "--model", other.folder, *options, "--overwrite")
    assert EngineFile.read(path).info.bundle == other.digest
    path.with_suffix(".json").unlink()
    assert "--overwrite" in trt_skin("build", "--model", other.folder, *options, status=2)


def test_ctrl_c_inside_the_builders_logger_stops_the_build(tiny_bundle, tmp_path, monkeypatch):
    heard = []

    def interrupt(*message):
        heard.append(message)
        if len(heard) == 100:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(library, "log", SimpleNamespace(debug=interrupt))
    target = Target.rtx(library.load_library(library.RTX), ["sm86"])
    arguments = (*tiny_bundle.graphs(), "fp16", target, tmp_path / "a.engine")
    with pytest.raises(KeyboardInterrupt):
        build_engine(*arguments)
    assert not list(tmp_path.iterdir())
    stopped = len(heard)
    build_engine(*arguments)
    assert stopped < len(heard) - stopped
