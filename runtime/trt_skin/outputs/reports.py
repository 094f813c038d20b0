"""The files that cover a whole run or a whole video, each derived from the record."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import Any, TextIO, get_args

import numpy as np

from trt_skin.answers.columns import Columns
from trt_skin.answers.steady import Steadier
from trt_skin.bundle import Bundle
from trt_skin.errors import TrtSkinError
from trt_skin.files import atomic_path, atomic_text
from trt_skin.outputs import isic, layout
from trt_skin.outputs.gallery import write_gallery
from trt_skin.outputs.lesions import write_lesions
from trt_skin.outputs.options import OutputOptions
from trt_skin.outputs.rows import csv_header, csv_line, json_line, printable
from trt_skin.outputs.video import write_video
from trt_skin.record.index import Record
from trt_skin.record.journal import Answer, Listed
from trt_skin.result import Status

_LINE_END = "\r\n"
_PLAIN = re.compile(r'[A-Za-z/._][^",\r\n]*')  # a source that `csv_line` leaves as it is


def cells_of(values: Sequence[Any]) -> str:
    """A row as CSV, from the comma after its first value, and with no line end."""
    return csv_line(["x", *values[1:]])[1 : -len(_LINE_END)]


def fits(answer: Answer, columns: Columns) -> bool:
    """Whether an answer from a journal has what the lists' writers take for granted."""
    if len(answer.row) != len(columns.names) - 1:
        return False
    frame, status, error, _, _, mask, label, *numbers = answer.row
    scores = numbers[: len(columns.classes)]
    return (
        frame == answer.frame
        and status in get_args(Status)
        and all(text is None or isinstance(text, str) for text in (error, mask))
        and (label is None or (label in columns.classes and None not in scores))
        and str not in map(type, [*numbers, *(answer.isic or ())[1:]])
    )


def kept_names(columns: Columns, keep: Sequence[str]) -> list[str]:
    """The manifest's columns, under names that no other column has."""
    names: list[str] = []
    for title in keep:
        name = f"manifest_{title}"
        while name in columns.names or name in names:
            name = f"manifest_{name}"
        names.append(name)
    return names


def lists_for(options: OutputOptions, lesions: bool) -> list[str]:
    wanted = {
        layout.RESULTS: True,
        layout.JSON_LINES: options.jsonl,
        layout.FEATURES: options.features,
        layout.GALLERY: options.gallery,
        layout.ISIC_TABLE: options.isic,
        layout.LESIONS: lesions,
    }
    return [name for name, is_wanted in wanted.items() if is_wanted]


class Reports:
    def __init__(self, folder: Path, record: Record, bundle: Bundle, keep: Sequence[str]) -> None:
        self._folder, self._record, self._bundle, self._keep = folder, record, bundle, keep
        self._columns = Columns(bundle.metadata.classes)
        self._kept_names = kept_names(self._columns, keep)

    def write(self, name: str) -> None:
        """Replace one of `layout.LISTS`."""
        if name == layout.FEATURES:
            self._features(self._folder / name)
            return
        writers = {
            layout.RESULTS: self._results,
            layout.JSON_LINES: self._json_lines,
            layout.GALLERY: self._gallery,
            layout.ISIC_TABLE: self._isic,
            layout.LESIONS: self._lesions,
        }
        with atomic_text(self._folder / name) as file:
            writers[name](file)

    def stills(self, listed: Listed) -> Iterator[tuple[Path, list[Any]]]:
        """What a video is annotated from: each still's overlay, and its row."""
        rows = self._rows_of(listed)
        return ((self._folder / answer.overlay, row) for answer, row in rows if answer.overlay)

    def write_video(self, listed: Listed, path: Path) -> None:
        answers = self._record.answers(listed.key, whole=True)
        fps = next(answer.fps for answer in answers if answer.overlay)
        write_video(path, self._bundle, self.stills(listed), fps)

    def _rows_of(self, listed: Listed) -> Iterator[tuple[Answer, list[Any]]]:
        return self._steadied(listed, self._record.answers(listed.key, whole=True))

    def _steadied(
        self, listed: Listed, answers: Iterable[Answer]
    ) -> Iterator[tuple[Answer, list[Any]]]:
        """Stills are steadied here, in order, so neither workers nor a resume can matter."""
        steadier = None
        for answer in answers:
            if not fits(answer, self._columns):
                raise TrtSkinError(
                    f"the record in {self._folder} has a damaged row for "
                    f"{printable(listed.source)}: run again with --overwrite"
                )
            row = [listed.source, *answer.row]
            if answer.frame is not None:
                steadier = steadier or Steadier(self._bundle)
                row = steadier.fill(row, answer.scene)
            yield answer, row

    def _rows(self) -> Iterator[tuple[Listed, Answer, list[Any]]]:
        for _, rows in groupby(self._record.rows(whole=True), lambda row: row[0].key):
            listed, first = next(rows)
            answers = chain([first], (answer for _, answer in rows))  # noqa: B031
            yield from ((listed, *pair) for pair in self._steadied(listed, answers))

    def _results(self, file: TextIO) -> None:
        """A photograph's cells are as its worker formatted them."""
        file.write(csv_header(self._columns, self._kept_names))
        end, steadied = _LINE_END, None
        for listed, answer in self._record.rows():
            source = listed.source
            if not _PLAIN.fullmatch(source):
                source = csv_line([source, None])[: -len(f",{_LINE_END}")]
            if self._keep:
                end = cells_of(["", *self._kept(listed)]) + _LINE_END
            if answer.frame is None:
                file.write(source + answer.cells + end)
            elif listed.key != steadied:
                steadied = listed.key
                file.writelines(source + cells_of(row) + end for _, row in self._rows_of(listed))

    def _kept(self, listed: Listed) -> list[str]:
        return [listed.kept.get(title, "") for title in self._keep]

    def _json_lines(self, file: TextIO) -> None:
        for listed, _, row in self._rows():
            kept = dict(zip(self._kept_names, self._kept(listed), strict=True))
            file.write(json_line(self._columns.row(row) | kept))

    def _gallery(self, file: TextIO) -> None:
        def overlay(answer: Answer) -> str | None:
            return next((name for name in answer.files if name.startswith(layout.OVERLAYS)), None)

        entries = ((row, answer.thumbnail, overlay(answer)) for _, answer, row in self._rows())
        write_gallery(file, self._bundle, entries, self._folder)

    def _isic(self, file: TextIO) -> None:
        isic.write_table(file, (answer.isic for _, answer, _ in self._rows() if answer.isic))

    def _lesions(self, file: TextIO) -> None:
        rows = ((listed.lesion, row) for listed, _, row in self._rows() if listed.lesion)
        write_lesions(file, self._bundle, rows)

    def _features(self, path: Path) -> None:
        """Row by row, so that the array need not fit in memory."""
        size = self._bundle.metadata.feature_size
        missing = np.full(size, np.nan, "<f4").tobytes()
        header: Any = {"descr": "<f4", "fortran_order": False, "shape": (len(self._record), size)}
        with atomic_path(path) as temporary, temporary.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(answer.features or missing for _, answer, _ in self._rows())
