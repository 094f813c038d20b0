"""Whether a run may go into a folder, which journals there it joins, and the end of the others."""

import errno
import os
from collections.abc import Callable
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import msgspec
from filelock import BaseFileLock, FileLock, Timeout

from trt_skin.bundle import Bundle
from trt_skin.errors import TrtSkinError
from trt_skin.files import TEMPORARY
from trt_skin.outputs import layout, migration
from trt_skin.outputs.identity import Places, file_of
from trt_skin.outputs.migration import Migration, OldHeader
from trt_skin.outputs.options import Mode
from trt_skin.outputs.ownership import ForeignFileError, Ownership
from trt_skin.outputs.resume import Plan
from trt_skin.record.index import Record
from trt_skin.record.journal import FORMAT, Run, Settings, are_peers, decoded, journals_in, parsed
from trt_skin.sources.listing import Listing

Header = Run | OldHeader | None  # None for a journal whose first line was never finished

_START = b'{"is":"run",'
_LONGEST_HEADER = 1 << 20


class _Version(msgspec.Struct):
    format: int


def hold(journal: Path) -> BaseFileLock:
    """The lock of the run that writes this journal. It ends with the process, however that ends."""
    lock = FileLock(journal.with_name(f".{journal.stem}.lock"), thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        shard = journal.stem.partition(".")[2].replace("-of-", "/")
        who = f"another run of shard {shard}" if shard else "another run"
        raise TrtSkinError(
            f"{who} is writing to {journal.parent}: wait, or choose another folder"
        ) from None
    return lock


def is_in_use(journal: Path) -> bool:
    try:
        hold(journal).release()
    except TrtSkinError:
        return True
    return False


class Admission:
    """A run's way into the folder of its journal, `own`. The caller holds the folder's lock."""

    def __init__(self, own: Path, run: Run, mode: Mode, listing: Listing, bundle: Bundle) -> None:
        self._own, self._folder, self._run, self._mode = own, own.parent, run, mode
        self._listing, self._bundle = listing, bundle
        self._tables = [manifest.path for manifest in listing.manifests()]
        self.corrected: list[str] = []  # files of deleted results, kept since the user changed them

    def enter(self, plan: Callable[[Record], Plan]) -> Record:
        """Leave only results that the run may be joined with, or raise before touching any.

        This gives the run its number, and returns the record as it was, closed.
        """
        run, folder = self._run, self._folder
        headers = {path: _read_header(path) for path in journals_in(folder)}
        staying = [path for path, header in headers.items() if self._may_stay(path, header)]
        with ExitStack() as stack:
            readable = self._migrated(headers, stack)
            with Record(list(readable.values())) as record:
                run.number = 1 + max((earlier.number for earlier in record.runs), default=0)
                lists = {name for earlier in record.runs for name in earlier.files}
                if staying and layout.LESIONS in lists.difference(run.files):
                    run.files.append(layout.LESIONS)  # it must not go out of date
                self._check_lists(ours=lists)
                if self._mode != "resume" or not len(record):
                    self._check_names(record, plan)
                if stale := [readable[path] for path in headers if path not in staying]:
                    self._clear(record, stale, lists)
            for path, source in readable.items():
                if path not in staying:  # emptied in place, since a shard may have it open
                    path.write_bytes(b"") if path == self._own else path.unlink()
                elif source != path:
                    source.replace(path)
                path.with_name(f".{path.stem}.rows").unlink(missing_ok=True)  # of 0.1.0
        for leftover in (*folder.glob(TEMPORARY), *folder.glob(f"{layout.ISIC}/{TEMPORARY}")):
            leftover.unlink()
        return record

    def _may_stay(self, journal: Path, header: Header) -> bool:
        """False if its results are to be deleted."""
        run, mode, folder = self._run, self._mode, self._folder
        difference = header and _difference(header, run, self._bundle.metadata.thresholds.malignant)
        if journal != self._own:
            if header and not difference and are_peers(journal, self._own):
                return True  # another shard of this run
            hold(journal).release()
        if mode == "overwrite" or header is None:
            return False
        if (mode == "new" or difference) and not _has_rows(journal):
            return False
        if mode == "new":
            raise TrtSkinError(
                f"{folder} already has results: add --resume to go on with them, "
                "--overwrite to replace them, or choose another folder"
            )
        if difference:
            refusal = (
                f"{folder} {difference}, start again with --overwrite, or choose another folder"
            )
            if run.model != header.model == migration.SHIPPED_DIGEST:
                refusal += f". {migration.how_to_get_the_bundle()}"
            raise TrtSkinError(refusal)
        return True

    def _migrated(self, headers: dict[Path, Header], stack: ExitStack) -> dict[Path, Path]:
        """Where each journal is to be read: one of 0.1.0 from a temporary file, in today's form."""
        readable = {path: path for path in headers}
        if old := [path for path, header in headers.items() if isinstance(header, OldHeader)]:
            listing = self._listing
            converter = Migration(old, self._run, self._bundle, Places(listing), listing.root())
            for rank, (path, header) in enumerate(headers.items()):
                if isinstance(header, OldHeader):
                    readable[path] = self._folder / f".{rank:016x}.tmp"
                    stack.callback(readable[path].unlink, missing_ok=True)
                    converter.write(path, header, rank, readable[path])
        return readable

    def _check_lists(self, ours: set[str]) -> None:
        """Refuse to write a list over a source, or over a file that no run has written here."""
        for name in self._run.files:
            path, is_new = self._folder / name, name not in ours
            if self._is_source(path):
                raise self._source_error(name, "replace")
            if not is_new or not path.exists(follow_symlinks=False):
                continue
            if name == layout.LESIONS or not path.is_file():  # a clinic's table may be called so
                raise ForeignFileError(self._folder, [name])
            if self._mode != "overwrite":
                raise TrtSkinError(
                    f"{self._folder} already has {name}, with no journal to resume from: "
                    "choose another folder, or add --overwrite to replace that file"
                )

    def _is_source(self, path: Path) -> bool:
        return path.is_file() and any(map(path.samefile, self._tables))

    def _check_names(self, record: Record, plan: Callable[[Record], Plan]) -> None:
        """Find all that is in the way now, and not one file at a time as the run comes to it."""
        if self._listing.live or not any((self._folder / name).exists() for name in layout.FOLDERS):
            return
        files = Ownership(self._folder, record)
        earlier = record if self._mode == "resume" else Record([])
        steps = plan(earlier).steps(self._listing.preview())
        wanted = (name for step in steps for name in step.wanted)
        if foreign := [name for name in files.present(wanted) if not files.is_ours(name)]:
            raise ForeignFileError(self._folder, foreign)

    def _clear(self, record: Record, stale: list[Path], lists: set[str]) -> None:
        """Delete the results of the `stale` journals, but for what another shard has taken."""
        files = Ownership(self._folder, record)
        claimed = [name for path in stale for name in record.claims(path)]
        written = (record.files(path, live) for path in stale for live in (True, False))
        with Record([path for path in record.paths if path not in stale]) as others:
            theirs = Ownership(self._folder, others)

            def is_theirs(name: str) -> bool:
                return others.is_claimed(name) or (others.is_live(name) and theirs.is_ours(name))

            present = files.present(filter(layout.is_inside, chain(claimed, *written)))
            names = [name for name in present if not is_theirs(name)]
            self._check_sources(names, files)
            for path in (self._folder / name for name in lists.intersection(layout.LISTS)):
                if path.is_file() and not self._is_source(path):
                    path.unlink()
            self.corrected = files.remove(names)
            files.remove_partial(name for name in claimed if not others.is_claimed(name))

    def _check_sources(self, names: list[str], files: Ownership) -> None:
        """Refuse to delete one of these files if it is an input, or a link leads there from one."""
        places = Places(self._listing)
        doomed = {os.path.normcase(places.of(f"{self._folder}/{name}")): name for name in names}
        for path in map(file_of, self._listing.preview() if doomed else ()):
            place = os.path.realpath(path) if os.path.islink(path) else places.of(path)
            if (name := doomed.get(os.path.normcase(place))) and files.is_ours(name):
                raise self._source_error(name, "delete")

    def _source_error(self, name: str, verb: str) -> TrtSkinError:
        return TrtSkinError(
            f"{self._folder / name} is a source, and the run would {verb} it: "
            "move it elsewhere, or choose another folder with -o"
        )


def _read_header(journal: Path) -> Header:
    if not journal.is_file():
        raise OSError(errno.EINVAL, "It is not a file", str(journal))
    with journal.open("rb") as file:
        first = file.readline(_LONGEST_HEADER)
    if not first.endswith(b"\n") and _START.startswith(first[: len(_START)]):
        return None
    version = decoded(first, msgspec.json.Decoder(_Version))
    if version is not None and version.format > FORMAT:
        raise TrtSkinError(
            f"{journal} has format {version.format}, and this trt-skin reads up to {FORMAT}: "
            "upgrade trt-skin"
        )
    header = decoded(first) or parsed(first, migration.HEADER)
    if not isinstance(header, Run | OldHeader):
        raise TrtSkinError(
            f"{journal} is damaged, or is not the journal of a run: choose another folder with -o"
        )
    return header


def _has_rows(journal: Path) -> bool:
    with journal.open("rb") as file:
        return any(b',"row":[' in line for line in file)


def _difference(theirs: Run | OldHeader, ours: Run, threshold: float | None) -> str | None:
    """`threshold` is the model's own, which 0.1.0 always used."""
    if theirs.model != ours.model:
        return "holds another model's results: give that model with --model"
    if theirs.options != ours.options:
        return f"was begun with {' '.join(theirs.options) or 'no output options'}: give the same"
    if isinstance(theirs, OldHeader):
        settings = msgspec.structs.replace(ours.settings, threshold=threshold, pixel_size=None)
    elif theirs.columns != ours.columns:
        return "has the columns of another version of trt-skin: use that version"
    else:
        settings = theirs.settings
    for name in Settings.__struct_fields__:
        if (value := getattr(settings, name)) != getattr(ours.settings, name):
            option = f"--{name.replace('_', '-')}"
            if value is None or value is False:
                return f"was begun without {option}: leave it out"
            return f"was begun with {option}{f' {value}' * (value is not True)}: give the same"
    return None
