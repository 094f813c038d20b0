"""A TensorRT engine loaded on a GPU, as something that the executor can bind."""

from pathlib import Path
from typing import Any

import numpy as np

from trt_skin.backends.base import INPUT
from trt_skin.backends.cache import key, read_entry, write_entry
from trt_skin.backends.cuda.device import Device, DeviceArray, Stream
from trt_skin.backends.cuda.engine_file import EngineError, EngineFile
from trt_skin.backends.cuda.executor import Enqueue, Executor
from trt_skin.backends.cuda.library import CHECK_GPU, TITLES, load_library
from trt_skin.bundle import BundleGraph
from trt_skin.errors import BackendError
from trt_skin.system import cache_folder


class Engine:
    """Lives until `device` closes."""

    def __init__(self, file: EngineFile, graph: BundleGraph, device: Device) -> None:
        self.file, self._graph, self._device = file, graph, device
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
        self._key = key(file.digest, device.gpu.name, device.gpu.cuda_version)
        with device.current(), self._library.doing("load the engine"):
            self._load()

    def start(self) -> Executor:
        """An executor for it. On a new kind of GPU or driver, its answers are checked first."""
        with self._library.doing("start the engine"):
            executor = Executor(self._device, self._graph, self.bind, self.file.info.batch_sizes)
            self._save_kernels()
        if not (verified := self._learnt("verified")).exists():
            from trt_skin.backends.cuda.verify import verify

            verify(executor, self._graph, self.file.info.precision)
            write_entry(verified, b"")
        return executor

    def _learnt(self, kind: str) -> Path:
        """Where to keep something learnt about this engine on this kind of GPU with this driver."""
        return cache_folder() / "loaded" / f"{self._key}.{kind}"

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
            if kernels := read_entry(self._learnt("kernels")):
                self._kernels.deserialize(kernels)  # it refuses a stale cache, and compiles again
            self._config.set_runtime_cache(self._kernels)

    def bind(self, arrays: dict[str, DeviceArray], stream: Stream) -> Enqueue:
        """A context of its own for these arrays: a CUDA graph holds on to a context's state."""
        with self._library.doing("set up a batch"):
            return self._bind(arrays, stream)

    def _bind(self, arrays: dict[str, DeviceArray], stream: Stream) -> Enqueue:
        context = self._engine.create_execution_context(self._config)
        self._require(context is not None, "make an execution context")
        profile = self.file.info.batch_sizes.index(arrays[INPUT].shape[0])
        context.set_optimization_profile_async(profile, stream.handle)  # alone of these, it raises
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

    def _save_kernels(self) -> None:
        """Keep what TensorRT for RTX has compiled, so that the next load need not."""
        if self._kernels is not None:
            with self._device.current():
                if (compiled := self._kernels.serialize()) is not None:
                    write_entry(self._learnt("kernels"), bytes(compiled))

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
            cause = self._library.take_error()
            raise BackendError(f"{self._library} could not {action} ({cause}): {CHECK_GPU}")

    def _release(self) -> None:
        """TensorRT wants each object destroyed before the one that made it."""
        self.contexts.clear()
        self._config = None
        self._kernels = None
        self._engine = None
        self._runtime = None
