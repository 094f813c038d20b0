"""From a bundle's stored graph to the graph of one precision.

TensorRT has no precision flags: it follows the types and the Q/DQ nodes of the graph.
"""

import onnx

from trt_skin.bundle import SEGMENT, BundleGraph
from trt_skin.errors import BackendError
from trt_skin.graph.editing import crop_by_grid, inlined, prune, widen_weights
from trt_skin.graph.half import HALF_TYPES, round_as_fp16, to_half
from trt_skin.graph.quantise import to_int8

PRECISIONS = ("fp16", "fp32", "int8", "bf16")  # bf16 is for OpenVINO: opset 18 has no such Conv


def derive_graph(graph: BundleGraph, precision: str, *, for_openvino: bool = False) -> bytes:
    """The serialised ONNX model. Its input and outputs are the same at every precision."""
    if precision not in PRECISIONS:
        raise BackendError(f"there is no {precision} graph: choose from {', '.join(PRECISIONS)}")
    model, folder = _in_fp32(graph), graph.bundle.folder
    if for_openvino and graph.name != SEGMENT:
        crop_by_grid(model.graph, graph.metadata.network["classifier"]["crop_size"])
    if precision in HALF_TYPES:
        try:
            to_half(model, precision)
        except onnx.shape_inference.InferenceError as error:
            raise BackendError(
                f"{graph.path} has no {precision} form ({str(error).splitlines()[0]}): "
                "export the bundle again"
            ) from error
    elif precision == "int8":
        if not graph.metadata.int8_ranges:
            raise BackendError(f"{folder} has no int8 ranges: use fp16, or export it again")
        to_int8(model.graph, graph.metadata.int8_ranges)
    prune(model.graph)
    derived = model.SerializeToString()
    return inlined(derived) if for_openvino else derived  # it does not read function bodies


def simulate_fp16(graph: BundleGraph) -> bytes:
    """An fp32 graph that rounds wherever the fp16 graph does, which a CPU's runtime would not."""
    model = _in_fp32(graph)
    round_as_fp16(model)
    prune(model.graph)
    return model.SerializeToString()


def _in_fp32(graph: BundleGraph) -> onnx.ModelProto:
    model = onnx.load(graph.path)
    widen_weights(model.graph)
    return model
