"""A worker's share of the record: it marks each input, and writes and hashes its files."""

import errno
import logging
import os
from contextlib import suppress
from pathlib import Path

from trt_skin.bundle import Bundle
from trt_skin.errors import TrtSkinError
from trt_skin.files import write_atomically
from trt_skin.outputs import layout
from trt_skin.outputs.identity import marks_of
from trt_skin.outputs.image_files import ImageOutputs, Made
from trt_skin.outputs.options import OutputOptions
from trt_skin.outputs.ownership import hash_of
from trt_skin.outputs.reports import cells_of
from trt_skin.outputs.rows import printable
from trt_skin.record.journal import Answer, Files, encoded
from trt_skin.sources.inputs import Task
from trt_skin.workers.worker import Work

log = logging.getLogger(__name__)

# A plain tuple, which costs the main process least to receive. A task's tag is one too: the input's
# key, its files to leave alone, its stamp and its content's hash.
Saved = tuple[bytes, str, str | None]  # the journal's line, the status, and an error's message

_DEEPEST = 500  # folders; making and deleting a deeper tree runs into Python's limit on recursion
_TOO_LONG = "its output's path would be too long for the file system: shorten its folders' names"


class Saver:
    """A stream's `finish`. Every name that it writes has been claimed by the main process."""

    def __init__(self, folder: Path, bundle: Bundle, options: OutputOptions) -> None:
        self._prefix = os.path.join(folder.absolute(), "")
        self._outputs = ImageOutputs(bundle, options)

    def before(self, task: Task) -> Task:
        """A file that changes after this is read again by a resume."""
        given = task.input
        if given.member:
            marks = "", given.version
        else:
            marks = marks_of(given.content) if isinstance(given.content, str) else ("", "")
        task.tag = (*task.tag[:2], *marks)
        return task

    def __call__(self, work: Work) -> Saved:
        key, spared, stamp, content = work.task.tag
        made = self._outputs.make(work)
        if (files := self._write(work, made, spared)) is None:
            made, files = self._outputs.fail(work, _TOO_LONG), {}
        result = work.result
        for warning in made.warnings:
            log.warning("%s", printable(f"{result.source}: {warning}"))
        failed = result.error is not None
        answer = Answer(
            *(key, result.frame, failed, stamp, content, files, cells_of(made.values)),
            *(made.values[1:], made.features, made.thumbnail, made.isic, made.scene, made.still),
            made.fps and float(made.fps),
        )
        error = f"{result.source}: {result.error}" if failed else None
        return encoded(answer), result.status, error

    def _write(self, work: Work, made: Made, spared: Files) -> Files | None:
        """None if the file system takes no path of that length."""
        if made.files and work.stem.count("/") > _DEEPEST:
            return None
        files: Files = {}
        for name, content in made.files:
            try:
                files[name] = spared[name] if name in spared else self._save(name, content)
            except OSError as error:
                if error.errno != errno.ENAMETOOLONG and not _is_too_long_for_windows(error):
                    raise
                for written in files.keys() - spared.keys():
                    os.unlink(self._prefix + written)
                return None
        return files

    def _save(self, name: str, content: bytes) -> int:
        path, partial = self._prefix + name, layout.partial_name(name)
        try:
            with suppress(FileNotFoundError):  # another shard removed the folder, while empty
                write_atomically(path, content, partial)
                return hash_of(content)
            write_atomically(path, content, partial)
        except (FileExistsError, NotADirectoryError) as error:
            raise TrtSkinError(
                f"a file is in the way of the folder {os.path.dirname(path)}: "
                "move it elsewhere, or choose another folder with -o"
            ) from error
        return hash_of(content)


def _is_too_long_for_windows(error: OSError) -> bool:
    """Unless long paths are switched on, it says that such a path is not found."""
    return os.name == "nt" and error.errno == errno.ENOENT and len(error.filename or "") >= 248
