"""An output folder: which inputs are still to do, and where each result goes."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

from trt_skin.bundle import Bundle
from trt_skin.model import Work
from trt_skin.outputs import layout, resume
from trt_skin.outputs.image_files import ImageFiles
from trt_skin.outputs.journal import InOrder, Journal, Record, lock, read_records
from trt_skin.outputs.naming import Naming
from trt_skin.outputs.options import OutputOptions
from trt_skin.outputs.reports import write_derived
from trt_skin.outputs.rows import FRAME, Columns, csv_header
from trt_skin.outputs.spool import write_spooled
from trt_skin.outputs.video import write_films
from trt_skin.result import Result
from trt_skin.sources import Item, Listing


class OutputFolder:
    """Shards may share one folder, and run at the same time. Each writes its own journal."""

    def __init__(
        self,
        path: Path,
        bundle: Bundle,
        settings: OutputOptions,
        mode: resume.Mode = "new",
        shard: tuple[int, int] = (0, 1),
    ) -> None:
        self.path, self._bundle, self._settings, self._shard = path, bundle, settings, shard
        self.skipped = 0  # images that an earlier run had finished
        self.added = 0
        self._resuming = mode == "resume"
        self._files = ImageFiles(path, bundle, settings)
        header = {"model": bundle.digest, "options": settings.options(), "shards": shard[1]}
        own = path / layout.journal_name(*shard)
        path.mkdir(parents=True, exist_ok=True)
        with self._alone():
            resume.make_room(own, header, mode)
            self._journal = Journal(own, header, resume.finished_records(own))

    def pending(self, listing: Listing) -> Iterator[Item]:
        """This shard's images that have no record yet, each with its name."""
        for item, done in self.pending_inputs(listing):
            yield from (frame for frame in listing.frames([item]) if frame.stem not in done)

    def pending_inputs(self, listing: Listing) -> Iterator[tuple[Item, set[str]]]:
        """This shard's inputs that may have work left, each with the stems of its done frames."""
        naming = Naming(listing.root())
        places, whole, frames = self._recall(naming, listing.stop)
        first = max(places.values(), default=-1) + 1 if listing.live else 0
        for item in naming.assign(listing.inputs(), first):
            if listing.stop.is_set():
                return
            if places.get(item.name, item.index) != item.index:
                self._journal.append({"moved": item.name, "index": item.index})
            if item.index % self._shard[1] != self._shard[0]:
                continue
            done = frames.get(item.name, set())
            self.skipped += len(done) + (item.name in whole)
            if item.name not in whole:
                yield item, done

    def add(self, work: Work) -> Result:
        """Write one image's files, and then its record. Safe from any thread."""
        self.record(self._files.write(work))
        return work.result

    def record(self, record: Record) -> None:
        """Note an image whose files are in place."""
        self._journal.append(record)
        self.added += 1

    def publish(self, cancel: threading.Event | None = None) -> None:
        """Bring `results.csv` and its kin up to date with the journals."""
        with self._alone():
            records = InOrder(resume.journals_in(self.path), cancel)
            write_derived(self.path, records, self._bundle.metadata, self._settings)

    def publish_rows(self) -> int:
        """Write `results.csv` alone, quickly and waiting for no other shard, and count its rows."""
        if self._settings.features:  # its rows would no longer be those of the table
            (self.path / layout.FEATURES).unlink(missing_ok=True)
        header = csv_header(Columns(self._bundle.metadata.classes))
        return write_spooled(self.path / layout.RESULTS, header, resume.journals_in(self.path))

    def publish_videos(self) -> None:
        with self._alone():
            write_films(self.path, InOrder(resume.journals_in(self.path)))

    def close(self) -> None:
        self._journal.close()

    def _recall(
        self, naming: Naming, stop: threading.Event
    ) -> tuple[dict[str, int], set[str], dict[str, set[str]]]:
        """By earlier inputs' names: their places, the finished images, and their frames' stems."""
        places: dict[str, int] = {}
        whole: set[str] = set()
        frames: dict[str, set[str]] = defaultdict(set)
        for journal in resume.journals_in(self.path) if self._resuming else ():
            for record in takewhile(lambda _: not stop.is_set(), read_records(journal)):
                places[name := record.get("moved") or record["name"]] = record["index"]
                if "row" in record:
                    naming.remember(record["key"], name)
                    frame = record["row"][FRAME]
                    done = whole if frame is None else frames[name]
                    done.add(Item("", None, name=name, frame=frame).stem)
        return places, whole, frames

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with (self.path / ".lock").open("ab") as file:
            lock(file, wait=True)
            yield
