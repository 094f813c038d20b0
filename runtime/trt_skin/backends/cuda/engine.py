"""A TensorRT engine loaded on a GPU, as something that the executor can bind."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from trt_skin.backends.base import INPUT
from trt_skin.backends.cuda.device import Device, DeviceArray, Stream
from trt_skin.backends.cuda.engine_file import EngineError, EngineFile
from trt_skin.backends.cuda.executor import Enqueue
from trt_skin.backends.cuda.library import TITLES, load_library
from trt_skin.bundle import BundleGraph
from trt_skin.errors import BackendError
from trt_skin.files import write_atomically
from trt_skin.system import cache_folder


def local_state(file: EngineFile, device: Device, suffix: str) -> Path:
    """Where to keep something learnt about an engine on this kind of GPU with this driver."""
    key = f"{file.digest} {device.gpu.name} {device.gpu.cuda_version}"
    return cache_folder() / "loaded" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}{suffix}"


class Engine:
    """Lives until `device` closes."""

    def __init__(self, file: EngineFile, graph: BundleGraph, device: Device) -> None:
        self.file, self._device = file, device
        if file.info.library not in TITLES:
            raise EngineError(file.path, f"is for {file.info.library}, which is no TensorRT")
        self._library = load_library(file.info.library)
        self._check_description(graph)
        self.contexts: list[Any] = []
        self._runtime: Any = None
        self._engine: Any = None
        self._config: Any = None
        self._kernels: Any = None
        device.on_close(self._release)
        with device.current():
            self._load()

    def _check_description(self, graph: BundleGraph) -> None:
        info, gpu = self.file.info, self._device.gpu
        if info.bundle != graph.digest:
            cause = f"was built from another model than {graph.bundle.folder}"
        elif info.library_version != self._library.version:
            cause = f"is for version {info.library_version}, and this is {self._library}"
        elif gpu.architecture not in info.architectures:
            cause = f"is for {', '.join(info.architectures)}, and {gpu.name} is {gpu.architecture}"
        elif info.gpu not in (None, gpu.name):
            cause = f"was tuned on {info.gpu}, and this is {gpu.name}"
        else:
            return
        raise EngineError(self.file.path, cause)

    def _load(self) -> None:
        trt = self._library.trt
        self._library.take_error()
        self._runtime = trt.Runtime(self._library.logger)
        self._engine = self._runtime.deserialize_cuda_engine(self.file.plan)
        if self._engine is None:
            reason = self._library.take_error()
            if "outofmemory" in reason.lower().replace(" ", ""):
                raise BackendError(f"the engine does not fit on the GPU ({reason}): free memory")
            raise EngineError(self.file.path, f"does not load ({reason})")
        self._config = self._engine.create_runtime_config()
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._config.set_execution_context_allocation_strategy(strategy)
        if self._library.is_rtx:
            # Left lazy, it would still be running its slow stand-in kernels when we capture.
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._config.dynamic_shapes_kernel_specialization_strategy = eager
            self._config.cuda_graph_strategy = trt.CudaGraphStrategy.DISABLED  # we capture our own
            self._kernels = self._config.create_runtime_cache()
            self._kernels_path = local_state(self.file, self._device, ".kernels")
            with suppress(OSError):  # a stale cache is refused, and the kernels compiled again
                self._kernels.deserialize(self._kernels_path.read_bytes())
            self._config.set_runtime_cache(self._kernels)

    def bind(self, arrays: dict[str, DeviceArray], stream: Stream) -> Enqueue:
        """A context of its own for these arrays: a CUDA graph holds on to a context's state."""
        self._library.take_error()
        context = self._engine.create_execution_context(self._config)
        self._require(context is not None, "make an execution context")
        profile = self.file.info.batch_sizes.index(arrays[INPUT].shape[0])
        self._require(context.set_optimization_profile_async(profile, stream.handle), "set a batch")
        self._require(context.set_input_shape(INPUT, arrays[INPUT].shape), "set the input's shape")
        for name, array in arrays.items():
            self._check_tensor(context, name, array)
            self._require(context.set_tensor_address(name, array.address), f"bind {name}")
        scratch = self._device.allocate((max(context.update_device_memory_size_for_shapes(), 1),))
        context.set_device_memory(scratch.address, scratch.nbytes)
        index = len(self.contexts)
        self.contexts.append(context)
        # By index, so that `_release` drops the last reference to each context.
        return lambda on: self._require(self.contexts[index].execute_async_v3(on.handle), "run")

    def save_kernels(self) -> None:
        """Keep what TensorRT for RTX has compiled, so that the next load need not."""
        if self._kernels is not None:
            with self._device.current(), suppress(OSError):
                if (compiled := self._kernels.serialize()) is not None:
                    write_atomically(self._kernels_path, bytes(compiled))

    def _check_tensor(self, context: Any, name: str, array: DeviceArray) -> None:
        names = map(self._engine.get_tensor_name, range(self._engine.num_io_tensors))
        if name not in names:
            raise EngineError(self.file.path, f"has no tensor '{name}'")
        dtype = np.dtype(self._library.trt.nptype(self._engine.get_tensor_dtype(name)))
        shape = tuple(context.get_tensor_shape(name))
        if (dtype, shape) != (array.dtype, array.shape):
            cause = f"has '{name}' as {dtype} {shape}, not {array.dtype} {array.shape}"
            raise EngineError(self.file.path, cause)

    def _require(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise BackendError(
                f"TensorRT could not {action} ({self._library.take_error()}): "
                "check the GPU and its free memory with nvidia-smi"
            )

    def _release(self) -> None:
        """TensorRT wants each object destroyed before the one that made it."""
        self.contexts.clear()
        self._config = None
        self._kernels = None
        self._engine = None
        self._runtime = None
