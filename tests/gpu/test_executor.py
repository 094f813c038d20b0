"""The executor alone, over a network made of copies, so that a bare GPU can run these too."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from tests.gpu.fake.driver import Misuse
from trt_skin.backends.base import INPUT, Outputs, SlotLayout, Slots
from trt_skin.backends.cuda.device import Device, Stream
from trt_skin.backends.cuda.executor import LANES, Executor
from trt_skin.bundle import WHOLE, Bundle, BundleGraph
from trt_skin.errors import BackendError

SIZES = SimpleNamespace(frame_size=16, mask_size=8, classes="abc", feature_size=5)
GRAPH = BundleGraph(Bundle(None, SIZES), WHOLE)
FRAMES = list(np.random.default_rng(0).integers(0, 64, (70, 16, 16, 3), np.uint8))


def bind(arrays, _):
    """Each row of an output is the first bytes of its frame."""

    def enqueue(stream):
        for name in Outputs._fields:
            for row in range(arrays[INPUT].shape[0]):
                target = arrays[name].rows(row, row + 1)
                stream.copy(target, target._replace(address=arrays[INPUT].rows(row, row).address))

    return enqueue


def is_right(outputs, frames):
    return all(
        len(output) == len(frames)
        and all(
            f.tobytes().startswith(row.tobytes()) for row, f in zip(output, frames, strict=True)
        )
        for output in outputs
    )


@pytest.fixture
def start(keep):
    return lambda bind=bind: keep(Executor(keep(Device(0)), GRAPH, bind))


@pytest.mark.parametrize("spin", [False, True])
def test_every_count_is_padded_split_and_trimmed(machine, start, spin):
    executor = start()
    assert executor.captured
    for count in (1, 2, 8, 9, 32, 33, 70, 3):
        assert is_right(executor.run(FRAMES[-count:], spin), FRAMES[-count:]), count


def test_results_outlive_later_batches_and_the_device(machine):
    device = Device(0)
    executor = Executor(device, GRAPH, bind)
    results = [executor.run(FRAMES[at : at + 3]) for at in range(5)]
    executor.close()
    device.close()
    assert all(is_right(each, FRAMES[at : at + 3]) for at, each in enumerate(results))
    with pytest.raises(BackendError, match="closed"):
        executor.run(FRAMES[:1])


def test_threads_get_their_own_rows(machine, start):
    executor = start()
    batches = [FRAMES[at : at + 1 + at % 11] for at in range(60)]
    with ThreadPoolExecutor(5) as pool:
        assert all(map(is_right, pool.map(executor.run, batches), batches))


@pytest.mark.parametrize("frame", [FRAMES[0][:1], FRAMES[0].astype(np.float32)])
def test_a_wrong_frame_is_refused_and_frees_its_lane(machine, start, frame):
    executor = start()
    for _ in range(LANES + 1):
        with pytest.raises(ValueError, match=r"must be uint8 \(16, 16, 3\)"):
            executor.run([FRAMES[0], frame])
    assert is_right(executor.run(FRAMES[5:7]), FRAMES[5:7])


def test_a_batch_is_one_graph_launch_with_no_allocation_or_device_wait(fake, start):
    executor = start()
    fake.driver.calls.clear()
    executor.run(FRAMES[:5])
    assert fake.driver.calls == {
        "cuCtxPushCurrent": 1,
        "cuMemcpyAsync": 2,
        "cuGraphLaunch": 1,
        "cuEventRecord": 1,
        "cuEventSynchronize": 1,
        "cuCtxPopCurrent": 1,
    }


@pytest.mark.parametrize(
    ("sizes", "capacity", "count", "message"),
    [
        (SIZES, 32, 0, "1 to 32 frames, not 0"),
        (SIZES, 4, 5, "1 to 4 frames, not 5"),
        (SIZES, 40, 33, "1 to 32 frames, not 33"),
        (SimpleNamespace(**vars(SIZES) | {"mask_size": 9}), 32, 1, "the slots are for"),
    ],
)
def test_slots_that_do_not_fit_are_refused(fake, start, sizes, capacity, count, message):
    layout = SlotLayout.of(sizes, capacity)
    with pytest.raises(ValueError, match=message):
        start().run_slots(Slots(layout, bytearray(layout.nbytes)), count)


def test_a_second_batch_runs_while_the_first_is_in_flight(fake, start, monkeypatch):
    executor, wait, inner = start(), Stream.wait, []

    def run_another_then_wait(stream, spin=False):
        monkeypatch.setattr(Stream, "wait", wait)
        inner.append(executor.run(FRAMES[10:14]))
        wait(stream, spin)

    monkeypatch.setattr(Stream, "wait", run_another_then_wait)
    assert is_right(executor.run(FRAMES[:4]), FRAMES[:4])
    assert is_right(inner[0], FRAMES[10:14])
    assert fake.driver.most_busy_streams == 2


def test_a_lost_device_gives_an_error_and_still_closes(fake):
    device = Device(0)
    executor = Executor(device, GRAPH, bind)
    fake.driver.fault = "ILLEGAL_ADDRESS"
    for _ in range(LANES + 1):
        with pytest.raises(BackendError, match=r"ILLEGAL_ADDRESS.*nvidia-smi"):
            executor.run(FRAMES[:2])
    executor.close()
    device.close()
    assert fake.driver.in_use() == 0


def test_the_fake_notices_a_missing_wait(fake, start, monkeypatch):
    executor = start()
    monkeypatch.setattr(Stream, "wait", lambda stream, spin=False: None)
    assert not is_right(executor.run(FRAMES[:2]), FRAMES[:2])


def test_the_fake_notices_a_buffer_reused_too_soon(fake, keep):
    device = keep(Device(0))
    with device.current():
        stream, staged, target = Stream(device), device.pinned((4,)), device.allocate((4,))
        staged[:] = 1
        stream.copy(target, staged)
        staged[:] = 2
        stream.wait()
    assert fake.driver.memory(target.address, 4).tolist() == [2] * 4


def test_the_fake_refuses_what_cuda_leaves_undefined(fake, keep):
    device = keep(Device(0))
    with pytest.raises(Misuse, match="no context"):
        device.allocate((4,))
    with device.current():
        stream, target = Stream(device), device.allocate((4,))
        with pytest.raises(Misuse, match="did not allocate"):
            stream.copy(target, np.zeros(4, np.uint8))
        with pytest.raises(Misuse, match="past the end"):
            stream.copy(target, device.pinned((5,)))
        with pytest.raises(Misuse, match="during a capture"):
            stream.capture(lambda _: device.allocate((4,)))
        with pytest.raises(Misuse, match="during a capture"):
            stream.capture(lambda on: on.wait(spin=True))
    with pytest.raises(AttributeError):
        fake.driver.cuMemAllocate  # noqa: B018
    with pytest.raises(TypeError):
        fake.driver.cuMemAlloc(4, 0)
