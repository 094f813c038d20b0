"""One of Ray's actors: it loads the model, and puts each chunk through the runtime's workers."""

import logging
import os
import pickle
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trt_skin.decode import budget
from trt_skin.errors import TrtSkinError
from trt_skin.model import Model, load
from trt_skin.sources.inputs import Task
from trt_skin.sources.listing import Listing
from trt_skin.workers.child import Notes, Reply
from trt_skin.workers.pool import Pool, most_workers
from trt_skin.workers.worker import Work, tamed_libraries

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSpec:
    """The driver's model, as an actor is to load it. Paths are absolute."""

    options: dict[str, Any]  # for `load`
    digest: str
    cores: int
    budget: str  # a folder of locks, by which the actors of one machine share memory for decoding
    output: Path

    def load(self) -> Model:
        if not self.output.is_dir():
            raise TrtSkinError(
                f"a Ray worker cannot see {self.output}: "
                "choose a folder that every machine has under the same path"
            )
        os.environ["TRT_SKIN_THREADS"] = str(self.cores)
        with suppress(OSError):
            Path(self.budget).mkdir(0o700, exist_ok=True)
            budget.join(self.budget)
        model = load(**self.options)
        if model.bundle.digest != self.digest:
            model.close()
            raise TrtSkinError(
                "a Ray worker has another model: install the same trt-skin on every machine"
            )
        return model


def try_model(spec: ModelSpec) -> Reply[None]:
    with Notes(logging.INFO).reply() as reply, spec.load() as model:
        model.warm_up()
    return reply


def was_restarted() -> bool:
    import ray

    return bool(ray.get_runtime_context().was_current_actor_reconstructed)


class Actor:
    """Ray gives a dead actor's chunks to it again, which is safe since files are replaced whole.

    One of their inputs may be what killed it. So from then on it leaves every input to worker
    processes, whose pool finds such an input and gives it an error. A GPU needs them anyway.
    """

    def __init__(self, spec: ModelSpec, finish: Callable[[Work], Any], keep_images: bool) -> None:
        self._spec, self._finish, self._keep_images = spec, finish, keep_images
        self._wary = was_restarted()
        self._for_life = ExitStack()
        self._for_life.enter_context(tamed_libraries())
        self._notes = Notes(logging.INFO)
        self._for_life.callback(self._notes.close)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        replies = [pickle.dumps(self._reply(pickle.loads(chunk))) for chunk in batch["chunk"]]
        return {"reply": np.array(replies, object)}

    def close(self) -> None:
        self._for_life.close()

    def _reply(self, tasks: list[Task]) -> Reply[Any]:
        """An error travels as a value: Ray would wrap one that was raised in its tracebacks."""
        with self._notes.reply() as reply:
            for values in self._answer(tasks):
                reply.values += values
        return reply

    def _answer(self, tasks: list[Task]) -> Iterable[list[Any]]:
        if self._pool:
            return self._pool.answer(tasks, videos=self._wary)
        return self._model.answer(tasks, self._finish, Listing(()), keep_images=self._keep_images)

    @cached_property
    def _pool(self) -> Pool[Any] | None:
        model = self._model
        shares_a_gpu = model.backend.batch_size > 1 and not self._spec.options.get("device_decode")
        count = max(self._wary, most_workers() if shares_a_gpu else 0)
        if not count:
            return None
        pool = model.pool(self._finish, count, self._keep_images)
        self._for_life.callback(pool.close)
        return pool

    @cached_property
    def _model(self) -> Model:
        model = self._for_life.enter_context(self._spec.load())
        log.info("Using %s", model.backend)
        return model
