"""Where the model's time goes: by block in PyTorch, and by layer in TensorRT."""

from collections import defaultdict
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from trt_skin.errors import BackendError
from trt_skin_benchmarks.gpu.job import Job, part
from trt_skin_benchmarks.gpu.rivals import torch_model

_SLOWEST_LAYERS = 25
_REPEATS = 10


def torch_blocks(job: Job, batch: int) -> dict[str, float]:
    """Microseconds for each block, replayed alone on its own inputs."""
    import torch

    from trt_skin_benchmarks.farm import time_calls

    model, device = torch_model(job), torch.device(job.device)
    whole = {"SCFCConv", "FSFConv", "FARM", "Aggregation", "Conv", "Conv2d"}
    blocks: dict[str, Any] = {}
    for name, module in model.named_modules():
        kind = type(module).__name__
        is_block = kind in whole or name.endswith(".network") or name.count(".") == 0
        inside = any(name.startswith(f"{label.split()[0]}.") for label in blocks)
        if is_block and name not in ("", "segmenter") and not inside:
            blocks[f"{name} ({kind})"] = module
    inputs: dict[Any, Any] = {}
    hooks = [each.register_forward_pre_hook(inputs.__setitem__) for each in blocks.values()]
    frames = torch.from_numpy(np.stack(job.frames(batch))).to(device)
    with torch.no_grad():
        model(frames)
        for hook in hooks:
            hook.remove()
        calls = {
            name: partial(each, *inputs[each]) for name, each in blocks.items() if each in inputs
        }
        calls["the whole model"] = partial(model, frames)
        return {name: time_calls(call, device).median for name, call in calls.items()}


def engine_layers(job: Job, batch: int) -> dict[str, float]:
    """Microseconds for each layer of the cached engine, by TensorRT's own profiler.

    It is replayed from a CUDA graph, as in use: outside one, the plugin costs more to launch.
    """
    from trt_skin.backends.base import SlotLayout
    from trt_skin.backends.cuda.device import Device, Stream
    from trt_skin.backends.cuda.engine import Engine
    from trt_skin.backends.cuda.library import load_library
    from trt_skin_export.engine.build import cached_engine

    times: dict[str, float] = defaultdict(float)

    class Profiler(load_library().trt.IProfiler):  # type: ignore[misc]
        def report_layer_time(self, layer_name: str, ms: float) -> None:
            times[layer_name] += 1000 * ms / _REPEATS

    (graph,) = job.bundle.graphs()
    layout, profiler = SlotLayout.of_graph(graph, batch), Profiler()
    with closing(Device(0)) as device, device.current():
        engine = Engine(cached_engine(graph, "fp16", device.gpu), graph, device)
        stream = Stream(device)
        arrays = {
            name: device.allocate(shape, kind) for name, (_, shape, kind) in layout.arrays.items()
        }
        enqueue = engine.bind(arrays, stream)
        engine.contexts[0].profiler = profiler
        engine.contexts[0].enqueue_emits_profile = False  # which would wait inside the capture
        enqueue(stream)
        stream.wait()
        replay = stream.capture(enqueue)
        for _ in range(_REPEATS):
            replay(stream)
            stream.wait()
            if not engine.contexts[0].report_to_profiler():
                raise BackendError("TensorRT reported no times for its layers")
    slowest = sorted(times, key=times.__getitem__)[: -_SLOWEST_LAYERS - 1 : -1]
    return {name: times[name] for name in slowest} | {"the whole model": sum(times.values())}


@part
def main(job: Job) -> None:
    """Write the time of each part of the model to OUT."""
    profilers = {"tensorrt": engine_layers, "torch": torch_blocks}
    if job.choices[0].name != "tensorrt":
        job.skip("the engine's layers: TensorRT does not run here")
        del profilers["tensorrt"]
    if not job.has_torch("the time of each block"):
        del profilers["torch"]
    for what, profile in profilers.items():
        for batch in job.amount((1, 32), (1,)):
            with job.attempt(what):
                times = profile(job, batch)
                for name, time in times.items():
                    share = time / times["the whole model"]
                    job.add(what=what, batch=batch, layer=name[:90], microseconds=time, share=share)


if __name__ == "__main__":
    main()
