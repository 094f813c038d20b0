"""Builds the kernel's source into a stand-in for the CUDA driver, and runs Python on top of it."""

import os
import subprocess
from pathlib import Path

from tests.kernels.tools import require, run_python

HERE = Path(__file__).parent
COMPILER = ["g++", "-std=c++17", "-fPIC", f"-I{HERE}"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


class Emulator:
    def __init__(self, folder):
        from cuda.pathfinder import find_nvidia_header_directory

        require(_compiler_works(folder), "needs g++ 12 or later with AddressSanitizer")
        headers = find_nvidia_header_directory("cudart")
        require(headers, "needs cuda.h: pip install nvidia-cuda-runtime")
        self.folder = folder
        sources = [HERE / "threads.cpp", HERE / "driver.cpp"]
        subprocess.run([*COMPILER, "-O2", f"-I{headers}", "-c", *sources], cwd=folder, check=True)

    def build(self, name, source, kernels):
        """The path of a driver library that holds these instances of `source`."""
        file, library = self.folder / f"{name}.cu", self.folder / f"{name}.so"
        file.write_text(source + "".join(kernel.definition for kernel in kernels), "utf-8")
        inputs = [*self.folder.glob("*.o"), "-x", "c++", file]
        output = ["-shared", "-Wl,-soname,libcuda.so.1", "-o", library]
        subprocess.run([*COMPILER, *SANITIZERS, *output, *inputs], check=True)
        return library


def run_on(library, *arguments):
    """Runs Python with `library` as its CUDA driver."""
    asan = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    return run_python(
        *arguments, LD_PRELOAD=f"{asan}{os.pathsep}{library}", ASAN_OPTIONS="detect_leaks=0"
    )


def _compiler_works(folder):
    command = [*COMPILER, *SANITIZERS, "-x", "c++", "-", "-o", folder / "probe"]
    try:
        subprocess.run(command, input=b"_Float16 x; int main() {}", capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return False
    return True
