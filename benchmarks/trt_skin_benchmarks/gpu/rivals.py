"""What a user would write without trt-skin, over the same networks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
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

    engine, path = cached_engine(job.bundle, "fp16", Gpu.at(0)), job.scratch / "plain.engine"
    if engine.info.plugin:
        engine = build_engine(job.bundle, "fp16", Target.of(Gpu.at(0)), path, farm="layers")
        engine.write()
    with closing(open_backend(job.bundle, engine=engine.path)) as backend:
        yield backend.run_alone


def opencv_loop(job: Job, run: Run, paths: Sequence[Path], out: Path, masks: bool) -> None:
    """Read, resize, run and write, one file after another."""
    size, classes = job.bundle.metadata.frame_size, job.bundle.metadata.classes
    out.mkdir()
    with (out / "results.csv").open("w") as table:
        for path in paths:
            image: Any = cv2.imread(str(path))
            frame: Any = cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA)
            outputs = run([frame[..., ::-1]])
            scores = outputs.probabilities[0]
            print(path, classes[scores.argmax()], *scores, sep=",", file=table)
            if masks:
                mask = cv2.resize(outputs.mask_logits[0], image.shape[1::-1]) > 0
                cv2.imwrite(str(out / f"{path.stem}.png"), mask.astype(np.uint8) * 255)
