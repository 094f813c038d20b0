"""The size and shape of a lesion, in the original image's proportions."""

import cmath
import math
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from trt_skin.decode.picture import Spacing
from trt_skin.masks.runs import Box, Runs

_TRACED_SIZE = 128  # the lesion's longer side, in the raster on which its border is traced
_FOLDED_SIZE = 64  # the side of the raster on which it is folded


class Measures(NamedTuple):
    """The box and the areas cover the whole mask. The shape is that of its largest region."""

    box_x: int
    box_y: int
    box_width: int
    box_height: int
    area: int  # in pixels
    area_fraction: float  # of the image
    diameter: float  # the longest distance between two points of the border, in pixels
    asymmetry: float  # 0 to 1: the share of the area that finds no match when folded
    border_irregularity: float  # perimeter² / (4π × area): 1 for a circle, more for all else
    regions: int
    area_mm2: float | None
    diameter_mm: float | None
    touches_edge: bool  # the image's edge cuts the mask, so its size is a lower bound


def measure(
    logits: NDArray[np.float32], runs: Runs, spacing: Spacing | None, pixel_aspect: float = 1.0
) -> Measures | None:
    """None for an empty mask. `runs` is the mask that `logits` gave."""
    if not len(runs.row):
        return None
    x, y, width, height = box = runs.box()
    area = int((runs.stop - runs.start).sum())

    # Shape is judged on the skin, where a pixel need not be square.
    across, down = spacing or (pixel_aspect, 1.0)
    cell = max(width * across, height * down) / _TRACED_SIZE
    step = (cell / across, cell / down)
    borders = _trace(logits, runs, box, step)
    border = max(borders, key=cv2.contourArea) if borders else np.zeros((1, 1, 2), np.int32)
    hull = cv2.convexHull(border).reshape(-1, 2)
    span = _span(hull)
    diameter = span * step[0] if across == down else _span(hull * step)
    outline = cv2.approxPolyDP(border, 1.0, closed=True)
    enclosed = cv2.contourArea(outline)
    irregularity = cv2.arcLength(outline, True) ** 2 / (4 * math.pi * enclosed) if enclosed else 1.0
    return Measures(
        x,
        y,
        width,
        height,
        area,
        round(area / (runs.width * runs.height), 5),
        round(diameter, 1),
        round(_asymmetry(border), 3),
        round(irregularity, 3),
        max(1, len(borders)),
        round(area * across * down, 3) if spacing else None,
        round(span * cell, 3) if spacing else None,
        touches_edge(box, runs.width, runs.height),
    )


def touches_edge(box: Box, width: int, height: int) -> bool:
    """Whether a mask's box reaches an edge of its image."""
    return box[0] == 0 or box[1] == 0 or box[0] + box[2] == width or box[1] + box[3] == height


def _trace(
    logits: NDArray[np.float32],
    runs: Runs,
    box: Box,
    step: tuple[float, float],
) -> list[NDArray[Any]]:
    """Each region's outer border, on a raster over `box` whose cells are `step` pixels in size."""
    x, y, width, height = box
    scale_x, scale_y = logits.shape[1] / runs.width, logits.shape[0] / runs.height
    to_logits = np.array(
        [
            [step[0] * scale_x, 0, (x + step[0] / 2) * scale_x - 0.5],
            [0, step[1] * scale_y, (y + step[1] / 2) * scale_y - 0.5],
        ]
    )
    size = (max(1, round(width / step[0])), max(1, round(height / step[1])))
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    raster = cv2.warpAffine(logits, to_logits, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    inside = (raster > 0).view(np.uint8)
    return list(cv2.findContours(inside, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0])


def _span(points: NDArray[Any]) -> float:
    """The largest distance between two of the points."""
    plane = points.astype(np.float32).view(np.complex64)
    return float(np.abs(plane - plane.T).max())


def _asymmetry(border: NDArray[Any]) -> float:
    """The mean over the two principal axes, through the centroid."""
    moments = cv2.moments(border)
    if not moments["m00"]:
        return 0.0
    centre = complex(moments["m10"], moments["m01"]) / moments["m00"]
    angle = math.atan2(2 * moments["mu11"], moments["mu20"] - moments["mu02"]) / 2
    points = border.astype(np.float64).view(np.complex128).ravel() - centre
    half = (_FOLDED_SIZE - 1) / 2
    points *= cmath.rect(16 * half / np.abs(points).max(), -angle)  # in 16ths of a cell
    points += complex(16 * half + 0.5, 16 * half + 0.5)
    raster = np.zeros((_FOLDED_SIZE, _FOLDED_SIZE), np.uint8)
    cv2.fillPoly(raster, [points.view(np.float64).reshape(-1, 2).astype(np.int32)], 1, shift=4)
    unmatched = sum(cv2.norm(raster, cv2.flip(raster, axis), cv2.NORM_L1) for axis in (0, 1))
    return unmatched / (4 * cv2.countNonZero(raster))
