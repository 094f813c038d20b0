"""What the machine has, found without importing any GPU package."""

import ctypes
import sys
from functools import cache
from importlib.util import find_spec

from trt_skin.errors import BackendError

DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
TENSORRT_MODULES = ("tensorrt", "tensorrt_rtx")  # in order of preference


@cache
def gpu_count() -> int:
    """How many GPUs the NVIDIA driver offers this process: 0 without a working driver."""
    try:
        driver = ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def require_gpu(ordinal: int) -> None:
    if not (count := gpu_count()):
        raise BackendError(
            "no NVIDIA GPU with a working driver was found: "
            "run on the CPU, or see `trt-skin doctor`"
        )
    if ordinal >= count:
        present = ", ".join(f"cuda:{index}" for index in range(count))
        raise BackendError(f"there is no cuda:{ordinal}: choose from {present}")


def installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # the parent of a dotted name is missing
        return False
