"""Joining the extractor's graph and the head's into the one that a bundle stores."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from trt_skin.backends.base import Outputs
from trt_skin.graph.editing import prune, replace_all
from trt_skin_export.graph.trace import EXTRACTED


def narrow_weights(graph: onnx.GraphProto) -> None:
    """Store in fp16, behind a Cast, each sizeable weight that loses nothing by it."""
    readers = {name: node.name.split("/")[0] for node in graph.node for name in node.input}
    casts = []
    for tensor in graph.initializer:
        weight = numpy_helper.to_array(tensor)
        if weight.dtype != np.float32 or weight.ndim < 2 or weight.size < 256:
            continue
        # Folding a norm whose scale is 1 still leaves an error in the last bits.
        if np.allclose(half := weight.astype(np.float16), weight, rtol=2e-6, atol=0):
            name, stored = tensor.name, f"{tensor.name}_fp16"
            tensor.CopyFrom(numpy_helper.from_array(half, stored))
            label = f"{readers[name]}/Widen_{name.replace('/', '_')}"
            casts.append(helper.make_node("Cast", [stored], [name], label, to=TensorProto.FLOAT))
    replace_all(graph.node, [*casts, *graph.node])


def with_head(extractor: onnx.ModelProto, head: onnx.ModelProto) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(extractor)
    model.graph.node.extend(head.graph.node)
    model.graph.initializer.extend(head.graph.initializer)
    _set_outputs(model.graph, [*extractor.graph.output, *head.graph.output], Outputs._fields)
    del model.graph.value_info[:]
    onnx.checker.check_model(model, full_check=True)
    return model


def without_head(model: onnx.ModelProto) -> onnx.ModelProto:
    _set_outputs(model.graph, list(model.graph.output), EXTRACTED)
    replace_all(model.graph.node, (n for n in model.graph.node if not n.name.startswith("head/")))
    prune(model.graph)
    return model


def _set_outputs(
    graph: onnx.GraphProto, values: list[onnx.ValueInfoProto], names: tuple[str, ...]
) -> None:
    by_name = {value.name: value for value in values}
    replace_all(graph.output, (by_name[name] for name in names))
