"""Building the engine for one of a bundle's graphs, into a folder or the cache."""

import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import trt_skin_kernels
from trt_skin.backends.cache import GRAPH_CODE, DerivedGraph, code_key, key, only_maker
from trt_skin.backends.cuda.device import Device, Gpu
from trt_skin.backends.cuda.engine import Engine
from trt_skin.backends.cuda.engine_file import EngineFile, EngineInfo
from trt_skin.backends.cuda.executor import BATCH_SIZES
from trt_skin.backends.cuda.library import RTX_ARCHITECTURES, TensorRT, load_library
from trt_skin.bundle import Bundle, BundleGraph
from trt_skin.errors import BackendError, TrtSkinError
from trt_skin.system import cache_folder

log = logging.getLogger(__name__)

# One engine of TensorRT for RTX serves all of these. Adding Turing would slow the others down.
AMPERE_AND_LATER = tuple(each for each in RTX_ARCHITECTURES if each != "sm75")

# Runs `try_fused`. Unlike `multiprocessing`, it does not import the user's script again.
TRIAL_COMMAND = [sys.executable, "-P", "-m", __name__]
_TRIAL_SECONDS = 600  # or ten times what the plain engine took, after which the plugin has hung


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
    with only_maker(path):
        if not rebuild:
            with suppress(BackendError):  # another process may have built it meanwhile
                return EngineFile.read(path)
        log.warning(
            "building the %s engine with %s, once, into %s", precision, target.library, path
        )
        return build_engine(graph, precision, target, path, write=_write_if_possible)


def _write_if_possible(engine: EngineFile) -> None:
    try:
        engine.write()
    except OSError as error:
        log.warning("cannot keep the engine (%s): set TRT_SKIN_CACHE to a writable folder", error)


def cache_path(graph: BundleGraph, precision: str, target: Target) -> Path:
    """Named by the graph that is compiled, the code that compiles it, and what it is for."""
    code = [Path(__file__).with_name("compiler.py")]
    if target.gpu is not None:
        kernels = Path(trt_skin_kernels.__file__).parent
        code += [kernels / "plugin.py", kernels / "geometry.py", *kernels.glob("ptx/*.ptx")]
    elif "sm75" in target.architectures:
        code.append(GRAPH_CODE / "editing.py")  # which rewrites the head for Turing
    info = replace(_describe(graph, precision, target), trt_skin_version="")
    name = key(DerivedGraph(graph, precision).digest, code_key(code), info)
    return cache_folder() / "engines" / f"{precision}-{name}.engine"


def build_engine(
    graph: BundleGraph,
    precision: str,
    target: Target,
    path: Path,
    farm: str = "auto",
    write: Callable[[EngineFile], None] = EngineFile.write,
) -> EngineFile:
    """Build and write. `farm` is `fused`, `layers`, or `auto` for the faster of the two.

    With `auto`, the plain engine is written first and the fused one is tried in another process,
    so that nothing the plugin does can lose a good engine.
    """
    if target.library.is_rtx and "sm75" in target.architectures and precision != "fp16":
        raise BackendError(
            f"{target.library} cannot build {precision} for sm75: use fp16, or the 'tensorrt' extra"
        )
    derived = DerivedGraph(graph, precision).content
    # Not at the top, since onnx takes longer to import than a cached engine takes to find.
    from trt_skin_export.engine.compiler import compile_plan, count_attentions

    fused, gpu = farm == "fused", target.gpu
    fusable = gpu is not None and count_attentions(derived) > 0
    if fused and not fusable:
        raise BackendError(
            "the fused kernel needs TensorRT 11, a GPU and a model with FARM: leave --farm out"
        )

    def build(timings: Path | None) -> EngineFile:
        library, architectures = target.library, target.architectures
        plan = compile_plan(library, derived, BATCH_SIZES, architectures, fused, timings)
        return EngineFile(path, replace(_describe(graph, precision, target), plugin=fused), plan)

    start = time.monotonic()
    if gpu is None:
        engine = build(None)
    else:
        timings = cache_folder() / "timings" / key(gpu.name, target.library.version)
        with closing(Device(gpu.ordinal)) as device, device.current():
            engine = _timed(build(timings), graph, device)
    write(engine)
    if gpu is not None and fusable and farm == "auto":
        limit = max(_TRIAL_SECONDS, 10 * (time.monotonic() - start))
        try:
            rival = _fused_elsewhere(graph, precision, gpu, limit)
        except (BackendError, OSError) as error:
            log.warning("FARM stays as standard layers, since %s", error)
        else:
            write(engine := _faster(engine, replace(rival, path=path)))
    return engine


def _describe(graph: BundleGraph, precision: str, target: Target) -> EngineInfo:
    return EngineInfo(
        bundle=graph.digest,
        precision=precision,  # type: ignore[arg-type]
        batch_sizes=list(BATCH_SIZES),
        architectures=list(target.architectures),
        library=target.library.name,
        library_version=target.library.version,
        trt_skin_version=version("trt-skin"),
        plugin=False,
        gpu=None if target.gpu is None else target.gpu.name,
    )


def _timed(file: EngineFile, graph: BundleGraph, device: Device) -> EngineFile:
    """With its milliseconds for each batch size, once it has proved itself right."""
    executor = Engine(file, graph, device).start()
    times = {str(size): 1000 * executor.replay_seconds(size) for size in executor.batch_sizes}
    kind = "fused" if file.info.plugin else "layers"
    return replace(file, info=replace(file.info, milliseconds={kind: times}))


def _faster(plain: EngineFile, fused: EngineFile) -> EngineFile:
    times = plain.info.milliseconds | fused.info.milliseconds
    means = {kind: statistics.geometric_mean(each.values()) for kind, each in times.items()}
    best = fused if means["fused"] < means["layers"] else plain
    return replace(best, info=replace(best.info, milliseconds=times))


def _fused_elsewhere(graph: BundleGraph, precision: str, gpu: Gpu, limit: float) -> EngineFile:
    log.warning("trying FARM as the fused kernel, in a second build")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "fused.engine")
        arguments = [graph.bundle.folder.absolute(), graph.name, precision, gpu.ordinal, path]
        try:
            command = [*TRIAL_COMMAND, *map(str, arguments)]
            status = subprocess.call(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=environment,
                timeout=limit,
            )
        except subprocess.TimeoutExpired:
            raise BackendError(f"its build did not end in {limit:.0f} s") from None
        if (cause := path.with_suffix(".txt")).exists():
            raise BackendError(cause.read_text("utf-8"))
        if status:
            raise BackendError(f"its build crashed, with status {status}")
        return EngineFile.read(path)


def try_fused(folder: str, name: str, precision: str, ordinal: str, path: str) -> None:
    """The other process's side: write the fused engine, or beside its path the reason why not."""
    try:
        graph, target = BundleGraph(Bundle.open(folder), name), Target.of(Gpu.at(int(ordinal)))
        build_engine(graph, precision, target, Path(path), "fused")
    except (Exception, KeyboardInterrupt) as error:
        cause = str(error) if isinstance(error, TrtSkinError) else f"its build raised {error!r}"
        Path(path).with_suffix(".txt").write_text(cause, "utf-8", "replace")


if __name__ == "__main__":
    try_fused(*sys.argv[1:])
