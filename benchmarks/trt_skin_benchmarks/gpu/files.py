"""JPEG files to results on disk: `infer`, against a plain engine in an OpenCV loop."""

import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

from trt_skin.model import Model
from trt_skin.outputs.options import OutputOptions
from trt_skin_benchmarks import ours
from trt_skin_benchmarks.gpu.job import Job, part
from trt_skin_benchmarks.gpu.rivals import opencv_loop, plain_engine, plain_torch

TARGET = 2

Worker = Callable[[list[Path], Path, bool], None]  # files, a new output folder, whether to mask
_numbers = count()


def files_per_second(job: Job, work: Worker, masks: bool) -> float:
    """Over enough links to the images to last a few seconds. Loading the model does not count."""

    def timed(total: int) -> float:
        folder = job.scratch / f"trial{next(_numbers)}"
        folder.mkdir()
        paths = [folder / f"{index:06}.jpg" for index in range(total)]
        for index, path in enumerate(paths):
            path.symlink_to(job.images[index % len(job.images)].resolve())
        start = time.perf_counter()
        work(paths, folder.with_suffix(".out"), masks)
        return total / (time.perf_counter() - start)

    timed(job.amount(4, 1))  # warms up, and compiles
    rate = timed(job.amount(32, 2))
    return timed(max(len(job.images), min(int(rate * job.amount(3, 0)), 8000)))


def infer(model: Model, paths: list[Path], out: Path, masks: bool) -> None:
    ours.infer(model, paths[0].parent, out, OutputOptions(masks=masks))


@part
def main(job: Job) -> None:
    """Write how many files a second `infer` and its rival get through to OUT."""
    backend = job.choices[0].name
    our_rows = []
    for decode in job.decoders():
        with job.attempt(backend), job.load(backend, device_decode=decode) as model:
            what = f"infer, {model.backend}{', decoding on the GPU' * decode}"
            for masks in (True, False):
                rate = files_per_second(job, partial(infer, model), masks)
                job.add(what=what, masks=masks, files_per_second=rate)
                our_rows.append(job.rows[-1])

    if backend == "tensorrt":
        what, rival = "a plain engine", plain_engine(job)
    else:
        what, rival = "torch.compile", plain_torch(job, compiled=True)
        job.skip("a plain engine as the rival: TensorRT does not run here")
    with job.attempt(what), rival as network:
        for masks in (True, False):
            rate = files_per_second(job, partial(opencv_loop, job, network), masks)
            for row in (row for row in our_rows if row["masks"] == masks):
                row["times_rival"] = row["files_per_second"] / rate
                row |= job.amount({"target_met": row["times_rival"] >= TARGET}, {})
            job.add(what=f"{what} in an OpenCV loop", masks=masks, files_per_second=rate)


if __name__ == "__main__":
    main()
