"""The `torch` back end: the bundle's PyTorch weights, and the reference for the others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from trt_skin.backends.base import Backend, BackendOptions, Frame, Outputs
from trt_skin.bundle import BundleGraph
from trt_skin.errors import BackendError
from trt_skin_kernels.torch_op import supports_kernel
from trt_skin_training.devices import choose_device
from trt_skin_training.networks.pipeline import load_graph


class TorchBackend(Backend):
    """Runs on the CPU. Asked for a GPU, or left to choose and given one, it makes that back end."""

    name, device, precision = "torch", "cpu", "fp32"
    batch_size = 4

    def __new__(cls, graph: BundleGraph, options: BackendOptions) -> Any:
        device = choose_device(options.device)
        if device.type == "cpu":
            return super().__new__(cls)
        from trt_skin_training.backend.cuda import TorchCudaBackend

        return TorchCudaBackend(graph, replace(options, device=str(device)))

    def __init__(self, graph: BundleGraph, options: BackendOptions) -> None:
        if options.precision not in (None, self.precision):
            raise BackendError(f"torch runs fp32 on the CPU, not {options.precision}: ask for fp32")
        if options.device_decode:
            raise BackendError("decoding on a GPU needs one: give the device cuda:0")
        self._graph = load_graph(graph)

    def run(self, frames: Sequence[Frame]) -> Outputs:
        with torch.inference_mode():
            tensors = self._graph(torch.from_numpy(np.stack(frames)))
        return Outputs(*(tensor.contiguous().numpy() for tensor in tensors))

    @staticmethod
    def farm_on(device: str) -> str:
        """How FARM's attention would run there. Raises if PyTorch lacks the device."""
        return "the fused kernel" if supports_kernel(choose_device(device)) else "standard layers"
