"""One run of `infer`, from the listing to the last line on standard error."""

import errno
import logging
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import islice
from pathlib import Path

from trt_skin.bundle import Bundle
from trt_skin.errors import TrtSkinError
from trt_skin.model import Model, Work
from trt_skin.outputs.folder import OutputFolder
from trt_skin.outputs.options import OutputOptions
from trt_skin.outputs.resume import Mode
from trt_skin.outputs.rows import Columns, TerminalTable, json_line, printable
from trt_skin.result import Result
from trt_skin.sources import Listing

log = logging.getLogger(__name__)

_ERRORS_SHOWN = 10
_FEW_ROWS = 5_000  # a stopped run has time to derive every file from this many
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# Does what a folder still lacks of a listing, recording each image before it yields its result.
Producer = Callable[[OutputFolder, Listing], Generator[Result, None, None]]


def checked_listing(sources: Sequence[str], watch: bool, shard: tuple[int, int]) -> Listing:
    """Fail before the model is loaded and before any earlier results are touched."""
    listing = Listing(sources, watch=watch)
    listing.check_sources()
    if (listing.live or watch) and shard[1] > 1:
        raise TrtSkinError("--shard needs a fixed list of inputs: leave it out for a live source")
    if not listing.endless and next(Listing(sources).inputs(), None) is None:
        raise TrtSkinError(f"found no images in {', '.join(sources)}: check the path")
    return listing


def print_results(
    model: Model, listing: Listing, settings: OutputOptions, shard: tuple[int, int]
) -> int:
    """Print a table or JSON Lines, and return how many inputs failed."""
    classes = model.bundle.metadata.classes
    columns, table = Columns(classes), TerminalTable(classes)
    as_table = sys.stdout.isatty() and not (settings.jsonl or settings.features)

    def line_of(work: Work) -> tuple[Result, str]:
        result = work.result
        if as_table:
            return result, table.line(result)
        row = columns.row(columns.values(result))
        if settings.features:
            row["features"] = None if result.features is None else result.features.tolist()
        return result, json_line(row)

    items = listing.frames(islice(listing.inputs(), shard[0], None, shard[1]))
    statuses: Counter[str] = Counter()
    if as_table:
        sys.stdout.write(table.header())
    try:
        with closing(model.process(items, line_of, listing)) as lines:
            for result, line in lines:
                statuses[result.status] += 1
                print(line, end="", flush=True)
    finally:
        _report_left_out(listing)
    return statuses["error"]


def in_this_process(model: Model, settings: OutputOptions) -> Producer:
    def produce(folder: OutputFolder, listing: Listing) -> Generator[Result, None, None]:
        items = folder.pending(listing)
        return model.process(items, folder.add, listing, keep_images=settings.reads_again)

    return produce


def fill_folder(
    produce: Producer,
    bundle: Bundle,
    listing: Listing,
    settings: OutputOptions,
    shard: tuple[int, int],
    output: Path,
    mode: Mode,
) -> int:
    """Write every output to the folder, and return how many inputs failed."""
    try:
        with closing(OutputFolder(output, bundle, settings, mode, shard)) as folder:
            return _fill(folder, produce, listing, settings, shard)
    except OSError as error:
        if error.errno not in _NO_SPACE:
            raise
        raise TrtSkinError(
            f"cannot write to {output} ({error.strerror}): free some space, then add --resume"
        ) from error


def _fill(
    folder: OutputFolder,
    produce: Producer,
    listing: Listing,
    settings: OutputOptions,
    shard: tuple[int, int],
) -> int:
    statuses: Counter[str] = Counter()
    began = time.monotonic()
    results = produce(folder, listing)
    try:
        try:
            with _kept_current(folder, listing), closing(results):
                _follow(results, statuses, folder, listing, shard)
        except Exception:
            with suppress(OSError):
                folder.publish()
            raise
        folder.publish()
    except KeyboardInterrupt:
        rows = folder.publish_rows()
        if rows <= _FEW_ROWS:
            folder.publish()
        log.info("Stopped with %d rows in %s. Add --resume to go on.", rows, folder.path)
        _report_left_out(listing)
        if settings.video and listing.endless:  # such a run has no other end
            log.info("Writing the videos. Press Ctrl-C again to skip them.")
            folder.publish_videos()
        raise
    if settings.video:
        folder.publish_videos()
    counts = [f"{count} {status}" for status, count in statuses.most_common()]
    counts += [f"{folder.skipped} done before"] * bool(folder.skipped)
    seconds = time.monotonic() - began
    log.info(
        "%s in %.1f s. Results are in %s", ", ".join(counts) or "No inputs", seconds, folder.path
    )
    _report_left_out(listing)
    return statuses["error"]


def _follow(
    results: Generator[Result, None, None],
    statuses: Counter[str],
    folder: OutputFolder,
    listing: Listing,
    shard: tuple[int, int],
) -> None:
    """Count the results and name the first failures, under a progress bar in a terminal."""
    with ExitStack() as stack:
        bar = None
        if sys.stderr.isatty():
            from tqdm.contrib.logging import tqdm_logging_redirect

            total = listing.count()
            total = total and len(range(shard[0], total, shard[1]))
            loggers = [logging.getLogger("trt_skin")]
            bar = stack.enter_context(
                tqdm_logging_redirect(total=total, unit=" images", leave=False, loggers=loggers)
            )
        for result in results:
            statuses[result.status] += 1
            if result.error and statuses["error"] <= _ERRORS_SHOWN:
                log.warning("%s", printable(f"{result.source}: {result.error}"))
            if bar is not None:
                bar.update(folder.skipped + statuses.total() - bar.n)


@contextmanager
def _kept_current(folder: OutputFolder, listing: Listing) -> Iterator[None]:
    """While a run with no end goes on, publish its rows, using a twentieth of the time at most."""
    ended = threading.Event()

    def refresh() -> None:
        pause, published = 1.0, -1
        while not ended.wait(pause):
            began, added = time.monotonic(), folder.added
            if added != published:
                # A spreadsheet may hold the file. The run's last publishing reports what lasts.
                with suppress(OSError, TrtSkinError, CancelledError):
                    folder.publish(cancel=ended)
                    published = added
                pause = max(1.0, 20 * (time.monotonic() - began))

    thread = threading.Thread(target=refresh, name="trt-skin publisher")
    if listing.endless:
        thread.start()
    try:
        yield
    finally:
        ended.set()
        if listing.endless:
            thread.join()


def _report_left_out(listing: Listing) -> None:
    for reason, count in listing.tally.items():
        log.info("%s: %d", reason.capitalize(), count)
