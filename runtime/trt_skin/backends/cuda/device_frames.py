"""Frames made on the GPU, from arrays that are already there and from JPEG files."""

import weakref
from ctypes import c_int, c_longlong, c_void_p
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from trt_skin.backends.base import AnyFrame, DeviceFrame, Frame
from trt_skin.backends.cuda.arrays import ForeignArray
from trt_skin.backends.cuda.device import Device, DeviceArray, ForeignContext, Stream
from trt_skin.backends.cuda.jpeg import JpegDecoder
from trt_skin.backends.cuda.stream_pool import StreamPool
from trt_skin.decode import read_frame
from trt_skin.decode.picture import check_size, halvings
from trt_skin.system import core_count

PTX = Path(__file__).with_name("shrink.ptx")

_BLOCK = (32, 8)
_MOST_SAMPLES = 64  # beyond this, a thin strip of an image could keep the GPU busy for seconds
_MOST_LANES = 8


class GpuFrame(DeviceFrame):
    """Complete when made. Its memory goes back to its maker when the frame is dropped."""

    def __init__(self, array: DeviceArray, maker: "FrameMaker") -> None:
        self.array, self._maker = array, maker

    def to_host(self) -> Frame:
        return self._maker.download(self.array)


class _Lane:
    def __init__(self, device: Device, decode: bool) -> None:
        self.stream = Stream(device)
        self.jpeg = JpegDecoder(device, self.stream) if decode else None


class FrameMaker:
    """Safe from any thread. Its memory belongs to `device`: close this first, then the device."""

    def __init__(self, device: Device, size: int, decode: bool) -> None:
        self._device, self._size = device, size
        self._spare: SimpleQueue[DeviceArray] = SimpleQueue()
        count = min(_MOST_LANES, core_count())
        with device.current():
            self._kernel = device.kernel(PTX.read_bytes(), "shrink")
            self._lanes = StreamPool(device, [_Lane(device, decode) for _ in range(count)])

    def from_array(self, array: Any) -> tuple[AnyFrame, int, int]:
        foreign = ForeignArray.of(array)
        with self._lanes.take() as lane:
            owner = foreign.written()
            image = foreign.as_rgb()
            if image is not None and self._device.can_read(owner) and self._can_shrink(image):
                return self._shrink(image, lane.stream)
            pixels = foreign.download(owner)
        decoded = read_frame(pixels, self._size)
        return decoded.frame, decoded.width, decoded.height

    def from_jpeg(self, data: bytes) -> tuple[AnyFrame, int, int] | None:
        with self._lanes.take() as lane:
            image = lane.jpeg.decode(data) if lane.jpeg else None
            if image is not None and self._can_shrink(image):
                return self._shrink(image, lane.stream)
            lane.stream.wait()
        return None

    def download(self, array: DeviceArray) -> Frame:
        with self._lanes.take():
            return (
                ForeignContext(array.address)
                .download(array.address, array.nbytes)
                .reshape(array.shape)
            )

    def close(self) -> None:
        self._lanes.close()

    def _samples(self, image: ForeignArray) -> int:
        """How many bilinear samples across the CPU's `shrink` averages into one pixel."""
        return 1 << halvings(max(image.shape[:2]) / self._size)

    def _can_shrink(self, image: ForeignArray) -> bool:
        return self._samples(image) <= _MOST_SAMPLES

    def _shrink(self, image: ForeignArray, stream: Stream) -> tuple[AnyFrame, int, int]:
        height, width, _ = image.shape
        check_size(width, height)
        frame = self._new_frame()
        arguments = [
            c_void_p(image.address),
            c_int(height),
            c_int(width),
            *map(c_longlong, image.strides),
            c_int(self._samples(image)),
            c_void_p(frame.array.address),
            c_int(self._size),
        ]
        grid = (-(-self._size // _BLOCK[0]), -(-self._size // _BLOCK[1]))
        stream.launch(self._kernel, grid, _BLOCK, arguments)
        stream.wait()
        return frame, width, height

    def _new_frame(self) -> GpuFrame:
        try:
            array = self._spare.get_nowait()
        except Empty:  # the pool grows to the most frames that are alive at once, and stays
            array = self._device.allocate((self._size, self._size, 3))
        frame = GpuFrame(array, self)
        weakref.finalize(frame, self._spare.put, array)
        return frame
