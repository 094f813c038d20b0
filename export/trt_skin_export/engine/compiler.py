"""From an ONNX graph to TensorRT's plan."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
from tqdm import tqdm

from trt_skin.backends.base import INPUT, brief
from trt_skin.backends.cache import read_entry, write_entry
from trt_skin.backends.cuda.library import TensorRT
from trt_skin.errors import BackendError
from trt_skin.graph.editing import inlined, without_head_products
from trt_skin_kernels import DOMAIN, OP_TYPE, plugin

_PLAIN = "build with --farm layers"


def compile_plan(
    library: TensorRT,
    graph: bytes,
    batch_sizes: Sequence[int],
    architectures: Sequence[str],
    fused: bool,
    timings: Path | None,
) -> bytes:
    """TensorRT 11 builds for the current GPU; TensorRT for RTX builds for `architectures`.

    With `fused`, every FARM attention in the plan is the plugin, or this raises `BackendError`.
    `timings` is where TensorRT 11 keeps the times of the kernels that it has tried.
    """
    if library.is_rtx and "sm75" in architectures:
        graph = without_head_products(graph)
    attentions = count_attentions(graph)
    with library.doing("build the engine") as interrupts:
        builder = library.trt.Builder(library.logger)
        network = builder.create_network(0)
        parser = library.trt.OnnxParser(network, library.logger)  # it holds the weights
        if fused:
            plugin.register()
        # With the functions inlined, no plugin that was registered earlier can be chosen.
        if not parser.parse(graph if fused else inlined(graph)):
            cause = brief(parser.get_error(0)) if parser.num_errors else "no reason"
            raise BackendError(
                f"{library} cannot read the graph ({cause}): export the bundle again"
            )
        if fused and plugin.label_layers(network) != attentions:
            raise BackendError(f"the parser of {library} passed over the FARM plugin: {_PLAIN}")

        config = _configure(library, builder, network, batch_sizes, architectures)
        with _timing_cache(config, timings), _progress(library, config, interrupts):
            built = builder.build_serialized_network(network, config)
        if built is None:
            raise BackendError(
                f"{library} could not build the engine ({library.take_error()}): "
                "check the GPU's free memory, or try another precision"
            )
        plan = bytes(built)
        if fused and _count_plugins(library, plan) < attentions:
            raise BackendError(f"the engine that {library} built lacks the FARM plugin: {_PLAIN}")
    return plan


def count_attentions(graph: bytes) -> int:
    nodes = onnx.load_from_string(graph).graph.node
    return sum((node.domain, node.op_type) == (DOMAIN, OP_TYPE) for node in nodes)


def _configure(
    library: TensorRT,
    builder: Any,
    network: Any,
    batch_sizes: Sequence[int],
    architectures: Sequence[str],
) -> Any:
    config = builder.create_builder_config()
    config.clear_flag(library.trt.BuilderFlag.TF32)
    row = tuple(network.get_input(0).shape)[1:]
    for size in batch_sizes:
        # One shape to a profile: ahead-of-time plugins leak memory when shapes change.
        profile = builder.create_optimization_profile()
        profile.set_shape(INPUT, (size, *row), (size, *row), (size, *row))
        config.add_optimization_profile(profile)
    if library.is_rtx:
        _aim(library.trt, config, architectures)
    return config


@contextmanager
def _timing_cache(config: Any, path: Path | None) -> Iterator[None]:
    """Without one, TensorRT 11 times every layer afresh for each build.

    What a stopped build had timed is kept too.
    """
    if path is None:
        yield
        return
    for content in (read_entry(path) or b"", b""):  # it refuses another driver's or card's
        cache = config.create_timing_cache(content)
        if cache is not None and config.set_timing_cache(cache, ignore_mismatch=False):
            break
    yield
    if cache is not None and (content := cache.serialize()) is not None:
        write_entry(path, bytes(content))


@contextmanager
def _progress(library: TensorRT, config: Any, interrupts: list[BaseException]) -> Iterator[None]:
    """On a terminal, draw a bar for each phase that lasts. Stop the build once interrupted."""
    bars: dict[str, tqdm[Any]] = {}

    class Monitor(library.trt.IProgressMonitor):  # type: ignore[name-defined]
        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            bars[phase_name] = tqdm(
                desc=phase_name, total=num_steps, unit="step", leave=False, delay=0.5, disable=None
            )

        def step_complete(self, phase_name: str, step: int) -> bool:
            if (bar := bars.get(phase_name)) is not None:
                bar.update(step + 1 - bar.n)
            return not interrupts

        def phase_finish(self, phase_name: str) -> None:
            if (bar := bars.pop(phase_name, None)) is not None:
                bar.close()

    config.progress_monitor = monitor = Monitor()
    try:
        yield
    finally:
        for name in reversed(list(bars)):
            monitor.phase_finish(name)


def _aim(trt: Any, config: Any, architectures: Sequence[str]) -> None:
    config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or a CUDA graph cannot capture it
    config.num_compute_capabilities = len(architectures)
    for index, architecture in enumerate(architectures):
        capability = getattr(trt.ComputeCapability, architecture.upper())
        if not config.set_compute_capability(capability, index):
            raise BackendError(f"TensorRT for RTX refused {architecture}: leave it out")


def _count_plugins(library: TensorRT, plan: bytes) -> int:
    runtime = library.trt.Runtime(library.logger)
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        raise BackendError(f"the new engine does not load ({library.take_error()}): {_PLAIN}")
    form = library.trt.LayerInformationFormat.JSON
    count = plugin.count_in(engine.create_engine_inspector().get_engine_information(form))
    del engine  # before its runtime
    return count
