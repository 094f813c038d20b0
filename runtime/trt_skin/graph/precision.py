"""From a bundle's stored graph to the graph of one precision.

TensorRT has no precision flags: it follows the types and the Q/DQ nodes of the graph.
"""

from trt_skin.bundle import SEGMENT, BundleGraph
from trt_skin.errors import BackendError

try:
    import onnx
except ModuleNotFoundError as error:
    raise BackendError("this precision needs the onnx package: pip install onnx") from error

from trt_skin.graph.editing import constants, prune, set_constant
from trt_skin.graph.grid_crop import crop_by_grid
from trt_skin.graph.half import HALF_TYPES, to_half
from trt_skin.graph.quantise import to_int8

PRECISIONS = ("fp16", "fp32", "int8", "bf16")  # bf16 is for OpenVINO: opset 18 has no such Conv


def derive_graph(graph: BundleGraph, precision: str, *, grid_crop: bool = False) -> bytes:
    """The serialised ONNX model. Its input and outputs are the same at every precision."""
    if precision not in PRECISIONS:
        raise BackendError(f"there is no {precision} graph: choose from {', '.join(PRECISIONS)}")
    model = onnx.load(graph.path)
    _widen_weights(model.graph)
    if grid_crop and graph.name != SEGMENT:
        crop_by_grid(model.graph, graph.metadata.network["classifier"]["crop_size"])
    if precision in HALF_TYPES:
        to_half(model, precision)
    elif precision == "int8":
        if not graph.metadata.int8_ranges:
            raise BackendError(
                f"{graph.bundle.folder} has no int8 ranges: use fp16, or export it again"
            )
        to_int8(model.graph, graph.metadata.int8_ranges)
    prune(model.graph)
    return model.SerializeToString()


def _widen_weights(graph: onnx.GraphProto) -> None:
    """Replace each stored fp16 weight and its Cast by an fp32 weight."""
    stored = constants(graph)
    for node in list(graph.node):
        if node.op_type == "Cast" and node.input[0] in stored:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(
                onnx.helper.get_node_attr_value(node, "to")
            )
            set_constant(graph, node.output[0], stored[node.input[0]].astype(dtype))
            graph.node.remove(node)
