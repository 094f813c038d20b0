"""Launches the kernel at every size and type, and compares it with the reference. Needs no torch.

On a GPU, run `python -m tests.kernels.sanitize [SIZE...]` under compute-sanitizer, with
`--report-api-errors no` because cuda-bindings probes for functions that a driver may lack.
The CPU tests run this same module on the emulator.
"""

import sys
from contextlib import contextmanager

import numpy as np
from cuda.bindings import driver as cuda

from tests.kernels.cases import TOLERANCE, make_inputs, relative_error
from trt_skin_kernels import MAX_SIZE
from trt_skin_kernels.driver import call, launch, on_device
from trt_skin_kernels.geometry import C_TYPES, choose_kernel


@contextmanager
def device_buffers(inputs, out):
    """Yields the addresses of copies of `inputs` and `out`, and then copies `out` back."""
    arrays = [*inputs, out]
    with on_device(0):
        addresses = [int(call(cuda.cuMemAlloc, array.nbytes)) for array in arrays]
        for address, array in zip(addresses, arrays, strict=True):
            call(cuda.cuMemcpyHtoD, address, array.ctypes.data, array.nbytes)
    yield addresses[:-1], addresses[-1]
    with on_device(0):
        call(cuda.cuMemcpyDtoH, out.ctypes.data, addresses[-1], out.nbytes)
        for address in addresses:
            call(cuda.cuMemFree, address)


def run_kernel(inputs):
    out = np.full_like(inputs[0], np.nan)
    with device_buffers(inputs, out) as (sources, target):
        launch(sources, target, out.shape, out.dtype.name, device=0, stream=0)
    return out


def shapes_for(size, dtype):
    """One full block followed by a second, at each of its possible fills."""
    per_block = choose_kernel((1, 1, size, size), dtype).maps_per_block
    partly_filled = [(1, maps, size, size) for maps in range(per_block + 1, 2 * per_block)]
    return [*partly_filled, (2, per_block, size, size)]


def main(sizes, dtypes=tuple(C_TYPES)):
    wrong = 0
    for dtype in dtypes:
        for size in sizes:
            cases = [make_inputs(shape, dtype) for shape in shapes_for(size, dtype)]
            error = np.max([relative_error(run_kernel(inputs), inputs) for inputs in cases])
            right = error <= TOLERANCE
            wrong += not right
            print(f"{dtype} {size:2}x{size:<2} error {error:.1e} {'ok' if right else 'WRONG'}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main([int(size) for size in sys.argv[1:]] or range(1, MAX_SIZE + 1)))
