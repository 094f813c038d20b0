"""The `tensorrt` back end: an engine of TensorRT 11 or of TensorRT for RTX."""

import logging
from contextlib import suppress
from pkgutil import resolve_name

from trt_skin.backends.base import BackendOptions
from trt_skin.backends.cuda.backend import GpuBackend
from trt_skin.backends.cuda.device import Device
from trt_skin.backends.cuda.engine import Engine, local_state
from trt_skin.backends.cuda.engine_file import EngineError, EngineFile, path_for
from trt_skin.backends.cuda.executor import Executor
from trt_skin.backends.cuda.verify import verify
from trt_skin.bundle import BundleGraph
from trt_skin.errors import BackendError
from trt_skin.files import write_atomically

log = logging.getLogger(__name__)

# The runtime's one call into a heavier package, made only when no engine is named.
ENGINE_BUILDER = "trt_skin_export.engine.build:cached_engine"


class TensorRtBackend(GpuBackend):
    name = "tensorrt"

    def _start(self, graph: BundleGraph, options: BackendOptions, device: Device) -> Executor:
        self.engine = engine = _load_engine(graph, options, device)
        info = engine.file.info
        self.precision, self.fused_farm = info.precision, info.plugin
        executor = Executor(device, graph, engine.bind, info.batch_sizes)
        engine.save_kernels()
        if not (verified := local_state(engine.file, device, ".verified")).exists():
            verify(executor, graph, info.precision)
            with suppress(OSError):  # with no cache to write to, every load is a first one
                write_atomically(verified, b"")
        return executor


def _load_engine(graph: BundleGraph, options: BackendOptions, device: Device) -> Engine:
    if options.engine is not None:
        file = EngineFile.read(path_for(options.engine, graph))
        if options.precision not in (None, file.info.precision):
            raise BackendError(
                f"{file.path} is {file.info.precision}, not {options.precision}: "
                "leave the precision out, or build another engine"
            )
        return Engine(file, graph, device)
    cached_engine = resolve_name(ENGINE_BUILDER)
    precision = options.precision or "fp16"
    file = cached_engine(graph, precision, device.gpu)
    try:
        return Engine(file, graph, device)
    except EngineError as error:
        log.warning("the cached engine %s", error.cause)
        return Engine(cached_engine(graph, precision, device.gpu, rebuild=True), graph, device)
