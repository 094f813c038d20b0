"""The contract that every back end keeps."""

import ctypes
import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Buffer, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trt_skin.bundle import CLASSIFY, SEGMENT, BundleGraph, Metadata
from trt_skin.errors import ImageError

INPUT = "frames"  # the graph's input: uint8 RGB, [batch, frame_size, frame_size, 3]

Frame = NDArray[np.uint8]  # one upright RGB image, squashed to [frame_size, frame_size, 3]


class DeviceFrame(ABC):
    """A frame in GPU memory. Only the back end that made it can run it."""

    @abstractmethod
    def to_host(self) -> Frame:
        """A copy of the frame in host memory."""


AnyFrame = Frame | DeviceFrame
MadeFrame = tuple[Any, int, int]  # a frame for `Backend.run`, and its image's width and height


def on_host(frame: AnyFrame) -> Frame:
    return frame.to_host() if isinstance(frame, DeviceFrame) else frame


Floats = NDArray[np.float32]
_ABSENT: Floats = np.zeros(0, np.float32)


class Outputs(NamedTuple):
    """A graph's outputs under their own names, a row for each frame.

    The `segment` graph has only the first, which there is its saliency map.
    """

    mask_logits: Floats  # [batch, mask_size, mask_size]; lesion where above 0
    probabilities: Floats = _ABSENT  # [batch, classes]
    box: Floats = _ABSENT  # [batch, 4]: the classifier's crop as x0, y0, x1, y1 in 0 to 1
    familiarity: Floats = _ABSENT  # [batch]: higher is more like the training images
    features: Floats = _ABSENT  # [batch, feature_size]


def input_shape(graph: BundleGraph) -> tuple[int, int, int]:
    """Of one frame. The `classify` graph takes the host's mask as a fourth channel."""
    size = graph.metadata.frame_size
    return size, size, 4 if graph.name == CLASSIFY else 3


def output_names(graph: BundleGraph) -> tuple[str, ...]:
    return Outputs._fields[:1] if graph.name == SEGMENT else Outputs._fields


_ALIGNMENT = 256  # bytes, which TensorRT requires of a tensor's address


@dataclass(frozen=True)
class SlotLayout:
    """Where a batch's frames and outputs lie in one block of memory, on the host or on a GPU.

    The frames come first and the masks last. So however few slots are filled, one copy takes up
    their frames, and one brings down their outputs with no unused mask.
    """

    capacity: int  # slots
    frame: tuple[int, ...]  # the shape of one
    outputs: dict[str, tuple[int, ...]]  # the shape of one row of each, in the order of `Outputs`

    @classmethod
    def of(cls, metadata: Metadata, capacity: int) -> "SlotLayout":
        """For a whole model. A GPU does best with its back end's `batch_size` as the capacity."""
        rows = {
            "mask_logits": (metadata.mask_size, metadata.mask_size),
            "probabilities": (len(metadata.classes),),
            "box": (4,),
            "familiarity": (),
            "features": (metadata.feature_size,),
        }
        return cls(capacity, (metadata.frame_size, metadata.frame_size, 3), rows)

    @classmethod
    def of_graph(cls, graph: BundleGraph, capacity: int) -> "SlotLayout":
        rows = cls.of(graph.metadata, capacity).outputs
        return cls(capacity, input_shape(graph), {name: rows[name] for name in output_names(graph)})

    @cached_property
    def arrays(self) -> dict[str, tuple[int, tuple[int, ...], np.dtype[Any]]]:
        """The offset, shape and type of the input and of each output, in the order they lie."""
        arrays, offset = {}, 0
        for name, row in [(INPUT, self.frame), *reversed(self.outputs.items())]:
            dtype = np.dtype(np.uint8 if name == INPUT else np.float32)
            arrays[name] = offset, (self.capacity, *row), dtype
            offset += _round_up(self.capacity * math.prod(row) * dtype.itemsize, _ALIGNMENT)
        return arrays

    @property
    def nbytes(self) -> int:
        """Whole pages, so that blocks which lie end to end can be pinned one by one."""
        return _round_up(self.output_span(self.capacity).stop, mmap.PAGESIZE)

    def output_span(self, count: int) -> slice:
        """The bytes that hold every output of the first `count` slots."""
        _, (start, _, _), *_ = self.arrays.values()
        masks, (_, *row), dtype = self.arrays["mask_logits"]
        return slice(start, masks + count * math.prod(row) * dtype.itemsize)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Slots:
    """One batch's frames and outputs, as views of a buffer that processes may share.

    A shared buffer cannot be closed while this, or any array from it, is alive.
    """

    def __init__(self, layout: SlotLayout, buffer: Buffer, offset: int = 0) -> None:
        self.layout = layout
        self.memory = np.frombuffer(memoryview(buffer), np.uint8, layout.nbytes, offset)
        self.pinned = False  # see `Backend.pinned`
        arrays = {
            name: np.ndarray(shape, dtype, self.memory, start)
            for name, (start, shape, dtype) in layout.arrays.items()
        }
        self.frames: NDArray[np.uint8] = arrays[INPUT]  # [capacity, frame_size, frame_size, 3]
        self._outputs = [arrays[name] for name in layout.outputs]

    def outputs(self, count: int) -> Outputs:
        """Views of the first `count` slots' outputs, which the next run overwrites."""
        return Outputs(*(output[:count] for output in self._outputs))

    def store(self, outputs: Outputs) -> None:
        for target, rows in zip(self._outputs, outputs, strict=False):
            target[: len(rows)] = rows


