"""Labels and groups in a table's row, in the forms that manifests and the public sets use."""

import re
from collections.abc import Sequence
from pathlib import Path

from trt_skin.errors import TrtSkinError
from trt_skin.outputs import isic
from trt_skin.sources.tables import Row, TableError

HAM10000_CLASSES = isic.CLASSES

_MALIGNANT = {"mel", "bcc", "akiec", "scc", "malignant"}
_BENIGN = {"nv", "bkl", "df", "vasc", "benign"}
_ONE_HOT = {name.lower(): name for name in [*HAM10000_CLASSES, "AK", "SCC", "UNK"]}
_ISIC_2017 = {"melanoma": "MEL", "seborrheic_keratosis": "BKL"}  # neither means a nevus


def label_of(row: Row, table: Path) -> str | None:
    """The `label`, `dx` or `diagnosis` cell, or the one-hot column that is set."""
    cells = row.cells
    if written := cells.get("label") or cells.get("dx") or cells.get("diagnosis"):
        return _ONE_HOT.get(written.lower(), written)
    if _ISIC_2017.keys() <= cells.keys():
        return _marked(row, _ISIC_2017, table) or "NV"
    columns = {key: name for key, name in _ONE_HOT.items() if key in cells}
    return _marked(row, columns, table) if len(columns) > 1 else None


def group_of(cells: dict[str, str]) -> str:
    names = ("group", "patient_id", "patient", "lesion_id", "lesion")
    return next((cells[name] for name in names if cells.get(name)), "")


def malignant_among(classes: list[str], named: Sequence[str] = ()) -> list[str]:
    """The classes that the user named, or else those that the public sets count as malignant."""
    known = {name.lower() for name in classes}
    wanted = {name.lower() for name in named}
    if unknown := [name for name in named if name.lower() not in {*known, "none"}]:
        raise TrtSkinError(f"there is no class '{unknown[0]}': choose from {', '.join(classes)}")
    if not wanted and not known <= _MALIGNANT | _BENIGN:
        raise TrtSkinError(
            f"which of {', '.join(classes)} are malignant? Give --malignant CLASS for each, "
            "or --malignant none"
        )
    wanted = wanted or _MALIGNANT
    return [name for name in classes if name.lower() in wanted]


def _marked(row: Row, columns: dict[str, str], table: Path) -> str | None:
    values = {name: re.sub(r"[.,]0*$", "", row.cells[key]) for key, name in columns.items()}
    marked = [name for name, value in values.items() if value not in ("", "0")]
    if len(marked) > 1 or any(values[name] != "1" for name in marked):
        raise TableError(
            f"{table}, line {row.line}: the class columns must hold one 1 and otherwise 0"
        )
    return marked[0] if marked else None
