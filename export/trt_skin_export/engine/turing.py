"""TensorRT for RTX has no fp32 matrix product on Turing, and the head must stay in fp32."""

import numpy as np
import onnx
from onnx import helper

from trt_skin.graph.editing import replace_all, set_constant


def without_head_products(graph: bytes) -> bytes:
    """Write each [B, I] × [I, O] product of the head as a broadcast Mul and a sum."""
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
