"""Choosing the decoder for a source."""

import io
import os
import stat
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import IO, TYPE_CHECKING, Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trt_skin.decode import budget, jpeg, photos
from trt_skin.decode.arrays import from_array
from trt_skin.decode.failures import OUT_OF_MEMORY, decoding, unreadable
from trt_skin.decode.formats import HEAD_SIZE, RAW_FILE, format_of, why_unknown
from trt_skin.decode.picture import FEW_PIXELS, Fit, Picture, Raster, Spacing, Undecoded
from trt_skin.errors import ImageError

if TYPE_CHECKING:
    from trt_skin.decode.dicom import DicomImage

type ImageSource = str | os.PathLike[str] | bytes | IO[bytes] | NDArray[Any] | Image.Image | Picture

_FILES = (str, os.PathLike, bytes, Undecoded)
READ_AT_ONCE = 32 << 20  # a larger file shows its header before the rest is read
_DEFLATED_SYNTAX = b"1.2.840.10008.1.2.1.99"
_LARGEST_PIPED = 256_000_000
_NO_WAIT = getattr(os, "O_NONBLOCK", 0)  # Windows has none


@dataclass(frozen=True, slots=True)
class Decoded:
    frame: NDArray[np.uint8]  # upright sRGB, squashed to [size, size, 3]
    width: int  # of the upright original
    height: int
    spacing: Spacing | None = None
    pixel_aspect: float = 1.0
    picture: Picture | None = None  # at full size, in memory of its own; see `read_frame`


@dataclass(frozen=True, slots=True)
class DicomFrame(Undecoded):
    """A source that stands for one of a DICOM file's frames."""

    image: "DicomImage"
    number: int

    def raster(self, fit: Fit) -> Raster:
        with decoding("DICOM"):
            return self.image.raster(self.number, fit)


class _File(io.BufferedReader):
    """`read` sets aside as much as it is asked for, and a false length may ask for gigabytes."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > READ_AT_ONCE:
            size = min(size, os.fstat(self.fileno()).st_size)
        return super().read(size)


def read_frame(
    source: ImageSource, size: int, *, bgr: bool = False, keep_picture: bool = False
) -> Decoded:
    """Read a path, a file's bytes, an array or a PIL image. Raises `ImageError`.

    With `keep_picture`, a small picture whose pixels were all decoded anyway comes back too.
    """
    fit = Fit(size, square=True)
    try:
        raster = _read(source, fit, bgr)
        small, whole = _picture(raster, fit, source), None
        complete = raster.pixels.shape[1::-1] == (raster.width, raster.height)
        if keep_picture and complete and raster.width * raster.height <= FEW_PIXELS:
            whole = _picture(replace(raster, pixels=raster.pixels.copy()), Fit(), b"")
    except (MemoryError, cv2.error) as error:  # OpenCV fails on sound pixels for no other cause
        raise ImageError(OUT_OF_MEMORY) from error
    return Decoded(
        small.pixels, small.width, small.height, small.spacing, small.pixel_aspect, whole
    )


def read_picture(source: ImageSource, *, bgr: bool = False, longest: int | None = None) -> Picture:
    """Read the same sources as `read_frame`, at full size or with no side over `longest`."""
    fit = Fit(longest)
    try:
        return _picture(_read(source, fit, bgr), fit, source)
    except (MemoryError, cv2.error) as error:  # OpenCV fails on sound pixels for no other cause
        raise ImageError(OUT_OF_MEMORY) from error


def plain_jpeg(source: ImageSource) -> bytes | None:
    """The source's bytes, if it is a JPEG that a decoder blind to metadata reads correctly."""
    if isinstance(source, str | os.PathLike):
        with open_file(source) as file:
            source = file.read(READ_AT_ONCE)
    if not isinstance(source, bytes) or format_of(source) != "JPEG" or source[-1] != 0xD9:
        return None
    with decoding("JPEG"):
        return source if jpeg.is_plain(source) else None


def must_queue(data: bytes, size: int) -> bool:
    """Whether `read_frame` needs a share of the memory budget for it. Only the header is read."""
    kind, file, fit = format_of(data), io.BytesIO(data), Fit(size, square=True)
    if kind is None or kind == "RAW":
        return False
    try:
        with decoding(kind):
            if kind == "JPEG":
                memory = jpeg.memory_for(jpeg.read_header(data), fit, len(data))
            elif kind == "DICOM":
                memory = _memory_to_inflate(file, data[:HEAD_SIZE])
                memory = memory or _dicom(lambda: nullcontext(file)).memory_for(0, fit)
            else:
                memory = photos.memory_for(file, kind, fit)
    except ImageError:
        return False
    return budget.is_charged(memory)


