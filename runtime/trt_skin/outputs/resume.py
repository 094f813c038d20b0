"""A listing held against the record: what each input is called, and what is left to do for it."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count, product
from pathlib import Path
from typing import get_args

from msgspec.structs import replace as revised

from trt_skin.errors import ImageError
from trt_skin.outputs import isic, layout
from trt_skin.outputs.identity import FormerPlaces, Places, file_of, marks_of, stamp_of
from trt_skin.outputs.naming import HashSet, Naming, is_name
from trt_skin.outputs.options import OutputOptions
from trt_skin.outputs.ownership import hash_of, hash_of_file
from trt_skin.outputs.rows import printable
from trt_skin.record.index import Record, identity
from trt_skin.record.journal import KEY_BITS, NAMELESS, Brief, Files, Listed
from trt_skin.sources.inputs import Input, Kind, Task
from trt_skin.sources.listing import Listing, ManifestInput

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Step:
    """What is to be done for one input."""

    lines: Sequence[Listed]  # for the journal
    task: Task | None = None
    wanted: Sequence[str] = ()  # the names that the task may write
    outdated: Sequence[str] = ()  # the files of its earlier content


class Plan:
    """Each shard names every input, so that all agree, and plans for its own.

    An input keeps the name that it has in `earlier`, which is empty unless the run is resumed.
    """

    def __init__(
        self,
        folder: Path,
        listing: Listing,
        options: OutputOptions,
        shard: tuple[int, int],
        earlier: Record,
        run_number: int,
    ) -> None:
        self.skipped = 0  # rows that an earlier run had finished
        self._prefix, self._listing = os.path.join(folder, ""), listing
        self._options, self._shard, self._earlier = options, shard, earlier
        self._keys = count(run_number << KEY_BITS)
        self._places = Places(listing)
        self._files = {kind: _files_of(kind, options) for kind in get_args(Kind)}
        self._former = FormerPlaces(earlier, self._places) if earlier.next_index else None
        self._seen, self._isic_names = HashSet(), HashSet()
        self._repeats: Counter[int] = Counter()
        self._watched: dict[int, Listed] = {}

    def steps(self, inputs: Iterable[Input]) -> Iterator[Step]:
        """Inputs with nothing to do or to note give no step."""
        listing, (shard, shards) = self._listing, self._shard
        unending = listing.live or listing.watch
        for index, given in enumerate(inputs, self._earlier.next_index if unending else 0):
            if listing.stop.is_set():
                return
            today, before = self._recognise(given, index)
            if listing.watch:
                step = self._watch(given, today, before)
            else:
                today.name = self._name(given, today, before)
                if self._options.isic:
                    self._check_isic(given, before)
                step = self._step(given, today, before) if index % shards == shard else None
            if step:
                yield step
        if not unending and not listing.stop.is_set():
            void = filter(self._is_void, self._earlier.provisional())
            yield Step([revised(listed, state="dropped") for listed in void])

    @cached_property
    def _naming(self) -> Naming:
        naming = Naming(self._listing.root())
        for listed in self._earlier.inputs():
            naming.keep(listed.name, listed.stills)
        return naming

    def _recognise(self, given: Input, index: int) -> tuple[Listed, Listed | None]:
        """The input's line as of today, still without a name, and its line in the record."""
        camera = given.kind == "camera"
        place = given.source if camera else self._places.of(file_of(given))
        today = Listed(
            next(self._keys), "", index, given.source, place, given.member, given.kind != "image"
        )
        if camera:  # its stills are new each time, so they never go on under an old name
            today.state = "past"
            return today, None
        if isinstance(given, ManifestInput) and (entry := given.entry):
            today.kept = given.cells(self._options.keep)
            patient, lesion = entry.lesion_key
            today.lesion = (f"{hash_of(os.fsencode(patient)):x}", lesion) if lesion else None
        known = identity(place, given.member)
        if not self._listing.watch and not self._seen.add(known):
            self._repeats[known] += 1
            today.repeat = self._repeats[known]
            self._seen.add(known := identity(place, given.member, today.repeat))
        if self._former is None:
            return today, None
        before = self._earlier.find(known)
        return today, before or self._former.earlier(today, partial(self._is_same, given, today))

    def _is_same(self, given: Input, today: Listed, before: Listed) -> bool:
        """True also if `before` has no row to lose."""
        answer = next(self._earlier.answers(before.key), None)
        return answer is None or self._is_unchanged(given, revised(today), before, answer)

    def _name(self, given: Input, today: Listed, before: Listed | None) -> str:
        if before and is_name(before.name):
            return before.name
        if isinstance(given.content, ImageError):
            return before.name if before else f"{NAMELESS}{today.key}"
        return self._naming.give(given, file_of(given))

    def _watch(self, given: Input, today: Listed, before: Listed | None) -> Step | None:
        """A file that has been written again gets a new row and a new name."""
        known = identity(today.path)
        past = self._watched.get(known)
        if past is None and before:
            answers = [a for a in self._earlier.answers(before.key) if a.content and not a.failed]
            if answers and not self._is_unchanged(given, today, before, answers[-1]):
                past = before
            else:
                today.index = before.index
        self._watched[known] = today
        today.name = self._name(given, today, None if past else before)
        step = self._step(given, today, None if past else before)
        if step and past:
            step.lines = [revised(past, state="past"), *step.lines]
        return step

    def _step(self, given: Input, today: Listed, before: Listed | None) -> Step | None:
        if before is None:
            return Step([today], _task(given, today), self._wanted(given, today.name))
        answers = list(self._earlier.answers(before.key))
        good = [answer for answer in answers if not answer.failed]
        usable = (
            good
            and today.name == before.name
            and (answers[0].frame, answers[0].failed) != (None, True)
        )
        if usable and isinstance(given.content, ImageError) and self._is_corrected(good):
            kept = f"{given.source} cannot be read, and keeps its row for the file that you changed"
            log.warning("%s", printable(kept))
            self.skipped += len(good)
            return None
        if not usable or not self._is_unchanged(given, today, before, good[-1]):
            lines = [*answers, *filter(None, [self._earlier.video(before.key)])]
            outdated = [name for line in lines for name in line.files]
            return Step([today], _task(given, today), self._wanted(given, today.name), outdated)
        today.key = before.key
        notes = [] if today == before else [today]
        done: set[int | None] = set()
        spared: Files = {}
        for answer in good:
            if all(map(self._is_there, answer.files)):
                done.add(answer.frame)
            else:
                spared |= {n: mark for n, mark in answer.files.items() if self._is_there(n)}
        self.skipped += len(done)
        if None in done:
            return Step(notes) if notes else None
        task = _task(given, today, spared, frozenset(n for n in done if n is not None))
        return Step(notes, task, self._wanted(given, today.name))

    def kept_files(self, task: Task) -> set[str]:
        """What an input that is partly done has already, and its task leaves alone."""
        key, spared = task.tag[:2]
        lines = [*self._earlier.answers(key), *filter(None, [self._earlier.video(key)])]
        return {name for line in lines for name in line.files if self._is_there(name)} | {*spared}

    def _is_unchanged(self, given: Input, today: Listed, before: Listed, answer: Brief) -> bool:
        """If only the content shows it, today's stamp is noted, to spare reading it next time."""
        if isinstance(given.content, ImageError):
            return False
        if given.member and answer.content:
            return given.version == answer.content
        if (stamp := stamp_of(today.path)) and stamp in (answer.stamp, before.stamp):
            today.stamp = before.stamp
            return True
        stamp, content = marks_of(today.path) if answer.content else ("", "")
        if content and content == answer.content:
            today.stamp = stamp
            return True
        return False

    def _is_there(self, name: str) -> bool:
        """Unchanged or corrected by hand, but not empty, as a power cut may leave it."""
        try:
            return os.stat(self._prefix + name).st_size > 0
        except (OSError, ValueError):
            return False

    def _is_corrected(self, answers: list[Brief]) -> bool:
        return any(
            self._is_there(name) and hash_of_file(self._prefix + name) != content
            for answer in answers
            for name, content in answer.files.items()
        )

    def _is_void(self, listed: Listed) -> bool:
        """A fault of an earlier listing, or one more mention of a file than there is today."""
        if identity(listed.path, listed.member, listed.repeat) in self._seen:
            return False
        nameless = listed.name.startswith(NAMELESS)
        return nameless or identity(listed.path, listed.member) in self._seen

    def _wanted(self, given: Input, name: str) -> list[str]:
        if isinstance(given.content, ImageError):
            return []
        wanted = [layout.path_of(folder, name + below) for folder, below in self._files[given.kind]]
        if self._options.isic and (image := self._isic_id(given)):
            wanted.append(isic.mask_path(image))
        return wanted

    def _check_isic(self, given: Input, before: Listed | None) -> None:
        """The other input of its name may be one that is no longer listed."""
        if image := self._isic_id(given):
            taken = before is None and self._earlier.is_live(isic.mask_path(image))
            if taken or not self._isic_names.add(image):
                raise isic.DoubledImageError(image)

    def _isic_id(self, given: Input) -> str | None:
        try:
            return isic.image_id(given.source) if given.kind in ("image", "dicom") else None
        except ImageError:
            return None


def _files_of(kind: Kind, options: OutputOptions) -> list[tuple[str, str]]:
    """For each file that such an input may get: its folder, and what follows the input's name."""
    moving = kind in ("video", "camera")
    filmed = options.video and moving
    folders = [layout.MASKS] * options.masks + [layout.OVERLAYS] * (options.overlays or filmed)
    folders += [layout.DICOM_SEG] * (options.dicom_seg and not moving)
    stems = [""] * (not moving) + ["/*"] * (kind != "image")
    return [*product(folders, stems), *[(layout.VIDEOS, "")] * filmed]


def _task(
    given: Input, listed: Listed, spared: Files | None = None, done: frozenset[int] = frozenset()
) -> Task:
    if isinstance(given, ManifestInput):  # its row names patients, and no worker needs it
        given = replace(given, entry=None)
    return Task(given, listed.name, (listed.key, spared or {}, "", ""), done)
