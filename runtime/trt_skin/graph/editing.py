"""Small edits to an ONNX graph."""

from collections.abc import Iterable
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import numpy_helper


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
