"""Every request's image goes into one stream of the model, and so into shared batches."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from itertools import count
from queue import SimpleQueue
from typing import Any

from trt_skin.model import Model
from trt_skin.result import Result
from trt_skin.sources.inputs import Input, Task
from trt_skin.workers.worker import Work

log = logging.getLogger(__name__)

Render = Callable[[Result], Any]


class RequestBatcher:
    """If the stream fails, the images in it get the error, and a new stream takes the next."""

    def __init__(self, model: Model, on_batch: Callable[[int], None]) -> None:
        self._model, self._on_batch = model, on_batch
        self._numbers = count()
        self._waiting: dict[int, tuple[Future[Any], Render]] = {}
        self._queue: SimpleQueue[Task | None] = SimpleQueue()
        self._changing = threading.Lock()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="trt-skin batcher", daemon=True)
        self._thread.start()

    def submit(self, image: Any, render: Render) -> Future[Any]:
        """`render` turns the result into the future's value, on one of the stream's threads."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # the stream cannot give an image back
        with self._changing:
            number = next(self._numbers)
            self._waiting[number] = future, render
            self._queue.put(Task(Input("upload", image), tag=number))
        return future

    def close(self) -> None:
        """Finish what was submitted."""
        with self._changing:
            self._closed = True
            self._queue.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while not self._closed or self._waiting:
            tasks: Iterator[Any] = iter(self._queue.get, None)
            try:
                for _ in self._model.answer(
                    tasks, self._answer, in_order=False, on_batch=self._on_batch
                ):
                    pass
            except Exception as error:
                log.exception("The model failed")
                self._fail(error)

    def _answer(self, work: Work) -> None:
        future, render = self._waiting[work.task.tag]
        answer = render(work.result)  # if this raises, the future is still there to be failed
        del self._waiting[work.task.tag]
        future.set_result(answer)

    def _fail(self, error: Exception) -> None:
        with self._changing:
            self._queue.put(None)  # for the old stream's reader
            waiting, self._waiting, self._queue = self._waiting, {}, SimpleQueue()
        for future, _ in waiting.values():
            future.set_exception(error)
