"""The int8 graph: symmetric Q/DQ pairs, the one form that both TensorRT and ONNX Runtime take."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from trt_skin.graph.editing import constants, replace_all, set_constant

SPARED = 3  # how many of each network's first convolutions stay in fp32

_LEVELS = 127
_LEAST_REACH = 1e-8  # TensorRT refuses a scale of zero


def quantised_inputs(graph: onnx.GraphProto) -> list[str]:
    """The tensors that `to_int8` needs a range for."""
    return list(dict.fromkeys(node.input[0] for node in _quantised(graph)))


def _quantised(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The dense convolutions past each network's first.

    The first layers and the depthwise ones are spared: their channels differ so much in scale
    that one step size for a whole tensor changes a quarter of MobileNetV3's labels.
    """
    depths: Counter[str] = Counter()
    for node in graph.node:
        if node.op_type == "Conv":
            depths[scope := node.name.partition("/")[0]] += 1
            dense = all(each.i == 1 for each in node.attribute if each.name == "group")
            if dense and depths[scope] > SPARED:
                yield node


def to_int8(graph: onnx.GraphProto, ranges: Mapping[str, Sequence[float]]) -> None:
    """Quantise the input and, by channel, the weights of each dense Conv that has a range."""
    weights = constants(graph)
    nodes: list[onnx.NodeProto] = []
    restored: set[str] = set()

    def through_int8(name: str, scope: str) -> str:
        narrow, wide = f"{name}.int8", f"{name}.restored"
        if wide in restored:
            return wide
        restored.add(wide)
        weight = weights.get(name)
        reach = np.abs(ranges[name]).max() if weight is None else _reach_by_channel(weight)
        scale = np.asarray(np.maximum(reach, _LEAST_REACH) / _LEVELS, np.float32)
        steps = [
            set_constant(graph, f"{name}.scale", scale),
            set_constant(graph, f"{name}.zero", np.zeros(scale.shape, np.int8)),
        ]
        if weight is None:
            nodes.append(
                helper.make_node("QuantizeLinear", [name, *steps], [narrow], scope + narrow)
            )
        else:
            set_constant(graph, narrow, np.rint(weight.T / scale).T.astype(np.int8))
        axis: dict[str, Any] = {} if weight is None else {"axis": 0}
        nodes.append(
            helper.make_node("DequantizeLinear", [narrow, *steps], [wide], scope + wide, **axis)
        )
        return wide

    chosen = {node.name for node in _quantised(graph)}
    for node in graph.node:
        if node.name in chosen and node.input[0] in ranges and node.input[1] in weights:
            scope = node.name.partition("/")[0] + "/"
            node.input[:2] = [through_int8(name, scope) for name in node.input[:2]]
        nodes.append(node)
    replace_all(graph.node, nodes)


def _reach_by_channel(weight: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.abs(weight).reshape(len(weight), -1).max(axis=1)
