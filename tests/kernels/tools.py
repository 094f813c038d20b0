"""The tools that `.ci/kernel-tools` installs, and what a test does without them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TOOLS = Path(sys.prefix) / "share" / "trt-skin-kernel-tools"
ROOT = Path(__file__).parents[2]


def require(found, reason):
    """Skips for want of a tool, unless the tools were installed: then its absence is a failure."""
    if not found:
        (pytest.fail if TOOLS.exists() else pytest.skip)(reason)


def run_python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | environment
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)
