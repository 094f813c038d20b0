"""Compiles the runtime's resizing kernel to the PTX that ships: `python -m tests.gpu.ptx`."""

import hashlib
import re

from cuda.bindings import nvrtc

from trt_skin.backends.cuda.device_frames import PTX
from trt_skin_kernels.compile import PTX_VERSION
from trt_skin_kernels.driver import call

SOURCE = PTX.with_suffix(".cu")


def stamp():
    return (
        f"// Written by tests.gpu.ptx from {hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:16]}\n"
    )


def compile_for(architecture):
    """PTX for a `compute_NN`, and machine code for an `sm_NN`."""
    program = call(nvrtc.nvrtcCreateProgram, SOURCE.read_bytes(), b"shrink.cu", 0, [], [])
    call(nvrtc.nvrtcCompileProgram, program, 1, [f"--gpu-architecture={architecture}".encode()])
    kind = "CUBIN" if architecture.startswith("sm_") else "PTX"
    code = bytearray(call(getattr(nvrtc, f"nvrtcGet{kind}Size"), program))
    call(getattr(nvrtc, f"nvrtcGet{kind}"), program, code)
    call(nvrtc.nvrtcDestroyProgram, program)
    return bytes(code)


if __name__ == "__main__":
    text = compile_for("compute_75").decode().rstrip("\0\n") + "\n"
    PTX.write_text(stamp() + re.sub(r"(?m)^\.version .*$", f".version {PTX_VERSION}", text))
