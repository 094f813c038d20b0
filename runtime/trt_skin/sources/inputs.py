"""What sources yield and streams work on: an input, the task for it, and its stills."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from trt_skin.errors import ImageError

Kind = Literal["image", "dicom", "video", "camera"]  # all but the first may hold several stills


@dataclass(slots=True)
class Input:
    """A file, an archive's member, a camera or an image in memory, as it is listed."""

    source: str  # as shown to the user
    content: Any  # what `read_frame` takes, or a `LazyContent` that gives it, or an `ImageError`
    kind: Kind = "image"
    member: str = ""  # the path inside the archive that `source` begins with
    version: str = ""  # tells apart the files that a watched folder has had under one name

    def load(self) -> Any:
        return _loaded(self.content)


@dataclass(slots=True)
class Task:
    """An input as it is handed to a stream, with what the caller wants to see again."""

    input: Input
    name: str = ""  # the input's own path under each output folder, with no extension
    tag: Any = None
    done: frozenset[int] = frozenset()  # the numbers of the stills to skip


@dataclass(slots=True)
class Still:
    """One picture of an input. A photograph has one, with no number."""

    content: Any  # as in `Input`
    frame: int | None = None
    fps: float | None = None

    def load(self) -> Any:
        return _loaded(self.content)


@dataclass(frozen=True, slots=True)
class LazyContent:
    """Content that is read by the thread that decodes it, and only if it is needed."""

    get: Callable[[], Any]


def _loaded(content: Any) -> Any:
    if isinstance(content, ImageError):
        raise content
    return content.get() if isinstance(content, LazyContent) else content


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
