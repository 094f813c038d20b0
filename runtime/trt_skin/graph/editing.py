"""Edits to an ONNX graph that leave its answers as they are."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from numpy.typing import NDArray
from onnx import helper, numpy_helper


def constants(graph: onnx.GraphProto) -> dict[str, NDArray[Any]]:
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}


def set_constant(graph: onnx.GraphProto, name: str, value: NDArray[Any]) -> str:
    graph.initializer.append(numpy_helper.from_array(value, name))
    return name


def replace_all(field: Any, items: Iterable[Any]) -> None:
    """Set a repeated protobuf field to `items`, which may be drawn from it."""
    items = list(items)
    del field[:]
    field.extend(items)


def prune(graph: onnx.GraphProto) -> None:
    """Drop the weights that nothing reads, and the type notes that an edit may have outdated."""
    read = {name for node in graph.node for name in node.input}
    replace_all(graph.initializer, (each for each in graph.initializer if each.name in read))
    del graph.value_info[:]


def widen_weights(graph: onnx.GraphProto) -> None:
    """Replace each stored fp16 weight and its Cast by an fp32 weight."""
    stored = constants(graph)
    for node in list(graph.node):
        if node.op_type == "Cast" and node.input[0] in stored:
            dtype = helper.tensor_dtype_to_np_dtype(helper.get_node_attr_value(node, "to"))
            set_constant(graph, node.output[0], stored[node.input[0]].astype(dtype))
            graph.node.remove(node)


def crop_by_grid(graph: onnx.GraphProto, size: int) -> None:
    """The crop as one GridSample, which OpenVINO runs faster than the two matrix products."""
    nodes: list[onnx.NodeProto] = []

    def add(op: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        name = f"crop/grid_{len(nodes)}"
        sources = [
            each if isinstance(each, str) else set_constant(graph, f"{name}.{index}", each)
            for index, each in enumerate(inputs)
        ]
        nodes.append(helper.make_node(op, sources, [name], name, **attributes))
        return name

    # GridSample takes points from -1 to 1, as [batch, y, x, xy].
    box = add("Sub", add("Add", "box", "box"), np.array(1, np.float32))
    box = add("Reshape", box, np.array([-1, 1, 1, 4]))
    low, high = (add("Gather", box, np.array(xy), axis=3) for xy in ([0, 1], [2, 3]))
    centres = (np.arange(size, dtype=np.float32) + 0.5) / size
    grid = add(
        "Add", add("Mul", add("Sub", high, low), np.stack(np.meshgrid(centres, centres), -1)), low
    )
    images = next(node for node in graph.node if node.name.startswith("crop/MatMul")).input[1]
    add("GridSample", images, grid, padding_mode="border")

    end = max(i for i, node in enumerate(graph.node) if node.name.startswith("crop/"))
    nodes[-1].output[0] = graph.node[end].output[0]
    before = [node for node in graph.node[:end] if not node.name.startswith("crop/")]
    replace_all(graph.node, [*before, *nodes, *graph.node[end + 1 :]])


def without_head_products(graph: bytes) -> bytes:
    """Write each [B, I] × [I, O] product of the head as a broadcast Mul and a sum.

    TensorRT for RTX has no fp32 matrix product on Turing, and the head must stay in fp32.
    """
    model = onnx.load_from_string(graph)
    last = set_constant(model.graph, "head/last_axis", np.array([-1]))
    inner = set_constant(model.graph, "head/inner_axis", np.array([-2]))
    nodes = []
    for node in model.graph.node:
        if node.op_type != "MatMul" or not node.name.startswith("head/"):
            nodes.append(node)
            continue
        rows, matrix = node.input
        columns, terms = f"{node.name}.columns", f"{node.name}.terms"
        nodes += [
            helper.make_node("Unsqueeze", [rows, last], [columns], columns),
            helper.make_node("Mul", [columns, matrix], [terms], terms),
            helper.make_node("ReduceSum", [terms, inner], node.output, node.name, keepdims=0),
        ]
    replace_all(model.graph.node, nodes)
    return model.SerializeToString()


def inlined(graph: bytes) -> bytes:
    """With each function's body in place of its node."""
    return onnx.inliner.inline_local_functions(onnx.load_from_string(graph)).SerializeToString()
