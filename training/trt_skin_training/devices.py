"""Where PyTorch runs, and in which precision it trains there."""

import ctypes
import platform

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trt_skin.errors import BackendError


def choose_device(name: str | None) -> torch.device:
    """The device called `name`, or the first GPU if there is one."""
    if name is None:
        name = "cuda:0" if torch.cuda.is_available() else "cpu"
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if (name := "cuda:0" if name == "cuda" else name) not in present:
        raise BackendError(f"PyTorch has no device '{name}': choose from {', '.join(present)}")
    return torch.device(name)


def mixed_precision(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that `device` has arithmetic for, if any."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else None


def autocast(device: torch.device) -> torch.autocast:
    dtype = mixed_precision(device)
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's activations to the system, to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX in malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def as_batch(images: NDArray[np.uint8] | list[NDArray[np.uint8]]) -> Tensor:
    """Images, [B, H, W, 3] → [B, 3, H, W], still uint8 and channels-last in memory."""
    return torch.from_numpy(np.array(images)).permute(0, 3, 1, 2)


def in_parts(count: int, device: torch.device) -> list[NDArray[np.int64]]:
    """The rows from 0 to `count`, in batches of the size that suits `device` for inference."""
    size = 16 if device.type == "cpu" else 128
    return [np.arange(start, min(start + size, count)) for start in range(0, count, size)]
