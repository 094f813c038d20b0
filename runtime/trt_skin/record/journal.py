"""The record on disk: a journal of typed JSON Lines for each shard, which only ever grows.

Each line ends in a hash of itself, so one that a crash cut short or a disk damaged is no line.
Appending to a file of one's own is safe on a network share, where a database is not.
"""

import json
import os
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

import msgspec
from msgspec import Meta, Struct
from xxhash import xxh3_64_hexdigest

FORMAT = 2  # trt-skin 0.1.0 wrote the first, and no number
KEY_BITS = 40  # an input's key is its run's number, and then a count
NO_INPUT = (1 << KEY_BITS) - 1  # the key of an answer that has no row, and only names files
NAMELESS = "?"  # begins the name of what could not even be listed, which has no files

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Files = dict[str, Count]  # a path in the output folder: the hash of what we wrote there

_JOURNAL = re.compile(r"journal(?:\.\d+-of-(\d+))?\.jsonl")
_STILL = re.compile(r"/\d{6,}(_[a-z]+\.[a-z]+)$")
_SEAL_SIZE = len(',"sum":"0123456789abcdef"}\n')
_encode = msgspec.json.Encoder().encode


class Settings(Struct, frozen=True):
    """What changes an answer, beside the model. Each is named after its option."""

    threshold: float | None = None
    pixel_size: float | None = None
    precision: str | None = None
    device_decode: bool = False


class Line(Struct, tag_field="is", omit_defaults=True, gc=False):
    pass


class Run(Line, tag="run"):
    """A call of `infer` began. A journal starts with one, and each line belongs to the last."""

    format: int
    number: Annotated[int, Meta(ge=0, lt=2**23)]  # above that of every earlier run in the folder
    folder: str  # where the output folder was, with links resolved
    model: str  # the bundle's digest
    settings: Settings
    options: list[str]  # the outputs that were asked for
    columns: list[str]  # the names of the values in a row
    files: list[str]  # the lists that it derives


class Listed(Line, tag="input"):
    """An input. A later line with the same `name` replaces this one."""

    key: Count  # ties answers to this content of the input; it grows with the run's number
    name: str  # its own path under each output folder
    index: Count  # its place in the listing
    source: str  # as the listing gave it
    path: str  # absolute, with links to folders resolved
    member: str = ""  # inside the archive at `path`
    stills: bool = False  # whether it is of a kind that may have several
    repeat: Count = 0  # how often the listing gave the same file before
    # `past`: a camera, or a watched file since rewritten. Its rows stay, and it is not met again.
    state: Literal["listed", "past", "dropped"] = "listed"
    stamp: str = ""  # later than its answers', under which the content proved to be the same
    kept: dict[str, str] = {}  # from its manifest, for --keep
    lesion: tuple[str, str] | None = None  # from its manifest: a hash of its patient, and its name

    @property
    def is_provisional(self) -> bool:
        """A fault of the listing, or a file's further mention, lasts only while it is listed."""
        return self.repeat > 0 or self.name[:1] == NAMELESS


class Claim(Line, tag="claim"):
    """These names were free, and are about to be written. See `any_still` for a `*`."""

    files: list[str]


class Brief(Line, tag="answer"):
    """What a resume and `results.csv` need of an answer, which is quicker to read than all."""

    key: Count
    frame: Count | None = None
    failed: bool = False
    stamp: str = ""  # the input's size and times, just before it was read
    content: str = ""  # its size and hash
    files: Files = {}
    cells: str = ""  # the row as CSV, after its source


class Answer(Brief, tag="answer"):
    """One picture's row, appended once its files are in place. A later one replaces it."""

    row: list[str | bool | int | float | None] = []
    features: bytes | None = None
    thumbnail: bytes | None = None
    isic: list[str | float] | None = None
    scene: str | None = None  # what steadies a video's answers
    overlay: str | None = None  # the still of an annotated video
    fps: float | None = None


class Video(Line, tag="video"):
    """An annotated video was written."""

    key: Count
    stills: Count
    files: Files


class End(Line, tag="end"):
    """What was claimed above and has no answer is not ours any more."""


_ANY_LINE = msgspec.json.Decoder(Run | Listed | Claim | Brief | Video | End)


def encoded(line: Line) -> bytes:
    try:
        body = _encode(line)[:-1]
    except UnicodeEncodeError:  # a file name that is not UTF-8
        body = json.dumps(msgspec.to_builtins(line), separators=(",", ":")).encode()[:-1]
    return b'%s,"sum":"%s"}\n' % (body, xxh3_64_hexdigest(body).encode())


def decoded(text: bytes, decoder: "msgspec.json.Decoder[Any]" = _ANY_LINE) -> Any:
    """The `Line` in `text`, or None."""
    if xxh3_64_hexdigest(text[:-_SEAL_SIZE]).encode() != text[-19:-3]:
        return None
    return parsed(text, decoder)


def parsed(text: bytes, decoder: "msgspec.json.Decoder[Any]") -> Any:
    """None if it does not fit. Only Python's own parser takes a name that is not UTF-8."""
    try:
        return decoder.decode(text)
    except (ValueError, RecursionError):
        with suppress(ValueError, RecursionError):
            return msgspec.convert(json.loads(text), decoder.type)
    return None


def any_still(path: str) -> str:
    """A still's file with `*` for its number. Stills are claimed before they are counted."""
    return _STILL.sub(r"/*\1", path)


def journal_name(shard: int, shards: int) -> str:
    return "journal.jsonl" if shards == 1 else f"journal.{shard}-of-{shards}.jsonl"


def shard_count(name: str) -> int:
    """How many shards the run of this journal has, or 0 for another file's name."""
    match = _JOURNAL.fullmatch(name)
    return int(match[1] or 1) if match else 0


def are_peers(journal: Path, other: Path) -> bool:
    """Whether they are of as many shards, and so may be written at the same time."""
    return shard_count(journal.name) == shard_count(other.name)


def journals_in(folder: Path) -> list[Path]:
    return sorted(folder / name for name in os.listdir(folder) if shard_count(name))


def whole_lines(file: BinaryIO, offset: int = 0) -> Iterator[bytes]:
    """Up to a line that is still being written."""
    file.seek(offset)
    for text in file:
        if not text.endswith(b"\n"):
            return
        yield text


class Journal:
    """The writing end, which one process holds at a time. Safe from any thread."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a+b", buffering=0)
        self._writing = threading.Lock()
        self._failure: OSError | None = None
        if size := self._file.seek(0, os.SEEK_END):
            self._file.seek(size - 1)
            if self._file.read(1) != b"\n":
                self.append(b"?\n")  # ends what a crash cut short

    def write(self, *lines: Line) -> None:
        self.append(b"".join(map(encoded, lines)))

    def append(self, text: bytes) -> None:
        with self._writing:
            if self._failure:  # nothing may follow half a line
                raise self._failure
            try:
                while text:
                    text = text[self._file.write(text) :]
            except OSError as error:
                self._failure = error
                raise

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
