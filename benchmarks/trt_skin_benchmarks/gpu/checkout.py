"""Runs a checkout as if it were installed, with no build tool. Needs only the standard library."""

import os
import tomllib
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
JPEG_DECODER = "simplejpeg" if find_spec("simplejpeg") else "Pillow, as simplejpeg is missing"
# The runtime gives to Pillow any file that simplejpeg declines.
_DECLINING = "def decode_jpeg(*_, **__):\n    raise ValueError('simplejpeg is not installed')\n"


def bare_environment(scratch: Path) -> dict[str, str]:
    """Variables under which Python finds the packages, and their entry points in `scratch`."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    project = settings["project"]
    stub = scratch / f"trt_skin-{project['version']}.dist-info"
    stub.mkdir(parents=True, exist_ok=True)
    (stub / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n"
    )
    (stub / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in points.items())
            for group, points in project["entry-points"].items()
        )
    )
    if JPEG_DECODER != "simplejpeg":
        (scratch / "simplejpeg.py").write_text(_DECLINING)
    packages = settings["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    folders = [scratch, *((ROOT / package).parent for package in packages), ROOT]
    path = os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])
    return os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
