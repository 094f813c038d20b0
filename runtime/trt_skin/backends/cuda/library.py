"""TensorRT 11 and TensorRT for RTX behind one name."""

import logging
import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from trt_skin.backends.base import brief
from trt_skin.backends.cuda import presence
from trt_skin.errors import BackendError

log = logging.getLogger(__name__)

STANDARD, RTX = presence.TENSORRT_MODULES
TITLES = {STANDARD: "TensorRT", RTX: "TensorRT for RTX"}
EXTRAS = {STANDARD: "tensorrt", RTX: "rtx"}
RTX_ARCHITECTURES = ("sm75", "sm80", "sm86", "sm89", "sm120", "sm121")
CHECK_GPU = "check the GPU and its free memory with nvidia-smi"


class TensorRT:
    """An imported TensorRT module, and the logger that must outlive all that it makes."""

    def __init__(self, name: str, module: Any) -> None:
        self.name, self.trt, self.version = name, module, str(module.__version__)
        self.is_rtx = name == RTX
        errors: deque[str] = deque(maxlen=1)
        self._errors = errors

        class Logger(module.ILogger):
            def log(self, severity: Any, message: str) -> None:
                log.debug("%s: %s", severity.name, message)
                if int(severity) <= int(module.ILogger.Severity.ERROR) and not errors:
                    errors.append(" ".join(message.split()))

        self.logger = Logger()

    def __str__(self) -> str:
        return f"{TITLES[self.name]} {self.version}"

    def require_support(self, architecture: str) -> None:
        if self.is_rtx and architecture not in RTX_ARCHITECTURES:
            raise BackendError(
                f"{self} serves {', '.join(RTX_ARCHITECTURES)}, not {architecture}: "
                "for that GPU, install the 'tensorrt' extra on its machine"
            )

    @contextmanager
    def doing(self, action: str) -> Iterator[list[BaseException]]:
        """Around calls into TensorRT: its exceptions become ours, and Ctrl-C is not lost.

        Gives a list that is no longer empty once the user has asked to stop.
        """
        self.take_error()
        with _interrupts_held() as interrupts:
            try:
                yield interrupts
            except RuntimeError as error:
                cause = f"{brief(error)}; {self.take_error()}"
                raise BackendError(f"{self} could not {action} ({cause}): {CHECK_GPU}") from error

    def take_error(self) -> str:
        """The first error logged since the last call: TensorRT's own calls return only a flag."""
        return self._errors.pop() if self._errors else "no reason given"


@contextmanager
def _interrupts_held() -> Iterator[list[BaseException]]:
    """Raise what a signal's handler raises only at the end of the block.

    Inside TensorRT a handler runs in the logger, and TensorRT discards the logger's exceptions.
    """
    raised: list[BaseException] = []

    def holding(handler: Any) -> Any:
        def handle(*arguments: Any) -> None:
            try:
                handler(*arguments)
            except BaseException as error:
                raised.append(error)

        return handle

    try:
        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():  # handlers run nowhere else
                for number in (signal.SIGINT, signal.SIGTERM):
                    if callable(handler := signal.getsignal(number)):
                        undo.callback(signal.signal, number, handler)
                        signal.signal(number, holding(handler))
            yield raised
    finally:
        if raised:
            raise raised[0] from None


@cache
def load_library(name: str | None = None) -> TensorRT:
    """Import the module called `name`; or else TensorRT 11 if it is there, or TensorRT for RTX."""
    if name is None:
        present = [each for each in presence.TENSORRT_MODULES if presence.installed(each)]
        if len(present) < 2:
            return load_library(present[0] if present else STANDARD)
        try:
            return load_library(STANDARD)
        except BackendError as error:
            log.warning("using %s, since %s", TITLES[RTX], error)
            return load_library(RTX)
    fix = f"add the '{EXTRAS[name]}' extra (in a checkout, pip install '.[{EXTRAS[name]}]')"
    if not presence.installed(name):
        raise BackendError(f"{TITLES[name]} is not installed: {fix}")
    try:
        library = TensorRT(name, import_module(name))
    except (ImportError, OSError) as error:
        raise BackendError(f"{TITLES[name]} does not import ({error}): {fix}") from error
    if not library.is_rtx and int(library.version.partition(".")[0]) < 11:
        raise BackendError(f"{library} is older than 11: {fix}")
    return library
