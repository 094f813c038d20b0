"""Tables as spreadsheets and people save them: where the header is, and what the cells say."""

import codecs
import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from trt_skin.errors import TrtSkinError

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOKS)

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 30  # how far down the header may be
_MOST_CELLS = 20_000_000  # blank ones too, which a small file can have any number of
_PLACEHOLDERS = {"", "unknown", "unk", "na", "n/a", "#n/a", "nan", "null", "?", "-"}
_WHOLE_NUMBER = re.compile(r"0*(\d+)(?:\.0+)?")
_PICTURE = re.compile(r".+\.(?:jpe?g|png|tiff?|bmp|webp|avif|hei[cf]|dcm)", re.IGNORECASE)

type Record = tuple[int, list[str]]  # a line's number, and its cells
type Source = str | os.PathLike[str]


class TableError(TrtSkinError):
    """A manifest or a list cannot be read."""


class NoHeaderError(TableError):
    """No row names a wanted column. `titles` are the cells of the row most like a header."""

    def __init__(self, path: Source, wanted: str, titles: list[str]) -> None:
        seen = f"its columns are {some(titles, 30)}" if titles else "it is empty"
        super().__init__(f"{path} has no header row with a column named {wanted}: {seen}")
        self.titles = titles


@dataclass(frozen=True, slots=True)
class Row:
    line: int  # counted from 1, for messages
    cells: dict[str, str]  # every column, stripped; "" where the cell is blank


@dataclass(frozen=True)
class Table:
    columns: dict[str, str]  # each column's key in `Row.cells`, and its title as written
    rows: list[Row]


def read_table(path: Source, wanted: Collection[str], needed: Collection[str] = ()) -> Table:
    """Read a CSV file or a workbook, whose header names at least one of the `wanted` columns.

    Columns are keyed in lower case with `_` for spaces, so "Lesion ID" is `lesion_id`. Of a
    workbook's sheets, those that have one of the `needed` keys come first.
    """
    keys = {column_key(name) for name in wanted}
    try:
        if is_workbook(path):
            return _from_workbook(path, keys, set(needed), next(iter(wanted)))
        return _from_text(path, keys, next(iter(wanted)))
    except csv.Error as error:
        raise TableError(f"{path} is not a CSV file ({error}): check its quotes") from error


def read_list(path: Source) -> list[tuple[int, str]] | None:
    """The numbered lines of a file with one path to a line. None if it has several columns."""
    if is_workbook(path):
        records = [record for sheet in _sheets(path).values() for record in sheet]
        filled = [(line, list(filter(None, cells))) for line, cells in records]
        return None if any(len(c) > 1 for _, c in filled) else [(n, c[0]) for n, c in filled]
    text = _read_text(path)
    lines = [(number, unquote(line)) for number, line in enumerate(io.StringIO(text), 1)]
    paths = [(number, line) for number, line in lines if line.strip(_DELIMITERS)]
    columns = re.search(f"[{_DELIMITERS}]", re.sub(r'"[^"]*"', "", text))
    return None if paths and columns and Path(path).suffix.lower() != ".txt" else paths


def is_workbook(path: Source) -> bool:
    return Path(path).suffix.lower() in WORKBOOKS


def is_picture(name: str) -> bool:
    return _PICTURE.fullmatch(name) is not None


def unquote(line: str) -> str:
    """A path without the spaces, and the quotes of Windows' "Copy as path", around it."""
    line = line.strip()
    return line[1:-1] if len(line) > 1 and line[0] == line[-1] == '"' else line


def folded(text: str) -> str:
    """The same for any letter case, and for macOS's way of writing accents."""
    return unicodedata.normalize("NFC", text.casefold())


def is_blank(cell: str) -> bool:
    """Empty, or filled with what R, pandas or a person writes for "not known"."""
    return cell.lower() in _PLACEHOLDERS


def whole_number(text: str) -> str | None:
    """17 for 0017 and for 17.0, since Excel drops those zeros and pandas adds that one."""
    match = _WHOLE_NUMBER.fullmatch(text)
    return match[1] if match else None


def id_key(cell: str) -> str:
    """The same for each way of typing one patient's or lesion's name, and "" for none."""
    return "" if is_blank(cell) else whole_number(cell) or folded(cell)


def spelt_alike(ids: Collection[str]) -> list[str]:
    """Each name in one of its spellings, which the order of the rows does not change."""
    chosen = {id_key(name): name for name in sorted(set(ids), reverse=True)} | {"": ""}
    return [chosen[id_key(name)] for name in ids]


def column_key(title: str) -> str:
    return re.sub(r"[\s_-]+", "_", folded(title.strip()))


def some(names: Collection[str], most: int = 12) -> str:
    """Names for a message, which stays short however many or long they are."""
    shown = ", ".join(" ".join(name.split())[:60] for name in islice(names, most))
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _from_text(path: Source, keys: set[str], example: str) -> Table:
    text = _read_text(path)
    tops = {mark: list(islice(_records(text, mark), _TITLE_ROWS)) for mark in _DELIMITERS}
    headers = {mark: header for mark, top in tops.items() if (header := _header(top, keys))}
    if not headers:
        raise NoHeaderError(path, example, _likely_titles(tops.values()))
    delimiter = max(headers, key=lambda m: (_named(headers[m][1], keys), _width(headers[m][1])))
    records = list(_records(text, delimiter))
    if text.count('"') % 2 and "\n" in records[-1][1][-1]:
        raise TableError(
            f"{path}, line {records[-1][0]} opens a quote that never closes: remove it"
        )
    return _table(path, headers[delimiter], records, strict=True)


