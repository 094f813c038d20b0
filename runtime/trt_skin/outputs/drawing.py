"""Pictures with the lesion's outline on them."""

from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from trt_skin.backends.base import AnyFrame, on_host
from trt_skin.decode import read_picture
from trt_skin.decode.picture import Pixels, shrink
from trt_skin.errors import ImageError
from trt_skin.masks.runs import Runs
from trt_skin.result import Result

_OUTLINE = (0, 255, 120)  # green, which skin never is
_THUMBNAIL_SIZE = 176
_LARGEST_JPEG = 65_500


def overlay(content: Any, result: Result) -> bytes:
    """A JPEG of the upright image at full size, with the answer in a corner."""
    pixels = np.array(read_picture(content).pixels)
    if max(pixels.shape) > _LARGEST_JPEG:
        raise ImageError("no overlay, since the image is too long for JPEG: crop it")
    _draw_outline(pixels, result)
    _draw_caption(pixels, _caption(result))
    return _jpeg(pixels, 90)


def thumbnail(frame: AnyFrame, result: Result) -> bytes:
    """A small JPEG in the image's proportions, made from the frame to spare a second decoding."""
    assert result.width and result.height
    scale = _THUMBNAIL_SIZE / max(result.width, result.height)
    size = [max(1, round(side * scale)) for side in (result.width, result.height)]
    pixels = shrink(on_host(frame), *size)
    _draw_outline(pixels, result)
    return _jpeg(pixels, 70, cv2.IMWRITE_JPEG_OPTIMIZE, 1)


def outline(runs: Runs) -> list[Any]:
    """The border pixels of every region and hole, as polygons of (x, y)."""
    if not len(runs.row):
        return []
    x, y = int(runs.start.min()), int(runs.row[0])
    size = int(runs.stop.max()) - x, int(runs.row[-1]) + 1 - y
    box = Runs(runs.row - y, runs.start - x, runs.stop - x, *size).to_array().view(np.uint8)
    borders = cv2.findContours(box, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(x, y))[0]
    return [border.reshape(-1, 2) for border in borders]


def _caption(result: Result) -> str:
    if result.label is None:
        return "no lesion"
    parts = [f"{result.label} {result.probabilities[result.label]:.2f}"]
    if result.malignant is not None:
        parts.append(f"malignant {result.malignant:.2f}")
    if result.status == "unfamiliar":
        parts.append("unfamiliar")
    return " | ".join(parts).replace("\n", " ")


def _draw_outline(pixels: Pixels, result: Result) -> None:
    if result.raw is None or result.status == "no_lesion":
        return
    height, width = pixels.shape[:2]
    borders = outline(Runs.from_logits(result.raw.mask_logits, width, height))
    cv2.drawContours(pixels, borders, -1, _OUTLINE, max(1, max(width, height) // 300), cv2.LINE_AA)


def _draw_caption(pixels: Pixels, text: str) -> None:
    font = ImageFont.load_default(max(10, min(pixels.shape[:2]) // 26))
    *_, right, bottom = font.getbbox(text)
    margin = int(bottom) // 4
    banner = Image.new("RGB", (int(right) + 2 * margin, int(bottom) + 2 * margin))
    ImageDraw.Draw(banner).text((margin, margin), text, "white", font)
    corner = pixels[: banner.height, : banner.width]
    corner[:] = np.asarray(banner)[: corner.shape[0], : corner.shape[1]]


def _jpeg(pixels: Pixels, quality: int, *options: int) -> bytes:
    bgr = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality, *options])[1].tobytes()
