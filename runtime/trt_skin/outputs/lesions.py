"""`lesions.csv`: one answer for each lesion, from all the images that a manifest gives it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from trt_skin.answers.columns import DIGITS, SOURCE, STATUS, Columns
from trt_skin.answers.legend import Legend
from trt_skin.bundle import Bundle
from trt_skin.outputs.rows import as_text, csv_line

_BEST_FIRST = ("ok", "unfamiliar", "no_lesion", "error")
_LEAST = 10.0**-DIGITS  # a probability that was rounded to 0 must not veto its class


@dataclass(slots=True)
class _Lesion:
    first_source: str
    status: str = "error"
    images: int = 0
    used: int = 0  # those with scores, and with the best status
    logarithms: NDArray[np.float64] | float = 0.0

    def add(self, status: str, probabilities: Sequence[Any]) -> None:
        self.images += 1
        if _BEST_FIRST.index(status) < _BEST_FIRST.index(self.status):
            self.status, self.used, self.logarithms = status, 0, 0.0
        if status == self.status and None not in probabilities:
            self.used += 1
            self.logarithms += np.log(np.maximum(probabilities, _LEAST))


def write_lesions(
    file: TextIO, bundle: Bundle, rows: Iterable[tuple[tuple[str, str], Sequence[Any]]]
) -> None:
    """Each row comes with its patient and its lesion. The patient is not written."""
    columns, legend = Columns(bundle.metadata.classes), Legend.of(bundle)
    scores = slice(columns.place["label"] + 1, columns.place["malignant"])
    lesions: dict[tuple[str, str], _Lesion] = {}
    for key, row in rows:
        lesions.setdefault(key, _Lesion(row[SOURCE])).add(row[STATUS], row[scores])
    leading = ["source", "lesion", "images", "images_used", "status", "label"]
    classes = [f"probability_{name}" if name in leading else name for name in columns.of_class]
    file.write(csv_line([*leading, *map(as_text, classes), "malignant", "suspicious"]))
    for (_, name), lesion in lesions.items():
        answer = _answer(lesion, bundle, legend) if lesion.used else [None] * (len(classes) + 3)
        counts = [lesion.images, lesion.used]
        file.write(csv_line([lesion.first_source, name, *counts, lesion.status, *answer]))


def _answer(lesion: _Lesion, bundle: Bundle, legend: Legend) -> list[Any]:
    """From the geometric mean of its images' probabilities."""
    mean = np.exp(np.divide(lesion.logarithms, lesion.used))
    scores = dict(zip(legend.classes, (mean / mean.sum()).tolist(), strict=True))
    weighted = legend.weighted(list(scores.values()))
    malignant = suspicious = None
    if bundle.metadata.malignant:
        malignant = round(min(1.0, sum(scores[n] for n in bundle.metadata.malignant)), DIGITS)
        suspicious = None if bundle.threshold is None else malignant >= bundle.threshold
    rounded = [round(score, DIGITS) for score in scores.values()]
    return [legend.classes[weighted.index(max(weighted))], *rounded, malignant, suspicious]
