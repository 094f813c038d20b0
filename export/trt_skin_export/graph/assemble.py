"""A bundle's graph: the head as ONNX nodes, joined to the networks that give its features."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from trt_skin.backends.base import Outputs
from trt_skin.graph.editing import prune, replace_all, set_constant
from trt_skin_training.head.weights import HeadWeights

EXTRACTED = ("mask_logits", "box", "features")

# The steps of `HeadWeights`.
_ANSWERS = """
    x = Sub(features, centre)
    chosen = Gather<axis=1>(x, selected)
    chosen_squares = Mul(chosen, chosen)
    sum = ReduceSum(chosen_squares, by_row)
    positive_sum = Max(sum, tiny)
    length = Sqrt(positive_sum)
    direction = Div(chosen, length)
    cosines = MatMul(direction, landmarks_across)
    gaps = Sub(cosines, one)
    exponents = Mul(gaps, twice_gamma)
    kernel = Exp(exponents)
    scores = MatMul(kernel, beta)
    logits = Add(scores, bias)
    probabilities = Softmax<axis=1>(logits)

    along = MatMul(x, axes)
    axes_across = Transpose(axes)
    explained = MatMul(along, axes_across)
    rest = Sub(x, explained)
    rest_squares = Mul(rest, rest)
    across = ReduceSum(rest_squares, by_row)
    along_squares = Mul(along, along)
    squares = Concat<axis=1>(along_squares, across)
    weighted = Mul(squares, precisions_per_feature)
    distance = ReduceSum<keepdims=0>(weighted, by_row)
    farness = Add(distance, one)
"""
_UNGATED = "familiarity = Div(one, farness)"
_GATED = """
    votes = MatMul(x, gates)
    gate_logits = Add(votes, gate_biases)
    narrowest = ReduceMin<keepdims=0>(gate_logits, by_row)
    opening = Sigmoid(narrowest)
    familiarity = Div(opening, farness)
"""


def head_graph(head: HeadWeights) -> onnx.GraphProto:
    """`features` → `probabilities` and `familiarity`, with every other name under `head/`."""
    graph = onnx.parser.parse_graph(
        f"head (float[batch, {len(head.centre)}] features) => "
        f"(float[batch, {len(head.bias)}] probabilities, float[batch] familiarity) "
        f"{{{_ANSWERS} {_UNGATED if head.gates is None else _GATED}}}"
    )
    public = {value.name for value in (*graph.input, *graph.output)}
    for node in graph.node:
        node.name = f"head/{node.op_type}_{node.output[0]}"
        for names in (node.input, node.output):
            names[:] = [name if name in public else f"head/{name}" for name in names]
    constants = head.tensors() | {
        "landmarks_across": head.landmarks.T,
        "twice_gamma": 2 * head.gamma,
        "precisions_per_feature": head.precisions / len(head.centre),
        "one": np.ones(1, np.float32),
        "tiny": np.full(1, 1e-12, np.float32),
        "by_row": np.ones(1, np.int64),
    }
    for name, array in constants.items():
        set_constant(graph, f"head/{name}", array)
    prune(graph)
    narrow_weights(graph)
    return graph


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


def with_head(extractor: onnx.ModelProto, weights: HeadWeights) -> onnx.ModelProto:
    model, head = onnx.ModelProto(), head_graph(weights)
    model.CopyFrom(extractor)
    model.graph.node.extend(head.node)
    model.graph.initializer.extend(head.initializer)
    _set_outputs(model.graph, [*extractor.graph.output, *head.output], Outputs._fields)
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
