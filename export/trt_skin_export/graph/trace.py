"""PyTorch modules → ONNX graphs whose node names say which part of the pipeline they are."""

import ast
from collections.abc import Sequence

import onnx
import torch
from torch import Tensor, nn

from trt_skin.backends.base import INPUT
from trt_skin_export.graph.assemble import EXTRACTED
from trt_skin_export.graph.farm import as_custom_node
from trt_skin_training.networks.pipeline import Extractor, Segment
from trt_skin_training.networks.portable import to_onnx

# `derive_graph` reads these prefixes to decide which nodes may leave fp32.
_PARTS = {"segmenter": "segmenter", "backbone": "backbone", "crop": "crop"}
_PARTS |= dict.fromkeys(["host_mask", "guard", "box", "black_out", "sampling"], "box")


def trace_extractor(extractor: Extractor) -> onnx.ModelProto:
    size = extractor.backbone.config.frame_size
    frames = torch.zeros(2, size, size, 3 if extractor.host_mask is None else 4, dtype=torch.uint8)
    with as_custom_node(extractor):
        return _trace(extractor, frames, EXTRACTED)


def trace_segment(segment: Segment) -> onnx.ModelProto:
    size = segment.segmenter.config.frame_size
    frames = torch.zeros(2, size, size, 3, dtype=torch.uint8)
    return _trace(segment, frames, EXTRACTED[:1])


def _trace(module: nn.Module, example: Tensor, outputs: Sequence[str]) -> onnx.ModelProto:
    model = to_onnx(module, example, INPUT, outputs)
    _rename(model.graph, "input", keep={INPUT, *outputs})
    return model


def _rename(graph: onnx.GraphProto, default: str, keep: set[str]) -> None:
    """Name nodes and tensors by their part, and drop the exporter's notes of source paths."""
    names = {t.name: f"{default}/weight_{i}" for i, t in enumerate(graph.initializer)}
    for index, node in enumerate(graph.node):
        notes = {entry.key: entry.value for entry in node.metadata_props}
        scopes = ast.literal_eval(notes.get("pkg.torch.onnx.name_scopes", "[]"))
        owners = [_PARTS[top] for scope in scopes if (top := scope.split(".")[0]) in _PARTS]
        # A node that the optimiser made has no scope, and belongs with what it reads.
        inherited = [names[name].split("/")[0] for name in node.input[:1] if name in names]
        node.name = f"{[*owners, *inherited, default][0]}/{node.op_type}_{index}"
        names |= {name: f"{node.name}:{i}" for i, name in enumerate(node.output)}
    for node in graph.node:
        for tensors in (node.input, node.output):
            tensors[:] = [name if name in keep else names.get(name, name) for name in tensors]
    for value in (*graph.initializer, *graph.value_info):
        value.name = value.name if value.name in keep else names.get(value.name, value.name)
    items = (*graph.node, *graph.initializer, *graph.input, *graph.output, *graph.value_info)
    for item in (graph, *items):
        del item.metadata_props[:]
