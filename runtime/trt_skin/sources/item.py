"""The unit that sources yield and streams work on."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from trt_skin.errors import ImageError

Kind = Literal["image", "dicom", "video", "camera"]  # all but the first may hold several frames


@dataclass(slots=True)
class Item:
    """An input as it is listed, or one frame of it."""

    source: str  # as shown to the user
    content: Any  # what `read_frame` takes, or a `LazyContent` that gives it, or an `ImageError`
    kind: Kind = "image"
    member: str = ""  # the path inside the archive that `source` begins with
    version: str = ""  # tells apart the files that a watched folder has had under one name
    frame: int | None = None
    fps: float | None = None
    # Given by `Naming`, for a run that writes files:
    index: int = 0  # the input's place in the listing
    key: int = 0  # recognises the input in a later run
    name: str = ""  # the input's own path under each output folder, with no extension

    def load(self) -> Any:
        if isinstance(self.content, ImageError):
            raise self.content
        return self.content.get() if isinstance(self.content, LazyContent) else self.content

    @property
    def stem(self) -> str:
        """`name`, made particular to the frame."""
        return self.name if self.frame is None else f"{self.name}/{self.frame:06}"


@dataclass(frozen=True, slots=True)
class LazyContent:
    """Content that is read by the thread that decodes it, and only if it is needed."""

    get: Callable[[], Any]
    owner: Any = None  # the `DicomImage` that it is a frame of


def is_url(source: str) -> bool:
    return "://" in source and re.match(r"[A-Za-z][A-Za-z0-9+]+://", source) is not None


def describe(source: Any, place: int | None = None) -> str:
    """A source as it may appear in results and logs."""
    if not isinstance(source, str | os.PathLike):
        kind = type(source).__name__
        return f"<{kind}>" if place is None else f"<{kind} {place}>"
    text = os.fspath(source)
    return _without_credentials(text) if is_url(text) else text


def _without_credentials(url: str) -> str:
    """Cameras take passwords before the host, in the query, and as `key=value` in the path."""
    scheme, _, rest = url.partition("://")
    before, _, rest = rest.rpartition("@")
    if re.search(r"[/?].*=", before):  # the @ may be part of a password in the path
        return f"{scheme}://stream"
    plain = re.split(r"[?#;]|/[^/?]*=", rest, maxsplit=1)[0]
    return f"{scheme}://{plain}"
