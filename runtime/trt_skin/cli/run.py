"""A run of `infer` into a folder, from the listing to the last line on standard error."""

import errno
import logging
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trt_skin.bundle import Bundle
from trt_skin.cli.process import announced_model
from trt_skin.errors import TrtSkinError
from trt_skin.model import Model
from trt_skin.outputs.folder import OutputFolder
from trt_skin.outputs.options import Mode, OutputOptions
from trt_skin.outputs.rows import printable
from trt_skin.record.journal import Settings
from trt_skin.sources.listing import Listing
from trt_skin.sources.manifests import Glossary

if TYPE_CHECKING:
    from trt_skin.cluster.driver import Cluster

log = logging.getLogger(__name__)

_ERRORS_SHOWN = 10
_FEW_ROWS = 5_000  # a stopped run has time to derive every list from this many
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Call:
    """What `infer` was asked for, but for the model."""

    listing: Listing
    outputs: OutputOptions = field(default_factory=OutputOptions)
    mode: Mode = "new"
    shard: tuple[int, int] = (0, 1)
    workers: int | None = None


@dataclass(frozen=True)
class Runner:
    """A model that is started only if there is work: here, or as Ray's actors."""

    bundle: Bundle
    settings: Settings
    start: Callable[[Listing, Path], AbstractContextManager["Model | Cluster"]]


def on_this_machine(options: dict[str, Any]) -> Runner:
    """`options` are those of `load`."""
    bundle = Bundle.open(options["model"]).at(options["sensitivity"], options["threshold"])
    precision = options["precision"] or _precision_of(options["engine"])
    settings = Settings(
        bundle.threshold, options["pixel_size"], precision, options["device_decode"]
    )
    return Runner(bundle, settings, lambda *_: announced_model(options))


def _precision_of(engine: str | None) -> str | None:
    """None also for a file that is no engine, which `load` refuses with the cause."""
    if engine:
        from trt_skin.backends.cuda.engine_file import EngineFile

        with suppress(TrtSkinError):
            return EngineFile.read(Path(engine)).info.precision
    return None


def on_ray(options: dict[str, Any], address: str, cores: int | None) -> Runner:
    from trt_skin.cluster import on_cluster

    runner = on_this_machine(options)

    def start(listing: Listing, output: Path) -> AbstractContextManager["Cluster"]:
        if listing.live or listing.watch:
            raise TrtSkinError("--ray needs a fixed list of inputs: leave it out for a live source")
        output.mkdir(parents=True, exist_ok=True)
        return on_cluster(address, runner.bundle.digest, options, cores, output.absolute())

    return replace(runner, start=start)


def with_model(model: Model) -> Runner:
    """For a model that is loaded already, and stays open."""
    settings = Settings(model.bundle.threshold, model.pixel_size)
    return Runner(model.bundle, settings, lambda *_: nullcontext(model))


def checked_listing(
    sources: Sequence[str],
    watch: bool,
    shard: tuple[int, int],
    glossary: Glossary,
    keep: Sequence[str],
    output: Path | None,
) -> Listing:
    """Fail before the model is loaded and before any earlier results are touched."""
    listing = Listing(sources, watch=watch, glossary=glossary, output=output)
    listing.check_sources()
    if (listing.live or watch) and shard[1] > 1:
        raise TrtSkinError("--shard needs a fixed list of inputs: leave it out for a live source")
    manifests = listing.manifests()
    for option, given in (
        ("--keep", keep),
        ("--column", glossary.columns),
        ("--map", glossary.labels),
    ):
        if given and not manifests:
            raise TrtSkinError(f"{option} is for a manifest: give one as a source")
    for manifest in manifests:
        for title in keep:
            manifest.key(title)
        for line in manifest.describe():
            log.info("%s", printable(line))
    if not listing.endless and next(listing.preview(), None) is None:
        raise TrtSkinError(f"found no images in {', '.join(sources)}: check the path")
    return listing


