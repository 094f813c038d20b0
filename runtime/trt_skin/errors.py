"""The errors that users can cause. Each message is one line: the cause, then the fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class TrtSkinError(Exception):
    """A wrong call or set-up. The command prints the message and exits with status 2."""


class ImageError(TrtSkinError):
    """One input cannot be read. In a stream it becomes an `error` result."""


class BundleError(TrtSkinError):
    """A bundle is missing, damaged or from a later format."""


class BackendError(TrtSkinError):
    """A back end, device or engine cannot be used."""


@contextmanager
def needs_extra(extra: str, kind: type[BaseException] = TrtSkinError) -> Iterator[None]:
    """Turn a failed import in the block into advice on which extra to install.

    A script's own imports take `SystemExit` as their `kind`, which prints no traceback.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise kind(
            f"the module {error.name} is not installed: add the '{extra}' extra "
            f"(in a checkout, pip install '.[{extra}]')"
        ) from error
