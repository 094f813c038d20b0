"""The journals of a folder, read as one record.

Memory holds a few numbers for each line, in arrays, and lines are read again when they are needed.
"""

import os
import threading
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from trt_skin.record import journal
from trt_skin.record.journal import Answer, Brief, Claim, End, Listed, Run, Video, any_still

_OFFSET_BITS = 44  # a line's address is its journal's number, and then its offset
_OFFSET = (1 << _OFFSET_BITS) - 1
_PROVISIONAL, _DROPPED = 1, 2  # an input's role, if not 0
_DECODERS = {
    kind: msgspec.json.Decoder(kind)
    for kind in (Listed, Claim, Brief, Answer, Video, Brief | Video)
}
_PHOTO, _VIDEO = -1, -2  # in the place of a still's number
_INPUT = np.dtype(
    [(n, np.int64) for n in ("key", "run", "at", "name", "identity", "index", "role")]
)
_ANSWER = np.dtype([(n, np.int64) for n in ("key", "run", "at", "frame")])
_FILE = np.dtype([(n, np.int64) for n in ("path", "content", "at")])


def identity(path: str, member: str = "", repeat: int = 0) -> int:
    """A number for an input, which holds within this process."""
    return hash((path.lower() if os.name == "nt" else path, member, repeat))


@dataclass
class _Scan:
    """What has been read of one journal."""

    first: bytes
    offset: int = 0
    count: int = 0
    runs: list[Run] = field(default_factory=list)
    claims: list[int] = field(default_factory=list)  # the addresses of those that are still open
    # Pieces of the three tables, which later readings share.
    inputs: list[bytes] = field(default_factory=list)
    answers: list[bytes] = field(default_factory=list)
    files: list[bytes] = field(default_factory=list)

    def copy(self) -> "_Scan":
        grown = ("runs", "claims", "inputs", "answers", "files")
        return replace(self, **{name: getattr(self, name)[:] for name in grown})

    def add(self, texts: Sequence[bytes], start: int) -> None:
        """Go on with these lines. `start` is the address of the journal's first."""
        at, run = start + self.offset, self.runs[-1].number if self.runs else None
        inputs: list[int] = []
        answers: list[int] = []
        files: list[int] = []
        for text, line in zip(texts, map(journal.decoded, texts), strict=True):
            kind = type(line)
            if kind is Run:
                self.runs.append(line)
                run = line.number
            elif run is None:
                pass
            elif kind is Listed:
                listed = line.state == "listed"
                known = identity(line.path, line.member, line.repeat) if listed else line.key
                role = _DROPPED if line.state == "dropped" else listed and line.is_provisional
                inputs += (line.key, run, at, hash(line.name), known, line.index, role)
            elif kind is Brief or kind is Video:
                frame = _VIDEO if kind is Video else _PHOTO if line.frame is None else line.frame
                answers += (line.key, run, at, frame)
                for path, content in line.files.items():
                    files += (hash(path), content, at)
            elif kind is Claim:
                self.claims.append(at)
            elif kind is End:
                self.claims.clear()
            at += len(text)
        self.offset, self.count = at - start, self.count + len(texts)
        for pieces, new in (self.inputs, inputs), (self.answers, answers), (self.files, files):
            if new:
                pieces.append(array("q", new).tobytes())


class _Live:
    """The inputs by identity and the answers by key, without those that later lines replace."""

    def __init__(self, inputs: list[bytes], answers: list[bytes]) -> None:
        named = _latest(_table(inputs, _INPUT), ["name"], ["key", "run", "at"])
        self.inputs = _latest(named, ["identity"], ["key", "run", "at"])
        self.shadowed = np.setdiff1d(named["at"], self.inputs["at"], assume_unique=True)
        latest = _latest(_table(answers, _ANSWER), ["key", "frame"], ["run", "at"])
        keys = self.inputs["key"][self.inputs["role"] != _DROPPED]
        self.answers = latest[np.isin(latest["key"], keys)]
        # Single values come much faster from these than from NumPy.
        self.identities, self.input_at = _plain(self.inputs["identity"]), _plain(self.inputs["at"])
        self.keys, self.answer_at = _plain(self.answers["key"]), _plain(self.answers["at"])


