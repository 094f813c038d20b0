"""Start-up time and peak memory, each measured on the command in a process of its own."""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from trt_skin.errors import TrtSkinError
from trt_skin_benchmarks.timing import seconds

COMMAND = (sys.executable, "-m", "trt_skin")
# A child's peak counts the memory of the parent that it was forked from, so a small one forks it.
_PEAK = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(peak * (1 if sys.platform == "darwin" else 1024))
sys.exit(status)
"""


def start_up(file: Path, flags: Sequence[str], rounds: int) -> dict[str, float]:
    """Median seconds from start to exit. The first run, which may fill caches, is left out."""
    calls = {"--help": lambda: _run(*COMMAND, "--help"), "infer": lambda: _infer(file, flags)}
    return {
        name: statistics.median([seconds(call) for _ in range(rounds + 1)][1:])
        for name, call in calls.items()
    }


def peak_megabytes(folder: Path, flags: Sequence[str]) -> float | None:
    """The largest resident size of `infer` on `folder`. Windows does not report it this way."""
    if sys.platform == "win32":
        return None
    return int(_infer(folder, flags, sys.executable, "-c", _PEAK)) / 1e6


def _infer(source: Path, flags: Sequence[str], *wrapper: str) -> str:
    with tempfile.TemporaryDirectory(dir=source.parent) as output:
        return _run(*wrapper, *COMMAND, "infer", str(source), "-o", output, *flags)


def _run(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise TrtSkinError(f"trt-skin failed while it was being timed: {done.stderr.strip()}")
    return done.stdout
