"""The driver's side of a run on Ray Data. Import it only once `connected` has set Ray up."""

import logging
import os
import pickle
import warnings
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import pyarrow
import ray.data
from ray.exceptions import RayError

from trt_skin.bundle import Bundle
from trt_skin.cluster.plan import RETRIES, Actors, chunks, plan_actors
from trt_skin.cluster.worker import Chunk, Job, Report, Worker
from trt_skin.errors import TrtSkinError
from trt_skin.outputs.folder import OutputFolder
from trt_skin.outputs.options import OutputOptions
from trt_skin.result import Result
from trt_skin.sources import Listing

log = logging.getLogger(__name__)


class Driver:
    """Only the driver writes the journal, so a chunk is recorded once however often it is run."""

    def __init__(
        self, bundle: Bundle, options: dict[str, Any], settings: OutputOptions, cores: int | None
    ) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._actors = plan_actors(nodes, options, cores)
        self._bundle, self._settings = bundle, settings
        paths = {key: os.path.abspath(options[key]) for key in ("model", "engine") if options[key]}
        self._options = {**options, **paths}
        if not self._actors.gpus:  # keep off the GPUs that Ray has not given to this run
            self._options["device"] = "cpu"

    def results(self, folder: OutputFolder, listing: Listing) -> Generator[Result, None, None]:
        """Each image's status, in the order of finishing."""
        actors, told = self._actors, set()
        output = folder.path.absolute()
        job = Job(self._options, self._bundle.digest, self._settings, output, actors.cores)
        for report in _run(job, actors, chunks(folder.pending_inputs(listing), actors)):
            for note in report.notes:
                if note not in told:
                    told.add(note)
                    log.info("%s", note)
            for record in report.records:
                folder.record(record)
                yield Result(*record["row"][:4])
            if report.error:
                raise report.error


def _run(job: Job, actors: Actors, work: Iterable[Chunk]) -> Iterator[Report]:
    _configure()
    # Ray spills these to disk if need be, as it may for a tar file, whose images travel in them.
    blocks: list[Any] = [ray.put(pyarrow.table({"chunk": [pickle.dumps(chunk)]})) for chunk in work]
    if not blocks:
        return
    count = min(actors.count, len(blocks))
    share = f"{actors.cores} core(s){' and a GPU' * actors.gpus}"
    log.info("Starting %d actor(s) on Ray, each with %s", count, share)
    reports = ray.data.from_arrow_refs(blocks).map_batches(
        Worker,
        fn_constructor_args=(job,),
        batch_size=None,
        compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=count, max_size=count),
        num_cpus=actors.cores,
        num_gpus=actors.gpus,
        max_task_retries=RETRIES,
    )
    try:
        for batch in reports.iter_batches(batch_size=None, prefetch_batches=0):
            yield from map(pickle.loads, batch["report"])
    except RayError as error:
        cause = str(getattr(error, "cause", error)).strip().partition("\n")[0]
        raise TrtSkinError(
            f"Ray gave up ({cause}): see that every machine has this trt-skin and enough "
            "memory, then add --resume"
        ) from error


def _configure() -> None:
    context = ray.data.DataContext.get_current()
    context.execution_no_progress_timeout_s = -1  # a long video reports only at its end
    # A limit on retries has no other way in.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    # The run has its own progress bar, and Ray Data still keeps its log file.
    context.enable_progress_bars = context.print_on_execution_start = False
    for handler in logging.getLogger("ray.data").handlers:
        if type(handler).__name__ != "SessionFileHandler":
            handler.setLevel(logging.CRITICAL)
