"""A result as a row of values, under the names that every table uses."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from trt_skin.masks.measures import Measures, touches_edge

if TYPE_CHECKING:
    from trt_skin.result import Result

Row = dict[str, Any]

# Programs read these by position, so a new column goes last.
_LEADING = ("source", "frame", "status", "error", "width", "height", "mask", "label")
_STEADY = ("steady_label", "steady_malignant", "steady_suspicious")
_TRAILING = ("malignant", "familiarity", *Measures._fields, "suspicious", *_STEADY)
_NO_MEASURES = (None,) * len(Measures._fields)

SOURCE, FRAME, STATUS = map(_LEADING.index, ("source", "frame", "status"))  # places in a row
DIGITS = 6  # of a score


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
        self.place = {name: place for place, name in enumerate(self.names)}

    def values(self, result: "Result", mask: str | None = None) -> list[Any]:
        scores = [result.probabilities.get(name) for name in self.classes]
        scores += (result.malignant, result.familiarity)
        return [
            *(result.source, result.frame, result.status, result.error),
            *(result.width, result.height, mask, result.label),
            *[None if score is None else round(score, DIGITS) for score in scores],
            *(result.measures or _NO_MEASURES),
            result.suspicious,
            *(result.steady_label, result.steady_malignant, result.steady_suspicious),
        ]

    def row(self, values: Sequence[Any]) -> Row:
        return dict(zip(self.names, values, strict=True))

    def upgraded(self, values: Sequence[Any], threshold: float | None) -> list[Any]:
        """A row that trt-skin 0.1.0 stored, with the columns that it lacked."""
        row: Row = dict.fromkeys(self.names) | dict(zip(self.names, values, strict=False))
        if row["area"] is not None:
            box = (row["box_x"], row["box_y"], row["box_width"], row["box_height"])
            row["touches_edge"] = touches_edge(box, row["width"], row["height"])
        if row["malignant"] is not None and threshold is not None:
            row["suspicious"] = row["malignant"] >= threshold
        return list(row.values())
