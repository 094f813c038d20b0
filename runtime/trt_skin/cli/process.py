"""What `infer`, `serve` and Ray's actors set up for their whole process."""

import logging
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import cv2

from trt_skin.model import Model, load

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


@contextmanager
def tamed_libraries() -> Iterator[None]:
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


def announced_model(options: dict[str, Any]) -> Model:
    model = load(**options)
    log.info("Using %s", model.backend)
    return model
