"""Runs every part of the GPU check, and writes report.md."""

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from trt_skin_benchmarks.gpu.parts import (
    JPEG_DECODER,
    ROOT,
    Outcome,
    Part,
    bare_environment,
    render,
    run_part,
)

# Seconds for each part, in the order that they run. What users most want to know comes first.
# The checks run side by side, and the others alone, since they are timed.
FIRST = {"files": 100, "agreement": 40, "model": 45}
CHECKS = dict.fromkeys(["doctor", "tests", "memcheck", "racecheck"], 135)
LAST = {"layers": 35, "farm": 105}
LIMIT = sum(FIRST.values()) + max(CHECKS.values()) + sum(LAST.values())
# TensorRT 11 tunes an engine for minutes, and only once. That is not taken from the others' time.
SECONDS = {"engine": 1200} | FIRST | CHECKS | LAST

# What every part imports, each with the package that brings it, and what some parts need besides.
_NEEDED = {
    name: name
    for name in (
        "click",
        "filelock",
        "msgspec",
        "numpy",
        "onnxruntime",
        "platformdirs",
        "psutil",
        "tqdm",
        "xxhash",
    )
}
_NEEDED |= {"cv2": "opencv-python-headless", "PIL": "pillow"}
_ALSO_NEEDED = {
    "tests": ["pytest", "torch", "timm", "onnxscript"],  # they train and export a tiny model
    "memcheck": ["torch"],
    "racecheck": ["torch"],
    "farm": ["torch"],
}
_SANITIZED_SIZES = ["7", "8", "14", "16", "32", "40", "64"]  # each compiled variant, full or not
_PROBE = "from trt_skin.backends.cuda.presence import gpu_count; print(gpu_count())"


def plan(options: argparse.Namespace, scratch: Path, has_gpu: bool) -> dict[str, Part]:
    python = [sys.executable, "-m"]
    model = ["--model", str(options.model.resolve())] if options.model else []
    images = ["--images", str(options.images.resolve())] if options.images else []
    rehearse = ["--rehearse"] if options.rehearse else []
    sanitizer = shutil.which("compute-sanitizer")
    sanitizer = sanitizer or shutil.which("/usr/local/cuda/bin/compute-sanitizer")

    def why_not(name: str) -> str | None:
        if options.only and name not in options.only:
            return "it was not asked for"
        if not (has_gpu or rehearse or name == "doctor"):
            return "there is no NVIDIA GPU; REHEARSE=1 or --rehearse runs on the CPU"
        if missing := [each for each in _ALSO_NEEDED.get(name, ()) if not find_spec(each)]:
            return f"it needs {', '.join(missing)}"
        if name in ("memcheck", "racecheck") and (rehearse or not sanitizer):
            return "it needs a GPU" if rehearse else "compute-sanitizer is not installed"
        return None

    def part(name: str, command: list[str], result: Path | None = None) -> Part:
        return Part(name, command, SECONDS[name], result, why_not(name))

    def measuring(name: str, program: str, *arguments: str) -> Part:
        result = scratch / f"{name}.json"
        words = f"trt_skin_benchmarks.{program}".split()
        return part(name, [*python, *words, str(result), *arguments, *rehearse], result)

    def sanitizing(tool: str) -> Part:
        flags = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        program = [*python, "tests.kernels.sanitize", *_SANITIZED_SIZES]
        return part(tool, [sanitizer or "", *flags, *program])

    junit = scratch / "tests.xml"
    pytest = ["pytest", "-m", "gpu", "-v", "--tb=short", "--continue-on-collection-errors"]
    pytest += ["-p", "no:cacheprovider", f"--junit-xml={junit}", *_marked_tests()]
    parts = [
        *(measuring(n, f"gpu.speed {n}", *model, *images) for n in ("engine", "files", "model")),
        *(measuring(n, f"gpu.{n}", *model, *images) for n in ("agreement", "layers")),
        measuring("farm", "farm", *(["--shape", "4", "7"] if rehearse else [])),
        part("doctor", [*python, "trt_skin", "doctor", *model]),
        part("tests", [*python, *pytest], junit),
        sanitizing("memcheck"),
        sanitizing("racecheck"),
    ]
    return {each.name: each for each in parts}