def _from_workbook(path: Source, keys: set[str], needed: set[str], example: str) -> Table:
    sheets = _sheets(path)
    headers = {name: h for name, rows in sheets.items() if (h := _header(rows[:_TITLE_ROWS], keys))}
    if not headers:
        raise NoHeaderError(path, example, _likely_titles(r[:_TITLE_ROWS] for r in sheets.values()))
    headers = {name: h for name, h in headers.items() if _named(h[1], needed)} or headers
    most = max(_named(cells, keys) for _, cells in headers.values())
    best = [name for name, (_, cells) in headers.items() if _named(cells, keys) == most]
    if len(best) > 1:
        raise TableError(
            f"{path} has such a table on each of the sheets {some(best)}: "
            "join them, or hide all but one"
        )
    return _table(path, headers[best[0]], sheets[best[0]], strict=False)


def _header(records: list[Record], keys: set[str]) -> Record | None:
    """The first row that names a column, unless it is a title above a fuller header."""
    header = None
    for line, cells in records:
        if any(map(is_picture, cells)):
            break  # the data has begun, whatever its other cells say
        if _named(cells, keys) and (header is None or _is_title(header[1], cells, keys)):
            header = line, cells
    return header


def _is_title(upper: list[str], lower: list[str], keys: set[str]) -> bool:
    """A header reaches as far right as the rows under it, and a title seldom does."""
    above, below = (max(i for i, cell in enumerate(row) if cell) for row in (upper, lower))
    gain = _named(lower, keys) - _named(upper, keys)
    if above != below:
        return above < below and (gain >= 0 or _width(upper) == 1)
    place = next(i for i, cell in enumerate(upper) if column_key(cell) in keys)
    return gain > 0 and column_key(lower[place]) in keys


def _named(cells: list[str], keys: set[str]) -> int:
    return len(keys.intersection(map(column_key, cells)))


def _width(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _likely_titles(tops: Iterable[list[Record]]) -> list[str]:
    rows = [cells for top in tops for _, cells in top]
    return list(filter(None, max(rows, key=_width, default=[])))


def _table(path: Source, header: Record, records: list[Record], strict: bool) -> Table:
    """A cell under no column is a note in a workbook, but in text (`strict`) a shifted row."""
    first, titles = header
    keys = [column_key(title) for title in titles]
    if twice := [key for key, count in Counter(keys).items() if key and count > 1]:
        raise TableError(f"{path} has two columns named {twice[0]}: rename or remove one")
    _check_size(path, len(keys) * len(records))
    rows = []
    for line, cells in records:
        if line <= first or cells == titles:
            continue
        if strict and any(cells[len(keys) :]):
            raise TableError(
                f"{path}, line {line} has {len(cells)} cells under {len(keys)} column names: "
                "put quotes around a cell that holds the separator"
            )
        cells = cells + [""] * (len(keys) - len(cells))
        named = {key: cell for key, cell in zip(keys, cells, strict=False) if key}
        if any(named.values()):
            rows.append(Row(line, named))
    return Table({key: title for key, title in zip(keys, titles, strict=True) if key}, rows)


def _check_size(path: Source, cells: int) -> None:
    if cells > _MOST_CELLS:
        raise TableError(
            f"{path} spans over {_MOST_CELLS:,} cells: remove the rows and columns not needed"
        )


def _read_text(path: Source) -> str:
    try:
        content = Path(path).read_bytes()
        # Excel's "Unicode Text", and what Windows PowerShell redirects to a file.
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return io.TextIOWrapper(io.BytesIO(content), "utf-16" if wide else "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise TableError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8' or .xlsx") from error
    except OSError as error:
        raise TableError(f"{path} cannot be opened ({error.strerror}): check the path") from error


def _records(text: str, delimiter: str) -> Iterator[Record]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for record in reader:
        if any(cells := [cell.strip().strip("\0") for cell in record]):
            yield line, cells
        line = reader.line_num + 1


def _sheets(path: Source) -> dict[str, list[Record]]:
    """The rows of each sheet that shows."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    shown = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
    try:
        with CalamineWorkbook.from_path(path) as book:
            return {
                name: _sheet_records(path, book.get_sheet_by_name(name, load_merged_cells=True))
                for name in [s.name for s in book.sheets_metadata if (s.typ, s.visible) == shown]
            }
    except (CalamineError, OSError) as error:
        raise TableError(
            f"{path} cannot be read as a workbook ({error}): save it again, with no password"
        ) from error


def _sheet_records(path: Source, sheet: Any) -> list[Record]:
    _check_size(path, (sheet.total_height + 1) * (sheet.total_width + 1))
    rows = [list(map(_text_of, row)) for row in sheet.to_python(skip_empty_area=False)]
    # A cell that is merged downwards, as a lesion's is beside its images, holds for each row.
    merged = () if Path(path).suffix.lower() == ".ods" else sheet.merged_cell_ranges
    for (top, left), (bottom, _) in merged:
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return [(line, cells) for line, cells in enumerate(rows, 1) if any(cells)]


def _text_of(value: object) -> str:
    """As the sheet shows it: 17, not 17.0."""
    return (f"{value:.15g}" if isinstance(value, float) else str(value)).strip()
