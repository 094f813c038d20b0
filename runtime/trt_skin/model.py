"""A loaded model: `predict` for one image and `stream` for many."""

import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any, Self

import numpy as np

from trt_skin.backends.base import Backend
from trt_skin.backends.select import open_backend
from trt_skin.bundle import Bundle
from trt_skin.decode import ImageSource
from trt_skin.errors import ImageError, TrtSkinError
from trt_skin.result import Result
from trt_skin.sources.item import Input, Still, Task, describe
from trt_skin.sources.listing import Listing
from trt_skin.steady import Steadier
from trt_skin.streaming import Pipeline, Stages
from trt_skin.workers.worker import Job, Work, Worker


def load(
    model: str | os.PathLike[str] | None = None,
    *,
    backend: str = "auto",
    device: str | Sequence[str] | None = None,
    precision: str | None = None,
    engine: str | os.PathLike[str] | None = None,
    device_decode: bool = False,
    sensitivity: float | None = None,
    threshold: float | None = None,
    pixel_size: float | None = None,
) -> "Model":
    """Open a bundle's folder, or the shipped model, on the fastest back end or the one named.

    `sensitivity` or `threshold` moves the line for `suspicious`. `pixel_size` is in millimetres,
    for images that state none.
    """
    bundle = Bundle.open(model).at(sensitivity, threshold)
    if pixel_size is not None and not 0 < pixel_size < math.inf:
        raise TrtSkinError(f"the pixel size {pixel_size} is no length: give millimetres above 0")
    devices = (device,) if isinstance(device, str) else tuple(device or ())
    opened = open_backend(bundle, backend, devices, precision, engine, device_decode)
    return Model(bundle, opened, device_decode=device_decode, pixel_size=pixel_size)


class Model:
    """Safe to call from several threads. Close it, or use `with`, to release the device."""

    def __init__(
        self,
        bundle: Bundle,
        backend: Backend,
        *,
        device_decode: bool = False,
        pixel_size: float | None = None,
    ) -> None:
        self.bundle, self.backend, self.pixel_size = bundle, backend, pixel_size
        self._device_decode = device_decode
        self._pipelines: set[Pipeline] = set()
        self._closed = False

    def predict(self, image: ImageSource, *, bgr: bool = False) -> Result:
        """One path, file's bytes, array or PIL image. Raises `ImageError` if it is unreadable."""
        self._check_open()
        worker = Worker(self._job(result_of, bgr), self.backend)
        work = worker.begin(Task(Input(describe(image), image)), Still(image))
        result = worker.run([worker.prepare(work)], alone=True)[0].result
        if result.error:
            raise ImageError(f"{result.source}: {result.error}")
        return result

    def stream(
        self,
        sources: ImageSource | Iterable[ImageSource],
        *,
        bgr: bool = False,
        watch: bool = False,
        workers: int | None = 0,
    ) -> Generator[Result, None, None]:
        """A result for each image and frame in one source or many: lazy, and in order.

        A source is anything that `predict` or `trt-skin infer` takes. What cannot be read gives a
        result with the status `error`. With `watch`, folders are followed until the caller stops.
        """
        listing = Listing(sources, watch=watch)
        tasks = (Task(given) for given in listing.inputs())
        return self._results(self.answer(tasks, result_of, listing, workers=workers, bgr=bgr))

    def answer[T](
        self,
        tasks: Iterable[Task],
        finish: Callable[[Work], T],
        listing: Listing | None = None,
        *,
        workers: int | None = 0,
        bgr: bool = False,
        keep_images: bool = False,
        in_order: bool = True,
        on_batch: Callable[[int], None] | None = None,
    ) -> Generator[list[T], None, None]:
        """The stream under `stream`, `infer` and the server: what `finish` makes of each still.

        Values come in chunks, as they are ready. `Job` says more of `finish` and `keep_images`.
        `tasks` may come from a `listing`, and is advanced on the stream's threads.
        """
        self._check_open()
        job = self._job(finish, bgr, keep_images)
        yield from self._on_threads(job, tasks, listing, in_order, on_batch)
        self._check_open()  # a stream that `close` cut short must not look complete

    def process(self, items: Any, finish: Any, listing: Any = None, **options: Any) -> Any:
        tasks = (Task(replace(item, kind="opened"), item.name, item) for item in items)
        with closing(self.answer(tasks, finish, listing, **options)) as chunks:
            for chunk in chunks:
                yield from chunk

    def warm_up(self) -> None:
        """Run the graph once, so that it is compiled and known to work."""
        size = self.bundle.metadata.frame_size
        self.backend.run([np.zeros((size, size, 3), np.uint8)])

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            for pipeline in list(self._pipelines):
                pipeline.close()
            self.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model {self.bundle.folder}: {self.backend}>"

    def _check_open(self) -> None:
        if self._closed:
            raise TrtSkinError(
                "the model is closed: use it inside its `with` block, or load it again"
            )

    def _job[T](self, finish: Callable[[Work], T], bgr: bool, keep_images: bool = False) -> Job[T]:
        return Job(self.bundle, finish, bgr, keep_images, self.pixel_size, self._device_decode)

    def _results(
        self, chunks: Generator[list[Result], None, None]
    ) -> Generator[Result, None, None]:
        steadier = Steadier(self.bundle)
        with closing(chunks):
            for result in chain.from_iterable(chunks):
                self._check_open()
                steadier.apply(result)
                yield result

    def _on_threads[T](
        self,
        job: Job[T],
        tasks: Iterable[Task],
        listing: Listing | None,
        in_order: bool = True,
        on_batch: Callable[[int], None] | None = None,
    ) -> Generator[list[T], None, None]:
        worker = Worker(job, self.backend, on_batch)
        stop = listing.stop if listing else threading.Event()
        pipeline = Pipeline(
            worker.open(tasks, listing.tally if listing else Counter(), stop),
            Stages(worker.prepare, worker.run, job.finish),
            concurrency=self.backend.concurrency,
            batch_size=self.backend.batch_size,
            pace=listing.pace if listing else "waiting",
            stop=stop,
            in_order=in_order,
        )
        self._pipelines.add(pipeline)
        try:
            yield from pipeline.chunks()
        finally:
            self._pipelines.discard(pipeline)


def result_of(work: Work) -> Result:
    return work.result
