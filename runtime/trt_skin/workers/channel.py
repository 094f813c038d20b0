"""What joins a worker process to the main one: two pipes and, for a GPU, shared memory.

Neither has a name in any file system, so nothing is left however the processes end.
"""

import mmap
import os
import pickle
import struct
import sys
import tempfile
import threading
import uuid
from collections import defaultdict
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any

GREETING = b"trt-skin worker\n"  # what comes before it was printed as the interpreter started

_HEADER = struct.Struct("<IQ")  # the lane, and the length of the message
_PATIENCE = 0.1  # seconds


class ChannelClosedError(Exception):
    """The process at the other end has gone, or has hung up."""


class Channel:
    """Several conversations over one pair of pipes. Each has a lane, and a thread at each end."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._inboxes: dict[int, SimpleQueue[bytes | None]] = defaultdict(SimpleQueue)
        self._sending = threading.Lock()
        self.closed = threading.Event()

    def send(self, lane: int, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        try:
            with self._sending:
                self._outgoing.write(_HEADER.pack(lane, len(data)))
                self._outgoing.write(data)
                self._outgoing.flush()
        except (OSError, ValueError) as error:
            raise ChannelClosedError from error

    def receive(self, lane: int) -> Any:
        inbox = self._inboxes[lane]
        if (self.closed.is_set() and inbox.empty()) or (data := inbox.get()) is None:
            raise ChannelClosedError
        return pickle.loads(data)

    def deliver(self) -> None:
        """Sort messages into their lanes until the other end closes. One thread must do this."""
        try:
            while len(header := self._incoming.read(_HEADER.size)) == _HEADER.size:
                lane, size = _HEADER.unpack(header)
                if len(data := self._incoming.read(size)) < size:
                    break
                self._inboxes[lane].put(data)
        finally:
            self.closed.set()
            for inbox in list(self._inboxes.values()):
                inbox.put(None)

    def hang_up(self) -> None:
        """Does nothing if a message is stuck, because the other end reads no more."""
        if self._sending.acquire(timeout=_PATIENCE):
            with suppress(OSError):
                self._outgoing.close()
            self._sending.release()


class SharedMemory:
    """Memory that a child maps with `attach`, and that lasts while any process has it mapped.

    `multiprocessing.shared_memory` would outlive a kill, and must fit in `/dev/shm`, which is
    64 MB under Docker.
    """

    def __init__(self, size: int) -> None:
        self.descriptors: list[int] = []  # for the child to inherit
        self.key: int | str
        if sys.platform == "win32":
            self.key = f"trt-skin-{uuid.uuid4()}"
        else:
            self.key = _nameless_file()
            self.descriptors.append(self.key)
            os.ftruncate(self.key, size)
        self.buffer = attach(self.key, size)

    def close(self) -> None:
        """The mapping itself goes with the last array that views it."""
        while self.descriptors:
            os.close(self.descriptors.pop())


def attach(key: Any, size: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size, tagname=key)
    return mmap.mmap(key, size)


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("trt-skin")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
