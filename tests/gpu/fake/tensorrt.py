"""TensorRT on the fake driver. A plan is the ONNX graph itself, and ONNX Runtime runs it.

Enums and the logger are those of the real TensorRT for RTX; `spec` holds the classes to theirs.
"""

import json
import time
import weakref
from contextlib import suppress
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime

from tests.gpu.fake.driver import Status, require
from tests.gpu.fake.spec import Strict
from trt_skin_kernels import DOMAIN

RTX_ONLY = (
    "ComputeCapability",
    "CudaGraphStrategy",
    "DynamicShapesKernelSpecializationStrategy",
    "IRuntimeCache",
    "create_runtime_cache",
    "cuda_graph_strategy",
    "dynamic_shapes_kernel_specialization_strategy",
    "num_compute_capabilities",
    "set_compute_capability",
    "set_runtime_cache",
)


class FakeTensorRt:
    """The module. Tests set its attributes to make it misbehave."""

    def __init__(self, real, driver, rtx):
        self.real, self.driver, self.rtx = real, driver, rtx
        self.__version__ = real.__version__ if rtx else "11.4.0"
        self.builds = []  # each plan's header
        self.compilations = 0  # how often a context had no cached kernels
        self.tunings = 0  # how many profiles were timed with no help from a timing cache
        self.building = lambda: None  # called at each step of a build, as if by the logger
        self.refuses_profiles = False
        self.plugin_registered = False
        self.drops_plugin = False
        self.capturable = True
        self.refusals = 0  # how many more plans fail to load
        self.delays = {False: 0, True: 0}  # seconds to a run, by whether it has the plugin
        self.spoil = lambda outputs, header: None
        self.alive = weakref.WeakSet()

    def __getattr__(self, name):
        if name in RTX_ONLY and not self.rtx:
            raise AttributeError(name)
        if name in ("Builder", "OnnxParser", "Runtime"):
            return lambda *arguments: globals()[name](self, *arguments)
        return getattr(self.real, name)


class Part(Strict):
    """An object of the library. Those that hold GPU state must die before their makers."""

    def __init__(self, module, **private):
        self._module = module
        vars(self).update({f"_{name}": value for name, value in private.items()})
        module.alive.add(self)

    def __getattribute__(self, name):
        if name in RTX_ONLY and not self._module.rtx:
            raise AttributeError(name)
        return super().__getattribute__(name)

    def __setattr__(self, name, value):
        if name in RTX_ONLY and not self._module.rtx:
            raise AttributeError(name)
        super().__setattr__(name, value)

    def _fail(self, message, result=False):
        self._logger.log(self._module.ILogger.Severity.ERROR, message)
        return result


class Builder(Part):
    def __init__(self, module, logger):
        super().__init__(module, logger=logger)

    def create_network(self, flags):
        return INetworkDefinition(self._module, layers=[])

    def create_builder_config(self):
        flags = {self._module.BuilderFlag.TF32}
        return IBuilderConfig(self._module, flags=flags, profiles=[], targets={}, timings=None)

    def create_optimization_profile(self):
        return IOptimizationProfile(self._module)

    def build_serialized_network(self, network, config):
        module = self._module
        header = {
            "version": module.__version__,
            "flags": sorted(flag.name for flag in config._flags),
            "profiles": config._profiles,
            "targets": list(config._targets.values()) if module.rtx else [_architecture(module)],
            "layers": [] if module.drops_plugin else [layer.name for layer in network._layers],
        }
        monitor, timings = config.progress_monitor, config._timings and config._timings()
        monitor.phase_start("Building engine", None, len(config._profiles))
        for step, profile in enumerate(map(str, config._profiles)):
            with suppress(BaseException):  # as TensorRT does with what its logger raises
                module.building()
            if not module.rtx and not (timings and profile in timings._timed):
                module.tunings += 1
                if timings:
                    timings._timed.append(profile)
            if not monitor.step_complete("Building engine", step):
                return self._fail("the build was cancelled", None)
        monitor.phase_finish("Building engine")
        module.builds.append(header)
        return memoryview(json.dumps(header).encode() + b"\n" + network._graph)


class INetworkDefinition(Part):
    num_layers = property(lambda self: len(self._layers))

    def get_layer(self, index):
        return self._layers[index]

    def get_input(self, index):
        dimensions = onnx.load_from_string(self._graph).graph.input[index].type.tensor_type.shape
        return SimpleNamespace(shape=[each.dim_value or -1 for each in dimensions.dim])


