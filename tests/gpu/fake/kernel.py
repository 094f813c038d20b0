"""Runs the resizing kernel's own source on the CPU, a thread after another."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

from trt_skin.backends.cuda.device_frames import PTX

_HARNESS = """
#define __global__
#define __device__
static struct {{ int x, y; }} blockIdx, blockDim, threadIdx;
#include "{source}"

template <class... T> void spread(void (*kernel)(T...), void** values) {{
  struct Call {{ Call(void (*kernel)(T...), T... each) {{ kernel(each...); }} }};
  Call{{kernel, *static_cast<T*>(*values++)...}};  // braces evaluate from left to right
}}

extern "C" void launch(int grid_x, int grid_y, int block_x, int block_y, void** values) {{
  blockDim = {{block_x, block_y}};
  for (int y = 0; y < grid_y * block_y; ++y)
    for (int x = 0; x < grid_x * block_x; ++x) {{
      blockIdx = {{x / block_x, y / block_y}};
      threadIdx = {{x % block_x, y % block_y}};
      spread(shrink, values);
    }}
}}
"""


def parameter_sizes(ptx, name):
    """The size in bytes of each parameter of the entry `name`; None if there is no such entry."""
    entry = re.search(rf"\.entry {name}\((.*?)\)", ptx, re.DOTALL)
    return entry and [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry[1])]


@cache
def compiled():
    if not shutil.which("g++"):
        pytest.skip("needs g++ to run the resizing kernel on the CPU")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "shrink.so")
        command = ["g++", "-O2", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
        harness = _HARNESS.format(source=PTX.with_suffix(".cu"))
        subprocess.run(command, input=harness, text=True, check=True)
        return ctypes.PyDLL(library)  # holding the GIL keeps threads off the harness's globals


def run(grid, block, arguments):
    pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    compiled().launch(*grid, *block, pointers)
