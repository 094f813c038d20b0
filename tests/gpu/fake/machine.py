"""Puts the fakes in the place of the real libraries, for one test."""

import sys

import pytest

from tests.gpu.fake import codec
from tests.gpu.fake.driver import FakeDriver
from trt_skin.backends.cuda import device, library, presence
from trt_skin_export.engine import build
from trt_skin_kernels import plugin

_TRIAL = """
import os, sys, time, pytest
from tests.gpu.fake.machine import FakeMachine, build, library, plugin
from trt_skin.backends.cuda.executor import Executor
Executor.replay_seconds.__defaults__ = (1, 1)
machine = FakeMachine(pytest.MonkeyPatch())
machine.driver.gpus = {gpus!r}
trt = machine.add_tensorrt(library.STANDARD)
{statement}
build.try_fused(*sys.argv[1:])
"""


class FakeMachine:
    """Two GPUs, with no TensorRT until `add_tensorrt`."""

    def __init__(self, monkeypatch):
        self._patch = monkeypatch
        self.driver = FakeDriver()
        self._modules = dict.fromkeys(presence.TENSORRT_MODULES)
        installed = presence.installed
        monkeypatch.setattr(device, "driver", self.driver)
        monkeypatch.setattr(presence, "gpu_count", lambda: len(self.driver.gpus))
        monkeypatch.setattr(
            presence,
            "installed",
            lambda name: bool(self._modules[name]) if name in self._modules else installed(name),
        )
        monkeypatch.setattr(library, "import_module", self._modules.__getitem__)
        library.load_library.cache_clear()

    def add_tensorrt(self, name=library.RTX):
        real = pytest.importorskip(library.RTX)
        from tests.gpu.fake.tensorrt import FakeTensorRt

        self.trt = self._modules[name] = FakeTensorRt(real, self.driver, name == library.RTX)
        if name == library.STANDARD:
            self._patch.setitem(sys.modules, name, self.trt)
            self.in_the_fused_trial("pass")
        self._patch.setattr(
            plugin, "register", lambda: setattr(self.trt, "plugin_registered", True)
        )
        library.load_library.cache_clear()
        return self.trt

    def in_the_fused_trial(self, statement):
        """Run `statement`, which may use `trt`, on the fake machine of the builder's subprocess."""
        script = _TRIAL.format(gpus=self.driver.gpus, statement=statement)
        self._patch.setattr(build, "TRIAL_COMMAND", [sys.executable, "-c", script])

    def add_codec(self):
        fake = codec.module(pytest.importorskip("nvidia.nvimgcodec"), self.driver)
        self._patch.setattr(sys.modules["nvidia"], "nvimgcodec", fake)
        self._patch.setitem(sys.modules, "nvidia.nvimgcodec", fake)

    def add_torch(self):
        from tests.gpu.fake import pytorch

        pytorch.install(self._patch, self.driver)
