"""The hardware and the versions that a report was measured on."""

import platform
import re
import shutil
import subprocess
from importlib.metadata import distributions
from pathlib import Path

from trt_skin.system import core_count

_PACKAGES = re.compile(
    r"trt.skin|numpy|pillow|simplejpeg|opencv.*|onnxruntime.*|openvino|torch|tensorrt(.rtx)?"
    r"|cuda.bindings",
    re.IGNORECASE,
)


def describe() -> dict[str, object]:
    versions = {d.name: d.version for d in distributions() if _PACKAGES.fullmatch(d.name or "")}
    return {
        "cpu": _cpu(),
        "cores": core_count(),
        "gpus": _gpus(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {"python": platform.python_version(), **dict(sorted(versions.items()))},
    }


def _cpu() -> str:
    listing = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    return name[1] if name else platform.processor() or platform.machine()


def _gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, check=False)
    return [] if done.returncode else done.stdout.splitlines()