@dataclass(frozen=True)
class BackendOptions:
    """What the caller asked for by name. `None` leaves the choice to the back end."""

    device: str | None = None  # "cpu" or "cuda:N"
    precision: str | None = None
    engine: Path | None = None
    device_decode: bool = False  # decode JPEGs on the GPU


class Backend(ABC):
    """Runs one graph. A subclass is made as `Subclass(graph, options)`.

    Its constructor raises `BackendError` if it cannot do exactly what `options` asks for.
    """

    name: str
    device: str
    precision: str
    fused_farm: bool = False  # whether FARM's attention runs as our kernel
    batch_size: int = 1  # the most frames that a stream should give to one `run`
    concurrency: int = 1  # how many threads calling `run` at once keep the device busy

    @abstractmethod
    def run(self, frames: Sequence[Frame]) -> Outputs:
        """Run one or more frames. Safe from any thread; the caller owns the returned arrays.

        Frames from this back end's `frame_from_device` and `decode_jpegs` may be among them.
        """

    def run_alone(self, frames: Sequence[Frame]) -> Outputs:
        """`run` for a caller with nothing else in flight, so free to use the whole device."""
        return self.run(frames)

    def run_slots(self, slots: Slots, count: int) -> None:
        """Run the first `count` frames in `slots`, and leave their outputs there. Thread-safe."""
        slots.store(self.run(list(slots.frames[:count])))

    def pinned(self, slots: Slots) -> AbstractContextManager[object]:
        """While inside, a GPU copies straight from and to `slots`, if its driver allows that.

        Otherwise `run_slots` stages each batch. Leave once no run is using the slots, and before
        their memory is freed.
        """
        return nullcontext()

    def frame_from_device(self, array: Any) -> MadeFrame:
        """From an RGB image in GPU memory.

        `array` has `__cuda_array_interface__`. It is free for other use once this returns.
        """
        raise ImageError(
            f"{self.name} on {self.device} cannot read an array in GPU memory: "
            "copy it to a NumPy array, or use the tensorrt or torch back end on its GPU"
        )

    def decode_jpegs(self, files: Sequence[bytes]) -> list[MadeFrame | None]:
        """Decode the files together on a GPU. `None` leaves one to the CPU's decoder.

        Each comes from `plain_jpeg`, so it is whole, upright and needs no colour conversion.
        """
        return [None] * len(files)

    def close(self) -> None:  # noqa: B027
        """Release the device's memory."""

    def __str__(self) -> str:
        farm = "the fused kernel" if self.fused_farm else "standard layers"
        return f"{self.name} on {self.device}, {self.precision}, FARM as {farm}"


def brief(error: object) -> str:
    """A library's message as one short line. Its cause comes last, after where it was raised."""
    text = " ".join(str(error).split())
    return text if len(text) <= 200 else f"...{text[-200:]}"


def abandon(thing: object) -> None:
    """Never destroy it. In a forked child, its destructor would wait for the parent's threads."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
