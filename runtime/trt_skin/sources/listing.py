"""What each source that a user can name stands for."""

import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from trt_skin.errors import ImageError, TrtSkinError
from trt_skin.sources import folders, tables
from trt_skin.sources.camera import is_camera
from trt_skin.sources.inputs import Input, describe, is_url
from trt_skin.sources.kinds import ARCHIVES, NOT_A_FILE, is_litter, kind_by_name, kind_of_file
from trt_skin.sources.manifests import NO_GLOSSARY, Entry, Glossary, Manifest, read_manifest
from trt_skin.sources.watch import follow, standard_input

STANDARD_INPUT = "-"

# ready: the next input is never far off. waiting: it may take any time. live: it also goes stale.
Pace = Literal["ready", "waiting", "live"]


@dataclass(slots=True)
class ManifestInput(Input):
    """An input with the row that names it."""

    entry: Entry | None = None
    path: str = ""  # where its file is, or should be

    def cells(self, titles: Iterable[str]) -> dict[str, str]:
        cells = self.entry.cells if self.entry else {}
        return {title: cells.get(tables.column_key(title), "") for title in titles}


class Listing:
    """The inputs of one source or of many, found only as they are asked for.

    What a run writes to the folder `output` is left out, even of a source that lies inside it.
    """

    def __init__(
        self,
        sources: Any,
        *,
        watch: bool = False,
        glossary: Glossary = NO_GLOSSARY,
        output: Path | None = None,
    ) -> None:
        self.stop = threading.Event()  # ends the sources that wait
        self.tally: folders.Tally = Counter()
        self.watch = watch
        self._glossary, self._walker = glossary, folders.Walker(output)
        self._manifests: dict[str, Manifest] = {}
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
        anchors = {folder for path in self._paths for folder in self._anchors(path)}
        try:
            return os.path.commonpath(list(map(os.path.abspath, anchors)))
        except ValueError:  # no anchor at all, or several drives
            return os.getcwd()

    def count(self) -> int | None:
        """How many results there will be, where that is quick to learn."""
        if self.endless or any(path.lower().endswith(ARCHIVES) for path in self._paths):
            return None
        kinds = Counter(item.kind for item in self.preview())
        return None if kinds["video"] else kinds.total()

    def manifests(self) -> list[Manifest]:
        """The tables and lists among the sources."""
        return [self._manifest(path) for path in dict.fromkeys(self._paths) if _is_table(path)]

    def preview(self) -> Iterator[Input]:
        """The inputs that are there now, without waiting for any or counting what is left out."""
        other = copy(self)
        other.watch, other.tally = False, Counter()
        other._sources = [path for path in self._paths if path != STANDARD_INPUT]
        return other.inputs()

    def inputs(self) -> Iterator[Input]:
        """Every file, archive member and image in memory. A video is one input."""
        if self.watch:
            yield from follow(self._paths, self._walker, self.stop)
            return
        for place, source in enumerate(self._sources):
            if isinstance(source, str | os.PathLike):
                yield from self._named(os.fspath(source))
            else:
                yield Input(describe(source, place), source if self._held else _snapshot(source))

    def _named(self, source: str) -> Iterator[Input]:
        lower = source.lower()
        if source == STANDARD_INPUT:
            for path in standard_input(self.stop):
                if not is_litter(os.path.basename(path)) and not os.path.isdir(path):
                    yield _file_input(path)
        elif is_camera(source):
            yield Input(describe(source), source, "camera")
        elif is_litter(os.path.basename(source)):
            return
        elif os.path.isdir(source):
            yield from self._walker.inputs(source, self.tally)
        elif not _exists(source):
            yield Input(describe(source), ImageError(_why_missing(source)))
        elif not os.path.exists(source):
            yield from self._walker.matches(source, self.tally)
        elif lower.endswith(ARCHIVES) and os.path.isfile(source):
            from trt_skin.sources.archives import members

            yield from members(source, self.tally)
        elif _is_table(source):
            for entry in self._manifest(source).entries:
                yield _entry_input(entry, source)
        else:
            yield _file_input(source)

    def _manifest(self, path: str) -> Manifest:
        if path not in self._manifests:
            self._manifests[path] = read_manifest(path, self._glossary)
        return self._manifests[path]

    def _anchors(self, source: str) -> list[str]:
        if source == STANDARD_INPUT:
            return [""]
        if os.path.isdir(source):
            return [source]
        if not os.path.exists(source):
            matches = _exists(source) and not is_camera(source)
            return [folders.split_pattern(source)[0]] if matches else []
        if _is_table(source):
            return [os.path.dirname(e.path) for e in self._manifest(source).entries if e.path]
        return [os.path.dirname(source)]


def _is_table(source: str) -> bool:
    return source.lower().endswith(tables.SUFFIXES) and os.path.isfile(source)


def _file_input(path: str) -> Input:
    """A file that the user named is an input, whatever it turns out to hold.

    A pipe is read, as `<(command)` gives one, unless it is named like a file.
    """
    if kind_by_name(path) and not os.path.isfile(path) and os.path.exists(path):
        return Input(describe(path), ImageError(NOT_A_FILE))
    return Input(describe(path), path, kind_of_file(path) or "image")


def _entry_input(entry: Entry, table: str) -> Input:
    if path := entry.path:
        return ManifestInput(path, path, kind_of_file(path) or "image", entry=entry, path=path)
    source = describe(entry.written)
    path = os.path.join(os.path.dirname(table), source.replace("\\", "/").replace("\0", ""))
    return ManifestInput(source or table, ImageError(entry.error), entry=entry, path=path)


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
    return next(folders.Walker().matches(source, Counter()), None) is not None


def _why_missing(source: str) -> str:
    if not source:
        return "the source is empty: check the variable that should hold it"
    if is_url(source):
        return "only rtsp:// and rtsps:// addresses are read: download the file first"
    if "*" in source:
        return "no image matches this pattern: check it"
    return "there is no such file or folder: check the path"