class OnnxParser(Part):
    def __init__(self, module, network, logger):
        super().__init__(module, network=network)

    def parse(self, model, path=None):
        module = self._module
        require(not (module.rtx and module.plugin_registered), "this aborts TensorRT for RTX")
        self._network._graph = model
        for node in onnx.load_from_string(model).graph.node:
            named = any(each.name == "plugin_namespace" for each in node.attribute)
            if module.plugin_registered and node.domain == DOMAIN and named:
                layer = SimpleNamespace(name=node.name, type=module.LayerType.PLUGIN_V3)
                self._network._layers.append(layer)
        return True


class IOptimizationProfile(Part):
    def set_shape(self, input, min, opt, max):
        require(min == opt == max, "the fake has fixed shapes only")
        self._shapes = {input: list(opt)}


class IBuilderConfig(Part):
    num_compute_capabilities = 0
    progress_monitor = None

    def create_timing_cache(self, serialized_timing_cache):
        require(not self._module.rtx, "in TensorRT for RTX this does nothing, and needs a GPU")
        gpu, timed = json.loads(serialized_timing_cache or "[null, []]")
        return ITimingCache(self._module, gpu=gpu or _architecture(self._module), timed=timed)

    def set_timing_cache(self, cache, ignore_mismatch):
        if not ignore_mismatch and cache._gpu != _architecture(self._module):
            return False
        self._timings = weakref.ref(cache)
        return True

    def set_flag(self, flag):
        self._flags.add(flag)

    def clear_flag(self, flag):
        self._flags.discard(flag)

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._shapes)
        return len(self._profiles) - 1

    def set_compute_capability(self, compute_capability, index):
        self._targets[index] = compute_capability.name.lower()
        return index < self.num_compute_capabilities


class ITimingCache(Part):
    def serialize(self):
        return memoryview(json.dumps([self._gpu, self._timed]).encode())


class Runtime(Part):
    def __init__(self, module, logger):
        super().__init__(module, logger=logger)

    def deserialize_cuda_engine(self, serialized_engine):
        module = self._module
        line, _, graph = bytes(serialized_engine).partition(b"\n")
        header = json.loads(line)
        if module.refusals:
            module.refusals -= 1
            return self._fail("Serialization assertion failed.", None)
        if (
            header["version"] != module.__version__
            or _architecture(module) not in header["targets"]
        ):
            return self._fail("The engine plan file is not compatible.", None)
        return ICudaEngine(
            module,
            logger=self._logger,
            runtime=weakref.ref(self),
            header=header,
            network=_network(graph),
            context=module.driver.context(),
        )


class ICudaEngine(Part):
    num_io_tensors = property(lambda self: len(self._network.tensors))

    def get_tensor_name(self, index):
        return list(self._network.tensors)[index]

    def get_tensor_dtype(self, name):
        kinds = {"tensor(uint8)": self._module.uint8, "tensor(float)": self._module.float32}
        return kinds.get(self._network.tensors[name].type, self._module.float16)

    def create_engine_inspector(self):
        return EngineInspector(self._module, layers=self._header["layers"])

    def create_runtime_config(self):
        return IRuntimeConfig(self._module, strategy=None, cache=None)

    def create_execution_context(self, runtime_config):
        module = self._module
        require(self._runtime() is not None, "the runtime died before its engine")
        require(module.driver.context() == self._context, "another GPU is current")
        strategy = module.ExecutionContextAllocationStrategy.USER_MANAGED
        require(runtime_config._strategy == strategy, "the fake allocates no scratch memory")
        if module.rtx:
            strategy = runtime_config.dynamic_shapes_kernel_specialization_strategy
            require(strategy.name == "EAGER", "a graph would capture the fallback kernels")
            module.compilations += not runtime_config._cache()._filled
            runtime_config._cache()._filled = True
        return IExecutionContext(
            module,
            logger=self._logger,
            engine=weakref.ref(self),
            profile=0,
            shape=None,
            addresses={},
            scratch=None,
            runs=0,
            replayed=False,
        )


class EngineInspector(Part):
    def get_engine_information(self, format):
        return json.dumps({"Layers": ["conv", *self._layers]})


