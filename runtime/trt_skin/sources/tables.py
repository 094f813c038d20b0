"""Manifests and lists of paths, as spreadsheets and people save them."""

import csv
import io
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from trt_skin.errors import TrtSkinError

PATH_COLUMNS = ("image", "path", "file", "filename", "file_name", "image_path", "source")

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 30  # how far down the header may be


class TableError(TrtSkinError):
    """A manifest or a list cannot be read."""


@dataclass(frozen=True)
class Row:
    line: int  # counted from 1, for messages
    cells: dict[str, str]  # every column, stripped; "" where the cell is blank


@dataclass(frozen=True)
class Table:
    columns: dict[str, str]  # each column's key in `Row.cells`, and its title as written
    rows: list[Row]


def read_table(path: str | os.PathLike[str], wanted: Collection[str]) -> Table:
    """Read a CSV file. Its header is the row that names the most of the `wanted` columns.

    Columns are keyed in lower case with `_` for spaces, so "Lesion ID" is `lesion_id`. One wanted
    column is enough: the caller checks `Table.columns` for those that it cannot do without.
    """
    table = _parse(_read_text(path), wanted, path)
    if table is None:
        raise TableError(
            f"{path} has no header row with a column named {' or '.join(wanted)}: add one"
        )
    return table


def read_paths(path: str | os.PathLike[str]) -> list[tuple[int, str]]:
    """The line numbers and paths in a manifest's image column, or in a list with one to a line."""
    text = _read_text(path)
    if table := _parse(text, PATH_COLUMNS, path):
        column = next(name for name in PATH_COLUMNS if name in table.columns)
        return [(row.line, row.cells[column]) for row in table.rows]
    lines = [(number, unquote(line)) for number, line in enumerate(io.StringIO(text), 1)]
    paths = [(number, line) for number, line in lines if line.strip(_DELIMITERS)]
    if paths and Path(path).suffix.lower() != ".txt" and _has_columns(text):
        raise TableError(f"{path} has several columns, but none is named image: name that column")
    return paths


def unquote(line: str) -> str:
    """A path without the spaces, and the quotes of Windows' "Copy as path", around it."""
    line = line.strip()
    return line[1:-1] if len(line) > 1 and line[0] == line[-1] == '"' else line


def column_key(title: str) -> str:
    return re.sub(r"[\s_-]+", "_", title.strip().casefold())


def _has_columns(text: str) -> bool:
    return re.search(f"[{_DELIMITERS}]", re.sub(r'"[^"]*"', "", text)) is not None


def _read_text(path: str | os.PathLike[str]) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TableError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8'") from error
    except OSError as error:
        raise TableError(f"{path} cannot be opened ({error.strerror}): check the path") from error


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for record in reader:
        if any(cells := [cell.strip().strip("\0") for cell in record]):
            yield line, cells
        line = reader.line_num + 1


def _parse(text: str, wanted: Collection[str], path: str | os.PathLike[str]) -> Table | None:
    keys = {column_key(name) for name in wanted}
    try:
        candidates = [
            (
                len(keys.intersection(map(column_key, cells))),
                sum(map(bool, cells)),
                line,
                delimiter,
                cells,
            )
            for delimiter in _DELIMITERS
            for line, cells in islice(_records(text, delimiter), _TITLE_ROWS)
        ]
        if not any(candidate[0] for candidate in candidates):
            return None
        _, _, header_line, delimiter, titles = max(candidates, key=lambda found: found[:2])
        body = [record for record in _records(text, delimiter) if record[0] > header_line]
    except csv.Error as error:
        raise TableError(f"{path} is not a CSV file ({error}): check its quotes") from error
    if body and text.count('"') % 2 and "\n" in body[-1][1][-1]:
        raise TableError(f"{path}, line {body[-1][0]} opens a quote that never closes: remove it")
    header = [column_key(title) for title in titles]
    if twice := [key for key in header if key and header.count(key) > 1]:
        raise TableError(f"{path} has two columns named {twice[0]}: rename or remove one")
    rows = [_row(line, cells, header, path) for line, cells in body if cells != titles]
    return Table({key: title for key, title in zip(header, titles, strict=True) if key}, rows)


def _row(line: int, cells: list[str], header: list[str], path: str | os.PathLike[str]) -> Row:
    if any(cells[len(header) :]):
        raise TableError(
            f"{path}, line {line} has {len(cells)} cells under {len(header)} column names: "
            "put quotes around a cell that holds the separator"
        )
    cells = cells + [""] * (len(header) - len(cells))
    return Row(line, {key: cell for key, cell in zip(header, cells, strict=False) if key})
