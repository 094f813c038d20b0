"""A loaded model: `predict` for one image and `stream` for many."""

import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from numbers import Integral
from typing import Any, Self

from trt_skin.answers.steady import Steadier
from trt_skin.backends.base import Backend
from trt_skin.backends.select import open_backend
from trt_skin.bundle import Bundle
from trt_skin.decode import ImageSource
from trt_skin.errors import ImageError, TrtSkinError
from trt_skin.result import Result
from trt_skin.sources.inputs import Input, Still, Task, describe
from trt_skin.sources.listing import Listing
from trt_skin.streaming import Pipeline, Stages
from trt_skin.workers.pool import Pool, shares
from trt_skin.workers.worker import Job, Work, Worker, warm_up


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
    bundle = replace(bundle, folder=bundle.folder.absolute())  # its files are read again later
    if pixel_size is not None and not 0 < pixel_size < math.inf:
        raise TrtSkinError(f"the pixel size {pixel_size} is no length: give millimetres above 0")
    devices = (device,) if isinstance(device, str) else tuple(device or ())
    opened = open_backend(bundle, backend, devices, precision, engine, device_decode)
    reopen = None
    if opened.device == "cpu":
        reopen = partial(open_backend, bundle, opened.name, ["cpu"], opened.precision)
    return Model(bundle, opened, device_decode=device_decode, pixel_size=pixel_size, reopen=reopen)


class Model:
    """Safe to call from several threads. Close it, or use `with`, to release the device."""

    def __init__(
        self,
        bundle: Bundle,
        backend: Backend,
        *,
        device_decode: bool = False,
        pixel_size: float | None = None,
        reopen: Callable[[], Backend] | None = None,
    ) -> None:
        """`reopen` gives a worker process a back end of its own. Without it, all share this one."""
        self.bundle, self.backend, self.pixel_size = bundle, backend, pixel_size
        self._device_decode, self._reopen = device_decode, reopen
        self._streams: set[Pipeline | Pool[Any]] = set()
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
        `workers` is a number of processes to share the work, or None to have it chosen.
        """
        if workers is not None and not (isinstance(workers, Integral) and workers >= 0):
            raise TrtSkinError(f"there cannot be {workers!r} workers: give 0 or more, or None")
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
        `tasks` may come from a `listing`, and is advanced on the stream's threads. `in_order` and
        `on_batch`, which hears the size of each batch, are for a stream with no `workers`.
        """
        self._check_open()
        job = self._job(finish, bgr, keep_images)
        listing = listing or Listing(iter(()))
        if listing.pace == "live" or self._device_decode:  # there would be nothing to hand over
            workers = 0
        for run, count in shares(tasks, listing.pace) if workers is None else [(tasks, workers)]:
            self._check_open()
            if count:
                with self._tracked(self._pool(job, listing, count)) as pool:
                    yield from pool.answer(run, listing.pace, listing.stop)
            else:
                yield from self._on_threads(job, listing, run, in_order, on_batch)
        self._check_open()  # a stream that `close` cut short must not look complete

    def pool[T](self, finish: Callable[[Work], T], workers: int, keep_images: bool) -> Pool[T]:
        """Workers that last from one list of tasks to the next, until the caller closes them."""
        return self._pool(self._job(finish, False, keep_images), Listing(()), workers)

    def warm_up(self) -> None:
        """Run the graph once, so that it is compiled and known to work."""
        warm_up(self.backend, self.bundle)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            for stream in list(self._streams):
                stream.close()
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

    def _pool[T](self, job: Job[T], listing: Listing, workers: int) -> Pool[T]:
        here = partial(self._on_threads, job, listing)
        return Pool(job, workers, self.backend, self._reopen, here)

    def _on_threads[T](
        self,
        job: Job[T],
        listing: Listing,
        tasks: Iterable[Task],
        in_order: bool = True,
        on_batch: Callable[[int], None] | None = None,
    ) -> Generator[list[T], None, None]:
        self._check_open()
        worker = Worker(job, self.backend, on_batch)
        pipeline = Pipeline(
            worker.open(tasks, listing.tally, listing.stop),
            Stages(worker.prepare, worker.run, job.finish),
            concurrency=self.backend.concurrency,
            batch_size=self.backend.batch_size,
            pace=listing.pace,
            abandon=listing.stop.set,
            in_order=in_order,
        )
        with self._tracked(pipeline):
            yield from pipeline.chunks()

    @contextmanager
    def _tracked[S: (Pipeline, Pool[Any])](self, stream: S) -> Iterator[S]:
        """Closes the stream on leaving, or with the model if that is sooner."""
        self._streams.add(stream)
        try:
            yield stream
        finally:
            stream.close()
            self._streams.discard(stream)


def result_of(work: Work) -> Result:
    return work.result
