"""Drawing an answer on a picture: the lesion's outline, and a caption in the corner."""

from typing import NamedTuple

import cv2
import simplejpeg

from trt_skin.answers.legend import Legend
from trt_skin.decode.picture import Pixels
from trt_skin.masks.runs import Runs

Colour = tuple[int, int, int]

LONGEST_JPEG = 65_500  # pixels on a side

_OUTLINE = (0, 255, 120)  # green, which skin never is
_WHITE, _AMBER, _RED = (255, 255, 255), (255, 200, 60), (255, 125, 115)
_SMALLEST_TEXT = 8  # pixels
_WEIGHT = 500  # thinner strokes lose their colour in a JPEG
_LEADING = 1.25  # from one line to the next, in text sizes


class Line(NamedTuple):
    text: str
    colour: Colour = _WHITE


def caption(
    legend: Legend,
    status: str,
    label: str | None,
    malignant: float | None,
    suspicious: bool | None,
    touches_edge: bool | None,
) -> list[Line]:
    """An answer in words, the reason to doubt it first."""
    if label is None:
        return [Line("No lesion found")]
    lines = []
    if status == "unfamiliar":
        lines.append(Line("Unfamiliar image: do not trust these scores", _AMBER))
    if verdict := legend.verdict(malignant, suspicious):
        lines.append(Line(verdict, _RED if suspicious else _WHITE))
    lines.append(Line(" ".join(legend.title(label).split())))
    if touches_edge:
        lines.append(Line("Touches the image's edge", _AMBER))
    return lines


def draw_outline(pixels: Pixels, runs: Runs) -> None:
    """`runs` is a mask of the picture's size."""
    thickness = max(2, max(runs.width, runs.height) // 300)  # JPEG and H.264 grey a thinner line
    # Each corner of a thick line is costly, and most are only the steps between pixels.
    borders = [cv2.approxPolyDP(border, 0.8, closed=True) for border in runs.outline()]
    cv2.polylines(pixels, borders, True, _OUTLINE, thickness, cv2.LINE_AA)


def draw_caption(pixels: Pixels, lines: list[Line], cover: tuple[int, int] = (0, 0)) -> None:
    """On a black ground, which is at least as high and wide as `cover`."""
    height, width = caption_shape(pixels, lines)
    pixels[: max(height, cover[0]), : max(width, cover[1])] = 0
    size, font = _text_size(pixels), cv2.FontFace("sans")
    for number, (text, colour) in enumerate(lines, 1):
        cv2.putText(
            pixels, text, (size // 3, round(number * size * _LEADING)), colour, font, size, _WEIGHT
        )


def caption_shape(pixels: Pixels, lines: list[Line]) -> tuple[int, int]:
    """The height and width that a caption takes on this picture."""
    size, font = _text_size(pixels), cv2.FontFace("sans")
    width = max(
        cv2.getTextSize((0, 0), line.text, (0, size), font, size, _WEIGHT)[2] for line in lines
    )
    return round((len(lines) * _LEADING + 0.5) * size), width + size


def encode_jpeg(pixels: Pixels, quality: int) -> bytes:
    return simplejpeg.encode_jpeg(pixels, quality, colorsubsampling="420", fastdct=True)


def _text_size(pixels: Pixels) -> int:
    height, width = pixels.shape[:2]
    return max(_SMALLEST_TEXT, min(height // 28, width // 26))
