"""From an ONNX graph to TensorRT's plan."""

from collections.abc import Sequence
from typing import Any

import onnx
import onnx.inliner

from trt_skin.backends.base import INPUT
from trt_skin.backends.cuda.library import TensorRT
from trt_skin.errors import BackendError
from trt_skin_export.engine.turing import without_head_products
from trt_skin_kernels import DOMAIN, OP_TYPE, plugin

_PLAIN = "build with --farm layers"


def compile_plan(
    library: TensorRT,
    graph: bytes,
    batch_sizes: Sequence[int],
    architectures: Sequence[str],
    fused: bool,
) -> bytes:
    """TensorRT 11 builds for the current GPU; TensorRT for RTX builds for `architectures`.

    With `fused`, every FARM attention in the plan is the plugin, or this raises `BackendError`.
    """
    trt = library.trt
    if library.is_rtx and "sm75" in architectures:
        graph = without_head_products(graph)
    library.take_error()
    builder = trt.Builder(library.logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, library.logger)
    if fused:
        plugin.register()
    if not parser.parse(graph if fused else _inlined(graph)):
        cause = " ".join(str(parser.get_error(0)).split()) if parser.num_errors else "no reason"
        raise BackendError(f"{library} cannot read the graph ({cause}): export the bundle again")
    attentions = count_attentions(graph)
    if fused and plugin.label_layers(network) != attentions:
        raise BackendError(f"the parser of {library} passed over the FARM plugin: {_PLAIN}")

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    row = tuple(network.get_input(0).shape)[1:]
    for size in batch_sizes:
        # One shape to a profile: ahead-of-time plugins leak memory when shapes change.
        profile = builder.create_optimization_profile()
        profile.set_shape(INPUT, (size, *row), (size, *row), (size, *row))
        config.add_optimization_profile(profile)
    if library.is_rtx:
        _aim(trt, config, architectures)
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


def _inlined(graph: bytes) -> bytes:
    """With the function bodies in place of their nodes, no registered plugin can be chosen."""
    return onnx.inliner.inline_local_functions(onnx.load_from_string(graph)).SerializeToString()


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
