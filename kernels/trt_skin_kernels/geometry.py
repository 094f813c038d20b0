"""Which instance of the kernel serves a shape, and how it is launched."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trt_skin_kernels import MAX_SIZE

C_TYPES = {"float16": "__half", "float32": "float"}
LEAST_CAPABILITY = (7, 5)


@dataclass(frozen=True)
class Kernel:
    """One compiled instance, for maps of up to `side`×`side`."""

    dtype: str
    side: int
    threads: int
    maps_per_block: int

    @property
    def name(self) -> str:
        return f"farm_attention_{self.dtype}_{self.side}"

    @property
    def ptx_path(self) -> Path:
        return Path(__file__).parent / "ptx" / f"{self.name}.ptx"

    @property
    def definition(self) -> str:
        """The line of CUDA that makes this instance."""
        constants = f"{self.side}, {self.threads}, {self.maps_per_block}"
        return f"FARM_KERNEL({self.name}, {C_TYPES[self.dtype]}, {constants})\n"

    def blocks(self, maps: Any) -> Any:
        """The length of the grid. `maps` is an int, or one of TensorRT's symbolic integers."""
        return (maps + (self.maps_per_block - 1)) // self.maps_per_block


KERNELS = tuple(
    Kernel(dtype, side, threads, maps_per_block)
    for dtype in C_TYPES
    for side, threads, maps_per_block in (
        (8, 128, 16),
        (16, 128, 4),
        (32, 64, 1),
        (48, 96, 1),
        (MAX_SIZE, 128, 1),
    )
)


def choose_kernel(shape: Sequence[int], dtype: str) -> Kernel:
    """The smallest instance that serves [N, C, H, H] tensors. Only H has to be known."""
    shape = tuple(shape)
    if len(shape) != 4 or shape[2] != shape[3]:
        raise ValueError(f"FARM attention takes [N, C, H, H] tensors, not {list(shape)}")
    if not 1 <= shape[3] <= MAX_SIZE:
        raise ValueError(
            f"the FARM kernel serves maps of a fixed size from 1×1 to {MAX_SIZE}×{MAX_SIZE}, "
            f"not {shape[2]}×{shape[3]}"
        )
    if dtype not in C_TYPES:
        raise ValueError(f"the FARM kernel takes {' or '.join(C_TYPES)}, not {dtype}")
    return next(kernel for kernel in KERNELS if kernel.dtype == dtype and shape[3] <= kernel.side)
