"""Outline and classify skin lesions in dermoscopy images.

with trt_skin.load() as model:
    print(model.predict("lesion.jpg").label)
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from trt_skin.errors import ImageError, TrtSkinError

if TYPE_CHECKING:
    from trt_skin.masks.measures import Measures
    from trt_skin.model import Model, load
    from trt_skin.result import Result

__all__ = ["ImageError", "Measures", "Model", "Result", "TrtSkinError", "load"]

# ONNX Runtime reports its use to Microsoft unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported at first use, so that `trt-skin --help` does not wait for NumPy.
_HOMES = {"Measures": "masks.measures", "Model": "model", "Result": "result", "load": "model"}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("trt-skin")
    if name not in _HOMES:
        raise AttributeError(f"module 'trt_skin' has no attribute {name!r}")
    return getattr(import_module(f"trt_skin.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
