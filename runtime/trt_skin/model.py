"""A loaded model: `predict` for one image and `stream` for many."""

import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from trt_skin.backends.base import Backend, Outputs
from trt_skin.backends.select import open_backend
from trt_skin.bundle import Bundle
from trt_skin.decode import ImageSource, read_frame
from trt_skin.decode.read import plain_jpeg
from trt_skin.errors import ImageError, TrtSkinError
from trt_skin.result import Result
from trt_skin.sources import Item, Listing, describe
from trt_skin.streaming import Pipeline, Stages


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


@dataclass(slots=True)
class Work:
    """One item on its way through a stream."""

    item: Item
    result: Result
    frame: Any = None  # what the networks see; None if the item could not be read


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
        work = self._prepare(Item(describe(image), image), bgr)
        result = self._run([work], self.backend.run_alone)[0].result
        if result.error:
            raise ImageError(f"{result.source}: {result.error}")
        return result

    def stream(
        self,
        sources: ImageSource | Iterable[ImageSource],
        *,
        bgr: bool = False,
        watch: bool = False,
    ) -> Generator[Result, None, None]:
        """A result for each image and frame in one source or many: lazy, and in order.

        A source is anything that `predict` or `trt-skin infer` takes. What cannot be read gives a
        result with the status `error`. With `watch`, folders are followed until the caller stops.
        """
        listing = Listing(sources, watch=watch)
        return self.process(listing.items(), lambda work: work.result, listing, bgr=bgr)

    def process[T](
        self,
        items: Iterator[Item],
        finish: Callable[[Work], T],
        listing: Listing | None = None,
        *,
        bgr: bool = False,
        keep_images: bool = False,
        on_batch: Callable[[int], None] | None = None,
    ) -> Generator[T, None, None]:
        """The stream under `stream` and `infer`, over items that may come from a `listing`.

        `finish` runs on the stream's own threads. It can load an item again only with
        `keep_images`, since waiting video frames would otherwise fill the memory. `on_batch` hears
        the size of each batch that the back end is given.
        """
        self._check_open()
        backend = self.backend

        def prepare(item: Item) -> Work:
            work = self._prepare(item, bgr)
            item.content = item.content if keep_images else None
            return work

        def run(frames: list[Any]) -> Outputs:
            if on_batch:
                on_batch(len(frames))
            return backend.run(frames)

        pipeline = Pipeline(
            items,
            Stages(prepare, partial(self._run, run=run), finish),
            concurrency=backend.concurrency,
            batch_size=backend.batch_size,
            pace=listing.pace if listing else "waiting",
            stop=listing.stop if listing else None,
        )
        self._pipelines.add(pipeline)
        try:
            with closing(pipeline.results()) as results:
                yield from results
            self._check_open()  # a stream that `close` cut short must not look complete
        finally:
            self._pipelines.discard(pipeline)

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

    def _prepare(self, item: Item, bgr: bool) -> Work:
        result = Result(item.source, item.frame)
        if self.pixel_size:
            result.spacing = (self.pixel_size, self.pixel_size)
        try:
            content = item.load()
            if on_device := self._on_device(content, bgr):
                frame, result.width, result.height = on_device
                return Work(item, result, frame)
            decoded = read_frame(content, self.bundle.metadata.frame_size, bgr=bgr)
        except ImageError as error:
            result.error = str(error)
            return Work(item, result)
        result.width, result.height = decoded.width, decoded.height
        result.spacing = decoded.spacing or result.spacing
        return Work(item, result, decoded.frame)

    def _on_device(self, content: Any, bgr: bool) -> tuple[Any, int, int] | None:
        if hasattr(content, "__cuda_array_interface__"):
            if bgr:
                raise ImageError("an array in GPU memory must be RGB: reverse its channels first")
            return self.backend.frame_from_device(content)
        if self._device_decode and (data := plain_jpeg(content)):
            return self.backend.decode_jpeg(data)
        return None

    def _run(self, batch: list[Work], run: Callable[[list[Any]], Outputs]) -> list[Work]:
        readable = [work for work in batch if work.frame is not None]
        if readable:
            outputs = run([work.frame for work in readable])
            for row, work in enumerate(readable):
                raw = Outputs._make([output[row] for output in outputs])
                work.result.interpret(raw, self.bundle)
        return batch
