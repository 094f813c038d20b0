"""Frames made on the GPU, from arrays that are already there and from JPEG files."""

import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from ctypes import c_int, c_longlong, c_void_p
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_skin.backends.base import DeviceFrame, Frame, MadeFrame
from trt_skin.backends.cuda.device import (
    CudaError,
    Device,
    DeviceArray,
    ForeignContext,
    Stream,
    StreamPool,
)
from trt_skin.decode import read_frame
from trt_skin.decode.picture import MAX_PIXELS, check_size, halvings
from trt_skin.errors import ImageError, needs_extra
from trt_skin.system import core_count

PTX = Path(__file__).with_name("shrink.ptx")

_BLOCK = (32, 8)
_MOST_SAMPLES = 64  # beyond this, a thin strip of an image could keep the GPU busy for seconds
_MOST_LANES = 8
_MOST_LIST_PIXELS = 64_000_000  # decoded at once by a lane, at three bytes of GPU memory each
_DEFAULT_STREAM, _PER_THREAD_STREAM = 1, 2
_DECODER_OPTIONS = (
    ":fancy_upsampling=1",  # interpolate the chroma, as libjpeg does
    # At its default, the entropy decoding of images up to a megapixel is left to the CPU.
    "nvjpeg_cuda_decoder:hybrid_huffman_threshold=0",
)


@dataclass(frozen=True)
class ForeignArray:
    """Another library's GPU array, as `__cuda_array_interface__` describes it."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype[Any]
    stream: int | None  # where its last write was queued; None if that could be anywhere

    @classmethod
    def of(cls, array: Any) -> "ForeignArray":
        try:
            interface = array.__cuda_array_interface__
            shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
            address = int(interface["data"][0])
        except (RuntimeError, KeyError, TypeError, ValueError) as error:
            raise ImageError(
                f"the GPU array cannot be read ({error}): give plain uint8 RGB pixels"
            ) from error
        if interface.get("mask") is not None or dtype.kind not in "iuf":
            raise ImageError("the GPU array is masked or not numeric: give plain uint8 RGB pixels")
        if not 0 < math.prod(shape) <= 4 * MAX_PIXELS:
            raise ImageError(f"a GPU array of shape {shape} is empty or too large: give one image")
        packed = (math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
        # PyCUDA names no stream, yet works on the default one. Before version 3, which PyTorch
        # has not taken up, the stream is unknown; and a thread's own may not be this thread's.
        stream = interface.get("stream") or _DEFAULT_STREAM
        known = interface.get("version", 0) >= 3 and stream != _PER_THREAD_STREAM
        strides = tuple(interface.get("strides") or packed)
        return cls(address, shape, strides, dtype, stream if known else None)

    def written(self) -> ForeignContext:
        """Wait until the array holds its pixels."""
        try:
            owner = ForeignContext(self.address)
        except CudaError as error:
            if error.status != "CUDA_ERROR_INVALID_VALUE":
                raise
            raise ImageError(
                "the array does not point at GPU memory: keep it alive until its result comes"
            ) from error
        owner.wait(self.stream)
        return owner

    def as_rgb(self) -> "ForeignArray | None":
        """A [height, width, 3] view, if this is uint8 RGB with its channels first or last."""
        if self.dtype != np.uint8 or len(self.shape) != 3:
            return None
        if self.shape[2] == 3:
            return self
        if self.shape[0] != 3 or self.shape[2] <= 4:
            return None
        shape, strides = ((*each[1:], each[0]) for each in (self.shape, self.strides))
        return ForeignArray(self.address, shape, strides, self.dtype, self.stream)

    def download(self, owner: ForeignContext) -> NDArray[Any]:
        reaches = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        size = sum(map(abs, reaches)) + self.dtype.itemsize
        content = owner.download(self.address - before, size)
        return np.ndarray(self.shape, self.dtype, content, before, self.strides)


class JpegDecoder:
    """nvImageCodec on one stream, for one thread at a time."""

    def __init__(self, device: Device, stream: Stream) -> None:
        with needs_extra("nvjpeg"):
            import nvidia.nvimgcodec as codec

        self._codec, self._stream = codec, stream
        kinds = (codec.BackendKind.GPU_ONLY, codec.BackendKind.HYBRID_CPU_GPU)
        self._decoder: Any = codec.Decoder(
            device_id=device.gpu.ordinal,
            max_num_cpu_threads=1,
            backends=[codec.Backend(kind) for kind in kinds],
            options=" ".join(_DECODER_OPTIONS),
        )
        self._parameters = codec.DecodeParams(apply_exif_orientation=False)
        device.on_close(self._release)

    def lists(self, files: Sequence[bytes]) -> Iterator[dict[int, Any]]:
        """The files whose headers it reads, by index, in as few lists as its memory allows."""
        sources: dict[int, Any] = {}
        total = 0
        for index, data in enumerate(files):
            try:
                source = self._codec.CodeStream(data)
                pixels = source.width * source.height
            except (RuntimeError, ValueError):
                continue
            if sources and total + pixels > _MOST_LIST_PIXELS:
                yield sources
                sources, total = {}, 0
            sources[index] = source
            total += pixels
        if sources:
            yield sources

    def decode(self, sources: dict[int, Any]) -> dict[int, Any]:
        """Queue one of `lists`. Keep the images, which own their pixels, until they are read."""
        with suppress(RuntimeError, ValueError):
            images = self._decoder.decode(
                list(sources.values()), params=self._parameters, cuda_stream=self._stream.handle
            )
            return {at: each for at, each in zip(sources, images, strict=True) if each is not None}
        return {}

    def _release(self) -> None:
        self._decoder = None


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

    def from_array(self, array: Any) -> MadeFrame:
        foreign = ForeignArray.of(array)
        with self._lanes.take() as lane:
            owner = foreign.written()
            image = foreign.as_rgb()
            if image is not None and self._device.can_read(owner) and self._can_shrink(image):
                check_size(image.shape[1], image.shape[0])
                made = self._shrink(image, lane.stream)
                lane.stream.wait()
                return made
            pixels = foreign.download(owner)
        decoded = read_frame(pixels, self._size)
        return decoded.frame, decoded.width, decoded.height

    def from_jpegs(self, files: Sequence[bytes]) -> list[MadeFrame | None]:
        made: list[MadeFrame | None] = [None] * len(files)
        with self._lanes.take() as lane:
            assert lane.jpeg is not None
            for sources in lane.jpeg.lists(files):
                decoded = lane.jpeg.decode(sources)
                for index in decoded:
                    image = ForeignArray.of(decoded[index]).as_rgb()
                    if image is not None and self._can_shrink(image):
                        made[index] = self._shrink(image, lane.stream)
                lane.stream.wait()
                decoded.clear()  # while their GPU is current
        return made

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

    def _shrink(self, image: ForeignArray, stream: Stream) -> MadeFrame:
        """Queue the resizing: the frame is complete once `stream` has been waited for."""
        height, width, _ = image.shape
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
        return frame, width, height

    def _new_frame(self) -> GpuFrame:
        try:
            array = self._spare.get_nowait()
        except Empty:  # the pool grows to the most frames that are alive at once, and stays
            array = self._device.allocate((self._size, self._size, 3))
        frame = GpuFrame(array, self)
        weakref.finalize(frame, self._spare.put, array)
        return frame
