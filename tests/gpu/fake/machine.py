"""Puts the fakes in the place of the real libraries, for one test."""

import sys

import pytest

from tests.gpu.fake import codec
from tests.gpu.fake.driver import FakeDriver
from trt_skin.backends.cuda import device, library, presence
from trt_skin_kernels import plugin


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
        self._patch.setattr(
            plugin, "register", lambda: setattr(self.trt, "plugin_registered", True)
        )
        library.load_library.cache_clear()
        return self.trt

    def add_codec(self):
        fake = codec.module(pytest.importorskip("nvidia.nvimgcodec"), self.driver)
        self._patch.setattr(sys.modules["nvidia"], "nvimgcodec", fake)
        self._patch.setitem(sys.modules, "nvidia.nvimgcodec", fake)

    def add_torch(self):
        from tests.gpu.fake import pytorch

        pytorch.install(self._patch, self.driver)
