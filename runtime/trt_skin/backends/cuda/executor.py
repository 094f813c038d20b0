"""Pinned buffers, streams and graph replay, for any network that can queue itself on a stream."""

import logging
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np

from trt_skin.backends.base import INPUT, AnyFrame, DeviceFrame, Outputs, SlotLayout, Slots
from trt_skin.backends.cuda.device import Device, DeviceArray, Stream, StreamPool
from trt_skin.backends.cuda.device_frames import GpuFrame
from trt_skin.bundle import BundleGraph
from trt_skin.errors import BackendError

log = logging.getLogger(__name__)

BATCH_SIZES = (1, 8, 32)  # a batch is padded to the next of these
LANES = 2  # while one computes, the other uploads and downloads

Enqueue = Callable[[Stream], None]
Bind = Callable[[dict[str, DeviceArray], Stream], Enqueue]
"""Given the input and outputs by name, at one batch size, return what queues the network on them.

Each result is used on the stream that it was bound with, and by one thread at a time.
"""
Capture = Callable[[Stream, Enqueue], Enqueue]


class _Lane:
    """Everything that one batch in flight needs, so that lanes never wait for each other.

    Its block on the GPU and its pinned block on the host have the same layout.
    """

    def __init__(
        self,
        device: Device,
        layout: SlotLayout,
        bind: Bind,
        batch_sizes: Sequence[int],
        capture: Capture,
    ) -> None:
        self.stream = Stream(device)
        self.staging = Slots(layout, device.pinned((layout.nbytes,)).data)
        self.block = device.allocate((layout.nbytes,))
        self.arrays = {
            name: DeviceArray(self.block.address + offset, shape, dtype)
            for name, (offset, shape, dtype) in layout.arrays.items()
        }
        self.stream.zero(self.block)
        self.captured = True
        self.replays = {size: self._record(bind, capture, size) for size in batch_sizes}

    def _record(self, bind: Bind, capture: Capture, size: int) -> Enqueue:
        enqueue = bind(
            {name: each.rows(0, size) for name, each in self.arrays.items()}, self.stream
        )
        enqueue(self.stream)  # the first run allocates and compiles, which a capture forbids
        self.stream.wait()
        try:
            return capture(self.stream, enqueue)
        except (BackendError, RuntimeError) as error:
            log.warning("batches of %d run without a CUDA graph, so more slowly: %s", size, error)
            self.captured = False
            return enqueue

    def run(self, frames: Sequence[AnyFrame], spin: bool) -> Outputs:
        staged, target = self.staging.frames, self.arrays[INPUT]
        on_gpu = {row: each for row, each in enumerate(frames) if isinstance(each, GpuFrame)}
        for row, frame in enumerate(frames):
            if not isinstance(frame, DeviceFrame):
                came = (getattr(frame, "shape", None), getattr(frame, "dtype", None))
                if came != (staged.shape[1:], staged.dtype):
                    raise ValueError(f"a frame must be uint8 {staged.shape[1:]}, not {came}")
                staged[row] = frame
        if len(on_gpu) < len(frames):
            self.stream.copy(target, staged[: len(frames)])
        for row, made in on_gpu.items():
            self.stream.copy(target.rows(row, row + 1), made.array)
        self._compute(len(frames), self.staging, spin)
        return Outputs(*(output.copy() for output in self.staging.outputs(len(frames))))

    def run_slots(self, slots: Slots, count: int) -> None:
        source = slots if slots.pinned else self.staging
        # Outputs lie at other offsets in a block of another capacity.
        target = source if slots.layout.capacity == self.staging.layout.capacity else self.staging
        if source is not slots:
            source.frames[:count] = slots.frames[:count]
        self.stream.copy(self.arrays[INPUT], source.frames[:count])
        self._compute(count, target, spin=False)
        if target is not slots:
            slots.store(target.outputs(count))

    def _compute(self, count: int, target: Slots, spin: bool) -> None:
        """The rows beyond `count` pad the batch with earlier frames."""
        next(replay for size, replay in self.replays.items() if size >= count)(self.stream)
        span = target.layout.output_span(count)
        self.stream.copy(target.memory[span], self.block.rows(span.start, span.stop))
        self.stream.wait(spin)


class Executor:
    """Runs batches from any number of threads, and allocates nothing on the GPU once made.

    Its memory belongs to `device`: close the executor first, then the device.
    """

    def __init__(
        self,
        device: Device,
        graph: BundleGraph,
        bind: Bind,
        batch_sizes: Sequence[int] = BATCH_SIZES,
        capture: Capture = Stream.capture,
    ) -> None:
        self.batch_sizes = sizes = tuple(sorted(batch_sizes))
        self.layout = SlotLayout.of_graph(graph, sizes[-1])
        with device.current():
            lanes = [_Lane(device, self.layout, bind, sizes, capture) for _ in range(LANES)]
        self.captured = all(lane.captured for lane in lanes)  # whether every size has its graph
        self._lanes = StreamPool(device, lanes)

    def run(self, frames: Sequence[AnyFrame], spin: bool = False) -> Outputs:
        if not len(frames):
            raise ValueError("a batch needs at least one frame")
        most = self.batch_sizes[-1]
        with self._lanes.take() as lane:
            parts = [lane.run(frames[at : at + most], spin) for at in range(0, len(frames), most)]
        return (
            parts[0] if len(parts) == 1 else Outputs(*map(np.concatenate, zip(*parts, strict=True)))
        )

    def run_slots(self, slots: Slots, count: int) -> None:
        """One upload, one launch and one download, with a copy each way if `slots` is unpinned."""
        ours, theirs = self.layout, slots.layout
        if (theirs.frame, theirs.outputs) != (ours.frame, ours.outputs):
            raise ValueError(f"the slots are for {theirs}, and the model is for {ours}")
        most = min(ours.capacity, theirs.capacity)
        if not 0 < count <= most:
            raise ValueError(f"a batch of these slots has 1 to {most} frames, not {count}")
        with self._lanes.take() as lane:
            lane.run_slots(slots, count)

    def replay_seconds(self, batch_size: int, rounds: int = 5, replays: int = 20) -> float:
        """The median time that the GPU takes over one batch, with no transfers."""
        times = []
        with self._lanes.take() as lane:
            for _ in range(rounds):
                start = time.perf_counter()
                for _ in range(replays):
                    lane.replays[batch_size](lane.stream)
                lane.stream.wait(spin=True)
                times.append((time.perf_counter() - start) / replays)
        return statistics.median(times)

    def close(self) -> None:
        """Wait for the batches in flight, and refuse any more."""
        self._lanes.close()
