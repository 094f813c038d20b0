"""Naming the true cause when a decoder fails."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

from trt_skin.decode.picture import TOO_LARGE
from trt_skin.errors import ImageError, TrtSkinError

# How OpenCV, libjpeg, libavif, libheif and Pillow's own decoders put it.
_NO_MEMORY = re.compile(
    r"(?i)(insufficient|out of) memory|allocating \d+ bytes failed|decoder error -9"
)
_NOT_THE_DATA = (errno.EACCES, errno.EIO, errno.EMFILE, errno.ENOENT, errno.ENOSPC)
OUT_OF_MEMORY = "there is not enough memory for the image: free some, or shrink the image first"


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
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            raise ImageError(OUT_OF_MEMORY) from error
        if isinstance(error, OSError) and error.errno in _NOT_THE_DATA:
            raise ImageError(f"the {kind} data cannot be read ({error.strerror})") from error
        cause = " ".join(str(getattr(error, "strerror", "") or error).split())
        # pydicom quotes the values that it stumbles on, and those may identify a patient.
        if kind == "DICOM" or not cause:
            cause = type(error).__name__
        if "MAX_TEXT_" in cause:
            raise ImageError("the PNG's metadata is too large: export it without") from error
        if kind in ("HEIF", "BMP") and re.search("(?i)unsupported|no decoding plugin", cause):
            raise ImageError(
                f"this kind of {kind} is not supported ({cause}): export it as JPEG or PNG"
            ) from error
        raise ImageError(
            f"the {kind} data is truncated or damaged ({cause}): copy or export it again"
        ) from error