def _marked_tests() -> list[str]:
    """Only these are collected, since other tests may need packages that are not here."""
    marked = {
        path.parent if path.name == "conftest.py" else path
        for path in (ROOT / "tests").glob("*/**/*.py")
        if "mark.gpu" in path.read_text("utf-8")
    }
    return sorted(str(path) for path in marked if path.parent not in marked)


def check(options: argparse.Namespace, scratch: Path) -> list[Outcome]:
    environment = bare_environment(scratch)
    probe = subprocess.run([sys.executable, "-c", _PROBE], env=environment, capture_output=True)
    parts = plan(options, scratch, has_gpu=probe.stdout.strip() != b"0")
    heading = {
        "run": "a rehearsal on the CPU: no figure is a GPU's" if options.rehearse else "GPU",
        "date": time.strftime("%Y-%m-%d %H:%M %Z"),
        "Python": platform.python_version(),
        "JPEG decoder": JPEG_DECODER,
        "images": str(options.images or "generated"),
    }
    outcomes: list[Outcome] = []

    def run(step: list[Part], limit: float) -> None:
        # Several OpenMP pools that spin on the same cores slow each other a hundredfold.
        variables = environment | ({"OMP_NUM_THREADS": "1"} if len(step) > 1 else {})
        with ThreadPoolExecutor(len(step)) as pool:
            found = pool.map(lambda part: run_part(part, limit, variables, scratch), step)
            for part, outcome in zip(step, found, strict=True):
                note = part.skip or f"{outcome.seconds:4.0f} s"
                print(f"{part.name:<12}{outcome.status:<12}{note}", flush=True)
                outcomes.append(outcome)
        (options.out / "report.md").write_text(render(heading, outcomes), "utf-8")

    run([parts["engine"]], SECONDS["engine"])
    deadline = time.monotonic() + options.seconds
    names = [*([name] for name in FIRST), list(CHECKS), *([name] for name in LAST)]
    steps = [[parts[name] for name in step] for step in names]
    shares = [max(0 if part.skip else part.seconds for part in step) for step in steps]
    for index, step in enumerate(steps):
        # Time that earlier steps did not use goes to the later ones, in proportion.
        run(step, (deadline - time.monotonic()) * shares[index] / (sum(shares[index:]) or 1))
    return outcomes


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Example: python benchmarks/gpu_check.py --images photos"
    )
    parser.add_argument(
        "out", type=Path, nargs="?", default="out/gpu-check", help="the folder for report.md"
    )
    parser.add_argument("--images", type=Path, help="a folder of JPEG files; default: generated")
    parser.add_argument(
        "--model",
        type=lambda name: None if name == "shipped" else Path(name),
        help="a bundle's folder; default: shipped",
    )
    parser.add_argument("--only", nargs="+", choices=list(SECONDS), help="the parts to run")
    parser.add_argument(
        "--seconds",
        type=float,
        default=LIMIT,
        help=f"in all, once the engine is built; default: {LIMIT}",
    )
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU what can run there")
    options = parser.parse_args(arguments)
    for folder in (options.images, options.model):
        if folder is not None and not folder.is_dir():
            parser.error(f"{folder} is not a folder: check the path")
    if missing := [package for module, package in _NEEDED.items() if not find_spec(module)]:
        parser.exit(2, f"Error: packages are missing: pip install {' '.join(missing)}\n")
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        outcomes = check(options, Path(scratch))
    print(f"The report is {options.out / 'report.md'}")
    ran = [each for each in outcomes if each.status != "skipped"]
    nothing_shown = not options.only and len(ran) == 1
    return int(nothing_shown or any(each.status != "passed" for each in ran))
