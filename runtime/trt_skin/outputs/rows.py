"""A result as a row: for JSON Lines, for a spreadsheet and for a terminal."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from trt_skin.masks.measures import Measures
from trt_skin.result import Result

Row = dict[str, Any]

_LEADING = ("source", "frame", "status", "error", "width", "height", "mask", "label")
FRAME, STATUS = map(_LEADING.index, ("frame", "status"))  # their places among a row's values
_TRAILING = ("malignant", "familiarity", *Measures._fields)
_NO_MEASURES = (None,) * len(Measures._fields)
_FORMULA = tuple("=+-@\t\r\n ＝＋－＠")  # noqa: RUF001
_NUMBER = re.compile(r"\d[\d.,:/eE -]*")  # or a date: DICOM files have names like 0001


class Columns:
    """The columns for one model's classes."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = list(classes)
        taken = {*_LEADING, *_TRAILING, "features"}
        self.of_class = []
        for name in classes:
            column = name
            while column in taken or (column != name and column in classes):
                column = f"probability_{column}"
            taken.add(column)
            self.of_class.append(column)
        self.names = [*_LEADING, *self.of_class, *_TRAILING]

    def values(self, result: Result, mask: str | None = None) -> list[Any]:
        scores = [result.probabilities.get(name) for name in self.classes]
        scores += (result.malignant, result.familiarity)
        return [
            *(result.source, result.frame, result.status, result.error),
            *(result.width, result.height, mask, result.label),
            *[None if score is None else round(score, 6) for score in scores],
            *(result.measures or _NO_MEASURES),
        ]

    def row(self, values: Sequence[Any]) -> Row:
        return dict(zip(self.names, values, strict=True))


def json_line(row: Row) -> str:
    return json.dumps(row) + "\n"


def csv_header(columns: Columns) -> str:
    return _as_csv(map(as_text, columns.names))


def csv_line(values: Sequence[Any]) -> str:
    source, frame, status, error, width, height, mask, label, *numbers = values
    # After "./" a spreadsheet sees text, and a program still sees the file's path.
    if source.startswith(_FORMULA) or _NUMBER.fullmatch(source):
        source = f"./{source}"
    text = (source, frame, status, as_text(error), width, height, mask, as_text(label))
    return _as_csv((*text, *numbers))


def _as_csv(cells: Iterable[Any]) -> str:
    csv.writer(line := io.StringIO()).writerow(cells)
    return line.getvalue()


def as_text(cell: str | None) -> str | None:
    return f"'{cell}" if cell and cell.startswith(_FORMULA) else cell


def printable(text: str) -> str:
    """With escapes for what would steer a terminal or cannot be encoded."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class TerminalTable:
    """A line for each result as it comes. The source is last, so no width need be known."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._label_width = max(len(printable(name)) for name in ["label", *classes])

    def header(self) -> str:
        return self._line("status", "label", "prob.", "malignant", "area", "source")

    def line(self, result: Result) -> str:
        measures = result.measures
        source = result.source if result.frame is None else f"{result.source} #{result.frame}"
        return self._line(
            result.status,
            printable(result.label or "-"),
            "-" if result.label is None else f"{result.probabilities[result.label]:.3f}",
            "-" if result.malignant is None else f"{result.malignant:.3f}",
            f"{measures.area_fraction:.1%}" if measures else "-",
            printable(f"{source}: {result.error}" if result.error else source),
        )

    def _line(
        self, status: str, label: str, top: str, malignant: str, area: str, source: str
    ) -> str:
        label = label.ljust(self._label_width)
        return f"{status:10}  {label}  {top:>5}  {malignant:>9}  {area:>6}  {source}\n"
