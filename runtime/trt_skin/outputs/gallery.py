"""One HTML page with every result, which needs no other file."""

import json
from collections.abc import Iterable
from importlib.resources import files
from typing import Any, TextIO

from trt_skin.outputs.journal import Record
from trt_skin.outputs.rows import Columns


def write_gallery(file: TextIO, columns: Columns, records: Iterable[Record]) -> None:
    page = files(__package__).joinpath("gallery.html").read_text(encoding="utf-8")
    before, after = page.split("{{results}}")
    scores = dict(zip(columns.classes, columns.of_class, strict=True))
    # The first element names the columns, and each of the others is a row.
    file.write(f"{before}[{_as_data({'names': columns.names, 'scores': scores})}")
    for record in records:
        file.write(",\n" + _as_data([*record["row"], record.get("thumbnail")]))
    file.write(f"]{after}")


def _as_data(value: Any) -> str:
    """JSON in which no file name can end the script element."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
