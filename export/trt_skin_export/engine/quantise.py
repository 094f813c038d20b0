"""The int8 graph: symmetric Q/DQ pairs, the one form that both TensorRT and ONNX Runtime take."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from trt_skin_export.engine.editing import constants, replace_all, set_constant

_LEVELS = 127
_LEAST_REACH = 1e-8  # TensorRT refuses a scale of zero


def to_int8(graph: onnx.GraphProto, ranges: Mapping[str, Sequence[float]]) -> None:
    """Quantise each tensor in `ranges`, and by channel the weights of each Conv that reads one."""
    weights = constants(graph)
    nodes: list[onnx.NodeProto] = []
    restored: dict[str, str] = {}  # a tensor's name, and the name of its dequantised form

    def parameters(name: str, scale: NDArray[np.float32]) -> list[str]:
        zero = np.zeros(scale.shape, np.int8)
        return [
            set_constant(graph, f"{name}.scale", scale),
            set_constant(graph, f"{name}.zero", zero),
        ]

    def add(op_type: str, inputs: list[str], output: str, scope: str, **axis: int) -> str:
        nodes.append(helper.make_node(op_type, inputs, [output], f"{scope}/{output}", **axis))  # type: ignore[arg-type]
        return output

    for node in graph.node:
        scope = node.name.partition("/")[0]
        name = node.input[1] if node.op_type == "Conv" and node.input[0] in ranges else None
        if name in weights and name not in restored:
            weight = weights[name]
            scale = _scale(np.abs(weight).reshape(len(weight), -1).max(axis=1))
            whole = np.rint(weight / scale.reshape(-1, *[1] * (weight.ndim - 1))).astype(np.int8)
            inputs = [set_constant(graph, f"{name}.int8", whole), *parameters(name, scale)]
            restored[name] = add("DequantizeLinear", inputs, f"{name}.dq", scope, axis=0)
        replace_all(node.input, (restored.get(each, each) for each in node.input))
        nodes.append(node)
        for name in node.output:
            if name in ranges:
                shared = parameters(name, _scale(np.abs(ranges[name]).max()))
                narrow = add("QuantizeLinear", [name, *shared], f"{name}.q", scope)
                restored[name] = add("DequantizeLinear", [narrow, *shared], f"{name}.dq", scope)
    replace_all(graph.node, nodes)


def _scale(reach: NDArray[np.floating]) -> NDArray[np.float32]:
    return np.asarray(np.maximum(reach, _LEAST_REACH) / _LEVELS, np.float32)
