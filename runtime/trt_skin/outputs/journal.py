"""The record of a run: a header line, then a line for each finished image, in any order.

A record is appended only once the image's files are in place, so whatever has a record is done.
Every table and page is derived from the journals in a folder, of which each shard has its own.
"""

import json
import os
import sys
import threading
from array import array
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from trt_skin.errors import TrtSkinError
from trt_skin.files import atomic_path
from trt_skin.outputs.rows import FRAME
from trt_skin.outputs.spool import spool_entry, spool_path

Record = dict[str, Any]

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Journal:
    """The writing end, which one process holds at a time."""

    def __init__(self, path: Path, header: Record, kept: Iterable[Record] = ()) -> None:
        """Begin the journal anew, with the `kept` records of an earlier one."""
        with (
            atomic_path(path) as temporary,
            atomic_path(spool_path(path)) as spool_temporary,
            temporary.open("wb") as file,
            spool_temporary.open("wb") as spool,
        ):
            file.write(_line(header))
            for record in kept:
                file.write(_line(record))
                spool.write(spool_entry(record))
            file.flush()
            os.fsync(file.fileno())
        self._file = path.open("ab", buffering=0)
        self._spool = spool_path(path).open("ab", buffering=0)
        lock(self._file, wait=True)
        self._writing = threading.Lock()
        self._failure: OSError | None = None

    def append(self, record: Record) -> None:
        line, entry = _line(record), spool_entry(record)
        with self._writing:
            if self._failure:  # nothing may follow half a line
                raise self._failure
            try:
                for file, rest in ((self._file, line), (self._spool, entry)):
                    while rest:
                        rest = rest[file.write(rest) :]
            except OSError as error:
                self._failure = error
                raise

    def close(self) -> None:
        self._spool.close()
        self._file.close()


def lock(file: IO[bytes], *, wait: bool) -> bool:
    """Take a lock that ends when the file closes or the process dies. Windows goes without."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return False
    return True


def is_in_use(path: Path) -> bool:
    with path.open("ab") as file:
        return not lock(file, wait=False)


def read_header(path: Path) -> Record:
    with path.open("rb") as file:
        header = _parse(file.readline())
    if header is None or "model" not in header:
        raise TrtSkinError(f"{path} is not the journal of a run: choose another folder with -o")
    return header


def read_records(path: Path) -> Iterator[Record]:
    """In the order written. A line that a crash cut short is no record."""
    with path.open("rb") as file:
        yield from (record for _, record in _located(file))


class InOrder:
    """The records of several journals in input order, read from disk at each pass.

    A `moved` line gives an input's new place, where a resumed run found the listing changed.
    Setting `cancel` ends a pass on another thread with `CancelledError`.
    """

    def __init__(self, paths: Sequence[Path], cancel: threading.Event | None = None) -> None:
        self._paths, self._cancel = paths, cancel
        found, moved = array("q"), {}
        for number, path in enumerate(paths):
            with path.open("rb") as file:
                for offset, record in _located(file):
                    self._check()
                    if "moved" in record:
                        moved[hash(record["moved"])] = record["index"]
                    else:
                        found.extend((hash(record["name"]), record["index"], record["key"]))
                        found.extend((record["row"][FRAME] or 0, number, offset))
        name, index, key, frame, journal, start = np.frombuffer(found, np.int64).reshape(-1, 6).T
        if moved:
            index = np.array([moved.get(*pair) for pair in zip(name, index, strict=True)])
        self._places = np.stack([journal, start], axis=1)[np.lexsort((frame, key, index))]

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[Record]:
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("rb")) for path in self._paths]
            for journal, start in self._places:
                self._check()
                files[journal].seek(start)
                yield json.loads(files[journal].readline().decode())

    def _check(self) -> None:
        if self._cancel and self._cancel.is_set():
            raise CancelledError


def _located(file: IO[bytes]) -> Iterator[tuple[int, Record]]:
    offset = len(file.readline())
    for line in file:
        if record := _parse(line):
            yield offset, record
        offset += len(line)


def _line(record: Record) -> bytes:
    return _encode(record).encode() + b"\n"


def _parse(line: bytes) -> Record | None:
    with suppress(ValueError):
        if line.endswith(b"}\n"):
            return json.loads(line.decode())
    return None
