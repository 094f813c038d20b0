"""The PyTorch op with no GPU: its layers, its routing, and what it hands to the driver."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels.cases import make_inputs, reference, relative_error
from trt_skin_kernels import torch_op


def tensors(shape, dtype):
    return [torch.from_numpy(x) for x in make_inputs(shape, dtype)]


def test_the_reference_agrees_with_a_case_worked_by_hand():
    # sigmoid(q·k) = [[1/2, 3/4], [1/2, 1/2]]; times v, [[11/4, 4], [2, 3]]; a swaps the columns.
    q, k = [[1, 0], [0, 0]], [[0, np.log(3)], [5, 7]]
    out = reference(q, k, [[1, 2], [3, 4]], [[0, 1], [1, 0]])
    np.testing.assert_allclose(out, np.array([[4, 11 / 4], [3, 2]]) / 4)


@pytest.mark.parametrize("size", [1, 7, 16, 65])
def test_the_cpu_matches_the_reference(size):
    inputs = tensors((2, 3, size, size), "float32")
    out = torch_op.farm_attention(*inputs)
    assert relative_error(out.numpy(), [x.numpy() for x in inputs]) < 1e-5


def test_gradients_reach_all_four_inputs():
    inputs = [x.requires_grad_() for x in tensors((1, 2, 3, 3), "float64")]
    assert torch.autograd.gradcheck(torch_op.farm_attention, inputs)


@pytest.fixture
def fake_gpu(monkeypatch):
    """Makes tensors that claim to be on a GPU of this compute capability, and hold no data."""
    gpu = SimpleNamespace(capability=(8, 6))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: gpu.capability)
    gpu.tensor = lambda dtype=torch.float16, shape=(2, 3, 7, 7), **options: torch.empty(
        shape, dtype=dtype, device="cuda", **options
    )
    with FakeTensorMode():
        yield gpu


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_inference_on_a_gpu_is_one_call_of_the_kernel(fake_gpu, dtype):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            if op.namespace != "prim":
                calls.append(op.name())
            return op(*arguments, **(options or {}))

    x = fake_gpu.tensor(dtype)
    with Recorder():
        out = torch_op.farm_attention(x, x, x, x)
    assert calls == ["trt_skin::farm_attention"]
    assert (out.shape, out.dtype, out.device) == (x.shape, x.dtype, x.device)


def test_gradients_other_types_and_old_gpus_take_the_layers(fake_gpu):
    x, trained = fake_gpu.tensor(), fake_gpu.tensor(requires_grad=True)
    assert not torch_op.uses_kernel(x, x, x, trained)
    with torch.no_grad():
        assert torch_op.uses_kernel(x, x, x, trained)
    assert not torch_op.uses_kernel(*[fake_gpu.tensor(torch.bfloat16)] * 4)
    assert not torch_op.uses_kernel(x, x, x, fake_gpu.tensor(torch.float32))
    fake_gpu.capability = (7, 0)
    assert not torch_op.uses_kernel(x, x, x, x)


def test_the_kernel_refuses_inputs_that_differ(fake_gpu):
    x = fake_gpu.tensor()
    with pytest.raises(ValueError, match=r"q is \[2, 3, 7, 7\].* v is \[1, 3, 7, 7\]"):
        torch_op.farm_attention(x, x, fake_gpu.tensor(shape=(1, 3, 7, 7)), x)


def test_the_driver_gets_contiguous_inputs_and_the_current_stream(monkeypatch):
    driver = pytest.importorskip("trt_skin_kernels.driver")

    def launch(inputs, out, shape, dtype, device, stream):
        def view(address):
            pointer = ctypes.cast(address, ctypes.POINTER(ctypes.c_float))
            return np.ctypeslib.as_array(pointer, tuple(shape))

        assert (dtype, stream) == ("float32", 1234)
        view(out)[:] = reference(*map(view, inputs))

    monkeypatch.setattr(driver, "launch", launch)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=1234))
    inputs = tensors((2, 3, 7, 7), "float32")
    out = torch_op._launch(*(x.to(memory_format=torch.channels_last) for x in inputs))
    assert relative_error(out.numpy(), [x.numpy() for x in inputs]) < 1e-5
