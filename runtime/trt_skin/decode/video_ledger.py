"""Which of a video's stills are lost, or were predicted from damaged ones.

A decoder conceals damage and goes on, and every still up to the next key frame inherits it.
"""

import bisect
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat, takewhile
from typing import Any

import av

_REORDERING = 16  # the most stills that a codec may show out of their order
_LONGEST_HOLE = 100_000  # stills


def decoding_time(packet: Any) -> int:
    return int(packet.dts if packet.dts is not None else packet.pts or 0)


@dataclass(slots=True, eq=False)
class _Entry:
    """One packet, which should give one still."""

    number: int  # in the order of decoding
    time: float  # when it is shown
    needs: int  # the number of the earliest packet that it may be predicted from
    shown: bool = True  # an edit list hides some


class Ledger:
    """Holds each still back until all that it may be predicted from have been judged."""

    def __init__(self, step: float) -> None:
        self._step = step
        self._last_sound: float | None = None  # its time
        self._unsound = 0  # stills since then
        self._hole = -1  # the number of the last entry that stands for lost packets
        self.begun = False  # whether a key frame has come
        self.flawless = True
        self._count = 0
        self._keys = (-1, -1)  # the numbers of the last two key frames
        self._key_time = self._latest = -math.inf
        self._damaged = [-1]  # sorted numbers. Nothing can be predicted from before the start
        self._awaited: dict[int, _Entry] = {}
        self._held: deque[tuple[_Entry, av.VideoFrame]] = deque()

    def add(self, packet: Any | None) -> _Entry:
        """None stands for one or more packets that are lost."""
        time = self._latest
        if packet is not None:
            time = packet.pts if packet.pts is not None else decoding_time(packet)
            if packet.is_keyframe:
                earlier = self._keys[1] if self.begun else self._count
                self.begun, self._keys, self._key_time = True, (earlier, self._count), time
        # What is shown before its key frame may also be predicted from the group before.
        needs = self._keys[time >= self._key_time]
        entry = _Entry(self._count, time, needs, packet is None or not packet.is_discard)
        self._awaited[entry.number] = entry
        self._count, self._latest = self._count + 1, max(self._latest, time)
        if packet is None:
            self._hole = entry.number
            self.condemn(entry)
        return entry

    def condemn(self, entry: _Entry) -> None:
        self.flawless = False
        bisect.insort(self._damaged, entry.number)

    def awaits_one_of_last(self, count: int) -> bool:
        last = range(self._count - count, self._count)
        return any(entry.shown and entry.number in last for entry in self._awaited.values())

    def receive(self, frames: list[av.VideoFrame]) -> None:
        for frame in frames:
            entry: Any = frame.opaque
            if entry is None:
                continue
            if frame.is_corrupt or frame.decode_error_flags:
                self.condemn(entry)
            self._awaited.pop(entry.number, None)
            self._held.append((entry, frame))

    def settled(self, ended: bool = False) -> Iterator[av.VideoFrame | None]:
        while self._held:
            entry, frame = self._held[0]
            overtaken = [other for other in self._awaited.values() if other.time < entry.time]
            yield from self._write_off([other for other in overtaken if not self._is_sound(other)])
            unjudged = next(iter(self._awaited), math.inf) < entry.number
            if unjudged and not ended and len(self._held) <= _REORDERING:
                break
            self._held.popleft()
            if entry.shown and self._is_sound(entry):
                yield from self._fill_hole(entry)
                self._last_sound, self._unsound = entry.time, 0
                yield frame
            elif entry.shown:
                self._unsound += 1
                yield None
        # A sound packet may give no still: it is a second field, or repeats the one before.
        overdue = self._count - (0 if ended else 4 * _REORDERING)
        stale = list(takewhile(lambda entry: entry.number < overdue, self._awaited.values()))
        yield from self._write_off(stale)

    def _write_off(self, entries: list[_Entry]) -> Iterator[None]:
        for entry in entries:
            del self._awaited[entry.number]
            if entry.shown and not self._is_sound(entry):
                entry.shown = False
                self._unsound += 1
                yield None

    def _fill_hole(self, entry: _Entry) -> Iterator[None]:
        """As many stills as the time allows for, so that those after a hole keep their numbers."""
        if 0 <= self._hole < entry.number and self._last_sound is not None:
            self._hole = -1
            expected = round((entry.time - self._last_sound) / self._step) - 1
            yield from repeat(None, min(expected - self._unsound, _LONGEST_HOLE))

    def _is_sound(self, entry: _Entry) -> bool:
        last_damage = self._damaged[bisect.bisect_right(self._damaged, entry.number) - 1]
        return last_damage < entry.needs
