"""The `serve` command: its options, its socket and its life."""

import logging
import os
import socket
from contextlib import closing, suppress
from typing import Any

import click

from trt_skin.cli.options import model_options, pixel_size_option
from trt_skin.errors import TrtSkinError, needs_extra

log = logging.getLogger(__name__)

_EXAMPLES = """\b
Examples:
  trt-skin serve
  curl --data-binary @lesion.jpg http://127.0.0.1:8000/predict
"""


@click.command(epilog=_EXAMPLES, context_settings={"show_default": True})
@click.option("--host", default="127.0.0.1", help="0.0.0.0 admits everyone on the network.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes a free one.")
@click.option(
    "--queue", type=click.IntRange(min=1), default=128, help="Images held at once. More get 503."
)
@click.option(
    "--max-megabytes",
    type=click.FloatRange(0, min_open=True),
    default=50.0,
    help="The largest upload. A larger one gets 413.",
)
@model_options
@pixel_size_option
def serve(host: str, port: int, queue: int, max_megabytes: float, **options: Any) -> None:
    """Answer over HTTP: POST an image to /predict, or drop it on the front page.

    Ctrl-C and SIGTERM finish the requests that were accepted, and then stop the server.
    """
    with needs_extra("serve"):
        import uvicorn

        from trt_skin.server.app import create_app
    from trt_skin.cli import process

    with (
        process.as_a_command(),
        closing(_listen(host, port)) as listener,
        process.announced_model(options) as model,
    ):
        app = create_app(model, queue, round(max_megabytes * 1e6))
        config = uvicorn.Config(app, log_level="warning", access_log=False, ws="none")
        shown = f"[{host}]" if ":" in host else host
        with suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has finished
            log.info("Serving on http://%s:%d", shown, listener.getsockname()[1])
            uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    """Before the model is loaded, so that a port in use is reported at once."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise TrtSkinError(
            f"cannot listen on {host}:{port} ({cause}): choose another --host or --port"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
