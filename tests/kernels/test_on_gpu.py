"""The kernel on a real GPU: through the driver, PyTorch and TensorRT 11."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.kernels.cases import TOLERANCE, make_inputs, relative_error
from trt_skin_kernels import DOMAIN, MAX_SIZE, NODE_ATTRIBUTES, OP_TYPE, plugin

pytestmark = pytest.mark.gpu
sanitize = pytest.importorskip("tests.kernels.sanitize")
torch = pytest.importorskip("torch")
torch_op = pytest.importorskip("trt_skin_kernels.torch_op")
both_types = pytest.mark.parametrize("dtype", ["float16", "float32"])


def upload(inputs):
    return [torch.from_numpy(x).cuda() for x in inputs]


def assert_right(out, inputs):
    assert relative_error(out.cpu().numpy(), inputs) <= TOLERANCE


def test_every_size_and_type_matches_the_reference():
    assert sanitize.main(range(1, MAX_SIZE + 1)) == 0


@both_types
@pytest.mark.parametrize("size", [7, 8, 14, 16, 32, 64])
def test_the_op_matches_the_reference(size, dtype):
    inputs = make_inputs((3, 101, size, size), dtype)
    tensors = upload(inputs)
    assert torch_op.uses_kernel(*tensors)
    assert_right(torch_op.farm_attention(*tensors), inputs)


def test_the_op_takes_any_layout_offset_and_thread():
    inputs = make_inputs((3, 5, 7, 7), "float16")
    q, k, v, a = (x[1:] for x in upload(inputs))
    with ThreadPoolExecutor(1) as pool:
        k = k.to(memory_format=torch.channels_last)
        out = pool.submit(torch_op.farm_attention_kernel, q, k, v, a).result()
    assert_right(out, [x[1:] for x in inputs])


def test_a_captured_op_reads_new_inputs_at_each_replay():
    inputs = make_inputs((2, 192, 14, 14), "float16")
    buffers = [torch.zeros_like(x) for x in upload(inputs)]
    torch_op.farm_attention_kernel(*buffers)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = torch_op.farm_attention_kernel(*buffers)
    for buffer, x in zip(buffers, upload(inputs), strict=True):
        buffer.copy_(x)
    graph.replay()
    assert_right(out, inputs)


def test_the_op_refuses_a_map_past_the_limit():
    with pytest.raises(ValueError, match="not 65×65"):
        torch_op.farm_attention(*upload(make_inputs((1, 1, 65, 65), "float16")))


def one_node_model(shape, dtype):
    helper = pytest.importorskip("onnx.helper")
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    *inputs, out = (
        helper.make_tensor_value_info(name, kind, ["n", *shape[1:]]) for name in "qkvao"
    )
    node = helper.make_node(OP_TYPE, list("qkva"), ["o"], domain=DOMAIN, **NODE_ATTRIBUTES)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(DOMAIN, 1)]
    graph = helper.make_graph([node], "farm", inputs, [out])
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


@both_types
@pytest.mark.parametrize("size", [7, 14, 32])
def test_an_engine_contains_the_plugin_and_matches_the_reference(size, dtype):
    trt = pytest.importorskip("tensorrt", minversion="11")
    shape = (3, 101, size, size)
    plugin.register()
    logger = trt.Logger()
    builder, runtime = trt.Builder(logger), trt.Runtime(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(one_node_model(shape, dtype))
    assert plugin.label_layers(network) == 1
    profile = builder.create_optimization_profile()
    for name in "qkva":
        profile.set_shape(name, (1, *shape[1:]), (8, *shape[1:]), (8, *shape[1:]))
    config.add_optimization_profile(profile)
    engine = runtime.deserialize_cuda_engine(builder.build_serialized_network(network, config))
    inspector = engine.create_engine_inspector()
    information = inspector.get_engine_information(trt.LayerInformationFormat.JSON)
    assert plugin.count_in(information) == 1, information

    inputs = make_inputs(shape, dtype)
    tensors = upload(inputs)
    out = torch.full_like(tensors[0], torch.nan)
    context = engine.create_execution_context()
    for name in "qkva":
        context.set_input_shape(name, shape)
    for name, tensor in zip("qkvao", [*tensors, out], strict=True):
        context.set_tensor_address(name, tensor.data_ptr())
    assert context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
    assert_right(out, inputs)
