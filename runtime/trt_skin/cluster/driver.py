"""The driver's side of a run on Ray Data. Import it only once `connected` has set Ray up."""

import logging
import os
import pickle
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pyarrow
import ray.data
from ray.exceptions import RayError

from trt_skin.cluster.actor import Actor, ModelSpec, try_model
from trt_skin.cluster.plan import RETRIES, chunks, plan_actors
from trt_skin.errors import TrtSkinError
from trt_skin.sources.inputs import Task
from trt_skin.workers.child import Reply
from trt_skin.workers.pool import opened
from trt_skin.workers.worker import Work

log = logging.getLogger(__name__)

_WIND_DOWN = 5  # seconds


class Cluster:
    """Stands in for a `Model`. Each chunk's values come once, however often it was run."""

    def __init__(
        self, digest: str, options: dict[str, Any], cores: int | None, output: Path, budget: str
    ) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._actors = plan_actors(nodes, options, cores)
        options = dict(options)
        for key in ("model", "engine"):
            if options[key] not in (None, "shipped"):
                options[key] = os.path.abspath(options[key])
        if not self._actors.gpus:  # keep off the GPUs that Ray has not given to this run
            options["device"] = "cpu"
        self._spec = ModelSpec(options, digest, self._actors.cores, budget, output)
        self._share: dict[str, Any] = {
            "num_cpus": self._actors.cores,
            "num_gpus": self._actors.gpus,
        }
        self._told: set[tuple[int, str]] = set()

    def warm_up(self) -> None:
        """Load and run the model once, on one of the cluster's machines."""
        trial = ray.remote(max_calls=1, **self._share)(try_model)
        with _giving_up():
            list(self._opened(ray.get(trial.remote(self._spec))))

    def answer[T](
        self, tasks: Iterable[Task], finish: Callable[[Work], T], *, keep_images: bool
    ) -> Generator[list[T], None, None]:
        """As `Model.answer`, but every task is listed first, and chunks come as they finish."""
        actors = self._actors
        _configure()
        # Ray spills these to disk if need be, as it may for a tar file, whose images are in them.
        blocks: list[Any] = [
            ray.put(pyarrow.table({"chunk": [pickle.dumps(chunk)]}))
            for chunk in chunks(tasks, actors)
        ]
        if not blocks:
            return
        count = min(actors.count, len(blocks))
        share = f"{actors.cores} core(s){' and a GPU' * actors.gpus}"
        log.info("Starting %d actor(s) on Ray, each with %s", count, share)
        replies = ray.data.from_arrow_refs(blocks).map_batches(
            Actor,
            fn_constructor_args=(self._spec, finish, keep_images),
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=count, max_size=count),
            max_task_retries=RETRIES,
            **self._share,
        )
        batches: Any = iter(replies.iter_batches(batch_size=None, prefetch_batches=0))
        with _giving_up(), _outlasting_threads(), closing(batches):
            for batch in batches:
                for reply in batch["reply"]:
                    yield from self._opened(pickle.loads(reply))

    def _opened[T](self, reply: Reply[T]) -> Iterator[list[T]]:
        """Every actor says which back end it uses, and once is enough."""
        reply.notes = [note for note in reply.notes if note not in self._told]
        self._told.update(note for note in reply.notes if note[0] == logging.INFO)
        return opened(reply)


@contextmanager
def _giving_up() -> Iterator[None]:
    try:
        yield
    except RayError as error:
        cause = str(getattr(error, "cause", error)).strip().partition("\n")[0]
        raise TrtSkinError(
            f"Ray gave up ({cause}): see that every machine has this trt-skin and enough "
            "memory, then add --resume"
        ) from error


@contextmanager
def _outlasting_threads() -> Iterator[None]:
    """Ray Data leaves threads running when it is stopped early. If one calls Ray after its
    shutdown, Ray ends the process at once, before the finished rows are written."""
    before = set(threading.enumerate())
    try:
        yield
    except BaseException:
        deadline = time.monotonic() + _WIND_DOWN
        for thread in set(threading.enumerate()) - before:
            thread.join(max(0, deadline - time.monotonic()))
        raise


def _configure() -> None:
    context = ray.data.DataContext.get_current()
    context.execution_no_progress_timeout_s = -1  # a long video reports only at its end
    # A limit on retries has no other way in.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    # The run has its own progress bar, and Ray Data still keeps its log file.
    context.enable_progress_bars = context.print_on_execution_start = False
    for handler in logging.getLogger("ray.data").handlers:
        if isinstance(handler, logging.StreamHandler):
            handler.setLevel(logging.CRITICAL)
