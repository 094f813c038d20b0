"""The crop as one GridSample, which OpenVINO runs faster than the two matrix products."""

from typing import Any

import numpy as np
import onnx

from trt_skin.graph.editing import replace_all, set_constant


def crop_by_grid(graph: onnx.GraphProto, size: int) -> None:
    nodes: list[onnx.NodeProto] = []

    def add(op: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        name = f"crop/grid_{len(nodes)}"
        sources = [
            each if isinstance(each, str) else set_constant(graph, f"{name}.{index}", each)
            for index, each in enumerate(inputs)
        ]
        nodes.append(onnx.helper.make_node(op, sources, [name], name, **attributes))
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
