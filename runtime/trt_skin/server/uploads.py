"""An image out of a request, kept in memory and within a size."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import NoReturn

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

UPLOAD_SECONDS = 60  # so that a stalled client holds neither its place in the queue nor a shutdown


async def read_image(request: Request, most_bytes: int) -> bytes:
    """The whole body, or the one file of a form."""
    body = _Body(request, most_bytes)
    if int(request.headers.get("content-length", 0)) > most_bytes:
        await refuse(request, body.too_large())
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
                return await _form_file(request, body.pieces(), most_bytes)
            return b"".join([piece async for piece in body.pieces()])
    except (TimeoutError, ClientDisconnect) as error:
        cause = f"the upload was not complete after {UPLOAD_SECONDS} s: send it again"
        raise HTTPException(408, cause, {"Connection": "close"}) from error


async def refuse(request: Request, error: HTTPException) -> NoReturn:
    """Most clients send the whole body before they listen, so it is read and dropped first."""
    if request.headers.get("expect", "").lower() != "100-continue":
        with suppress(TimeoutError, ClientDisconnect):
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for _ in request.stream():
                    pass
    raise error


class _Body:
    def __init__(self, request: Request, most_bytes: int) -> None:
        self._request, self._most_bytes = request, most_bytes

    async def pieces(self) -> AsyncGenerator[bytes, None]:
        """A body of unstated length that turns out too long is read to its end, and dropped."""
        size = 0
        async for piece in self._request.stream():
            size += len(piece)
            if size <= self._most_bytes:
                yield piece
        if size > self._most_bytes:
            raise self.too_large()

    def too_large(self) -> HTTPException:
        limit = f"{self._most_bytes / 1e6:g} MB"
        return HTTPException(
            413, f"the upload is over {limit}: shrink it, or raise --max-megabytes"
        )


async def _form_file(request: Request, body: AsyncGenerator[bytes, None], most_bytes: int) -> bytes:
    parser = MultiPartParser(request.headers, body)
    parser.spool_max_size = most_bytes  # a larger file would go to disk
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        cause = f"the form cannot be read ({error}): send the image itself as the body"
        raise HTTPException(400, cause) from error
    try:
        files = [value for _, value in form.multi_items() if isinstance(value, UploadFile)]
        if len(files) != 1:
            raise HTTPException(400, f"the form has {len(files)} files: send one in each request")
        return await files[0].read()
    finally:
        await form.close()
