"""Runs every part of the GPU check, and writes report.md. Needs only the standard library."""

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from trt_skin_benchmarks.gpu.checkout import JPEG_DECODER, ROOT, bare_environment
from trt_skin_benchmarks.gpu.parts import Outcome, Part, run_part
from trt_skin_benchmarks.gpu.report import render

# Seconds for each part. Those that check run side by side, and then those that time run alone.
CHECKS = dict.fromkeys(["doctor", "tests", "memcheck", "racecheck", "agreement"], 150)
TIMINGS = {"model": 45, "layers": 35, "farm": 110, "files": 120}
LIMIT = max(CHECKS.values()) + sum(TIMINGS.values())

_SANITIZED_SIZES = ["7", "8", "14", "16", "32", "40", "64"]  # each compiled variant, full or not
_PROBE = "from trt_skin.backends.cuda.presence import gpu_count; print(gpu_count())"


def plan(options: argparse.Namespace, scratch: Path, has_gpu: bool) -> list[Part]:
    python, seconds = [sys.executable, "-m"], CHECKS | TIMINGS
    model = ["--model", str(options.model.resolve())] if options.model else []
    images = ["--images", str(options.images.resolve())] if options.images else []
    rehearse = ["--rehearse"] if options.rehearse else []

    def writing(name: str, module: str, *arguments: str) -> Part:
        result = scratch / f"{name}.json"
        command = [*python, f"trt_skin_benchmarks.{module}", str(result), *arguments, *rehearse]
        return Part(name, command, seconds[name], result)

    def sanitizing(tool: str) -> Part:
        search = [
            shutil.which("compute-sanitizer"),
            shutil.which("/usr/local/cuda/bin/compute-sanitizer"),
        ]
        program = next(filter(None, search), "")
        flags = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        command = [program, *flags, *python, "tests.kernels.sanitize", *_SANITIZED_SIZES]
        skip = None if program else "compute-sanitizer is not installed"
        return Part(tool, command, seconds[tool], skip="it needs a GPU" if rehearse else skip)

    # Only these are collected, since other tests may need packages that are not here.
    marked = sorted(
        {
            str(path if path.name != "conftest.py" else path.parent)
            for path in (ROOT / "tests").glob("*/**/*.py")
            if "mark.gpu" in path.read_text("utf-8")
        }
    )
    marked = [each for each in marked if str(Path(each).parent) not in marked]
    junit = scratch / "tests.xml"
    pytest = ["pytest", "-m", "gpu", "-v", "--tb=short", "--continue-on-collection-errors"]
    pytest += ["-p", "no:cacheprovider", f"--junit-xml={junit}", *marked]
    parts = [
        Part("doctor", [*python, "trt_skin", "doctor", *model], seconds["doctor"]),
        Part("tests", [*python, *pytest], seconds["tests"], junit),
        sanitizing("memcheck"),
        sanitizing("racecheck"),
        *(
            writing(name, f"gpu.{name}", *model, *images)
            for name in ("agreement", "model", "layers")
        ),
        writing("farm", "farm", *(["--shape", "4", "7"] if rehearse else [])),
        writing("files", "gpu.files", *model, *images),
    ]
    for index, part in enumerate(parts):
        if options.only and part.name not in options.only:
            parts[index] = replace(part, skip="it was not asked for")
        elif not (has_gpu or rehearse or part.name == "doctor"):
            parts[index] = replace(part, skip="there is no NVIDIA GPU; REHEARSE=1 runs on the CPU")
    return parts


def check(options: argparse.Namespace, scratch: Path) -> list[Outcome]:
    deadline = time.monotonic() + options.seconds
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

    def run(part: Part, limit: float, **variables: str) -> Outcome:
        outcome = run_part(part, limit, environment | variables, scratch)
        note = part.skip or f"{outcome.seconds:4.0f} s"
        print(f"{part.name:<12}{outcome.status:<12}{note}", flush=True)
        return outcome

    def share(seconds: float, later: list[Part]) -> float:
        """Time that earlier parts did not use goes to the later ones, in proportion."""
        whole = seconds + sum(part.seconds for part in later if not part.skip)
        return (deadline - time.monotonic()) * seconds / whole

    checks = [part for part in parts if part.name in CHECKS]
    timings = [part for part in parts if part.name in TIMINGS]
    limit = share(checks[0].seconds, timings)
    with ThreadPoolExecutor(len(checks)) as pool:
        # Several OpenMP pools that spin on the same cores slow each other a hundredfold.
        outcomes += pool.map(lambda part: run(part, limit, OMP_NUM_THREADS="1"), checks)
    for index, part in enumerate(timings):
        (options.out / "report.md").write_text(render(heading, outcomes), "utf-8")
        outcomes.append(run(part, share(part.seconds, timings[index + 1 :])))
    (options.out / "report.md").write_text(render(heading, outcomes), "utf-8")
    return outcomes


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Example: make gpu-check IMAGES=photos"
    )
    parser.add_argument("out", type=Path, help="the folder for report.md")
    parser.add_argument("--images", type=Path, help="a folder of JPEG files; default: generated")
    parser.add_argument("--model", type=Path, help="a bundle's folder; default: the shipped one")
    parser.add_argument("--only", nargs="+", choices=[*CHECKS, *TIMINGS], help="the parts to run")
    parser.add_argument("--seconds", type=float, default=LIMIT, help=f"in all; default: {LIMIT}")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU what can run there")
    options = parser.parse_args(arguments)
    for folder in (options.images, options.model):
        if folder is not None and not folder.is_dir():
            parser.error(f"{folder} is not a folder: check the path")
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        outcomes = check(options, Path(scratch))
    print(f"The report is {options.out / 'report.md'}")
    ran = [each for each in outcomes if each.status != "skipped"]
    nothing_shown = not options.only and len(ran) == 1
    return int(nothing_shown or any(each.status != "passed" for each in ran))


if __name__ == "__main__":
    sys.exit(main())
