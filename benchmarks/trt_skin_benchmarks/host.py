"""What the host costs: the real stream and its outputs, against a device that costs nothing.

Workers can be multiplied, and the main process cannot. So its CPU time for an image sets the most
that any number of cores could feed to a GPU. No GPU is involved, and no figure here is a GPU's.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import click
import numpy as np

import trt_skin
from trt_skin import Model
from trt_skin.backends.base import Backend, Frame, Outputs, Slots
from trt_skin.cli.options import model_options
from trt_skin.decode import read_frame, read_picture
from trt_skin.outputs import isic
from trt_skin.outputs.options import OutputOptions
from trt_skin.system import core_count
from trt_skin_benchmarks import ours
from trt_skin_benchmarks.trials import Workload, interleave

COUNTS = (2_000, 20_000)  # the slope between them leaves start-up out
_CLIP_STILLS = 12


class FreeDevice(Backend):
    """Takes batches as a GPU does, and at once gives what the model said of some real images."""

    name, device, precision = "a device that costs nothing", "none", "fp32"
    batch_size, concurrency = 32, 2

    def __init__(self, model: Model, files: Sequence[Path]) -> None:
        size = model.bundle.metadata.frame_size
        chosen = islice(cycle(files), self.batch_size)
        self._outputs = model.backend.run([read_frame(file, size).frame for file in chosen])
        self.batches: list[int] = []

    def run(self, frames: Sequence[Frame]) -> Outputs:
        return Outputs(*map(np.copy, self._answer(len(frames))))

    def run_slots(self, slots: Slots, count: int) -> None:
        slots.store(self._answer(count))

    def _answer(self, count: int) -> Outputs:
        self.batches.append(count)
        return Outputs(*(output[:count] for output in self._outputs))


def slopes(workload: Workload, flags: Sequence[str], free: bool) -> dict[str, Any]:
    """What one more file costs `infer` with a worker on each core, each run in a new process."""
    runs, peaks = [], []
    for count in COUNTS:
        with tempfile.TemporaryDirectory(dir=workload.scratch) as output:
            words = [str(workload.folder(count)), output, *flags, *["--free"] * free]
            finished = ours.run_command([sys.executable, "-m", __name__, *words], not free)
        runs.append(json.loads(finished.printed))
        peaks.append(finished.peak_megabytes)
    (few, many), added = runs, COUNTS[1] - COUNTS[0]
    cpu = max(many["cpu_seconds"] - few["cpu_seconds"], 1e-6) / added
    found = {
        "files": COUNTS,
        "workers": core_count(),
        "microseconds": 1e6 * cpu,
        "ceiling": 1 / cpu,
        "images_per_second": added / max(many["seconds"] - few["seconds"], 1e-6),
    }
    return found | ({"mean_batch": many["mean_batch"]} if free else {"peak_megabytes": peaks})


def output_costs(model: Model, workload: Workload, span: float, rounds: int) -> dict[str, float]:
    """The CPU milliseconds that each output adds to an image, over `infer --no-masks`.

    The free device stands in for the model, whose noise would drown the smaller costs.
    """
    names = ["masks", "features", "jsonl", "gallery", "overlays"]
    names += ["isic"] * (set(model.bundle.metadata.classes) == set(isic.CLASSES))
    costs = {}
    with Model(model.bundle, FreeDevice(model, workload.files)) as free:

        def trial(inputs: Workload, *chosen: str) -> Any:
            flags: dict[str, Any] = {"masks": False} | dict.fromkeys(chosen, True)
            settings = OutputOptions(**flags)
            infer = partial(ours.infer, free, settings=settings, workers=0)
            return inputs.trial(infer, span, time.process_time)

        for inputs, outputs in [(workload, names), *_other_kinds(workload)]:
            trials = {"": trial(inputs)} | {name: trial(inputs, name) for name in outputs}
            rates = interleave(trials, rounds)
            for name in outputs:
                pairs = zip(rates[name], rates[""], strict=True)
                label = name if name == "masks" else f"--{name.replace('_', '-')}"
                added = statistics.median(1000 / rate - 1000 / bare for rate, bare in pairs)
                costs[label] = max(0.0, added)  # the least of them are within the noise
    return costs


def _other_kinds(workload: Workload) -> Iterator[tuple[Workload, list[str]]]:
    """The image of the median size as a clip and as DICOM, for the outputs that need those."""
    by_size = sorted(zip(workload.megapixels, workload.files, strict=True))
    pixels, scratch = read_picture(by_size[len(by_size) // 2][1]).pixels, workload.scratch
    clip = _write_clip(scratch / f"{workload.name}.mp4", pixels)
    yield Workload("clip", (clip,), scratch, stills=_CLIP_STILLS), ["video"]
    if find_spec("highdicom"):
        dicom = _write_dicom(scratch / f"{workload.name}.dcm", pixels)
        yield Workload("dicom", (dicom,) * 4, scratch), ["dicom_seg"]


def _write_clip(path: Path, pixels: Frame) -> Path:
    """A slow pan across the picture."""
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25, {"preset": "ultrafast"})
        stream.cctx.height, stream.cctx.width = (side + side % 2 for side in pixels.shape[:2])
        for shift in range(_CLIP_STILLS):
            still = av.VideoFrame.from_ndarray(np.roll(pixels, shift, axis=1), "rgb24")
            container.mux(stream.encode(still))
        container.mux(stream.encode(None))
    return path


def _write_dicom(path: Path, pixels: Frame) -> Path:
    from pydicom import Dataset, uid

    dataset = Dataset()
    dataset.SOPClassUID, dataset.Modality = uid.DermoscopicPhotographyImageStorage, "DMS"
    dataset.StudyInstanceUID, dataset.SeriesInstanceUID = uid.generate_uid(), uid.generate_uid()
    dataset.set_pixel_data(pixels, "RGB", 8)
    dataset.save_as(path, enforce_file_format=True)
    return path


@click.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.argument("output", type=click.Path(path_type=Path))
@click.option("--free", is_flag=True, help="Put the free device in the back end's place.")
@model_options
def main(folder: Path, output: Path, free: bool, **options: Any) -> None:
    """Run `infer` for `slopes`, and print the time that this process took, without its workers."""
    with trt_skin.load(**options) as loaded:
        device = FreeDevice(loaded, sorted(folder.iterdir())) if free else None
        model = Model(loaded.bundle, device) if device else loaded
        model.warm_up()
        start, cpu_start = time.perf_counter(), time.process_time()
        ours.infer(model, folder, output, workers=core_count())
        found = {
            "cpu_seconds": time.process_time() - cpu_start,
            "seconds": time.perf_counter() - start,
            "mean_batch": statistics.fmean(device.batches[1:]) if device else None,
        }
    click.echo(json.dumps(found))


if __name__ == "__main__":
    main()
