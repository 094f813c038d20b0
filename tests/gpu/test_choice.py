"""Which back end opens, and what `doctor` says of it."""

import re
import subprocess
import sys
from unittest.mock import Mock

import pytest

from tests.tiny import trt_skin
from trt_skin.backends import onnxruntime, select
from trt_skin.backends.cuda import library
from trt_skin.backends.select import auto_choices, open_backend
from trt_skin.bundle import Bundle
from trt_skin.cli import doctor
from trt_skin.errors import BackendError


def test_with_no_gpu_the_choice_imports_nothing_heavy():
    script = """
import sys
from trt_skin.backends.cuda import presence
presence.DRIVER_LIBRARY = "libabsent.so"
import trt_skin.backends.select, trt_skin.cli.doctor, trt_skin_export.engine.cli
print({choice.device for choice in trt_skin.backends.select.auto_choices()})
print({"torch", "tensorrt", "tensorrt_rtx", "cuda.bindings", "onnx"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.splitlines() == ["{'cpu'}", "set()"]


def test_the_device_and_the_precision_steer_auto(fake):
    fake.add_tensorrt()
    assert [choice.name for choice in auto_choices()[:2]] == ["tensorrt", "torch"]
    assert {choice.device for choice in auto_choices(["cuda:1"])} == {"cuda"}
    assert [choice.name for choice in auto_choices(["cpu"], "int8")] == ["onnxruntime"]
    assert [choice.name for choice in auto_choices(device_decode=True)] == ["tensorrt", "torch"]
    with pytest.raises(BackendError, match="no installed back end runs fp16 on cpu"):
        auto_choices(["cpu"], "fp16")


def test_auto_says_what_it_passes_over_and_a_name_never_falls_back(tiny_bundle, fake, keep, caplog):
    fake.add_tensorrt()
    fake.add_torch()
    fake.driver.gpus = [("Fake Hopper", 9, 0)]
    assert keep(open_backend(tiny_bundle, precision="fp32")).name == "torch"
    assert "passing over tensorrt" in caplog.text
    with pytest.raises(BackendError, match="not sm90"):
        open_backend(tiny_bundle, "tensorrt")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ModuleNotFoundError(name="safetensors"), "add the 'train' extra"),
        (ImportError("libcudnn.so.9"), "torch does not import (libcudnn.so.9)"),
        (OSError("[WinError 126]"), "torch does not import ([WinError 126])"),
    ],
)
def test_auto_passes_over_a_back_end_that_does_not_import(
    fake, keep, monkeypatch, caplog, error, message
):
    monkeypatch.setattr(select, "load_plugin", Mock(side_effect=error))
    monkeypatch.setattr(select, "auto_choices", lambda *_: [select.CHOICES[1], select.CHOICES[-1]])
    assert keep(open_backend(Bundle.open())).name == "onnxruntime"
    assert message in caplog.text
    with pytest.raises(BackendError, match=re.escape(message)):
        open_backend(Bundle.open(), "torch")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "caffe"}, "choose from auto, tensorrt"),
        ({"precision": "fp8"}, "choose from fp32"),
        ({"devices": ["gpu"]}, "give cpu, or cuda:N"),
        ({"devices": ["cuda:2"]}, "choose from cuda:0, cuda:1"),
        ({"devices": ["cuda", "cuda:0"]}, "each GPU once"),
        ({"devices": ["cpu", "cuda:0"]}, "give cpu alone"),
        ({"name": "tensorrt", "devices": ["cpu"]}, "needs an NVIDIA GPU"),
        ({"name": "tensorrt"}, "add the 'tensorrt' extra"),
        ({"name": "torch", "engine": "a.engine"}, "cannot run an engine"),
        ({"name": "onnxruntime", "device_decode": True}, "cannot decode on a GPU"),
    ],
)
def test_a_wrong_request_names_its_fix(tiny_bundle, fake, arguments, message):
    with pytest.raises(BackendError, match=message):
        open_backend(tiny_bundle, **arguments)
    assert fake.driver.in_use() == 0


@pytest.mark.parametrize("arguments", [{"name": "tensorrt"}, {"devices": ["cuda:0"]}])
def test_a_gpu_asked_for_by_name_must_be_there(tiny_bundle, fake, arguments):
    fake.driver.gpus = []
    with pytest.raises(BackendError, match="no NVIDIA GPU"):
        open_backend(tiny_bundle, **arguments)


@pytest.mark.parametrize(
    ("name", "farm"), [(library.RTX, "standard layers"), (library.STANDARD, "the fused kernel")]
)
def test_doctor_names_the_gpus_and_how_farm_will_run(tiny_bundle, fake, name, farm):
    fake.add_tensorrt(name)
    output = trt_skin("doctor", "--model", tiny_bundle.folder)
    assert output.count("Fake RTX, sm86, 8 GiB, driver for CUDA 13.0") == 2
    assert f"tensorrt on cuda:0, fp16, FARM as {farm}" in output


def test_doctor_gives_the_precision_that_onnx_runtime_takes_on_cuda(tiny_bundle, fake, monkeypatch):
    monkeypatch.setattr(select, "is_installed", lambda choice: choice.name == "onnxruntime")
    monkeypatch.setattr(onnxruntime, "cuda_session", lambda graph, device: None)
    opened = str(open_backend(tiny_bundle))
    assert opened.startswith("onnxruntime on cuda:0, fp32")
    assert opened in trt_skin("doctor", "--model", tiny_bundle.folder)


def test_doctor_with_no_gpu_finds_no_problem(tiny_bundle, fake):
    fake.driver.gpus = []
    output = trt_skin("doctor", "--model", tiny_bundle.folder)
    assert str(open_backend(tiny_bundle)) in output and "No problems found" in output


def test_doctor_reports_each_fault_with_its_fix(fake, monkeypatch, tmp_path):
    fake.add_tensorrt(library.STANDARD).__version__ = "10.9"
    fake.add_torch()
    monkeypatch.setattr(doctor, "_version", {"onnxruntime": "1", "onnxruntime-gpu": "1"}.get)
    output = trt_skin("doctor", "--model", tmp_path, status=1)
    assert "is not a bundle" in output and "TensorRT 10.9 is older than 11" in output
    assert "pip uninstall onnxruntime onnxruntime-gpu, then pip install onnxruntime-gpu" in output
    assert "torch on cuda:0, fp16, FARM as the fused kernel" in output
    assert "Problems found: 3" in output
