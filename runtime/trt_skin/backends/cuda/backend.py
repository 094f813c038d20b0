"""What the back ends that run through the executor have in common."""

import threading
import weakref
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from trt_skin.backends.base import AnyFrame, Backend, BackendOptions, Outputs
from trt_skin.backends.cuda.device import Device
from trt_skin.backends.cuda.device_frames import FrameMaker
from trt_skin.backends.cuda.executor import SLOTS, Executor
from trt_skin.bundle import Bundle
from trt_skin.errors import BackendError


class GpuBackend(Backend):
    concurrency = SLOTS

    def __init__(self, bundle: Bundle, options: BackendOptions) -> None:
        self.device = options.device or "cuda:0"
        kind, _, ordinal = self.device.partition(":")
        if kind != "cuda":
            raise BackendError(f"{self.name} needs an NVIDIA GPU: give the device cuda:0")
        self._frame_size, self._decode = bundle.metadata.frame_size, options.device_decode
        self._frame_maker: FrameMaker | None = None
        self._lock = threading.Lock()
        with ExitStack() as stack:
            self._gpu = Device(int(ordinal or 0))
            stack.callback(self._gpu.close)
            self.executor = self._start(bundle, options, self._gpu)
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
    def _start(self, bundle: Bundle, options: BackendOptions, device: Device) -> Executor:
        """Load the network, and set `precision` and `fused_farm`.

        Give `device.on_close` no reference to this back end, which would keep it alive.
        """

    def run(self, frames: Sequence[AnyFrame]) -> Outputs:
        return self.executor.run(frames)

    def run_alone(self, frames: Sequence[AnyFrame]) -> Outputs:
        return self.executor.run(frames, spin=True)

    def frame_from_device(self, array: Any) -> tuple[AnyFrame, int, int]:
        return self._frames().from_array(array)

    def decode_jpeg(self, data: bytes) -> tuple[AnyFrame, int, int] | None:
        return self._frames().from_jpeg(data) if self._decode else None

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