class Record:
    """The record as it stood when it was read, for one thread at a time.

    A line is live unless a later one has replaced it, or its input. Given an `earlier` record,
    only the lines since then are read. Setting `cancel` ends a pass with `CancelledError`.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        earlier: "Record | None" = None,
        cancel: threading.Event | None = None,
    ) -> None:
        self.paths, self._cancel = list(paths), cancel or threading.Event()
        known = earlier._scans if earlier and earlier.paths == self.paths else []
        with ExitStack() as stack:
            # Inputs and answers are read in turn from different places, so each has its buffer.
            self._files, self._answer_files = (
                [stack.enter_context(path.open("rb", 1 << 14)) for path in paths] for _ in range(2)
            )
            self._scans: list[_Scan] = [
                self._scan(n, known[n] if known else None) for n in range(len(self.paths))
            ]
            self._opened = stack.pop_all()
        self.runs = [run for scan in self._scans for run in scan.runs]
        self._pieces: tuple[list[bytes], list[bytes]]
        self._pieces = self._pieces_of("inputs"), self._pieces_of("answers")
        same = earlier is not None and earlier._pieces == self._pieces
        self._live: _Live = earlier._live if earlier and same else _Live(*self._pieces)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._opened.close()

    def __len__(self) -> int:
        """How many rows there are."""
        return int(np.count_nonzero(self._live.answers["frame"] != _VIDEO))

    @property
    def next_index(self) -> int:
        return int(self._live.inputs["index"].max(initial=-1)) + 1

    def find(self, known: int) -> Listed | None:
        """The input with this `identity`."""
        place = bisect_left(self._live.identities, known)
        if place == len(self._live.identities) or self._live.identities[place] != known:
            return None
        line = self._read(self._live.input_at[place], Listed)
        return line if line and identity(line.path, line.member, line.repeat) == known else None

    def inputs(self) -> Iterator[Listed]:
        """In the listing's order, with the dropped ones, whose names stay taken."""
        order = np.lexsort((self._live.inputs["key"], self._live.inputs["index"]))
        return self._each(self._live.inputs["at"][order], Listed)

    def inputs_of(self, runs: Sequence[int]) -> Iterator[Listed]:
        """Those that these runs were the last to list."""
        return self._each(
            np.sort(self._live.inputs["at"][np.isin(self._live.inputs["run"], runs)]), Listed
        )

    def provisional(self) -> Iterator[Listed]:
        return self._each(
            self._live.inputs["at"][self._live.inputs["role"] == _PROVISIONAL], Listed
        )

    def shadowed(self) -> Iterator[Listed]:
        """Inputs that have been listed since under another name."""
        return self._each(self._live.shadowed, Listed)

    def answers(self, key: int, whole: bool = False) -> Iterator[Any]:
        """An input's answers in the order of its stills: each a `Brief`, or a `whole` `Answer`."""
        keys = self._live.keys
        for place in range(bisect_left(keys, key), bisect_left(keys, key + 1)):
            answer = self._read(self._live.answer_at[place], Answer if whole else Brief)
            if answer is not None and answer.key == key:
                yield answer

    def rows(self, whole: bool = False) -> Iterator[tuple[Listed, Any]]:
        """Every answer with its input, in the listing's order."""
        answers = self._live.answers[self._live.answers["frame"] != _VIDEO]
        by_key = self._live.inputs[np.argsort(self._live.inputs["key"])]
        inputs = by_key[np.searchsorted(by_key["key"], answers["key"])]
        order = np.argsort(inputs["index"], kind="stable")
        read, kind, cancelled = self._read, Answer if whole else Brief, self._cancel.is_set
        for input_at, at in zip(
            _plain(inputs["at"][order]), _plain(answers["at"][order]), strict=True
        ):
            if cancelled():
                raise CancelledError
            listed, answer = read(input_at, Listed), read(at, kind)
            if listed is not None and answer is not None:
                yield listed, answer

    def video(self, key: int) -> Video | None:
        place = bisect_left(self._live.keys, key)
        found = place < len(self._live.keys) and self._live.keys[place] == key
        return self._read(self._live.answer_at[place], Video) if found else None

    def wrote(self, path: str, content: int | None) -> bool:
        """Whether we ever wrote `path` with content of this hash."""
        return content in self._written["content"][self._span(path)]

    def is_live(self, path: str) -> bool:
        """Whether a live answer has a file at `path`."""
        return bool(self._live_files[self._span(path)].any())

    def is_claimed(self, path: str) -> bool:
        """Whether a run that has not ended may have written `path` without recording it."""
        return not self._claims.isdisjoint([path, any_still(path)]) and not self.is_live(path)

    def claims(self, path: Path) -> Iterator[str]:
        """The names that one journal has claimed since its last `End`, and has no answer for."""
        for claim in self._each(self._scans[self.paths.index(path)].claims, Claim):
            yield from (name for name in claim.files if not self.is_live(name))

    def files(self, path: Path, live: bool) -> Iterator[str]:
        """The files of one journal's live answers, or of its other answers."""
        at = self._written["at"]
        chosen = at[(at >> _OFFSET_BITS == self.paths.index(path)) & (self._live_files == live)]
        for line in self._each(np.unique(chosen), Brief | Video):
            yield from line.files

    def is_mostly_dead(self, path: Path) -> bool:
        """Whether so many of a journal's lines are not live that it is worth compacting."""
        return self._scans[self.paths.index(path)].count > 100 + 1.4 * len(self._live_in(path))

    def compacted(self, path: Path) -> Iterator[bytes]:
        """The live lines of a journal without open claims, under the runs that wrote them."""
        number = self.paths.index(path)
        file, runs = self._files[number], {run.number: run for run in self._scans[number].runs}
        yield journal.encoded(runs[current := max(runs)])
        for run, at in self._live_in(path).tolist():
            if run != current:
                yield journal.encoded(runs[current := run])
            file.seek(at - (number << _OFFSET_BITS))
            yield file.readline()

    def _live_in(self, path: Path) -> NDArray[np.int64]:
        """The run and the address of each live line, in the order of writing."""
        tables = (self._live.inputs, self._live.answers)
        live = np.concatenate([np.stack([t["run"], t["at"]], axis=1) for t in tables])
        live = live[live[:, 1] >> _OFFSET_BITS == self.paths.index(path)]
        return live[np.argsort(live[:, 1])]

    @cached_property
    def _written(self) -> NDArray[Any]:
        files = _table(self._pieces_of("files"), _FILE)
        return files[np.argsort(files["path"])]

    @cached_property
    def _written_paths(self) -> "array[int]":
        return _plain(self._written["path"])

    @cached_property
    def _live_files(self) -> NDArray[np.bool_]:
        return np.isin(self._written["at"], self._live.answers["at"])

    @cached_property
    def _claims(self) -> set[str]:
        return {name for path in self.paths for name in self.claims(path)}

    def _span(self, path: str) -> slice:
        paths, number = self._written_paths, hash(path)
        return slice(bisect_left(paths, number), bisect_left(paths, number + 1))

    def _scan(self, number: int, earlier: _Scan | None) -> _Scan:
        file = self._files[number]
        first = file.readline()  # another if the journal was begun anew
        scan = earlier.copy() if earlier and earlier.first == first else _Scan(first)
        for texts in batched(journal.whole_lines(file, scan.offset), 256):
            scan.add(texts, number << _OFFSET_BITS)
            if self._cancel.is_set():
                raise CancelledError
        return scan

    def _pieces_of(self, table: str) -> list[bytes]:
        return [piece for scan in self._scans for piece in getattr(scan, table)]

    def _each(self, addresses: Any, kind: Any) -> Iterator[Any]:
        for at in _plain(np.asarray(addresses, np.int64)):
            if self._cancel.is_set():
                raise CancelledError
            if (line := self._read(at, kind)) is not None:
                yield line

    def _read(self, at: int, kind: Any) -> Any:
        """None for a line of another kind, as when its shard has begun anew meanwhile."""
        file = (self._files if kind is Listed else self._answer_files)[at >> _OFFSET_BITS]
        file.seek(at & _OFFSET)
        return journal.parsed(file.readline(), _DECODERS[kind])


def _table(pieces: list[bytes], kind: np.dtype[Any]) -> NDArray[Any]:
    return np.frombuffer(b"".join(pieces), kind)


def _latest(table: NDArray[Any], same: list[str], order: list[str]) -> NDArray[Any]:
    """Of the rows that agree in the fields `same`, the last by `order`. Sorted by `same`."""
    table = table[np.lexsort([table[name] for name in reversed(same + order)])]
    last = np.ones(len(table), bool)
    last[:-1] = np.any([table[name][1:] != table[name][:-1] for name in same], axis=0)
    return table[last]


def _plain(numbers: NDArray[np.int64]) -> "array[int]":
    return array("q", numbers.tobytes())
