"""Inputs that go on arriving: in watched folders, or as paths on standard input."""

import os
import select
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from trt_skin.decode import read_frame
from trt_skin.errors import ImageError
from trt_skin.sources.folders import Walker
from trt_skin.sources.inputs import Input
from trt_skin.sources.stills import dicom_stills
from trt_skin.sources.tables import unquote

POLL = 0.2  # seconds between looks
SETTLED = 1.0  # a file is tried once it has not changed for so long
GIVEN_UP = 15.0  # and, if it does not decode or is a video, taken as it is after so long


@dataclass(slots=True)
class _Sighting:
    place: int  # a hash of where it is, however it is named
    version: str
    since: float
    tried: bool = False


def follow(folders: Sequence[str], walker: Walker, stop: threading.Event) -> Iterator[Input]:
    """Yield what is there and what arrives. A file that is written again is a new input.

    It polls, because network shares, where dermatoscopes often save, send no notices.
    """
    known: dict[str, _Sighting] = {}
    taken: dict[int, int] = {}  # by place, a hash of the version; a share may go and come back
    while not stop.is_set():
        began = time.monotonic()
        found = [item for folder in folders for item in walker.inputs(folder, Counter())]
        pause = max(POLL, 10 * (time.monotonic() - began))
        known = {item.source: known[item.source] for item in found if item.source in known}
        for item in found:
            version = _version(item.source)
            sighting = known.get(item.source)
            if sighting is None or sighting.version != version:
                known[item.source] = _Sighting(_place(item.source), version, time.monotonic())
            elif taken.get(sighting.place) == hash(version) or stop.is_set():
                continue
            elif _is_ready(item, sighting):
                taken[sighting.place] = hash(version)
                yield replace(item, version=version)
        stop.wait(pause)


def _place(path: str) -> int:
    folder, name = os.path.split(path)
    return hash((os.path.realpath(folder), name))


def _version(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return "absent"
    return f"{status.st_size} {status.st_mtime_ns}"


def _is_ready(item: Input, sighting: _Sighting) -> bool:
    """A writer can stall, so being quiet is not enough: the file must also decode."""
    quiet = time.monotonic() - sighting.since
    if quiet >= GIVEN_UP:
        return True
    if quiet < SETTLED or sighting.tried or item.kind == "video":
        return False
    sighting.tried = True
    try:
        read_frame(dicom_stills(item)[-1].load(), 8)
    except ImageError:
        return False
    return _version(item.source) == sighting.version


def standard_input(stop: threading.Event) -> Iterator[str]:
    """Each line as soon as it arrives. Waiting for one does not keep the stream from stopping."""
    descriptor, pending = sys.stdin.fileno(), b""
    if sys.platform == "win32":  # it has no `select` for a pipe
        with suppress(OSError):
            os.set_blocking(descriptor, False)
    while not stop.is_set():
        if sys.platform != "win32" and not select.select([descriptor], [], [], 0.1)[0]:
            continue
        try:
            chunk = os.read(descriptor, 1 << 16)
        except BlockingIOError:
            stop.wait(0.01)
            continue
        *lines, pending = (pending + (chunk or b"\n")).replace(b"\0", b"\n").split(b"\n")
        yield from filter(None, (unquote(os.fsdecode(line).lstrip("\ufeff")) for line in lines))
        if not chunk:
            return
