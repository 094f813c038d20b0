"""What the back ends that run through the executor have in common."""

import threading
import weakref
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from trt_skin.backends.base import AnyFrame, Backend, BackendOptions, MadeFrame, Outputs, Slots
from trt_skin.backends.cuda.device import Device
from trt_skin.backends.cuda.device_frames import FrameMaker
from trt_skin.backends.cuda.executor import LANES, Executor
from trt_skin.bundle import BundleGraph
from trt_skin.errors import BackendError


class GpuBackend(Backend):
    concurrency = LANES

    def __init__(self, graph: BundleGraph, options: BackendOptions) -> None:
        self.device = options.device or "cuda:0"
        kind, _, ordinal = self.device.partition(":")
        if kind != "cuda":
            raise BackendError(f"{self.name} needs an NVIDIA GPU: give the device cuda:0")
        self._frame_size, self._decode = graph.metadata.frame_size, options.device_decode
        self._frame_maker: FrameMaker | None = None
        self._lock = threading.Lock()
        with ExitStack() as stack:
            self._gpu = Device(int(ordinal or 0))
            stack.callback(self._gpu.close)
            self.executor = self._start(graph, options, self._gpu)
            stack.callback(self.executor.close)
            self._opened = stack.pop_all()
        self._close = weakref.finalize(self, self._opened.close)
        self.batch_size = self.executor.batch_sizes[-1]
        if self._decode:
            try:
                self._frames()  # a missing decoder should fail here, not at the first file
            except BaseException:
                self.close()
                raise

    @abstractmethod
    def _start(self, graph: BundleGraph, options: BackendOptions, device: Device) -> Executor:
        """Load the network, and set `precision` and `fused_farm`.

        Give `device.on_close` no reference to this back end, which would keep it alive.
        """

    def run(self, frames: Sequence[AnyFrame]) -> Outputs:
        return self.executor.run(frames)

    def run_alone(self, frames: Sequence[AnyFrame]) -> Outputs:
        return self.executor.run(frames, spin=True)

    def run_slots(self, slots: Slots, count: int) -> None:
        self.executor.run_slots(slots, count)

    @contextmanager
    def pinned(self, slots: Slots) -> Iterator[None]:
        with self._gpu.registered(slots.memory) as slots.pinned:
            try:
                yield
            finally:
                slots.pinned = False

    def frame_from_device(self, array: Any) -> MadeFrame:
        return self._frames().from_array(array)

    def decode_jpegs(self, files: Sequence[bytes]) -> list[MadeFrame | None]:
        return self._frames().from_jpegs(files) if self._decode else [None] * len(files)

    def close(self) -> None:
        with self._lock:
            self._close()

    def _frames(self) -> FrameMaker:
        with self._lock:
            if not self._close.alive:
                raise BackendError("the model has been closed: load it again")
            if self._frame_maker is None:
                self._frame_maker = FrameMaker(self._gpu, self._frame_size, self._decode)
                self._opened.callback(self._frame_maker.close)
            return self._frame_maker
