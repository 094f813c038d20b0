"""The server's routes."""

import asyncio
import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, nullcontext
from functools import partial
from importlib.metadata import version
from importlib.resources import files
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import FastAPIDeprecationWarning, RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from trt_skin.answers.legend import DISCLAIMER, Legend
from trt_skin.decode.picture import TOO_LARGE
from trt_skin.decode.read import must_queue
from trt_skin.errors import ImageError
from trt_skin.model import Model
from trt_skin.result import Result
from trt_skin.server.answers import Answer, MaskForm, Problem, answer_json, preview_of
from trt_skin.server.batcher import RequestBatcher
from trt_skin.server.metrics import Metrics
from trt_skin.server.uploads import read_image, refuse
from trt_skin.system import core_count

_FILE = {"type": "string", "format": "binary"}
_BODY = {
    "required": True,
    "content": {
        "multipart/form-data": {"schema": {"type": "object", "properties": {"image": _FILE}}},
        "application/octet-stream": {"schema": _FILE},
    },
}
_PROBLEMS = {
    400: "The form is damaged, or has no single file",
    408: "The upload stalled",
    413: "The image has too many bytes or pixels",
    422: "The image cannot be read, or a parameter is wrong",
    500: "The model failed",
    503: "The queue is full",
}
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src data:; connect-src 'self'"
)


class _Routes:
    """Its methods all run on the event loop, so the count of held images needs no lock."""

    def __init__(self, model: Model, queue: int, most_bytes: int) -> None:
        self._model, self._queue, self._most_bytes = model, queue, most_bytes
        self._held = 0
        # Large images wait for memory on the stream's threads, of which there are a few more than
        # this. The rest wait here, so that small images always find a thread.
        self._large_turns = asyncio.Semaphore(core_count())
        self._metrics = Metrics()
        self._metrics.held.set_function(lambda: self._held)

    @asynccontextmanager
    async def lifespan(self, _app: FastAPI) -> AsyncIterator[None]:
        with closing(
            RequestBatcher(self._model, self._metrics.batch_size.observe)
        ) as self._batcher:
            yield

    async def predict(
        self,
        request: Request,
        mask: Annotated[MaskForm, Query(description="The form of the mask")] = "outline",
        preview: Annotated[
            bool, Query(description="Send back the image, small and upright")
        ] = False,
    ) -> Response:
        """Outline and classify the lesion in one image. The image is not stored."""
        try:
            if self._held >= self._queue:
                await refuse(request, _full())
            with self._metrics.seconds.time():
                response = await self._answer(request, mask, preview)
        except HTTPException as error:
            self._metrics.requests.labels(error.status_code).inc()
            raise
        self._metrics.requests.labels(response.status_code).inc()
        return response

    async def health(self) -> dict[str, str]:
        """The server is alive."""
        return {"status": "ok"}

    async def ready(self) -> dict[str, Any]:
        """The model is loaded, and the queue has room."""
        if self._held >= self._queue:
            raise _full()
        legend = Legend.of(self._model.bundle)
        return {
            "status": "ready",
            "backend": str(self._model.backend),
            "classes": legend.classes,
            "class_names": legend.names,
            "threshold": legend.threshold,
        }

    async def metrics(self) -> Response:
        """Counts and timings, in Prometheus's text format."""
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _answer(self, request: Request, form: MaskForm, preview: bool) -> Response:
        self._held += 1
        try:
            image = await read_image(request, self._most_bytes)
            render = partial(_response, form=form, shown=image if preview else None)
            size = self._model.bundle.metadata.frame_size
            large = await asyncio.to_thread(must_queue, image, size)
            try:
                async with self._large_turns if large else nullcontext():
                    return await asyncio.wrap_future(self._batcher.submit(image, render))
            except Exception:
                return _problem(500, "the model failed: see the server's log, and try again")
        finally:
            self._held -= 1


def create_app(model: Model, queue: int, most_bytes: int) -> FastAPI:
    """Runs the model once, so that the first request does not wait for it to be compiled."""
    model.warm_up()
    routes = _Routes(model, queue, most_bytes)
    # FastAPI's own page loads scripts from a CDN. This one is set up by deprecated parameters.
    with warnings.catch_warnings(action="ignore", category=FastAPIDeprecationWarning):
        app = FastAPIOffline(
            title="trt-skin",
            summary=f"Outline and classify skin lesions. {DISCLAIMER}",
            version=version("trt-skin"),
            redoc_url=None,
            lifespan=routes.lifespan,
            exception_handlers={RequestValidationError: _wrong_parameter},
        )
    problems: dict[Any, Any] = {
        code: {"model": Problem, "description": text} for code, text in _PROBLEMS.items()
    }
    app.post(
        "/predict", response_model=Answer, responses=problems, openapi_extra={"requestBody": _BODY}
    )(routes.predict)
    app.get("/health")(routes.health)
    app.get("/ready", responses={503: problems[503]})(routes.ready)
    app.get("/metrics", response_class=Response)(routes.metrics)
    app.get("/", include_in_schema=False)(_front_page)
    return app


def _front_page() -> HTMLResponse:
    page = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    page = page.replace("{{disclaimer}}", DISCLAIMER)
    return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})


def _response(result: Result, form: MaskForm, shown: bytes | None) -> Response:
    """`shown` is the upload, if a preview of it is wanted."""
    if result.error is None:
        try:
            preview = shown and preview_of(shown)
        except ImageError as error:
            return _problem(422, str(error))
        return Response(answer_json(result, form, preview), media_type="application/json")
    if result.width:  # the image was read, so the fault is the model's
        return _problem(500, result.error)
    return _problem(413 if result.error == TOO_LARGE else 422, result.error)


def _wrong_parameter(_request: Request, error: RequestValidationError) -> Response:
    return _problem(422, "; ".join(f"{each['loc'][-1]}: {each['msg']}" for each in error.errors()))


def _problem(code: int, cause: str) -> Response:
    return JSONResponse({"detail": cause}, code)


def _full() -> HTTPException:
    return HTTPException(
        503, "the queue is full: try again, or raise --queue", {"Retry-After": "1"}
    )