def dicom_frames_in(source: str | os.PathLike[str] | bytes) -> list[DicomFrame] | None:
    """None if it is another kind of file. Only the tags are read, and no pixel."""
    if not isinstance(source, bytes) and not os.path.isfile(source):
        return None  # a pipe can be read only once

    def opened() -> IO[bytes]:
        return io.BytesIO(source) if isinstance(source, bytes) else open_file(source, lazily=True)

    with opened() as file, decoding("DICOM"):
        if format_of(file.read(HEAD_SIZE)) != "DICOM":
            return None
        image = _dicom(opened)
    return [DicomFrame(image, number) for number in range(image.frames)]


def open_file(path: str | os.PathLike[str], lazily: bool = False) -> IO[bytes]:
    try:
        if not lazily:
            with open(path, "rb", buffering=0, opener=_without_waiting) as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode):
                    return io.BytesIO(_drained(file))
                if status.st_size <= READ_AT_ONCE:
                    return io.BytesIO(file.readall())
        return _File(io.FileIO(path))
    except (OSError, ValueError) as error:
        raise unreadable(error) from error


def _without_waiting(path: str, flags: int) -> int:
    """A pipe that nothing writes to would keep its reader for good, whatever signal came."""
    return os.open(path, flags | _NO_WAIT)


def _drained(pipe: io.FileIO) -> bytes:
    """It states no size, and a device such as /dev/zero never ends."""
    if _NO_WAIT:
        os.set_blocking(pipe.fileno(), True)
    data = io.BufferedReader(pipe).read(_LARGEST_PIPED + 1)
    if not 0 < len(data) <= _LARGEST_PIPED:
        amount = f"over {_LARGEST_PIPED // 10**6} MB" if data else "nothing"
        raise ImageError(f"the pipe or device gives {amount}: save the image as a file")
    return data


def _picture(raster: Raster, fit: Fit, source: Any) -> Picture:
    """One that may be written to, and so is never the caller's own memory."""
    picture = raster.picture(fit)
    pixels = picture.pixels
    borrowed = pixels is raster.pixels and not isinstance(source, _FILES)
    if borrowed or not pixels.flags.writeable:
        return replace(picture, pixels=pixels.copy())
    return picture


def _read(source: Any, fit: Fit, bgr: bool) -> Raster:
    if isinstance(source, str | os.PathLike):
        with open_file(source) as file:
            return _read_file(file, fit)
    if isinstance(source, bytes | bytearray | memoryview):
        return _read_file(io.BytesIO(source), fit)
    if isinstance(source, Undecoded):
        return source.raster(fit)
    if isinstance(source, Picture):
        size = source.width, source.height
        return Raster(
            source.pixels, *size, spacing=source.spacing, pixel_aspect=source.pixel_aspect
        )
    if isinstance(source, Image.Image):
        with decoding(source.format or "image"):
            return photos.from_pillow(source, fit)
    if hasattr(source, "__array__"):
        return from_array(np.asarray(source), bgr)
    if hasattr(source, "read") and not isinstance(source, io.TextIOBase):
        return _read_file(io.BytesIO(source.read()), fit)
    raise ImageError(
        f"a {type(source).__name__} is not an image: "
        "expected a path, a file's bytes, an array or a PIL image"
    )


def _read_file(file: IO[bytes], fit: Fit) -> Raster:
    head = file.read(HEAD_SIZE)
    file.seek(0)
    kind = format_of(head)
    if kind is None or kind == "RAW":
        raise ImageError(RAW_FILE if kind else why_unknown(head))
    with decoding(kind):
        if kind == "JPEG":
            return jpeg.from_file(file, fit)
        if kind == "DICOM":
            with budget.reserve(_memory_to_inflate(file, head)):
                return _dicom(lambda: nullcontext(file)).only_raster(fit)
        return photos.from_file(file, kind, fit)


def _memory_to_inflate(file: IO[bytes], head: bytes) -> int:
    """A deflated DICOM file's tags can be read only by inflating its pixels too."""
    if _DEFLATED_SYNTAX not in head:
        return 0
    from trt_skin.decode.dicom import inflated_size

    size = inflated_size(file)
    file.seek(0)
    return 8 * size  # pydicom's copies, and the decoding


def _dicom(opened: Callable[[], Any]) -> "DicomImage":
    from trt_skin.decode.dicom import DicomImage

    return DicomImage(opened)
