"""Choosing the decoder for a source, and naming the cause when it fails."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trt_skin.decode import photos
from trt_skin.decode.arrays import from_array
from trt_skin.decode.formats import HEAD_SIZE, format_of
from trt_skin.decode.picture import TOO_LARGE, Picture, Spacing, shrink
from trt_skin.errors import ImageError, TrtSkinError

type ImageSource = str | os.PathLike[str] | bytes | IO[bytes] | NDArray[Any] | Image.Image | Picture

_READ_AT_ONCE = 32 << 20  # a larger file shows its header before the rest is read


@dataclass(frozen=True, slots=True)
class Decoded:
    frame: NDArray[np.uint8]  # upright sRGB, squashed to [size, size, 3]
    width: int  # of the upright original
    height: int
    spacing: Spacing | None = None


def read_frame(source: ImageSource, size: int, *, bgr: bool = False) -> Decoded:
    """Read a path, a file's bytes, an array or a PIL image. Raises `ImageError`."""
    picture = _read(source, size, bgr)
    frame = picture.pixels
    if frame.shape[:2] != (size, size) or not frame.flags.writeable or _holds_pixels(source):
        frame = shrink(frame, size, size)
    return Decoded(frame, picture.width, picture.height, picture.spacing)


def read_picture(source: ImageSource, *, bgr: bool = False) -> Picture:
    """Read the same sources as `read_frame`, at full size."""
    return _read(source, None, bgr)


def plain_jpeg(source: ImageSource) -> bytes | None:
    """The source's bytes, if it is a JPEG that a decoder blind to metadata reads correctly."""
    if isinstance(source, str | os.PathLike):
        with open_file(source) as file:
            source = file.read(_READ_AT_ONCE)
    if not isinstance(source, bytes) or format_of(source) != "JPEG":
        return None
    with decoding("JPEG"):
        return source if photos.is_plain_jpeg(source) else None


def open_file(path: str | os.PathLike[str]) -> IO[bytes]:
    try:
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size <= _READ_AT_ONCE:
                return io.BytesIO(file.readall())
        return open(path, "rb")
    except (OSError, ValueError) as error:
        raise unreadable(error) from error


def unreadable(error: Exception) -> ImageError:
    cause = getattr(error, "strerror", None) or error
    return ImageError(f"the file cannot be opened ({cause}): check its path and permissions")


@contextmanager
def decoding(kind: str) -> Iterator[None]:
    """Decoders fail on damaged data with every kind of exception. Make each an `ImageError`."""
    try:
        yield
    except ImageError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageError(TOO_LARGE) from error
    except TrtSkinError as error:
        raise ImageError(f"cannot read {kind}: {error}") from error
    except Exception as error:
        # pydicom quotes the values that it stumbles on, and those may identify a patient.
        cause = "" if kind == "DICOM" else " ".join(str(error).split())
        cause = cause or type(error).__name__
        raise ImageError(
            f"the {kind} data is truncated or damaged ({cause}): copy or export it again"
        ) from error


def _holds_pixels(source: ImageSource) -> bool:
    """Whether the frame could be the caller's own memory, and so must be copied."""
    return not isinstance(source, str | os.PathLike | bytes)


def _read(source: Any, size: int | None, bgr: bool) -> Picture:
    if isinstance(source, str | os.PathLike):
        with open_file(source) as file:
            return _read_file(file, size)
    if isinstance(source, bytes | bytearray | memoryview):
        return _read_file(io.BytesIO(source), size)
    if isinstance(source, Picture):
        return source
    if isinstance(source, Image.Image):
        with decoding(source.format or "image"):
            return photos.from_pillow(source, size)
    if hasattr(source, "__array__"):
        return from_array(np.asarray(source), bgr)
    if hasattr(source, "read") and not isinstance(source, io.TextIOBase):
        return _read_file(io.BytesIO(source.read()), size)
    raise ImageError(
        f"a {type(source).__name__} is not an image: "
        "expected a path, a file's bytes, an array or a PIL image"
    )


def _read_file(file: IO[bytes], size: int | None) -> Picture:
    head = file.read(HEAD_SIZE)
    file.seek(0)
    if not head:
        raise ImageError("the file is empty: copy or export it again")
    kind = format_of(head)
    if kind is None:
        raise ImageError(
            "the file is not an image: expected JPEG, PNG, TIFF, BMP, WebP, AVIF, HEIC or DICOM"
        )
    with decoding(kind):
        if kind == "DICOM":
            from trt_skin.decode.dicom import DicomImage

            return DicomImage(file).only_picture()
        return photos.from_file(file, kind, size)
