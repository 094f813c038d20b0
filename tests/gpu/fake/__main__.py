"""`python -m tests.gpu.fake ARGUMENTS` is `trt-skin ARGUMENTS` with two fake GPUs and TensorRT."""

import runpy

import pytest

from tests.gpu.fake.machine import FakeMachine

FakeMachine(pytest.MonkeyPatch()).add_tensorrt()
runpy.run_module("trt_skin", run_name="__main__")
