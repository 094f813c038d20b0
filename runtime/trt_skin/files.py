"""File helpers that every package shares."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from trt_skin.errors import TrtSkinError

TEMPORARY = "." + "[0-9a-f]" * 16 + ".tmp"  # matches what a killed writer may leave


def _temporary_name() -> str:
    return f".{os.urandom(8).hex()}.tmp"


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary neighbour of `path`, which replaces it if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(_temporary_name())
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic_text(path: Path) -> Iterator[TextIO]:
    with (
        atomic_path(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield file


def write_atomically(path: Path | str, content: bytes, temporary_name: str | None = None) -> None:
    """This is on the way of every mask, where `atomic_path` would cost twice as much."""
    folder = os.path.dirname(path)
    temporary = os.path.join(folder, temporary_name or _temporary_name())
    if not os.path.isdir(folder or "."):
        os.makedirs(folder, exist_ok=True)
    try:
        with open(temporary, "wb", buffering=0) as file:
            while content:
                content = content[os.write(file.fileno(), content) :]
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise


def refuse_to_replace(folder: Path, names: Iterable[str]) -> None:
    """For a command that was not given `--overwrite`, and is about to write these files."""
    for name in names:
        if (folder / name).exists(follow_symlinks=False):
            raise TrtSkinError(
                f"{folder} already holds {name}: pass --overwrite, or choose a new folder"
            )


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
