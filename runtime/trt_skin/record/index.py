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
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trt_skin.record import journal
from trt_skin.record.journal import Answer, Brief, Claim, End, Listed, Run, Video, any_still

_OFFSET_BITS = 44  # a line's address is its journal's number, and then its offset
_PHOTO, _VIDEO = -1, -2  # in the place of a still's number
_INPUT = np.dtype(
    [(n, np.int64) for n in ("key", "run", "at", "name", "identity", "index", "dropped")]
)
_ANSWER = np.dtype([(n, np.int64) for n in ("key", "run", "at", "frame")])
_FILE = np.dtype([(n, np.int64) for n in ("path", "content", "at")])


def identity(path: str, member: str = "", repeat: int = 0) -> int:
    """A number for an input, which holds within this process."""
    return hash((os.path.normcase(path), member, repeat))


@dataclass
class _Scan:
    """What has been read of one journal."""

    first: bytes
    offset: int = 0
    count: int = 0
    runs: list[Run] = field(default_factory=list)
    claims: list[int] = field(default_factory=list)  # the addresses of those that are still open
    inputs: "array[int]" = field(default_factory=lambda: array("q"))
    answers: "array[int]" = field(default_factory=lambda: array("q"))
    files: "array[int]" = field(default_factory=lambda: array("q"))

    def copy(self) -> "_Scan":
        grown = ("runs", "claims", "inputs", "answers", "files")
        return replace(self, **{name: getattr(self, name)[:] for name in grown})

    def add(self, line: Any, at: int) -> None:
        kind = type(line)
        if kind is Run:
            self.runs.append(line)
        elif not self.runs:
            return
        elif kind is Listed:
            listed = line.state == "listed"
            known = identity(line.path, line.member, line.repeat) if listed else line.key
            run, dropped = self.runs[-1].number, line.state == "dropped"
            self.inputs.extend((line.key, run, at, hash(line.name), known, line.index, dropped))
        elif kind is Brief or kind is Video:
            frame = _VIDEO if kind is Video else _PHOTO if line.frame is None else line.frame
            self.answers.extend((line.key, self.runs[-1].number, at, frame))
            for path, content in line.files.items():
                self.files.extend((hash(path), content, at))
        elif kind is Claim:
            self.claims.append(at)
        elif kind is End:
            self.claims.clear()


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
            self._scans = [
                self._scan(n, known[n] if known else None) for n in range(len(self.paths))
            ]
            self._opened = stack.pop_all()
        self.runs = [run for scan in self._scans for run in scan.runs]
        named = _latest(self._table("inputs", _INPUT), ["name"], ["key", "run", "at"])
        inputs = _latest(named, ["identity"], ["key", "run", "at"])
        self._shadowed = np.setdiff1d(named["at"], inputs["at"], assume_unique=True)
        self._inputs = inputs  # by identity
        answers = _latest(self._table("answers", _ANSWER), ["key", "frame"], ["run", "at"])
        self._answers = answers[np.isin(answers["key"], inputs["key"][inputs["dropped"] == 0])]
        # Single values come much faster from these than from NumPy.
        self._identities, self._input_at = _plain(inputs["identity"]), _plain(inputs["at"])
        self._keys, self._frames, self._answer_at = (
            _plain(self._answers[name]) for name in ("key", "frame", "at")
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._opened.close()

    def __len__(self) -> int:
        """How many rows there are."""
        return int(np.count_nonzero(self._answers["frame"] != _VIDEO))

    @property
    def next_index(self) -> int:
        return int(self._inputs["index"].max(initial=-1)) + 1

    def find(self, known: int) -> Listed | None:
        """The input with this `identity`."""
        place = bisect_left(self._identities, known)
        if place == len(self._identities) or self._identities[place] != known:
            return None
        line = self._read(self._input_at[place], Listed)
        return line if line and identity(line.path, line.member, line.repeat) == known else None

    def inputs(self) -> Iterator[Listed]:
        """In the listing's order, with the dropped ones, whose names stay taken."""
        order = np.lexsort((self._inputs["key"], self._inputs["index"]))
        return self._each(self._inputs["at"][order], Listed)

    def inputs_of(self, runs: Sequence[int]) -> Iterator[Listed]:
        """Those that these runs were the last to list."""
        return self._each(np.sort(self._inputs["at"][np.isin(self._inputs["run"], runs)]), Listed)

    def shadowed(self) -> Iterator[Listed]:
        """Inputs that have been listed since under another name."""
        return self._each(self._shadowed, Listed)

    def answers(self, key: int, whole: bool = False) -> Iterator[Any]:
        """An input's answers in the order of its stills: each a `Brief`, or a `whole` `Answer`."""
        place = bisect_left(self._keys, key)
        while place < len(self._keys) and self._keys[place] == key:
            if self._frames[place] != _VIDEO:
                answer = self._read(self._answer_at[place], Answer if whole else Brief)
                if answer is not None and answer.key == key:
                    yield answer
            place += 1

    def video(self, key: int) -> Video | None:
        place = bisect_left(self._keys, key)
        found = place < len(self._keys) and self._keys[place] == key
        return self._read(self._answer_at[place], Video) if found else None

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
        tables = (self._inputs, self._answers)
        live = np.concatenate([np.stack([t["run"], t["at"]], axis=1) for t in tables])
        live = live[live[:, 1] >> _OFFSET_BITS == self.paths.index(path)]
        return live[np.argsort(live[:, 1])]

    @cached_property
    def _written(self) -> NDArray[Any]:
        files = self._table("files", _FILE)
        return files[np.argsort(files["path"])]

    @cached_property
    def _written_paths(self) -> "array[int]":
        return _plain(self._written["path"])

    @cached_property
    def _live_files(self) -> NDArray[np.bool_]:
        return np.isin(self._written["at"], self._answers["at"])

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
        start, decoded, add = number << _OFFSET_BITS, journal.decoded, scan.add
        for text in journal.whole_lines(file, scan.offset):
            add(decoded(text), start + scan.offset)
            scan.offset += len(text)
            scan.count += 1
            if not scan.count % 1024 and self._cancel.is_set():
                raise CancelledError
        return scan

    def _table(self, name: str, kind: np.dtype[Any]) -> NDArray[Any]:
        return np.frombuffer(b"".join(getattr(scan, name) for scan in self._scans), kind)

    def _each(self, addresses: Any, kind: Any) -> Iterator[Any]:
        for at in _plain(np.asarray(addresses, np.int64)):
            if self._cancel.is_set():
                raise CancelledError
            if (line := self._read(at, kind)) is not None:
                yield line

    def _read(self, at: int, kind: Any) -> Any:
        """None for a line of another kind, as when its shard has begun anew meanwhile."""
        file = (self._files if kind is Listed else self._answer_files)[at >> _OFFSET_BITS]
        file.seek(at & ((1 << _OFFSET_BITS) - 1))
        decoder = journal.WHOLLY if kind is Answer else journal.BRIEFLY
        line = journal.decoded(file.readline(), decoder)
        return line if isinstance(line, kind) else None


def _latest(table: NDArray[Any], same: list[str], order: list[str]) -> NDArray[Any]:
    """Of the rows that agree in the fields `same`, the last by `order`. Sorted by `same`."""
    table = table[np.lexsort([table[name] for name in reversed(same + order)])]
    last = np.ones(len(table), bool)
    last[:-1] = np.any([table[name][1:] != table[name][:-1] for name in same], axis=0)
    return table[last]


def _plain(numbers: NDArray[np.int64]) -> "array[int]":
    return array("q", numbers.tobytes())
