"""Launches the shipped PTX through the CUDA driver, on a device's primary context."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cuda

from trt_skin_kernels.geometry import Kernel, choose_kernel

MAX_MAPS = 2**31 - 1
ARGUMENT_TYPES = (*[ctypes.c_void_p] * 4, ctypes.c_int32, ctypes.c_int32, ctypes.c_void_p)


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls into cuda-bindings, which returns a status first, and raises unless it is success."""
    status, *results = function(*arguments)
    if status != 0:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


@functools.cache
def _primary_context(device: int) -> Any:
    call(cuda.cuInit, 0)
    return call(cuda.cuDevicePrimaryCtxRetain, call(cuda.cuDeviceGet, device))


@contextmanager
def on_device(device: int) -> Iterator[None]:
    """Makes the device's primary context, the one PyTorch uses, current in this thread."""
    call(cuda.cuCtxPushCurrent, _primary_context(device))
    try:
        yield
    finally:
        call(cuda.cuCtxPopCurrent)


@functools.cache
def _function(kernel: Kernel, device: int) -> Any:
    with on_device(device):
        module = call(cuda.cuModuleLoadData, kernel.ptx_path.read_bytes() + b"\0")
        return call(cuda.cuModuleGetFunction, module, kernel.name.encode())


def launch(
    inputs: Sequence[int], out: int, shape: Sequence[int], dtype: str, device: int, stream: int
) -> None:
    """Queues the kernel on `stream`. `inputs` are the addresses of contiguous q, k, v and a."""
    kernel = choose_kernel(shape, dtype)
    maps = shape[0] * shape[1]
    if maps > MAX_MAPS:
        raise ValueError(f"the FARM kernel takes at most {MAX_MAPS} maps at once, not {maps}")
    if maps == 0:
        return
    function = _function(kernel, device)
    grid, block, dynamic_shared_bytes = (kernel.blocks(maps), 1, 1), (kernel.threads, 1, 1), 0
    arguments = ((*inputs, maps, shape[3], out), ARGUMENT_TYPES)
    with on_device(device):
        call(
            cuda.cuLaunchKernel,
            function,
            *grid,
            *block,
            dynamic_shared_bytes,
            cuda.CUstream(stream),
            arguments,
            0,
        )