def fill_folder(call: Call, output: Path, runner: Runner) -> int:
    """Write every output to the folder, and return how many inputs failed."""
    try:
        with ExitStack() as stack:
            return _Filling(call, output, runner, stack).run()
    except OSError as error:
        if error.errno not in _NO_SPACE:
            raise
        raise TrtSkinError(
            f"cannot write to {output} ({error.strerror}): free some space, then add --resume"
        ) from error


class _Filling:
    """Nothing is deleted until the model has run once. A resume with no work never loads it."""

    def __init__(self, call: Call, output: Path, runner: Runner, stack: ExitStack) -> None:
        self._call, self._output, self._runner = call, output, runner
        self._statuses: Counter[str] = Counter()
        self._running = stack.enter_context(ExitStack())
        self._model = None if call.mode == "resume" else self._start()
        self._began = time.monotonic()
        self._folder = OutputFolder(
            output,
            call.listing,
            runner.bundle,
            runner.settings,
            call.outputs,
            call.mode,
            call.shard,
        )
        stack.callback(self._folder.close)

    def run(self) -> int:
        folder, listing, filmed = self._folder, self._call.listing, self._call.outputs.video
        try:
            try:
                with self._running:
                    if self._model or listing.endless or folder.has_work():
                        self._answer(self._model or self._start())
            except Exception:
                with suppress(OSError, TrtSkinError):
                    self._settle_if_begun()
                    folder.publish()
                raise
            folder.publish()
        except KeyboardInterrupt:
            self._settle_if_begun()
            rows = folder.publish(most_rows=_FEW_ROWS)
            log.info("Stopped with %d rows in %s. Add --resume to go on.", rows, folder.path)
            report_left_out(listing)
            if filmed and listing.endless:  # such a run has no other end
                log.info("Writing the videos. Press Ctrl-C again to skip them.")
                folder.publish_videos()
                folder.settle(finished=True)
            raise
        if filmed:
            folder.publish_videos()
        folder.settle(finished=self._model is not None and not self._statuses["error"])
        folder.compact()
        self._report()
        return self._statuses["error"]

    def _start(self) -> "Model | Cluster":
        model = self._running.enter_context(self._runner.start(self._call.listing, self._output))
        model.warm_up()
        self._model = model
        return model

    def _settle_if_begun(self) -> None:
        if self._model:
            self._folder.settle()

    def _answer(self, model: "Model | Cluster") -> None:
        """Commit the answers and name the first failures, under a progress bar in a terminal."""
        call, folder, statuses = self._call, self._folder, self._statuses
        tasks, saver, again = folder.tasks(), folder.saver, call.outputs.reads_again
        if isinstance(model, Model):
            chunks = model.answer(
                tasks, saver, call.listing, workers=call.workers, keep_images=again
            )
        else:
            chunks = model.answer(tasks, saver, keep_images=again)
        with _kept_current(folder, call.listing), closing(chunks), _progress(call) as bar:
            for chunk in chunks:
                folder.commit(chunk)
                for _, status, error in chunk:
                    statuses[status] += 1
                    if error and statuses["error"] <= _ERRORS_SHOWN:
                        log.warning("%s", printable(error))
                if bar is not None:
                    bar.update(folder.skipped + statuses.total() - bar.n)

    def _report(self) -> None:
        counts = [f"{count} {status}" for status, count in self._statuses.most_common()]
        counts += [f"{self._folder.skipped} done before"] * bool(self._folder.skipped)
        done, seconds = ", ".join(counts) or "No inputs", time.monotonic() - self._began
        log.info("%s in %.1f s. Results are in %s", done, seconds, self._output)
        report_left_out(self._call.listing)


def _progress(call: Call) -> AbstractContextManager[Any]:
    if not sys.stderr.isatty():
        return nullcontext()
    from tqdm.contrib.logging import tqdm_logging_redirect

    total = call.listing.count()
    total = total and len(range(call.shard[0], total, call.shard[1]))
    loggers = [logging.getLogger("trt_skin")]
    return tqdm_logging_redirect(total=total, unit=" images", leave=False, loggers=loggers)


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


def report_left_out(listing: Listing) -> None:
    for reason, count in listing.tally.items():
        log.info("%s: %d", reason.capitalize(), count)
