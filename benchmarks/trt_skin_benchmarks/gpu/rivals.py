"""What a user would write without trt-skin, over the same networks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any
from unittest import mock

import numpy as np

from trt_skin.backends.base import Frame, Outputs
from trt_skin.backends.select import open_backend
from trt_skin_benchmarks.gpu.job import Job

Run = Callable[[Sequence[Frame]], Outputs]


def torch_model(job: Job) -> Any:
    import torch

    from trt_skin_training.networks.pipeline import load_pipeline

    pipeline: Any = load_pipeline(job.bundle)
    pipeline.set_precision(job.amount(torch.float16, torch.float32))
    return pipeline.to(torch.device(job.device), memory_format=torch.channels_last)


@contextmanager
def plain_torch(job: Job, compiled: bool) -> Iterator[Run]:
    """Eager, or compiled with CUDA graphs; with FARM as standard layers either way."""
    import torch

    model = torch_model(job)
    if compiled:
        # A rehearsal traces the model, but generates no code.
        how = job.amount({"mode": "reduce-overhead"}, {"backend": "eager"})
        model = torch.compile(model, dynamic=False, **how)

    def run(frames: Sequence[Frame]) -> Outputs:
        with torch.no_grad():
            tensors = model(torch.from_numpy(np.stack(frames)).to(job.device))
            return Outputs(*(tensor.cpu().numpy() for tensor in tensors))

    with mock.patch("trt_skin_kernels.torch_op.uses_kernel", lambda *_: False):
        yield run


@contextmanager
def plain_engine(job: Job) -> Iterator[Run]:
    """An engine with no plugin, replayed from a CUDA graph."""
    from trt_skin.backends.cuda.device import Gpu
    from trt_skin_export.engine.build import Target, build_engine, cached_engine

    (graph,), path = job.bundle.graphs(), job.scratch / "plain.engine"
    engine = cached_engine(graph, "fp16", Gpu.at(0))
    if engine.info.plugin:
        engine = build_engine(graph, "fp16", Target.of(Gpu.at(0)), path, farm="layers")
    with closing(open_backend(job.bundle, engine=engine.path)) as backend:
        yield backend.run_alone
