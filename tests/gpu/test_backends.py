"""What the tensorrt and torch back ends both promise on a GPU."""

import gc
import mmap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import trt_skin
from tests.gpu.helpers import assert_rows, upload
from trt_skin.backends.base import SlotLayout, Slots
from trt_skin.backends.cuda import presence
from trt_skin.backends.cuda.device import Device
from trt_skin.backends.select import open_backend
from trt_skin.errors import BackendError


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 5e-3), ("fp16", 5e-2)])
def test_it_agrees_with_the_cpu(
    backend_name, keep, tiny_bundle, frames, expected, precision, tolerance
):
    backend = keep(open_backend(tiny_bundle, backend_name, ["cuda:0"], precision))
    assert (backend.name, backend.device, backend.precision) == (backend_name, "cuda:0", precision)
    assert backend.executor.captured
    assert_rows(backend.run_alone(frames[7:8]), expected, [7], tolerance)
    spans = [range(40), range(3, 6), range(20, 29), range(1, 2)]
    with ThreadPoolExecutor(3) as pool:
        found = pool.map(backend.run, [[frames[row] for row in span] for span in spans])
    for outputs, span in zip(found, spans, strict=True):
        assert_rows(outputs, expected, span, tolerance)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_two_graphs_and_their_host_steps_agree_with_the_cpu(
    khan_bundle, backend_name, keep, frames, precision
):
    mixed = [frames[0], upload(keep(Device(0)), frames[1]), frames[2]]
    with trt_skin.load(khan_bundle.folder, backend="onnxruntime", device="cpu") as model:
        expected = list(model.stream(frames[:3]))
    options = {"backend": backend_name, "device": "cuda:0", "precision": precision}
    with trt_skin.load(khan_bundle.folder, **options) as model:
        for found, reference in zip(model.stream(mixed), expected, strict=True):
            assert np.mean(found.mask == reference.mask) > 0.98
            assert found.probabilities == pytest.approx(reference.probabilities, abs=0.1)


def shared_blocks(bundle, count, capacity=32):
    layout = SlotLayout.of(bundle.metadata, capacity)
    memory = mmap.mmap(-1, count * layout.nbytes)
    return [Slots(layout, memory, index * layout.nbytes) for index in range(count)]


def test_every_gpu_runs_batches_in_shared_memory(backend_name, keep, tiny_bundle, frames, expected):
    devices = [f"cuda:{ordinal}" for ordinal in range(presence.gpu_count())]
    backend = keep(open_backend(tiny_bundle, backend_name, devices, "fp32"))
    spans = [range(8, 40), range(3, 6), range(20, 29), range(1, 2)]
    blocks = shared_blocks(tiny_bundle, len(spans))
    with ExitStack() as stack, ThreadPoolExecutor(backend.concurrency) as pool:
        for slots, span in zip(blocks, spans, strict=True):
            stack.enter_context(backend.pinned(slots))
            slots.frames[: len(span)] = frames[span.start : span.stop]
        list(pool.map(backend.run_slots, blocks, map(len, spans)))
    for slots, span in zip(blocks, spans, strict=True):
        assert_rows(slots.outputs(len(span)), expected, span)


@pytest.mark.parametrize("capacity", [32, 6])
@pytest.mark.parametrize("can_register", [True, False])
def test_slots_cost_one_copy_each_way_and_are_staged_only_if_they_must_be(
    fake, keep, tiny_bundle, frames, expected, can_register, capacity
):
    fake.add_tensorrt()
    fake.driver.can_register = can_register
    backend = keep(open_backend(tiny_bundle, "tensorrt"))
    (slots,) = shared_blocks(tiny_bundle, 1, capacity)
    slots.frames[:5] = frames[:5]
    staging = [block.content for block in fake.driver.blocks.values() if block.pinned]
    for buffer in staging:
        buffer[:] = 0  # the check at first load may have left these very frames
    with backend.pinned(slots):
        fake.driver.calls.clear()
        backend.run_slots(slots, 5)
        assert (fake.driver.calls["cuMemcpyAsync"], fake.driver.calls["cuGraphLaunch"]) == (2, 1)
        assert np.concatenate(staging).any() != (can_register and capacity == 32)
        backend.close()
    assert_rows(slots.outputs(5), expected, range(5))
    assert not slots.pinned and fake.driver.in_use() == 0


def test_a_stream_over_every_gpu_keeps_its_order(backend_name, keep, tiny_bundle, frames, expected):
    devices = [f"cuda:{ordinal}" for ordinal in range(presence.gpu_count())]
    owner = keep(Device(0))
    mixed = [upload(owner, frame) if row % 3 else frame for row, frame in enumerate(frames)]
    with trt_skin.load(
        tiny_bundle.folder, backend=backend_name, device=devices, precision="fp32"
    ) as model:
        assert model.backend.device == ", ".join(devices)
        raws = [result.raw for result in model.stream(mixed)]
        alone = [model.predict(mixed[row]).raw for row in range(1, 5)]  # on each GPU in turn
    stacked = type(expected)(*map(np.stack, zip(*raws, *alone, strict=True)))
    assert_rows(stacked, expected, [*range(40), *range(1, 5)])


@pytest.mark.parametrize("name", ["tensorrt", "torch"])
def test_closing_or_dropping_it_frees_the_gpu(tiny_bundle, fake, frames, name):
    fake.add_torch() if name == "torch" else fake.add_tensorrt()
    backend = open_backend(tiny_bundle, name, precision="fp32")
    assert backend.device == "cuda:0" and fake.driver.in_use()
    backend.close()
    backend.close()
    assert fake.driver.in_use() == 0
    assert name == "torch" or not fake.trt.alive
    with pytest.raises(BackendError, match="closed"):
        backend.run(frames[:1])
    open_backend(tiny_bundle, name, precision="fp32")
    gc.collect()
    assert fake.driver.in_use() == 0


def test_running_out_of_memory_says_so_and_frees_the_rest(tiny_bundle, fake):
    fake.add_tensorrt()
    fake.driver.capacity = 600_000
    with pytest.raises(BackendError, match=r"OUT_OF_MEMORY: free GPU memory"):
        open_backend(tiny_bundle, "tensorrt")
    assert fake.driver.in_use() == 0


def test_torch_on_the_cpu_agrees_with_onnx_runtime(tiny_bundle, frames, expected):
    backend = open_backend(tiny_bundle, "torch", ["cpu"])
    assert str(backend) == "torch on cpu, fp32, FARM as standard layers"
    assert_rows(backend.run(frames[:5]), expected, range(5), 2e-3)
    with pytest.raises(BackendError, match="fp32 on the CPU"):
        open_backend(tiny_bundle, "torch", ["cpu"], "fp16")
