from dataclasses import astuple, replace

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from trt_skin.backends.base import INPUT, Outputs
from trt_skin.backends.cuda.verify import CEILINGS, Gap, limits, run_on_cpu, sample_frames
from trt_skin.backends.onnxruntime import cpu_session
from trt_skin.bundle import Bundle
from trt_skin.errors import BackendError
from trt_skin.graph.editing import without_head_products
from trt_skin.graph.half import to_half
from trt_skin.graph.precision import derive_graph, simulate_fp16
from trt_skin.synthetic import draw
from trt_skin_kernels import OP_TYPE
from trt_skin_training.networks.pipeline import load_graph


def run(graph, bundle):
    size = bundle.metadata.frame_size
    frames = np.stack([draw(seed, size, size)[0] for seed in range(3)])
    return Outputs(*cpu_session(graph, 1).run(Outputs._fields, {INPUT: frames}))


def typed(bundle, precision):
    """The graph, and the element type of each of its tensors."""
    model = onnx.load_from_string(derive_graph(*bundle.graphs(), precision))
    onnx.checker.check_model(model, full_check=True)
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    values = [*graph.input, *graph.value_info, *graph.output]
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    return graph, types | {tensor.name: tensor.data_type for tensor in graph.initializer}


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_each_precision_answers_as_the_stored_graph_does(tiny_bundle, precision):
    found = run(derive_graph(*tiny_bundle.graphs(), precision), tiny_bundle)
    gap = Gap.between(found, run(tiny_bundle.graphs()[0].path, tiny_bundle))
    assert {each.dtype for each in found} == {np.dtype(np.float32)}
    assert gap.mask <= CEILINGS[precision].mask and gap.features <= CEILINGS[precision].features
    assert (gap.mask > 1e-5) == (precision != "fp32")


def test_fp32_holds_no_fp16(tiny_bundle):
    assert TensorProto.FLOAT16 not in typed(tiny_bundle, "fp32")[1].values()


def test_fp16_halves_the_networks_and_spares_the_box_and_the_head(tiny_bundle):
    graph, types = typed(tiny_bundle, "fp16")
    heavy = [node for node in graph.node if node.op_type in ("Conv", OP_TYPE)]
    assert OP_TYPE in {node.op_type for node in heavy}
    assert {types[name] for node in heavy for name in node.input} == {TensorProto.FLOAT16}
    spared = [node for node in graph.node if node.name.startswith(("box/", "head/"))]
    assert len(spared) > 20
    assert TensorProto.FLOAT16 not in {types[name] for node in spared for name in node.output}


def test_fp16_takes_every_mean_in_fp32(tiny_bundle):
    graph, types = typed(tiny_bundle, "fp16")
    means = [node for node in graph.node if node.op_type in ("ReduceMean", "GlobalAveragePool")]
    assert any(node.name.startswith("backbone/") for node in means)
    assert {types[node.input[0]] for node in means} == {TensorProto.FLOAT}


def test_the_simulation_rounds_to_fp16(tiny_bundle):
    (graph,) = tiny_bundle.graphs()
    logits = run(simulate_fp16(graph), tiny_bundle).mask_logits
    exact = run(graph.path, tiny_bundle).mask_logits
    assert np.array_equal(logits, logits.astype(np.float16)) and not np.array_equal(logits, exact)
    np.testing.assert_allclose(logits, exact, atol=0.02 * np.abs(exact).max())


@pytest.mark.parametrize("name", ["tiny", "shipped"])
def test_the_first_loads_limits_have_room_for_pytorchs_fp16(tiny_bundle, name):
    (graph,) = (tiny_bundle if name == "tiny" else Bundle.open()).graphs()
    frames = sample_frames(graph)
    expected, network = run_on_cpu(graph.path, graph, frames), load_graph(graph)
    network.set_precision(torch.float16)
    found = Outputs(*(each.float().numpy() for each in network(torch.from_numpy(np.stack(frames)))))
    gap, limit = Gap.between(found, expected), limits(graph, "fp16", frames, expected)
    assert Gap(*(2 * each for each in astuple(gap))).within(limit), (gap, limit)


def test_bf16_spares_the_crop_and_the_backbones_first_layers(tiny_bundle):
    graph = onnx.load_from_string(derive_graph(*tiny_bundle.graphs(), "bf16")).graph
    stored = {tensor.name: tensor.data_type for tensor in graph.initializer}

    def filters(part):
        convs = [n for n in graph.node if n.op_type == "Conv" and n.name.startswith(part)]
        return [stored[conv.input[1]] for conv in convs]

    assert set(filters("segmenter/")) == set(filters("backbone/")[4:]) == {TensorProto.BFLOAT16}
    assert filters("backbone/")[:4] == [TensorProto.FLOAT] * 4
    assert not [n for n in graph.node if n.name.startswith("crop/") and n.op_type == "Cast"]


def test_int8_is_symmetric_by_channel_and_spares_the_sensitive_layers(tiny_bundle):
    graph, _ = typed(tiny_bundle, "int8")
    makers = {name: node for node in graph.node for name in node.output}
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    quantised = [node for node in convolutions if node.input[1] in makers]
    assert quantised and convolutions[0] not in quantised
    for node in quantised:
        assert helper.get_node_attr_value(node, "group") == 1
        activation, weight = (makers[name] for name in node.input[:2])
        assert activation.op_type == weight.op_type == "DequantizeLinear"
        whole, scale, zero = (values[name] for name in weight.input)
        assert whole.dtype == np.int8 and scale.shape == (len(whole),) and not zero.any()
    quantisers = [node for node in graph.node if node.op_type == "QuantizeLinear"]
    assert not any(node.name.startswith("head/") for node in quantisers)
    assert not any(node.name.startswith("box/") for node in quantisers)


def test_turings_head_has_no_matrix_product_and_the_same_answers(tiny_bundle):
    graph = derive_graph(*tiny_bundle.graphs(), "fp32")
    rewritten = without_head_products(graph)
    nodes = onnx.load_from_string(rewritten).graph.node
    assert not {"MatMul", "Gemm"} & {
        each.op_type for each in nodes if each.name.startswith("head/")
    }
    for ours, theirs in zip(run(rewritten, tiny_bundle), run(graph, tiny_bundle), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3)


def test_what_cannot_be_derived_says_why(tiny_bundle):
    with pytest.raises(BackendError, match="choose from fp16, fp32, int8"):
        derive_graph(*tiny_bundle.graphs(), "fp8")
    bare = replace(tiny_bundle, metadata=replace(tiny_bundle.metadata, int8_ranges={}))
    with pytest.raises(BackendError, match="no int8 ranges"):
        derive_graph(*bare.graphs(), "int8")


def test_a_constant_that_would_overflow_fp16_is_refused():
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    node = helper.make_node("Mul", ["x", "big"], ["y"], "backbone/Mul")
    big = numpy_helper.from_array(np.float32([1e6]), "big")
    with pytest.raises(BackendError, match="big is too large for fp16"):
        to_half(helper.make_model(helper.make_graph([node], "g", [x], [y], [big])), "fp16")
