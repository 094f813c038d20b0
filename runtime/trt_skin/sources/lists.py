"""Paths in a manifest, in a list, or on standard input."""

import os
import select
import sys
import threading
from collections.abc import Iterator

from trt_skin.errors import ImageError
from trt_skin.sources.item import Item, describe
from trt_skin.sources.kinds import kind_of_file
from trt_skin.sources.tables import read_paths, unquote


def file_item(path: str) -> Item:
    """A file that the user named is an input, whatever it turns out to hold."""
    return Item(describe(path), path, kind_of_file(path) or "image")


def listed(table: str) -> list[Item]:
    """Paths are relative to the list or, failing that, to the working folder."""
    items = []
    folder = os.path.dirname(table)
    for line, written in read_paths(table):
        spellings = (written, written.replace("\\", "/")) if written else ()
        places = (os.path.join(base, path) for base in (folder, "") for path in spellings)
        if path := next(filter(os.path.isfile, places), None):
            items.append(file_item(path))
        else:
            cause = f"{table}, line {line} names no file that exists: check the path"
            items.append(Item(describe(written) or table, ImageError(cause)))
    return items


def standard_input(stop: threading.Event) -> Iterator[str]:
    """Each line as soon as it arrives. Waiting for one does not keep the stream from stopping."""
    descriptor, pending = sys.stdin.fileno(), b""
    while not stop.is_set():
        if sys.platform != "win32" and not select.select([descriptor], [], [], 0.1)[0]:
            continue
        chunk = os.read(descriptor, 1 << 16)
        *lines, pending = (pending + (chunk or b"\n")).replace(b"\0", b"\n").split(b"\n")
        yield from filter(None, (unquote(os.fsdecode(line).lstrip("\ufeff")) for line in lines))
        if not chunk:
            return
