"""The `tensorrt` back end: an engine of TensorRT 11 or of TensorRT for RTX."""

import logging
from pathlib import Path

from trt_skin.backends.base import BackendOptions
from trt_skin.backends.cuda.backend import GpuBackend
from trt_skin.backends.cuda.device import Device, Gpu
from trt_skin.backends.cuda.engine import Engine
from trt_skin.backends.cuda.engine_file import EngineError, EngineFile, path_for
from trt_skin.backends.cuda.executor import Executor
from trt_skin.backends.select import precisions_of
from trt_skin.bundle import BundleGraph
from trt_skin.errors import BackendError

log = logging.getLogger(__name__)


class TensorRtBackend(GpuBackend):
    name = "tensorrt"

    def _start(self, graph: BundleGraph, options: BackendOptions, device: Device) -> Executor:
        if options.engine is not None:
            engine = Engine(_named(options.engine, graph, options.precision), graph, device)
        else:
            precision = options.precision or precisions_of(self.name, self.device)[0]
            file = _from_builder(graph, precision, device.gpu)
            try:
                engine = Engine(file, graph, device)
            except EngineError as error:
                log.warning("the cached engine %s", error.cause)
                file = _from_builder(graph, precision, device.gpu, rebuild=True)
                engine = Engine(file, graph, device)
        self.engine = engine
        self.precision, self.fused_farm = engine.file.info.precision, engine.file.info.plugin
        return engine.start()


def _named(path: Path, graph: BundleGraph, precision: str | None) -> EngineFile:
    file = EngineFile.read(path_for(path, graph))
    if precision not in (None, file.info.precision):
        raise BackendError(
            f"{file.path} is {file.info.precision}, not {precision}: "
            "leave the precision out, or build another engine"
        )
    return file


def _from_builder(
    graph: BundleGraph, precision: str, gpu: Gpu, rebuild: bool = False
) -> EngineFile:
    """The runtime's one import of a heavier package, which `import-linter` allows by name."""
    from trt_skin_export.engine.build import cached_engine

    return cached_engine(graph, precision, gpu, rebuild)