class IRuntimeConfig(Part):
    cuda_graph_strategy = None
    dynamic_shapes_kernel_specialization_strategy = SimpleNamespace(name="LAZY")

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return IRuntimeCache(self._module, filled=False)

    def set_runtime_cache(self, cache):
        self._cache = weakref.ref(cache)
        return True


class IRuntimeCache(Part):
    def serialize(self):
        return memoryview(b"kernels" * self._filled)

    def deserialize(self, blob):
        self._module.driver.context()
        self._filled = blob == b"kernels"
        return self._filled


class IExecutionContext(Part):
    profiler = None
    enqueue_emits_profile = True

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self._module.driver.queue(stream_handle)
        self._profile = profile_index
        if self._module.refuses_profiles or profile_index >= len(
            self._engine()._header["profiles"]
        ):
            raise RuntimeError("Error in set optimization profile async.")
        return True

    def set_input_shape(self, name, shape):
        require(not self._runs, "a context that has run must keep its shape")
        self._shape = shape
        allowed = self._engine()._header["profiles"][self._profile].get(name)
        return list(shape) == allowed or self._fail(f"{name} {shape} is outside the profile")

    def get_tensor_shape(self, name):
        return (self._shape[0], *self._engine()._network.tensors[name].shape[1:])

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return name in self._engine()._network.tensors or self._fail(f"no tensor {name}")

    def update_device_memory_size_for_shapes(self):
        return 1000 * self._shape[0]

    def set_device_memory(self, memory, size):
        require(size >= self.update_device_memory_size_for_shapes(), "too little scratch memory")
        self._scratch = (memory, size)

    def execute_async_v3(self, stream_handle):
        module, engine, driver = self._module, self._engine(), self._module.driver
        try:
            require(driver.context() == engine._context, "another GPU is current")
        except Status as status:
            return self._fail(f"CUDA error {status}")
        if set(self._addresses) != set(engine._network.tensors) or self._scratch is None:
            return self._fail("an address is not set")
        emits = self.profiler is not None and self.enqueue_emits_profile
        if captured := driver.queue(stream_handle).capture is not None:
            require(not emits, "reporting times waits for the GPU, which a capture forbids")
            require(self._runs, "the first run cannot be captured")
            flagged = not module.rtx or "REQUIRE_USER_ALLOCATION" in engine._header["flags"]
            if not (module.capturable and flagged):
                return self._fail("operation not permitted when stream is capturing")
        self._runs += 1
        context, addresses = weakref.ref(self), dict(self._addresses)
        driver.enqueue(
            stream_handle, lambda: IExecutionContext._run(context(), addresses, captured)
        )
        return not emits or self.report_to_profiler()

    def report_to_profiler(self):
        """A launch from outside a CUDA graph costs extra."""
        for name in ("segmenter/conv", "backbone/conv"):
            self.profiler.report_layer_time(name, 0.25 if self._replayed else 0.5)
        return True

    def _run(self, addresses, captured):
        require(self is not None, "a context died before its queued work or its graph")
        engine, driver = self._engine(), self._module.driver
        require(engine is not None, "the engine died before its context")
        driver.memory(*self._scratch)
        self._replayed = captured
        source, *targets = addresses = [addresses[name] for name in engine._network.tensors]
        require(not any(driver.block_at(each).pinned for each in addresses), "host memory bound")
        frames = driver.memory(source, int(np.prod(self._shape))).reshape(self._shape[0], -1)
        rows = [engine._network.run(frame.tobytes()) for frame in frames]
        outputs = [np.concatenate(each) for each in zip(*rows, strict=True)]
        self._module.spoil(outputs, engine._header)
        time.sleep(self._module.delays[bool(engine._header["layers"])])
        for target, output in zip(targets, outputs, strict=True):
            driver.memory(target, output.nbytes)[:] = output.reshape(-1).view(np.uint8)


def _architecture(module):
    return "sm{1}{2}".format(*module.driver.gpus[module.driver.ordinal()])


@lru_cache(maxsize=8)
def _network(graph):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    (source,) = session.get_inputs()

    @lru_cache(maxsize=256)  # most rows are padding that was seen before
    def run(frame):
        pixels = np.frombuffer(frame, np.uint8).reshape(1, *source.shape[1:])
        return session.run(None, {source.name: pixels})

    tensors = {each.name: each for each in (source, *session.get_outputs())}
    return SimpleNamespace(run=run, tensors=tensors)


CLASSES = Part.__subclasses__()
