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
    return stamp(kernel) + portable_ptx(SOURCE, kernel.definition)


def portable_ptx(path: Path, addition: str = "") -> str:
    """PTX that any driver from CUDA 12.0 on loads, for any GPU from Turing on."""
    ptx = run_nvrtc(path, "compute_{}{}".format(*LEAST_CAPABILITY), addition)
    text = ptx.decode().rstrip("\0\n") + "\n"
    return re.sub(r"(?m)^\.version .*$", f".version {PTX_VERSION}", text)


def run_nvrtc(path: Path, architecture: str, addition: str = "") -> bytes:
    """PTX for a `compute_NN`, and machine code for an `sm_NN`. It needs no GPU."""
    source = path.read_text("utf-8") + addition
    options = [
        f"--gpu-architecture={architecture}",
        "--std=c++17",
        f"--include-path={path.parent}",
        f"--include-path={find_nvidia_header_directory('cudart')}",
    ]
    kind = "CUBIN" if architecture.startswith("sm_") else "PTX"
    program = call(nvrtc.nvrtcCreateProgram, source.encode(), path.name.encode(), 0, [], [])
    try:
        call(nvrtc.nvrtcCompileProgram, program, len(options), [o.encode() for o in options])
        code = bytearray(call(getattr(nvrtc, f"nvrtcGet{kind}Size"), program))
        call(getattr(nvrtc, f"nvrtcGet{kind}"), program, code)
    except RuntimeError as error:
        log = bytearray(call(nvrtc.nvrtcGetProgramLogSize, program))
        call(nvrtc.nvrtcGetProgramLog, program, log)
        error.add_note(log.decode().rstrip("\0"))
        raise
    finally:
        call(nvrtc.nvrtcDestroyProgram, program)
    return bytes(code)


def main() -> None:
    for kernel in KERNELS:
        kernel.ptx_path.write_text(compile_ptx(kernel), "utf-8")
        print(kernel.ptx_path)


if __name__ == "__main__":
    main()
