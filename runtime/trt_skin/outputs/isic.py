"""A submission to the ISIC challenge: masks for its task 1, and probabilities for its task 3."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import TextIO

import cv2
import numpy as np

from trt_skin.bundle import Metadata
from trt_skin.errors import ImageError, TrtSkinError
from trt_skin.masks.runs import full_mask
from trt_skin.outputs import layout
from trt_skin.outputs.journal import Record
from trt_skin.result import Result

CLASSES = ("MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC")
TABLE = f"{layout.ISIC}/classification.csv"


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


def scores(result: Result, metadata: Metadata) -> list[float]:
    """ISIC takes the largest score for the label, so these include the label weights.

    Every image needs an answer there, so the status `no_lesion` is not heeded.
    """
    assert result.raw is not None
    weighted = result.raw.probabilities * np.array(metadata.label_weights)
    if not np.isfinite(weighted).all():
        raise ImageError("left out of the ISIC submission, since its scores are not numbers")
    return [weighted[metadata.classes.index(name)] / weighted.sum() for name in CLASSES]


def encode_one_region(result: Result) -> bytes:
    """The largest region, with its holes filled."""
    assert result.raw is not None and result.width and result.height
    mask = full_mask(result.raw.mask_logits, result.width, result.height).view(np.uint8)
    count, regions, statistics, _ = cv2.connectedComponentsWithStats(mask, connectivity=4)
    if count > 1:
        mask = (regions == 1 + statistics[1:, cv2.CC_STAT_AREA].argmax()).view(np.uint8)
        border = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
        cv2.drawContours(mask, border, -1, 255, cv2.FILLED)
    return cv2.imencode(".png", mask)[1].tobytes()


def write_table(file: TextIO, records: Iterable[Record]) -> None:
    writer = csv.writer(file)
    writer.writerow(("image", *CLASSES))
    seen = set()
    for image, *values in (record["isic"] for record in records if "isic" in record):
        if image in seen:
            raise TrtSkinError(
                f"{image} is among the inputs twice, and an ISIC submission takes it once: "
                "leave one out and run again with --overwrite"
            )
        seen.add(image)
        writer.writerow((image, *(f"{value:.8f}" for value in values)))
