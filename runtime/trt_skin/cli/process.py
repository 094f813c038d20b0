"""What `infer` and `serve` set up for their whole process."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from trt_skin.model import Model, load
from trt_skin.workers.worker import tamed_libraries

log = logging.getLogger(__name__)


@contextmanager
def as_a_command() -> Iterator[None]:
    """Settings for the whole process, which a library must leave to its caller."""
    with ExitStack() as undo:
        handler = logging.StreamHandler()
        for logger in map(logging.getLogger, ("trt_skin", "trt_skin_export")):
            undo.callback(logger.setLevel, logger.level)
            undo.callback(logger.removeHandler, handler)
            logger.setLevel(logging.INFO)
            logger.addHandler(handler)
        undo.enter_context(tamed_libraries())
        if threading.current_thread() is threading.main_thread():
            for stopper in (signal.SIGINT, signal.SIGTERM):
                before = signal.signal(stopper, signal.default_int_handler)
                undo.callback(signal.signal, stopper, before)
        yield


def announced_model(options: dict[str, Any]) -> Model:
    model = load(**options)
    log.info("Using %s", model.backend)
    return model
