"""PyTorch modules → ONNX graphs whose node names say which part of the pipeline they are."""

import ast
import logging
import warnings
from collections.abc import Sequence

import onnx
import torch
from torch import Tensor, nn

from trt_skin.backends.base import INPUT
from trt_skin_export.graph.farm import as_custom_node
from trt_skin_training.networks.head import Head
from trt_skin_training.networks.pipeline import Extractor, Segment

OPSET = 18
IR_VERSION = 10
EXTRACTED = ("mask_logits", "box", "features")
# `derive_graph` reads these prefixes to decide which nodes may leave fp32.
_PARTS = {"segmenter": "segmenter", "backbone": "backbone", "crop": "crop"}
_PARTS |= dict.fromkeys(["host_mask", "guard", "box", "black_out", "sampling"], "box")


def trace_extractor(extractor: Extractor) -> onnx.ModelProto:
    size = extractor.backbone.config.frame_size
    frames = torch.zeros(2, size, size, 3 if extractor.host_mask is None else 4, dtype=torch.uint8)
    with as_custom_node(extractor):
        return _trace(extractor, frames, INPUT, EXTRACTED, "input")


def trace_segment(segment: Segment) -> onnx.ModelProto:
    size = segment.segmenter.config.frame_size
    frames = torch.zeros(2, size, size, 3, dtype=torch.uint8)
    return _trace(segment, frames, INPUT, EXTRACTED[:1], "input")


def trace_head(head: Head) -> onnx.ModelProto:
    features = torch.zeros(2, len(head.centre))
    return _trace(head, features, "features", ("probabilities", "familiarity"), "head")


def _trace(
    module: nn.Module, example: Tensor, source: str, outputs: Sequence[str], part: str
) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            module.eval(),
            (example,),
            input_names=[source],
            output_names=outputs,
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    model.ir_version = IR_VERSION
    _rename(model.graph, part, keep={source, *outputs})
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
