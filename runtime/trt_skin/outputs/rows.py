"""A result's row as text: for JSON Lines, for a spreadsheet and for a terminal."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from trt_skin.answers.columns import Columns, Row
from trt_skin.answers.legend import Legend
from trt_skin.bundle import Bundle
from trt_skin.result import Result

_FORMULA = tuple("=+-@\t\r\n ＝＋－＠")  # noqa: RUF001
_NUMBER = re.compile(r"\d[\d.,:/eE -]*")  # or a date: DICOM files have names like 0001
_LABEL_WIDTH = 26  # at most: a longer name shifts its own line, and does not widen them all
_YES_OR_NO = {True: "yes", False: "no", None: "-"}


def json_line(row: Row) -> str:
    return json.dumps(row) + "\n"


def csv_header(columns: Columns, kept: Sequence[str] = ()) -> str:
    return _as_csv(map(as_text, [*columns.names, *kept]))


def csv_line(values: Sequence[Any]) -> str:
    """`values` may go on past the columns, with cells of the user's own."""
    source, *rest = values
    # After "./" a spreadsheet sees text, and a program still sees the file's path.
    if source.startswith(_FORMULA) or _NUMBER.fullmatch(source):
        source = f"./{source}"
    return _as_csv([source, *map(_cell, rest)])


def _cell(value: Any) -> Any:
    if value is True or value is False:
        return "true" if value else "false"
    return as_text(value) if type(value) is str else value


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

    def __init__(self, bundle: Bundle) -> None:
        legend = Legend.of(bundle)
        self._threshold = legend.threshold
        self._titles = {name: printable(legend.title(name)) for name in legend.classes}
        self._label_width = min(_LABEL_WIDTH, max(map(len, ["label", *self._titles.values()])))

    def header(self) -> str:
        names = self._line("status", "suspicious", "malignant", "label", "prob.", "area", "source")
        notes = ['An area with "+" touches the image\'s edge.']
        if self._threshold is not None:
            notes.insert(0, f"Suspicious means malignant >= {self._threshold:.3f}.")
        return f"{' '.join(notes)}\n{names}"

    def line(self, result: Result) -> str:
        """A video's still shows its steadied answer."""
        label, malignant, suspicious = result.label, result.malignant, result.suspicious
        if result.steady_label is not None:
            label, malignant = result.steady_label, result.steady_malignant
            suspicious = result.steady_suspicious
        measures = result.measures
        source = result.source if result.frame is None else f"{result.source} #{result.frame}"
        return self._line(
            result.status,
            _YES_OR_NO[suspicious],
            "-" if malignant is None else f"{malignant:.3f}",
            "-" if label is None else self._titles[label],
            "-" if label is None else f"{result.probabilities[label]:.3f}",
            f"{measures.area_fraction:.1%}{'+' * measures.touches_edge}" if measures else "-",
            printable(f"{source}: {result.error}" if result.error else source),
        )

    def _line(self, *cells: str) -> str:
        status, suspicious, malignant, label, top, area, source = cells
        answer = f"{suspicious:10}  {malignant:>9}  {label:{self._label_width}}  {top:>5}"
        return f"{status:10}  {answer}  {area:>7}  {source}\n"
