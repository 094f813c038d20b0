"""Timing trt-skin itself, through the interfaces that users call."""

import logging
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from trt_skin import Model, Result
from trt_skin.cli import run
from trt_skin.cli.process import as_a_command
from trt_skin.decode import read_frame, read_picture
from trt_skin.errors import TrtSkinError
from trt_skin.masks.measures import measure
from trt_skin.masks.png import encode_mask
from trt_skin.masks.runs import Runs
from trt_skin.outputs.options import OutputOptions
from trt_skin.sources import Listing
from trt_skin_benchmarks.trials import milliseconds_each, seconds

BATCHES = (1, 2, 4, 8, 16, 32)
COMMAND = (sys.executable, "-m", "trt_skin")


def infer(
    model: Model,
    folder: Path,
    output: Path,
    settings: OutputOptions | None = None,
    workers: int | None = None,
) -> None:
    """What `trt-skin infer FOLDER -o OUTPUT` does once its model is loaded."""
    with as_a_command():
        logging.getLogger("trt_skin").setLevel(logging.WARNING)
        call = run.Call(Listing(folder), settings or OutputOptions(), workers=workers)
        if failed := run.fill_folder(call, output, run.with_model(model)):
            raise TrtSkinError(f"{failed} files could not be read: time others")


def stream(model: Model, folder: Path, _output: Path) -> None:
    for _ in model.stream(folder):
        pass


def latency(model: Model, files: Sequence[Path], span: float) -> dict[str, dict[str, float]]:
    """Milliseconds for one image at a time."""
    frames = [[read_frame(file, model.bundle.metadata.frame_size).frame] for file in files]
    ways: dict[str, tuple[Callable[[Any], object], Sequence[Any]]] = {
        "model only": (model.backend.run_alone, frames),
        "predict(path)": (model.predict, files),
        "predict(path).mask": (lambda file: model.predict(file).mask, files),
        "predict(bytes)": (model.predict, [file.read_bytes() for file in files]),
        "predict(array)": (model.predict, [read_picture(file).pixels for file in files[:4]]),
    }
    return {name: _percentiles(milliseconds_each(*way, span)) for name, way in ways.items()}


def _percentiles(times: Sequence[float]) -> dict[str, float]:
    return {f"p{q}": float(np.percentile(times, q)) for q in (50, 90, 99)} | {"calls": len(times)}


def stages(model: Model, files: Sequence[Path], span: float) -> dict[str, float]:
    """Mean milliseconds an image in each stage, run one after another as a stream's worker does."""
    size = model.bundle.metadata.frame_size
    frames = [[read_frame(file, size).frame] for file in files]
    results = [model.predict(file) for file in files]

    def logits(result: Result) -> Any:
        return result.raw and result.raw.mask_logits

    steps: dict[str, tuple[Callable[[Any], object], Sequence[Any]]] = {
        "read and decode": (lambda file: read_frame(file, size), files),
        "model": (model.backend.run, frames),
        "enlarge the mask": (lambda r: Runs.from_logits(logits(r), r.width, r.height), results),
        "measure": (lambda r: measure(logits(r), r.runs, None), results),
        "encode the PNG": (lambda r: encode_mask(r.runs), results),
    }
    with as_a_command():
        return {name: statistics.mean(milliseconds_each(*s, span / 3)) for name, s in steps.items()}


def by_batch(model: Model, file: Path, span: float) -> dict[int, float]:
    """The model's own images a second at each batch size, with the whole device busy."""
    backend, rates = model.backend, {}
    frame = read_frame(file, model.bundle.metadata.frame_size).frame
    for batch in sorted({*BATCHES, backend.batch_size}):
        rates[batch] = frames_per_second(
            backend.run, [frame] * batch, backend.concurrency, span / 2
        )
        turn = batch * backend.concurrency / rates[batch]
        if batch >= backend.batch_size and turn > max(span, 1):
            break  # a slow model would spend minutes on batches that it never runs
    return rates


def frames_per_second(
    run: Callable[[Any], object], batch: Sequence[Any], threads: int, span: float
) -> float:
    """With `threads` calls in flight for about `span` seconds, once warm."""
    with ThreadPoolExecutor(threads) as pool:

        def timed(turns: int) -> float:
            return seconds(lambda: list(pool.map(run, [batch] * threads * turns)))

        timed(1)
        turns = max(1, round(span / timed(1)))
        return len(batch) * threads * turns / timed(turns)


def start_up(file: Path, flags: Sequence[str], scratch: Path, rounds: int) -> dict[str, float]:
    """Median seconds from start to exit. The first run, which may fill caches, is left out."""
    calls = {
        "--help": lambda: run_command([*COMMAND, "--help"]),
        "infer": lambda: run_command(infer_command(file, flags, scratch)),
    }
    return {
        name: statistics.median([seconds(call) for _ in range(rounds + 1)][1:])
        for name, call in calls.items()
    }


def infer_command(source: Path, flags: Sequence[str], scratch: Path) -> list[str]:
    return [*COMMAND, "infer", str(source), "-o", tempfile.mkdtemp(dir=scratch), *flags]


class Finished(NamedTuple):
    printed: str
    peak_megabytes: float  # 0 unless it was watched


def run_command(command: Sequence[str], watch_memory: bool = False) -> Finished:
    with tempfile.TemporaryFile() as printed, tempfile.TemporaryFile() as errors:
        with psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=printed, stderr=errors) as job:
            peak = 0
            while watch_memory and job.poll() is None:
                peak = max(peak, _memory(job))
                time.sleep(0.05)
            failed = job.wait()
        for file in (printed, errors):
            file.seek(0)
        if failed:
            cause = errors.read().decode(errors="replace").strip()
            raise TrtSkinError(f"trt-skin failed while it was being timed: {cause}")
        return Finished(printed.read().decode(errors="replace"), peak / 1e6)


def _memory(process: psutil.Process) -> int:
    """Its resident bytes, and those that each descendant shares with no other process."""
    total = 0
    with suppress(psutil.Error):  # one of them has just ended
        total = process.memory_info().rss
        total += sum(child.memory_full_info().uss for child in process.children(recursive=True))
    return total
