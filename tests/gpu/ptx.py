"""Compiles the runtime's resizing kernel to the PTX that ships: `python -m tests.gpu.ptx`."""

import hashlib

from trt_skin.backends.cuda.device_frames import PTX
from trt_skin_kernels.compile import portable_ptx

SOURCE = PTX.with_suffix(".cu")


def stamp():
    digest = hashlib.sha256(SOURCE.read_text("utf-8").encode()).hexdigest()
    return f"// Written by tests.gpu.ptx from {digest[:16]}\n"


if __name__ == "__main__":
    PTX.write_text(stamp() + portable_ptx(SOURCE), "utf-8")
