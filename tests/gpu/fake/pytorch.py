"""PyTorch's CUDA functions on the fake driver. The model runs on the CPU, when it is waited for."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import torch

from tests.gpu.fake.driver import DEFAULT_STREAM, require
from trt_skin_training.backend.cuda import Network


def install(monkeypatch, driver):
    thread = threading.local()
    compute, move, as_tensor = Network.compute, torch.nn.Module.to, torch.as_tensor

    def current():
        return vars(thread).get("stream", DEFAULT_STREAM)

    @contextmanager
    def use_stream(stream):
        before, thread.stream = current(), stream.cuda_stream
        try:
            yield
        finally:
            thread.stream = before

    @contextmanager
    def capture(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        require(capture_error_mode == "thread_local", "other threads' work would break the capture")
        queue = driver.queue(stream.cuda_stream)
        with use_stream(stream):
            queue.capture = []
            yield
            work, queue.capture = queue.capture, None
        cuda_graph.replay.side_effect = lambda: [driver.enqueue(current(), each) for each in work]

    def wrap(data, dtype=None, device=None):
        if not hasattr(data, "address"):
            return as_tensor(data, dtype, device)
        require(device.index == driver.ordinal(), "this would copy to another GPU")
        interface = data.__cuda_array_interface__
        memory = driver.memory(interface["data"][0], data.nbytes)
        return torch.from_numpy(memory.view(np.dtype(interface["typestr"])).reshape(data.shape))

    def stay(module, target, **options):
        on_gpu = isinstance(target, torch.device) and target.type == "cuda"
        return move(module, "cpu" if on_gpu else target, **options)

    graph_type = torch.cuda.CUDAGraph
    fakes = {
        "is_available": lambda: True,
        "device_count": lambda: len(driver.gpus),
        "get_device_capability": lambda device: driver.gpus[device.index][1:],
        "synchronize": lambda device: None,
        "empty_cache": lambda: None,
        "graph_pool_handle": object,
        "ExternalStream": lambda stream_ptr, device: SimpleNamespace(cuda_stream=stream_ptr),
        "stream": use_stream,
        "CUDAGraph": lambda: create_autospec(graph_type, instance=True),
        "graph": capture,
    }
    for name, fake in fakes.items():
        spec = create_autospec(getattr(torch.cuda, name), side_effect=fake)
        monkeypatch.setattr(torch.cuda, name, spec)
    monkeypatch.setattr(torch, "as_tensor", wrap)
    monkeypatch.setattr(torch.nn.Module, "to", stay)
    monkeypatch.setattr(
        Network,
        "compute",
        lambda network, tensors: driver.enqueue(current(), lambda: compute(network, tensors)),
    )
