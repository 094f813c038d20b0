"""Timing trt-skin itself, through the interfaces that users call."""

import logging
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import Any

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
from trt_skin_benchmarks.timing import milliseconds_each, percentiles, seconds

BATCHES = (1, 2, 4, 8, 16, 32)


def infer(model: Model, folder: Path, output: Path, settings: OutputOptions | None = None) -> None:
    """What `trt-skin infer FOLDER -o OUTPUT` does once its model is loaded."""
    with as_a_command():
        logging.getLogger("trt_skin").setLevel(logging.WARNING)
        call = run.Call(Listing(folder), settings or OutputOptions(), workers=0)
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
    return {name: percentiles(milliseconds_each(*way, span)) for name, way in ways.items()}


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
    """The model's own images a second at each batch size, with every lane busy."""
    backend = model.backend
    frame = read_frame(file, model.bundle.metadata.frame_size).frame
    rates = {}
    with ThreadPoolExecutor(backend.concurrency) as pool:

        def run_all(batch: int, calls: int) -> None:
            list(pool.map(backend.run, islice(cycle([[frame] * batch]), calls)))

        for batch in sorted({*BATCHES, backend.batch_size}):
            run_all(batch, backend.concurrency)
            calls = backend.concurrency * max(
                1, round(span / 2 / seconds(run_all, batch, backend.concurrency))
            )
            rates[batch] = batch * calls / seconds(run_all, batch, calls)
            if batch >= backend.batch_size and batch * backend.concurrency / rates[batch] > max(
                span, 1
            ):
                break  # a slow model would spend minutes on batches that it never runs
    return rates
