"""What one actor does: a chunk of inputs through the runtime's stream and into their files."""

import logging
import os
import pickle
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import numpy as np

from trt_skin.cli.process import tamed_libraries
from trt_skin.errors import TrtSkinError
from trt_skin.model import Model, load
from trt_skin.outputs.image_files import ImageFiles
from trt_skin.outputs.journal import Record
from trt_skin.outputs.options import OutputOptions
from trt_skin.sources import Item, Listing

_MOST_WARNINGS = 10_000  # for one chunk


@dataclass(frozen=True)
class Job:
    """What every actor of a run is told. Paths are absolute."""

    options: dict[str, Any]  # for `load`
    digest: str  # of the driver's bundle
    settings: OutputOptions
    output: Path
    cores: int


@dataclass
class Chunk:
    inputs: list[Item] = field(default_factory=list)
    done: set[str] = field(default_factory=set)  # the stems of their frames that need no work


@dataclass
class Report:
    """An error travels as a value: Ray would wrap one that was raised in its tracebacks."""

    records: list[Record] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # for the driver's log
    error: TrtSkinError | OSError | None = None


class Worker:
    """Ray may give a chunk to a second actor. That is safe, since files are replaced whole."""

    def __init__(self, job: Job) -> None:
        self._job = job
        os.environ["TRT_SKIN_THREADS"] = str(job.cores)
        self._for_life = ExitStack()
        self._for_life.enter_context(tamed_libraries())
        self._warnings = BufferingHandler(_MOST_WARNINGS)
        logger = logging.getLogger("trt_skin")
        logger.addHandler(self._warnings)
        self._for_life.callback(logger.removeHandler, self._warnings)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        reports = [pickle.dumps(self._report(pickle.loads(chunk))) for chunk in batch["chunk"]]
        return {"report": np.array(reports, object)}

    def _report(self, chunk: Chunk) -> Report:
        report = Report()
        try:
            model, listing = self._model, Listing(())
            report.notes.append(f"Using {model.backend}")
            files = ImageFiles(self._job.output, model.bundle, self._job.settings)
            items = (item for item in listing.frames(chunk.inputs) if item.stem not in chunk.done)
            keep = self._job.settings.reads_again
            report.records.extend(model.process(items, files.write, listing, keep_images=keep))
        except (TrtSkinError, OSError) as error:
            report.error = error
        report.notes += [record.getMessage() for record in self._warnings.buffer]
        self._warnings.flush()
        return report

    @cached_property
    def _model(self) -> Model:
        if not self._job.output.is_dir():
            raise TrtSkinError(
                f"a Ray worker cannot see {self._job.output}: "
                "choose a folder that every machine has under the same path"
            )
        model = load(**self._job.options)
        if model.bundle.digest != self._job.digest:
            raise TrtSkinError(
                "a Ray worker has another model: install the same trt-skin on every machine"
            )
        return model
