"""An output folder: which inputs are still to do, and where each result goes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trt_skin import layout
from trt_skin.bundle import Bundle
from trt_skin.model import Work
from trt_skin.outputs import earlier
from trt_skin.outputs.derived import write_derived
from trt_skin.outputs.film import write_films
from trt_skin.outputs.image_files import ImageFiles
from trt_skin.outputs.journal import InOrder, Journal, lock, read_records
from trt_skin.outputs.naming import Naming
from trt_skin.outputs.settings import Settings
from trt_skin.result import Result
from trt_skin.sources import Item, Listing


class OutputFolder:
    """Shards may share one folder, and run at the same time. Each writes its own journal."""

    def __init__(
        self,
        path: Path,
        bundle: Bundle,
        settings: Settings,
        mode: earlier.Mode = "new",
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
            earlier.make_room(own, header, mode)
            self._journal = Journal(own, header, earlier.finished_records(own))

    def pending(self, listing: Listing) -> Iterator[Item]:
        """This shard's images that have no record yet, each with its name."""
        naming = Naming(listing.root())
        places, done = self._recall(naming)
        first = max(places.values(), default=-1) + 1 if listing.live else 0

        def inputs() -> Iterator[Item]:
            for item in naming.assign(listing.inputs(), first):
                if places.get(item.name, item.index) != item.index:
                    self._journal.append({"moved": item.name, "index": item.index})
                if item.index % self._shard[1] == self._shard[0] and is_new(item):
                    yield item

        def is_new(item: Item) -> bool:
            self.skipped += (found := item.stem in done)
            return not found

        yield from filter(is_new, listing.frames(inputs()))

    def add(self, work: Work) -> Result:
        """Write one image's files, and then its record. Safe from any thread."""
        self._journal.append(self._files.write(work))
        self.added += 1
        return work.result

    def publish(self) -> int:
        """Bring `results.csv` and its kin up to date with the journals, and count their rows."""
        with self._alone():
            records = InOrder(earlier.journals_in(self.path))
            write_derived(self.path, records, self._bundle.metadata, self._settings)
        return len(records)

    def publish_videos(self) -> None:
        with self._alone():
            write_films(self.path, InOrder(earlier.journals_in(self.path)))

    def close(self) -> None:
        self._journal.close()

    def _recall(self, naming: Naming) -> tuple[dict[str, int], set[str]]:
        """Each earlier input's place by its name, and the stems of the finished images."""
        places: dict[str, int] = {}
        done: set[str] = set()
        for journal in earlier.journals_in(self.path) if self._resuming else ():
            for record in read_records(journal):
                places[name := record.get("moved") or record["name"]] = record["index"]
                if "row" in record:
                    naming.remember(record["key"], name)
                    done.add(Item("", None, name=name, frame=record["row"][1]).stem)
        return places, done

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with (self.path / ".lock").open("ab") as file:
            lock(file, wait=True)
            yield
