"""A submission to the ISIC challenge: masks for its task 1, and probabilities for its task 3."""

import csv
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from trt_skin.bundle import DIAGNOSES
from trt_skin.errors import ImageError, TrtSkinError
from trt_skin.masks.png import encode_mask
from trt_skin.masks.runs import Runs
from trt_skin.outputs import layout
from trt_skin.result import Result

CLASSES = tuple(DIAGNOSES)


class DoubledImageError(TrtSkinError):
    def __init__(self, image: str) -> None:
        super().__init__(
            f"{image} is among the inputs twice, and an ISIC submission takes it once: "
            "leave one out and run again with --overwrite"
        )


def check_classes(classes: Sequence[str]) -> None:
    if set(classes) != set(CLASSES):
        raise TrtSkinError(
            f"--isic needs a model of the classes {', '.join(CLASSES)}, "
            f"and this one has {', '.join(classes)}: use the shipped model"
        )


def image_id(source: str) -> str:
    match = re.search(r"(?:^|[/\\])ISIC_(\d+)\.\w+$", source, re.IGNORECASE)
    if match is None:
        raise ImageError("left out of the ISIC submission, since it is not named ISIC_<number>")
    return f"ISIC_{match[1]}"


def mask_path(image: str) -> str:
    return f"{layout.ISIC}/segmentation/{image}_segmentation.png"


def scores(result: Result) -> list[float]:
    """ISIC takes the largest score for the label, so these include the label weights.

    Every image needs an answer there, so the status `no_lesion` is not heeded.
    """
    assert result.raw is not None
    legend = result.legend
    weighted = dict(
        zip(legend.classes, legend.weighted(result.raw.probabilities.tolist()), strict=True)
    )
    if not math.isfinite(total := sum(weighted.values())):
        raise ImageError("the model's scores for ISIC are not numbers: try --precision fp32")
    return [weighted[name] / total for name in CLASSES]


def encode_one_region(result: Result) -> bytes:
    """The largest region, with its holes filled."""
    runs = result.runs
    assert result.raw is not None and runs is not None
    if result.status == "no_lesion":
        runs = Runs.from_logits(result.raw.mask_logits, runs.width, runs.height)
    return encode_mask(runs.largest_region())


def write_table(file: TextIO, rows: Iterable[Sequence[Any]]) -> None:
    """Each row is an image's id, and then its `scores`."""
    writer = csv.writer(file)
    writer.writerow(("image", *CLASSES))
    seen = set()
    for image, *values in rows:
        if image in seen:
            raise DoubledImageError(image)
        seen.add(image)
        writer.writerow((image, *(f"{value:.8f}" for value in values)))
