"""Other libraries' GPU arrays, as `__cuda_array_interface__` describes them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_skin.backends.cuda.device import CudaError, ForeignContext
from trt_skin.decode.picture import MAX_PIXELS
from trt_skin.errors import ImageError

_DEFAULT_STREAM, _PER_THREAD_STREAM = 1, 2


@dataclass(frozen=True)
class ForeignArray:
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
