"""What each source that a user can name stands for."""

import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from trt_skin.errors import ImageError, TrtSkinError
from trt_skin.sources import folders, lists
from trt_skin.sources.camera import is_camera
from trt_skin.sources.item import Item, describe, is_url
from trt_skin.sources.kinds import ARCHIVES, LISTS, is_litter
from trt_skin.sources.stills import frames_of
from trt_skin.sources.watch import follow
from trt_skin.streaming import Pace

STANDARD_INPUT = "-"


class Listing:
    """The inputs of one source or of many, found only as they are asked for."""

    def __init__(self, sources: Any, *, watch: bool = False) -> None:
        self.stop = threading.Event()  # ends the sources that wait
        self.tally: folders.Tally = Counter()
        self.watch = watch
        single = _is_single(sources)
        self._sources: Iterable[Any] = [sources] if single else list(sources) if watch else sources
        self._held = isinstance(self._sources, list | tuple | np.ndarray)
        # A generator is not looked at ahead of time.
        given = self._sources if isinstance(self._sources, list | tuple) else ()
        self._paths = [os.fspath(path) for path in given if isinstance(path, str | os.PathLike)]
        self.live = any(map(is_camera, self._paths))
        if self.live and len(given) > 1:
            raise TrtSkinError("a camera never ends, so it must be the only source: run it alone")
        if watch and not (len(self._paths) == len(given) and all(map(os.path.isdir, self._paths))):
            raise TrtSkinError("only folders that exist can be watched: give one or more of those")
        if single and self._paths:
            self.check_sources()

    @property
    def endless(self) -> bool:
        """Whether inputs may go on arriving for as long as the run lasts."""
        return self.live or self.watch or STANDARD_INPUT in self._paths

    @property
    def pace(self) -> Pace:
        return "live" if self.live else "ready" if self._held and not self.endless else "waiting"

    def check_sources(self) -> None:
        """Refuse a call that names nothing. One missing source among others gets an error row."""
        if not any(map(_exists, self._paths)):
            first = self._paths[0]
            raise TrtSkinError(f"{describe(first) or repr(first)}: {_why_missing(first)}")

    def root(self) -> str:
        """The deepest folder that holds every source, which the outputs mirror."""
        anchors = {os.path.abspath(folder) for path in self._paths for folder in _anchors(path)}
        try:
            return os.path.commonpath(list(anchors))
        except ValueError:  # no anchor at all, or several drives
            return os.getcwd()

    def count(self) -> int | None:
        """How many results there will be, where that is quick to learn."""
        if self.endless or any(path.lower().endswith(ARCHIVES) for path in self._paths):
            return None
        kinds = Counter(item.kind for item in Listing(self._paths).inputs())
        return None if kinds["video"] else kinds.total()

    def items(self) -> Iterator[Item]:
        """Every image and frame."""
        return self.frames(self.inputs())

    def frames(self, inputs: Iterable[Item]) -> Iterator[Item]:
        return frames_of(inputs, self.tally, self.stop)

    def inputs(self) -> Iterator[Item]:
        """Every file, archive member and image in memory. A video is one input."""
        if self.watch:
            yield from follow(self._paths, self.stop)
            return
        for place, source in enumerate(self._sources):
            if isinstance(source, str | os.PathLike):
                yield from self._named(os.fspath(source))
            else:
                yield Item(describe(source, place), source if self._held else _snapshot(source))

    def _named(self, source: str) -> Iterator[Item]:
        lower = source.lower()
        if source == STANDARD_INPUT:
            for path in lists.standard_input(self.stop):
                if not is_litter(os.path.basename(path)) and not os.path.isdir(path):
                    yield lists.file_item(path)
        elif is_camera(source):
            yield Item(describe(source), source, "camera")
        elif is_litter(os.path.basename(source)):
            return
        elif os.path.isdir(source):
            yield from folders.walk(source, self.tally)
        elif not _exists(source):
            yield Item(describe(source), ImageError(_why_missing(source)))
        elif not os.path.exists(source):
            yield from folders.matches(source, self.tally)
        elif lower.endswith(ARCHIVES):
            from trt_skin.sources.archives import members

            yield from members(source, self.tally)
        elif lower.endswith(LISTS):
            yield from lists.listed(source)
        else:
            yield lists.file_item(source)


def _is_single(sources: Any) -> bool:
    if hasattr(sources, "ndim"):  # a batch of images, or a column of paths, is several
        return sources.ndim not in (1, 4)
    one = str | os.PathLike | bytes | bytearray | memoryview | Image.Image
    return isinstance(sources, one) or hasattr(sources, "read") or not hasattr(sources, "__iter__")


def _snapshot(image: Any) -> Any:
    """A generator may fill the same buffer again while this image still waits its turn."""
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if isinstance(image, np.ndarray | Image.Image):
        try:
            return image.copy()
        except (OSError, ValueError) as error:
            return ImageError(f"the PIL image cannot be loaded ({error}): pass its path instead")
    return image


def _exists(source: str) -> bool:
    if source == STANDARD_INPUT or is_camera(source) or os.path.exists(source):
        return True
    if is_url(source) or not folders.is_pattern(source):
        return False
    return next(folders.matches(source, Counter()), None) is not None


def _why_missing(source: str) -> str:
    if not source:
        return "the source is empty: check the variable that should hold it"
    if is_url(source):
        return "only rtsp:// and rtsps:// addresses are read: download the file first"
    if "*" in source:
        return "no image matches this pattern: check it"
    return "there is no such file or folder: check the path"


def _anchors(source: str) -> list[str]:
    if source == STANDARD_INPUT:
        return [""]
    if os.path.isdir(source):
        return [source]
    if not os.path.exists(source):
        return (
            [folders.split_pattern(source)[0]] if _exists(source) and not is_camera(source) else []
        )
    if source.lower().endswith(LISTS):
        found = [item.content for item in lists.listed(source) if isinstance(item.content, str)]
        return [os.path.dirname(path) for path in found]
    return [os.path.dirname(source)]
