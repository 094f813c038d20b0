"""The rows of a journal, already written out as CSV.

Parsing a long journal takes many seconds. A run that is stopped has only to sort these and copy
them. Each entry is a sort key of a fixed size, a row, and a NUL, which no row holds.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trt_skin.files import atomic_path
from trt_skin.outputs.rows import FRAME, csv_line

_KEY_SIZE = 20


def spool_path(journal: Path) -> Path:
    return journal.with_name(f".{journal.stem}.rows")


def spool_entry(record: dict[str, Any]) -> bytes:
    if "row" not in record:
        return b""
    row = record["row"]
    return _encoded(f"{record['index']:010x}{row[FRAME] or 0:010x}{csv_line(row)}") + b"\0"


def write_spooled(path: Path, header: str, journals: Iterable[Path]) -> int:
    """Write the journals' rows in input order, and count them."""
    entries: list[bytes] = []
    for journal in journals:
        with suppress(FileNotFoundError):  # a shard that is only just starting
            entries += spool_path(journal).read_bytes().split(b"\0")[:-1]
    entries.sort()
    with atomic_path(path) as temporary, temporary.open("wb", buffering=1 << 20) as file:
        file.write(_encoded(header))
        file.writelines(entry[_KEY_SIZE:] for entry in entries)
    return len(entries)


def _encoded(text: str) -> bytes:
    return text.replace("\0", "").encode(errors="backslashreplace")
