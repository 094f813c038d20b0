"""Building the engine for one of a bundle's graphs, into a folder or the cache."""

import hashlib
import json
import logging
import statistics
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from trt_skin.backends.cuda.device import Device, Gpu
from trt_skin.backends.cuda.engine import Engine
from trt_skin.backends.cuda.engine_file import EngineFile, EngineInfo
from trt_skin.backends.cuda.executor import BATCH_SIZES, Executor
from trt_skin.backends.cuda.library import RTX_ARCHITECTURES, TensorRT, load_library
from trt_skin.backends.cuda.verify import verify
from trt_skin.bundle import BundleGraph
from trt_skin.errors import BackendError
from trt_skin.system import cache_folder

log = logging.getLogger(__name__)

# One engine of TensorRT for RTX serves all of these. Adding Turing would slow the others down.
AMPERE_AND_LATER = tuple(each for each in RTX_ARCHITECTURES if each != "sm75")


@dataclass(frozen=True)
class Target:
    """What an engine is built with and for."""

    library: TensorRT
    architectures: tuple[str, ...]
    gpu: Gpu | None = None  # TensorRT 11 times its kernels on the card itself

    @classmethod
    def rtx(cls, library: TensorRT, architectures: Sequence[str]) -> "Target":
        for architecture in architectures:
            library.require_support(architecture)
        return cls(library, tuple(each for each in RTX_ARCHITECTURES if each in architectures))

    @classmethod
    def of(cls, gpu: Gpu) -> "Target":
        library = load_library()
        if library.is_rtx:
            return cls.rtx(library, [gpu.architecture])
        return cls(library, (gpu.architecture,), gpu)

    def for_cache(self) -> "list[Target]":
        """The widest targets that cover this one, so a machine with no GPU can fill the cache."""
        if not self.library.is_rtx:
            return [self]
        families = [
            each for each in (("sm75",), AMPERE_AND_LATER) if {*each} & {*self.architectures}
        ]
        return [Target(self.library, family) for family in families]


def cached_engine(
    graph: BundleGraph, precision: str, gpu: Gpu, rebuild: bool = False
) -> EngineFile:
    """The cache's engine for this GPU, built now if it is missing or damaged."""
    (target,) = Target.of(gpu).for_cache()
    path = cache_path(graph, precision, target)
    if not rebuild:
        with suppress(BackendError):
            return EngineFile.read(path)
    log.warning("building the %s engine with %s, once, into %s", precision, target.library, path)
    engine = build_engine(graph, precision, target, path)
    try:
        engine.write()
    except OSError as error:
        log.warning("cannot keep the engine (%s): set TRT_SKIN_CACHE to a writable folder", error)
    return engine


def cache_path(graph: BundleGraph, precision: str, target: Target) -> Path:
    key = json.dumps(vars(_describe(graph, precision, target)))
    name = f"{precision}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.engine"
    return cache_folder() / "engines" / name


def build_engine(
    graph: BundleGraph, precision: str, target: Target, path: Path, farm: str = "auto"
) -> EngineFile:
    """Build, but do not write. `farm` is `fused`, `layers`, or `auto` for the faster of the two."""
    if target.library.is_rtx and "sm75" in target.architectures and precision != "fp16":
        raise BackendError(
            f"{target.library} cannot build {precision} for sm75: use fp16, or the 'tensorrt' extra"
        )
    # onnx takes longer to import than a cached engine takes to find.
    from trt_skin.graph.precision import derive_graph

    derived = derive_graph(graph, precision)

    from trt_skin_export.engine.compiler import compile_plan, count_attentions

    def build(fused: bool) -> EngineFile:
        plan = compile_plan(target.library, derived, BATCH_SIZES, target.architectures, fused)
        return EngineFile(path, replace(_describe(graph, precision, target), plugin=fused), plan)

    fusable = target.gpu is not None and count_attentions(derived) > 0
    if farm == "fused" and not fusable:
        raise BackendError(
            "the fused kernel needs TensorRT 11, a GPU and a model with FARM: leave --farm out"
        )
    if target.gpu is None:
        return build(fused=False)

    engines, times = {}, {}
    for kind in [farm] if farm != "auto" else ["layers", "fused"] if fusable else ["layers"]:
        try:
            with closing(Device(target.gpu.ordinal)) as device, device.current():
                engine = build(fused=kind == "fused")
                times[kind] = _time(engine, graph, device)
                engines[kind] = engine
        except BackendError as error:
            if not engines:
                raise
            log.warning("FARM stays as standard layers, since %s", error)
    best = engines[min(times, key=lambda kind: statistics.geometric_mean(times[kind].values()))]
    return replace(best, info=replace(best.info, milliseconds=times))


def _describe(graph: BundleGraph, precision: str, target: Target) -> EngineInfo:
    return EngineInfo(
        bundle=graph.digest,
        precision=precision,
        batch_sizes=list(BATCH_SIZES),
        architectures=list(target.architectures),
        library=target.library.name,
        library_version=target.library.version,
        trt_skin_version=version("trt-skin"),
        plugin=False,
        gpu=None if target.gpu is None else target.gpu.name,
    )


def _time(file: EngineFile, graph: BundleGraph, device: Device) -> dict[str, float]:
    """Milliseconds for each batch size, of an engine that has first proved itself right."""
    engine = Engine(file, graph, device)
    executor = Executor(device, graph, engine.bind, file.info.batch_sizes)
    verify(executor, graph, file.info.precision)
    return {str(size): 1000 * executor.replay_seconds(size) for size in executor.batch_sizes}
