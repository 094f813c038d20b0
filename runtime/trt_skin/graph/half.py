"""The 16-bit graphs: the networks and the crop are halved; the box, head and outputs are not."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from trt_skin.errors import BackendError
from trt_skin.graph.editing import constants, replace_all, set_constant

HALF_SCOPES = ("input/", "segmenter/", "crop/", "backbone/")

FLOAT = TensorProto.FLOAT
HALF_TYPES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
_BF16_SPARED = 4  # convolutions
_FP32_ONLY = ("Range", "Constant", "ConstantOfShape")  # their readers cast what they give
# A mean's sum passes fp16's 65,504 on a blank or noisy frame, though the mean itself is small.
_SUMS = ("ReduceMean", "ReduceSum", "GlobalAveragePool")
_FP32_INPUTS = {("Resize", 1), ("Resize", 2)}  # the region and the scales


def to_half(model: onnx.ModelProto, precision: str) -> None:
    """Retype the networks' nodes, with a Cast wherever a tensor meets the other type."""
    graph, narrow = model.graph, HALF_TYPES[precision]
    weights = constants(graph)
    types = dict.fromkeys(_float_tensors(model), FLOAT)
    outputs = {output.name for output in graph.output}
    nodes: list[onnx.NodeProto] = []
    copies: set[str] = set()

    def as_type(name: str, wanted: int, scope: str) -> str:
        if types.get(name, wanted) == wanted:
            return name
        copy = f"{name}.{precision if wanted == narrow else 'fp32'}"
        if copy not in copies:
            copies.add(copy)
            if name in weights:
                set_constant(graph, copy, _halved(name, weights[name], precision))
            else:
                nodes.append(helper.make_node("Cast", [name], [copy], f"{scope}/{copy}", to=wanted))
        return copy

    halved = _halved_nodes(graph, precision)
    for node in graph.node:
        half = node.name in halved
        scope = node.name.partition("/")[0]
        for index, name in enumerate(node.input):
            if node.op_type not in ("Cast", "Shape"):  # these two read any type
                keep = not half or (node.op_type, index) in _FP32_INPUTS
                node.input[index] = as_type(name, FLOAT if keep else narrow, scope)
        nodes.append(node)
        for index, name in enumerate(node.output):
            if not half or name not in types:
                continue
            if node.op_type == "Cast":
                next(each for each in node.attribute if each.name == "to").i = narrow
            if name in outputs:
                node.output[index] = inner = f"{name}.{precision}"
                copies.add(inner)
                nodes.append(helper.make_node("Cast", [inner], [name], f"{scope}/{name}", to=FLOAT))
            else:
                types[name] = narrow
    replace_all(graph.node, nodes)


def round_as_fp16(model: onnx.ModelProto) -> None:
    """Round to fp16 and back whatever the halved nodes read and write, weights included."""
    graph, floats = model.graph, set(_float_tensors(model))
    halved = _halved_nodes(graph, "fp16")
    nodes: list[onnx.NodeProto] = []

    def round_into(target: str, source: str) -> None:
        narrow = f"{source}.fp16"
        nodes.append(helper.make_node("Cast", [source], [narrow], to=TensorProto.FLOAT16))
        nodes.append(helper.make_node("Cast", [narrow], [target], to=FLOAT))

    rounded: dict[str, str] = {}
    for node in graph.node:
        if node.name not in halved:
            nodes.append(node)
            continue
        for index, name in enumerate(node.input):
            if name in floats and (node.op_type, index) not in _FP32_INPUTS:
                if name not in rounded:
                    rounded[name] = f"{name}.rounded"
                    round_into(rounded[name], name)
                node.input[index] = rounded[name]
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in floats:
                node.output[index], rounded[name] = f"{name}.exact", name
                round_into(name, node.output[index])
    replace_all(graph.node, nodes)


def _halved_nodes(graph: onnx.GraphProto, precision: str) -> set[str]:
    """bf16 rounds a bright pixel to whole levels, which the classifier sees as texture.

    So there the crop and the backbone's first layers stay in fp32.
    """
    names, convolutions = set(), 0
    for node in graph.node:
        convolutions += node.name.startswith("backbone/") and node.op_type == "Conv"
        early = node.name.startswith("backbone/") and convolutions <= _BF16_SPARED
        spared = precision == "bf16" and (early or node.name.startswith(("input/", "crop/")))
        spared |= precision == "fp16" and node.op_type in _SUMS
        if node.name.startswith(HALF_SCOPES) and node.op_type not in _FP32_ONLY and not spared:
            names.add(node.name)
    return names


def _float_tensors(model: onnx.ModelProto) -> list[str]:
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    values = [*graph.input, *graph.value_info, *graph.output]
    names = [value.name for value in values if value.type.tensor_type.elem_type == FLOAT]
    return names + [tensor.name for tensor in graph.initializer if tensor.data_type == FLOAT]


def _halved(name: str, value: np.ndarray, precision: str) -> np.ndarray:
    largest = np.abs(value[np.isfinite(value)]).max(initial=0)
    if precision == "fp16" and largest > np.finfo(np.float16).max:
        raise BackendError(f"the constant {name} is too large for fp16: use precision fp32")
    return value.astype(helper.tensor_dtype_to_np_dtype(HALF_TYPES[precision]))
