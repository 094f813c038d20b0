"""An image's way from its input to its answer, wherever the worker runs."""

import logging
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any

import cv2
import numpy as np

from trt_skin.answers.legend import Legend
from trt_skin.answers.steady import scene_of
from trt_skin.backends.base import Backend, Outputs
from trt_skin.bundle import Bundle
from trt_skin.decode import Picture, plain_jpeg, read_frame
from trt_skin.errors import ImageError
from trt_skin.result import Result
from trt_skin.sources.inputs import Input, LazyContent, Still, Task
from trt_skin.sources.stills import stills_of
from trt_skin.streaming import LARGEST_GROUP

_KEPT_BYTES = 32 << 20  # of full-size pictures in one batch; larger ones are decoded again


@dataclass(slots=True)
class Work:
    """One still on its way through a worker."""

    task: Task
    still: Still
    result: Result
    frame: Any = None  # what the networks see; None if the still could not be read
    picture: Picture | None = None  # at full size, if images are kept and decoding gave it anyway
    jpeg: bytes | None = None  # until the GPU decodes it, with the rest of its batch

    @property
    def input(self) -> Input:
        return self.task.input

    @property
    def stem(self) -> str:
        """The task's name, made particular to the still."""
        number = self.still.frame
        return self.task.name if number is None else f"{self.task.name}/{number:06}"


@dataclass(frozen=True)
class Job[T]:
    """What every worker of a stream is told.

    `finish` makes the consumer's value of a `Work`, on any thread. If it has a method
    `before(task)`, that is called just before each input is opened, and gives the task to go on
    with. It can load a still again only with `keep_images`, since a video's would fill the memory.
    """

    bundle: Bundle
    finish: Callable[[Work], T]
    bgr: bool = False
    keep_images: bool = False
    pixel_size: float | None = None
    device_decode: bool = False


class Worker[T]:
    """The stages of a job: `open`, `prepare`, `run` and its `finish`. Safe from any thread."""

    def __init__(
        self, job: Job[T], backend: Backend, on_batch: Callable[[int], None] | None = None
    ) -> None:
        """`on_batch` hears the size of each batch that the back end is given."""
        self._job, self._backend, self._on_batch = job, backend, on_batch
        self._legend = Legend.of(job.bundle)
        self._largest_kept = _KEPT_BYTES // backend.batch_size
        self._before = getattr(job.finish, "before", lambda task: task)

    def answer(self, tasks: Iterable[Task], stop: threading.Event) -> Iterator[T]:
        """Every stage on the calling thread, a batch at a time."""
        size = self._backend.batch_size
        prepared = map(self.prepare, self.open(tasks, Counter(), stop))
        for group in batched(prepared, size if size > 1 else LARGEST_GROUP):
            for batch in batched(group, size):
                self.run(batch)
            for work in group:
                if stop.is_set():
                    return
                yield self._job.finish(work)

    def open(
        self, tasks: Iterable[Task], tally: Counter[str], stop: threading.Event
    ) -> Iterator[Work]:
        """Each still that is not done yet."""
        for task in tasks:
            if task.input.kind != "image":  # those are opened in `prepare`, on many threads
                task = self._before(task)
            for still in stills_of(task.input, tally, stop):
                if still.frame not in task.done:
                    yield self.begin(task, still)

    def begin(self, task: Task, still: Still) -> Work:
        result = Result(task.input.source, still.frame, legend=self._legend)
        if size := self._job.pixel_size:
            result.spacing = (size, size)
        return Work(task, still, result)

    def prepare(self, work: Work) -> Work:
        """Decode the still into its frame, or give its result the cause."""
        job, result = self._job, work.result
        if work.input.kind == "image":
            work.task = self._before(work.task)
        try:
            content = work.still.load()
            if hasattr(content, "__cuda_array_interface__"):
                if job.bgr:
                    raise ImageError(
                        "an array in GPU memory must be RGB: reverse its channels first"
                    )
                work.frame, result.width, result.height = self._backend.frame_from_device(content)
            elif job.device_decode and (data := plain_jpeg(content)):
                work.jpeg = data
            else:
                self._decode(work, content)
        except ImageError as error:
            result.error = str(error)
        if not job.keep_images:
            work.still.content = None
            if not isinstance(work.input.content, str | ImageError | LazyContent):
                work.task = replace(work.task, input=replace(work.input, content=None))
        return work

    def run(self, batch: Sequence[Work], alone: bool = False) -> Sequence[Work]:
        """Fill in each result. `alone` says that nothing else is in flight."""
        if self._job.device_decode:
            self._decode_on_device([work for work in batch if work.jpeg])
        if readable := [work for work in batch if work.frame is not None]:
            if self._on_batch:
                self._on_batch(len(readable))
            run = self._backend.run_alone if alone else self._backend.run
            outputs = run([work.frame for work in readable])
            for row, work in enumerate(readable):
                raw = Outputs._make([output[row] for output in outputs])
                work.result.interpret(raw, self._job.bundle)
                if work.input.kind in ("video", "camera"):
                    work.result.scene = scene_of(work.frame, work.result)
        return batch

    def _decode(self, work: Work, content: Any) -> None:
        job, result = self._job, work.result
        size = job.bundle.metadata.frame_size
        decoded = read_frame(content, size, bgr=job.bgr, keep_picture=job.keep_images)
        work.frame, result.width, result.height = decoded.frame, decoded.width, decoded.height
        result.pixel_aspect = aspect = decoded.pixel_aspect
        given = (job.pixel_size, job.pixel_size / aspect) if job.pixel_size else None
        result.spacing = decoded.spacing or given
        if (picture := decoded.picture) and picture.pixels.nbytes <= self._largest_kept:
            work.picture = picture

    def _decode_on_device(self, batch: list[Work]) -> None:
        files = [work.jpeg for work in batch if work.jpeg]
        answers = self._backend.decode_jpegs(files) if files else []
        for work, data, decoded in zip(batch, files, answers, strict=True):
            work.jpeg = None
            try:
                if decoded:
                    work.frame, work.result.width, work.result.height = decoded
                else:
                    self._decode(work, data)
            except ImageError as error:
                work.result.error = str(error)


def warm_up(backend: Backend, bundle: Bundle) -> None:
    size = bundle.metadata.frame_size
    backend.run([np.zeros((size, size, 3), np.uint8)])


@contextmanager
def tamed_libraries() -> Iterator[None]:
    """Settings for a process that is ours, which a library must leave to its caller."""
    with ExitStack() as undo:
        # Their warnings quote tags, and tags identify patients.
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module="pydicom|highdicom|PIL")
        logging.getLogger("highdicom").addHandler(logging.NullHandler())
        logging.getLogger("PIL").addHandler(logging.NullHandler())
        undo.callback(cv2.setNumThreads, cv2.getNumThreads())
        cv2.setNumThreads(1)  # the stream already has a thread on every core
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
        yield
