"""The whole model against eager PyTorch with no graphs, from host frames to host outputs."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from trt_skin_benchmarks.gpu.job import Job, part
from trt_skin_benchmarks.gpu.rivals import Run, plain_torch

LATENCY_TARGET, THROUGHPUT_TARGET = 8, 2


def latency_ms(job: Job, run: Run) -> float:
    """The median, at batch 1."""
    frames, times = job.frames(1), []
    for _ in range(job.amount(120, 3)):
        start = time.perf_counter()
        run(frames)
        times.append(time.perf_counter() - start)
    return 1000 * float(np.median(times[len(times) // 6 :]))


def images_per_second(job: Job, run: Run, batch: int, threads: int = 1) -> float:
    frames, calls = job.frames(batch), threads * job.amount(20, 1)
    with ThreadPoolExecutor(threads) as pool:
        for count in (2 * threads, calls):  # the first round warms up
            start = time.perf_counter()
            done = sum(len(outputs.box) for outputs in pool.map(run, [frames] * count))
    return done / (time.perf_counter() - start)


@part
def main(job: Job) -> None:
    """Write the model's latency and throughput, and eager PyTorch's, to OUT."""
    with plain_torch(job, compiled=False) as run:
        latency = latency_ms(job, run)
        rates = {
            size: images_per_second(job, run, size) for size in job.amount((32, 128, 256), (2,))
        }
    best = max(rates, key=rates.__getitem__)
    job.add(what="eager PyTorch", latency_ms=latency, images_per_second=rates[best], batch=best)
    for choice in job.choices:
        with job.attempt(choice.name), job.load(choice.name) as model:
            backend = model.backend
            ours = latency_ms(job, backend.run_alone)
            rate = images_per_second(job, backend.run, backend.batch_size, backend.concurrency)
            ratios = {"latency": latency / ours, "throughput": rate / rates[best]}
            met = {
                "latency": ratios["latency"] >= LATENCY_TARGET,
                "throughput": ratios["throughput"] >= THROUGHPUT_TARGET,
            }
            job.add(
                what=str(backend),
                latency_ms=ours,
                images_per_second=rate,
                batch=backend.batch_size,
                times_eager=ratios,
                target_met=job.amount(met, {}),
            )


if __name__ == "__main__":
    main()
