"""The `torch` back end on a GPU, through the executor that TensorRT uses."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from trt_skin.backends.base import INPUT, BackendOptions, output_names
from trt_skin.backends.cuda.backend import GpuBackend
from trt_skin.backends.cuda.device import Device, DeviceArray, Stream
from trt_skin.backends.cuda.executor import Enqueue, Executor
from trt_skin.backends.select import precisions_of
from trt_skin.bundle import BundleGraph
from trt_skin.errors import BackendError
from trt_skin_kernels.torch_op import supports_kernel
from trt_skin_training.networks.pipeline import load_graph

DTYPES = {"fp16": torch.float16, "fp32": torch.float32}


class TorchCudaBackend(GpuBackend):
    name = "torch"

    def _start(self, graph: BundleGraph, options: BackendOptions, device: Device) -> Executor:
        self.precision = options.precision or precisions_of(self.name, self.device)[0]
        if self.precision not in DTYPES:
            raise BackendError(f"torch has no {self.precision} on a GPU: choose fp16 or fp32")
        try:
            network = Network(graph, DTYPES[self.precision], torch.device(self.device))
            executor = Executor(device, graph, network.bind, capture=network.capture)
        except torch.OutOfMemoryError as error:
            raise BackendError(
                f"{self.device} is out of memory: free some (nvidia-smi lists its users), "
                "or use another GPU"
            ) from error
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise BackendError(
                f"PyTorch cannot run on {self.device} ({cause}): install its build for this GPU"
            ) from error
        device.on_close(network.release)
        self.fused_farm = network.fused_farm
        return executor


class Network:
    """The PyTorch model as something that the executor can bind."""

    def __init__(self, graph: BundleGraph, dtype: torch.dtype, device: torch.device) -> None:
        pipeline = load_graph(graph)
        pipeline.set_precision(dtype)
        self.fused_farm = supports_kernel(device) and pipeline.segmenter.config.farm
        self._device, self._outputs = device, output_names(graph)
        self._pipeline: Any = pipeline.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        torch.cuda.synchronize(device)  # the weights went up on another stream than ours
        self._graphs: list[torch.cuda.CUDAGraph] = []
        # The graphs of one stream never run at once, so they can share their intermediate memory.
        self._pools: dict[int, Any] = defaultdict(torch.cuda.graph_pool_handle)

    def bind(self, arrays: dict[str, DeviceArray], stream: Stream) -> Enqueue:
        queue = torch.cuda.ExternalStream(stream.handle, self._device)
        tensors = {
            name: torch.as_tensor(each, device=self._device) for name, each in arrays.items()
        }

        def enqueue(_: Stream) -> None:
            with torch.cuda.stream(queue):
                self.compute(tensors)

        return enqueue

    def capture(self, stream: Stream, enqueue: Enqueue) -> Enqueue:
        """`Stream.capture` through PyTorch, whose allocator must keep what a graph points at."""
        queue = torch.cuda.ExternalStream(stream.handle, self._device)
        graph, index = torch.cuda.CUDAGraph(), len(self._graphs)
        capturing = torch.cuda.graph(graph, self._pools[stream.handle], queue, "thread_local")
        # Alone, a failed capture would keep its stream current.
        with torch.cuda.stream(queue), capturing:
            enqueue(stream)
        self._graphs.append(graph)

        def replay(_: Stream) -> None:
            with torch.cuda.stream(queue):
                self._graphs[index].replay()

        return replay

    def compute(self, tensors: dict[str, torch.Tensor]) -> None:
        with torch.no_grad(), without_tf32():
            for name, result in zip(self._outputs, self._pipeline(tensors[INPUT]), strict=True):
                tensors[name].copy_(result)

    def release(self) -> None:
        self._graphs.clear()
        self._pipeline = None
        with suppress(RuntimeError):  # a lost GPU has been reported already
            torch.cuda.empty_cache()


@contextmanager
def without_tf32() -> Iterator[None]:
    """TF32 keeps 10 bits, which is too few for the box and the KELM."""
    switches: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
    before = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision
