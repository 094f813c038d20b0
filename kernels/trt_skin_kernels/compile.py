"""Compiles the CUDA source to the PTX that ships: `python -m trt_skin_kernels.compile`."""

import hashlib
import re
from pathlib import Path

from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory

from trt_skin_kernels.driver import call
from trt_skin_kernels.geometry import KERNELS, LEAST_CAPABILITY, Kernel

SOURCE = Path(__file__).parent / "cuda" / "farm_attention.cu"

# A driver refuses PTX that declares a newer version than its own, whatever the PTX uses. This one
# is CUDA 12.0's, and ptxas rejects any instruction that came later.
PTX_VERSION = "8.0"


def stamp(kernel: Kernel) -> str:
    """The first line of the kernel's PTX, which names the source that it came from."""
    texts = [path.read_text("utf-8") for path in sorted(SOURCE.parent.iterdir())]
    digest = hashlib.sha256("".join([*texts, kernel.definition]).encode()).hexdigest()
    return f"// Written by trt_skin_kernels.compile from source {digest[:16]}\n"


def compile_ptx(kernel: Kernel) -> str:
    """Runs NVRTC, which needs no GPU."""
    source = SOURCE.read_text("utf-8") + kernel.definition
    options = [
        "--gpu-architecture=compute_{}{}".format(*LEAST_CAPABILITY),
        "--std=c++17",
        f"--include-path={SOURCE.parent}",
        f"--include-path={find_nvidia_header_directory('cudart')}",
    ]
    program = call(nvrtc.nvrtcCreateProgram, source.encode(), SOURCE.name.encode(), 0, [], [])
    try:
        call(nvrtc.nvrtcCompileProgram, program, len(options), [o.encode() for o in options])
        ptx = bytearray(call(nvrtc.nvrtcGetPTXSize, program))
        call(nvrtc.nvrtcGetPTX, program, ptx)
    except RuntimeError as error:
        log = bytearray(call(nvrtc.nvrtcGetProgramLogSize, program))
        call(nvrtc.nvrtcGetProgramLog, program, log)
        error.add_note(log.decode().rstrip("\0"))
        raise
    finally:
        call(nvrtc.nvrtcDestroyProgram, program)
    text = ptx.decode().rstrip("\0\n") + "\n"
    return stamp(kernel) + re.sub(r"(?m)^\.version .*$", f".version {PTX_VERSION}", text)


def main() -> None:
    for kernel in KERNELS:
        kernel.ptx_path.write_text(compile_ptx(kernel), "utf-8")
        print(kernel.ptx_path)


if __name__ == "__main__":
    main()
