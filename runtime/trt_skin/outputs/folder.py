"""An output folder while a run writes to it: its record, its claims, and its lists."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from filelock import FileLock
from msgspec.structs import replace as revised

from trt_skin.answers.columns import Columns
from trt_skin.bundle import Bundle
from trt_skin.files import atomic_path
from trt_skin.outputs import admission, layout
from trt_skin.outputs.identity import Move, Places
from trt_skin.outputs.options import Mode, OutputOptions
from trt_skin.outputs.ownership import ForeignFileError, Ownership, hash_of_file
from trt_skin.outputs.reports import Reports, lists_for
from trt_skin.outputs.resume import Plan, Step
from trt_skin.outputs.saving import Saved, Saver
from trt_skin.record.index import Record
from trt_skin.record.journal import (
    FORMAT,
    NO_INPUT,
    Answer,
    Claim,
    End,
    Journal,
    Line,
    Listed,
    Run,
    Settings,
    Video,
    any_still,
    are_peers,
    journal_name,
    journals_in,
)
from trt_skin.sources.inputs import Task
from trt_skin.sources.listing import Listing

_CLAIMED_AT_ONCE = 512
_IN_MEMORY_AT_ONCE = 4  # as a tar file's members are


class OutputFolder:
    """Shards may share one folder, and run at the same time. Each writes its own journal.

    Opening it to overwrite deletes the earlier results, and `tasks` deletes what is out of date,
    so the model must have run before either. Whatever reads the journals in order to delete holds
    the folder's lock, and so does a shard while it claims names.
    """

    def __init__(
        self,
        path: Path,
        listing: Listing,
        bundle: Bundle,
        settings: Settings,
        options: OutputOptions,
        mode: Mode = "new",
        shard: tuple[int, int] = (0, 1),
    ) -> None:
        self.path, self.added = path, 0
        self.saver = Saver(path, bundle, options)
        self._listing, self._bundle, self._options, self._shard = listing, bundle, options, shard
        self._own = path / journal_name(*shard)
        self._waiting: list[Step] = []
        lesions = any("lesion" in manifest.roles for manifest in listing.manifests())
        self._run = Run(
            *(FORMAT, 0, os.path.realpath(path), bundle.digest, settings, options.flags()),
            *(Columns(bundle.metadata.classes).names, lists_for(options, lesions)),
        )
        path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as self._opened, self._alone():
            self._opened.callback(admission.hold(self._own).release)
            entry = admission.Admission(self._own, self._run, mode, listing, bundle)
            self._known = entry.enter(self._planned)
            self._journal = Journal(self._own)
            self._opened.callback(self._journal.close)
            self._journal.write(self._run)
            if entry.corrected:  # or they would turn up as inputs, for some shards and not others
                self._journal.write(Answer(NO_INPUT, files=dict.fromkeys(entry.corrected, 0)))
            self._follow_move()
            self._earlier = self._read() if mode == "resume" else Record([])
            self._opened.enter_context(self._earlier)
            self._plan = self._planned(self._earlier)
            self._steps = self._plan.steps(listing.inputs())
            self._opened = self._opened.pop_all()

    @property
    def skipped(self) -> int:
        """How many rows an earlier run had finished, of the inputs listed so far."""
        return self._plan.skipped

    def has_work(self) -> bool:
        """Go through the listing up to the first input that needs the model."""
        for steps in _batches(self._steps, lambda step: 1 if step.task else _CLAIMED_AT_ONCE):
            if steps[-1].task:
                self._waiting = steps
                return True
            self._journal.write(*(line for step in steps for line in step.lines))
        return False

    def tasks(self) -> Iterator[Task]:
        """What is left to do. A task's names are free and claimed before it is given out."""

        def limit(step: Step) -> int:
            if self._listing.endless:
                return 1
            in_memory = step.task and isinstance(step.task.input.content, bytes)
            return _IN_MEMORY_AT_ONCE if in_memory else _CLAIMED_AT_ONCE

        self.settle()
        with self._alone():
            record = self._read()
        with record:
            files = Ownership(self.path, record)
            for steps in _batches(chain(self._waiting, self._steps), limit):
                with self._alone() if self._shard[1] > 1 else nullcontext():
                    self._claim(steps, files)
                if limit(steps[-1]) == _CLAIMED_AT_ONCE:
                    self._journal.sync()  # or a power cut would leave files that nobody claimed
                yield from (step.task for step in steps if step.task)

    def commit(self, chunk: Sequence[Saved]) -> None:
        """Note pictures whose files are in place."""
        self._journal.append(b"".join([saved[0] for saved in chunk]))
        self.added += len(chunk)

    def settle(self, finished: bool = False) -> None:
        """Delete our files that have no live answer, and give up every claim. No worker may run.

        A run that has `finished` has an answer for each file that it wrote.
        """
        with self._alone(), self._read() as record:
            # The runs of other shard counts are not under way, and no other will settle them.
            ours = [p for p in record.paths if p == self._own or not are_peers(p, self._own)]
            claimed = [] if finished else [name for p in ours for name in record.claims(p)]
            dead = chain(claimed, *(record.files(path, live=False) for path in ours))
            peers = {name for p in record.paths if p not in ours for name in record.claims(p)}
            files = Ownership(self.path, record)
            files.remove(
                name
                for name in files.present(filter(layout.is_inside, dead))
                if not record.is_live(name) and peers.isdisjoint([name, any_still(name)])
            )
            files.remove_partial(name for name in claimed if name not in peers)
            for path in ours:
                journal = self._journal if path == self._own else Journal(path)
                journal.write(End())
                if path != self._own:
                    journal.close()

    def publish(self, cancel: threading.Event | None = None, most_rows: int | None = None) -> int:
        """Bring the lists up to date, and count the rows. Past `most_rows`, only `results.csv`."""
        with self._alone(), self._read(cancel) as record:
            reports = Reports(self.path, record, self._bundle, self._options.keep)
            hurried = most_rows is not None and len(record) > most_rows
            if hurried and self._options.features:  # its rows would not be those of the table
                (self.path / layout.FEATURES).unlink(missing_ok=True)
            for name in [layout.RESULTS] if hurried else self._run.files:
                reports.write(name)
            return len(record)

    def publish_videos(self) -> None:
        """Annotate each of this shard's videos that lacks its file, or has gained stills."""
        with self._alone():
            record = self._read()
        with record:
            reports = Reports(self.path, record, self._bundle, ())
            for listed in record.inputs():
                if listed.stills and listed.index % self._shard[1] == self._shard[0]:
                    self._publish_video(listed, record, reports)

    def compact(self) -> None:
        """After a finished run, drop the journal's dead lines, unless a shard may be reading it."""
        if not self._known.is_mostly_dead(self._own):
            return
        self._earlier.close()  # Windows replaces no file that is open
        self._journal.close()
        with suppress(OSError), self._alone():
            if not any(admission.is_in_use(p) for p in journals_in(self.path) if p != self._own):
                with atomic_path(self._own) as new, self._read() as record, new.open("wb") as file:
                    file.writelines(record.compacted(self._own))
                    file.flush()
                    os.fsync(file.fileno())

    def close(self) -> None:
        self._opened.close()

    def _follow_move(self) -> None:
        """Note where the inputs are now, if the folder has moved since they were listed."""
        here, places = self._run.folder, Places(self._listing)
        with self._read() as record:
            self._journal.write(*(revised(line, state="dropped") for line in record.shadowed()))
            for old in {run.folder for run in record.runs} - {here}:
                for listed in Move(old, here, places, record).lines():
                    self._journal.write(listed)

    def _claim(self, steps: list[Step], files: Ownership) -> None:
        lines: list[Line] = []
        wanted: list[str] = []
        outdated: list[str] = []
        for step in steps:
            lines += step.lines
            wanted += step.wanted
            outdated += step.outdated
        if taken := list(files.present(wanted)):
            kept = {name for s in steps if s.task for name in self._plan.kept_files(s.task)}
            taken = [name for name in taken if name not in kept]
            if foreign := [name for name in taken if not files.is_ours(name)]:
                self._take_from_shards(foreign)
        files.remove(taken + outdated)
        self._journal.write(*lines, *[Claim(wanted)] * bool(wanted))

    def _take_from_shards(self, names: list[str]) -> None:
        """A shard that saw other inputs may have written these since we read its journal."""
        if self._shard[1] > 1:
            with self._read() as record:
                names = Ownership(self.path, record).remove(names)
        if names:
            raise ForeignFileError(self.path, names)

    def _publish_video(self, listed: Listed, record: Record, reports: Reports) -> None:
        name, files = layout.path_of(layout.VIDEOS, listed.name), Ownership(self.path, record)
        stills = [path.is_file() for path, _ in reports.stills(listed)]
        path, made = self.path / name, record.video(listed.key)
        if not stills or not all(stills) or not layout.is_inside(name):
            return
        if path.exists(follow_symlinks=False):
            if made and made.stills == len(stills) and path.is_file() and path.stat().st_size:
                return
            if not files.is_ours(name):
                raise ForeignFileError(self.path, [name])
            path.unlink()
        self._journal.write(Claim([name]))
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(layout.partial_name(name))
        try:
            reports.write_video(listed, partial)
            content = hash_of_file(str(partial)) or 0
            self._journal.write(Video(listed.key, len(stills), {name: content}))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _planned(self, earlier: Record) -> Plan:
        options, number = self._options, self._run.number
        return Plan(self.path, self._listing, options, self._shard, earlier, number)

    def _read(self, cancel: threading.Event | None = None) -> Record:
        """Each reading goes on from the last."""
        self._known = Record(journals_in(self.path), self._known, cancel)
        return self._known

    def _alone(self) -> AbstractContextManager[Any]:
        return FileLock(self.path / ".lock")


def _batches(steps: Iterable[Step], limit: Callable[[Step], int]) -> Iterator[list[Step]]:
    """A batch ends once it is as long as its last step's `limit`."""
    batch = []
    for step in steps:
        batch.append(step)
        if len(batch) >= limit(step):
            yield batch
            batch = []
    if batch:
        yield batch
