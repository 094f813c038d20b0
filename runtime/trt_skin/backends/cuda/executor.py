"""Pinned buffers, streams and graph replay, for any network that can queue itself on a stream."""

import logging
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np

from trt_skin.backends.base import INPUT, AnyFrame, Outputs
from trt_skin.backends.cuda.device import Device, DeviceArray, Stream
from trt_skin.backends.cuda.device_frames import GpuFrame
from trt_skin.backends.cuda.layout import BATCH_SIZES, Layouts
from trt_skin.backends.cuda.stream_pool import StreamPool
from trt_skin.errors import BackendError

log = logging.getLogger(__name__)

SLOTS = 2  # while one slot computes, the other fills, uploads and downloads

Enqueue = Callable[[Stream], None]
Bind = Callable[[dict[str, DeviceArray], Stream], Enqueue]
"""Given the input and outputs by name, at one batch size, return what queues the network on them.

Each result is used on the stream that it was bound with, and by one thread at a time.
"""
Capture = Callable[[Stream, Enqueue], Enqueue]


class _Slot:
    """Everything that one batch in flight needs, so that slots never wait for each other."""

    def __init__(
        self,
        device: Device,
        layouts: Layouts,
        bind: Bind,
        batch_sizes: Sequence[int],
        capture: Capture,
    ) -> None:
        self.stream = Stream(device)
        self.host, self.arrays = {}, {}
        for name, (shape, dtype) in layouts.items():
            self.host[name] = device.pinned((max(batch_sizes), *shape), dtype)
            self.arrays[name] = device.allocate((max(batch_sizes), *shape), dtype)
        self.stream.zero(self.arrays[INPUT])
        self.outputs = [name for name in layouts if name != INPUT]
        self.captured = True
        self.replays = {size: self._record(bind, capture, size) for size in sorted(batch_sizes)}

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
        count = len(frames)
        self._upload(frames)
        # The rows beyond `count` pad the batch with earlier frames, and are never downloaded.
        next(replay for size, replay in self.replays.items() if size >= count)(self.stream)
        for name in self.outputs:
            self.stream.copy(self.host[name], self.arrays[name].rows(0, count))
        self.stream.wait(spin)
        return Outputs(*(self.host[name][:count].copy() for name in self.outputs))

    def _upload(self, frames: Sequence[AnyFrame]) -> None:
        staged, target = self.host[INPUT], self.arrays[INPUT]
        for row, frame in enumerate(frames):
            if isinstance(frame, GpuFrame):
                self.stream.copy(target.rows(row, row + 1), frame.array)
                continue
            came = (getattr(frame, "shape", None), getattr(frame, "dtype", None))
            if came != (staged.shape[1:], staged.dtype):
                raise ValueError(f"a frame must be uint8 {staged.shape[1:]}, and this is {came}")
            staged[row] = frame
            # Each row goes up while the next is being staged.
            self.stream.copy(target.rows(row, row + 1), staged[row])


class Executor:
    """Runs batches from any number of threads, and allocates nothing on the GPU once made.

    Its memory belongs to `device`: close the executor first, then the device.
    """

    def __init__(
        self,
        device: Device,
        layouts: Layouts,
        bind: Bind,
        batch_sizes: Sequence[int] = BATCH_SIZES,
        capture: Capture = Stream.capture,
    ) -> None:
        self._device = device
        self.batch_sizes = tuple(sorted(batch_sizes))
        with device.current():
            slots = [_Slot(device, layouts, bind, batch_sizes, capture) for _ in range(SLOTS)]
        self.captured = all(slot.captured for slot in slots)  # whether every size has its graph
        self._slots = StreamPool(device, slots)

    def run(self, frames: Sequence[AnyFrame], spin: bool = False) -> Outputs:
        if not len(frames):
            raise ValueError("a batch needs at least one frame")
        most = self.batch_sizes[-1]
        with self._slots.take() as slot:
            parts = [slot.run(frames[at : at + most], spin) for at in range(0, len(frames), most)]
        return (
            parts[0] if len(parts) == 1 else Outputs(*map(np.concatenate, zip(*parts, strict=True)))
        )

    def replay_seconds(self, batch_size: int, rounds: int = 5, replays: int = 20) -> float:
        """The median time that the GPU takes over one batch, with no transfers."""
        times = []
        with self._slots.take() as slot:
            for _ in range(rounds):
                start = time.perf_counter()
                for _ in range(replays):
                    slot.replays[batch_size](slot.stream)
                slot.stream.wait(spin=True)
                times.append((time.perf_counter() - start) / replays)
        return statistics.median(times)

    def close(self) -> None:
        """Wait for the batches in flight, and refuse any more."""
        self._slots.close()
