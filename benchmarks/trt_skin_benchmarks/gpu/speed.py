"""The parts that time trt-skin on a GPU. In each, its own figure comes before its rival's."""

import time
from functools import partial

import click

from trt_skin.outputs.options import OutputOptions
from trt_skin_benchmarks import ours
from trt_skin_benchmarks.gpu.job import Job, part
from trt_skin_benchmarks.gpu.rivals import plain_engine, plain_torch
from trt_skin_benchmarks.rivals.script import Script
from trt_skin_benchmarks.trials import Contender, Workload, median_ms

FILES_TARGET = 2
MODEL_TARGETS = {"latency": 8, "throughput": 2}


@part
def engine(job: Job) -> None:
    """Load the fastest back end, which builds and checks its engine, and say how long that took."""
    name, start = job.choices[0].name, time.perf_counter()
    with job.attempt(name), job.load(name) as loaded:
        loaded.warm_up()
        job.add(what=str(loaded.backend), seconds_to_first_answer=time.perf_counter() - start)


@part
def files(job: Job) -> None:
    """JPEG files to results on disk: `infer`, against a plain engine in an OpenCV loop."""
    workload = Workload("files", tuple(job.images), job.scratch)

    def add(what: str, masks: bool, contender: Contender, span: int) -> float:
        rate = workload.trial(contender, job.amount(span, 0))()
        job.add(what=what, masks=masks, files_per_second=rate)
        return rate

    backend = job.choices[0].name
    for decode in job.decoders():
        with job.attempt(backend), job.load(backend, device_decode=decode) as loaded:
            what = f"infer, {loaded.backend}{', decoding on the GPU' * decode}"
            for masks in (True, False):
                # Long enough for `infer` to start its workers, which count against it.
                add(
                    what, masks, partial(ours.infer, loaded, settings=OutputOptions(masks=masks)), 8
                )
    our_rows = [row for row in job.rows if "masks" in row]

    if backend == "tensorrt":
        what, rival = "a plain engine", plain_engine(job)
    else:
        what, rival = "torch.compile", plain_torch(job, compiled=True)
        job.skip("a plain engine as the rival: TensorRT does not run here")
        if not job.has_torch(f"{what} as the rival"):
            return
    with job.attempt(what), rival as network:
        for masks in (True, False):
            script = Script(
                lambda frames: network(list(frames)), job.bundle.metadata.frame_size, masks=masks
            )
            rate = add(f"{what} in an OpenCV loop", masks, script, 3)
            for row in (row for row in our_rows if row["masks"] == masks):
                row["times_rival"] = row["files_per_second"] / rate
                row |= job.amount({"target_met": row["times_rival"] >= FILES_TARGET}, {})
            job.save()


@part
def model(job: Job) -> None:
    """The whole model against eager PyTorch with no graphs, from host frames to host outputs."""
    span = job.amount(1, 0)
    for choice in job.choices:
        with job.attempt(choice.name), job.load(choice.name) as loaded:
            backend = loaded.backend
            batch = job.frames(backend.batch_size)
            job.add(
                what=str(backend),
                latency_ms=median_ms(backend.run_alone, [job.frames(1)], span),
                images_per_second=ours.frames_per_second(
                    backend.run, batch, backend.concurrency, span
                ),
                batch=len(batch),
            )
    if not job.has_torch("eager PyTorch as the rival"):
        return
    with plain_torch(job, compiled=False) as run:
        latency = median_ms(run, [job.frames(1)], span)
        sizes = job.amount((32, 128, 256), (2,))
        rate, size = max((ours.frames_per_second(run, job.frames(n), 1, span), n) for n in sizes)
    for row in (row for row in job.rows if "error" not in row):
        ratios = {
            "latency": latency / row["latency_ms"],
            "throughput": row["images_per_second"] / rate,
        }
        met = {name: ratios[name] >= target for name, target in MODEL_TARGETS.items()}
        row |= {"times_eager": ratios, "target_met": job.amount(met, {})}
    job.add(what="eager PyTorch", latency_ms=latency, images_per_second=rate, batch=size)


if __name__ == "__main__":
    click.Group(commands=[engine, files, model])()
