"""One HTML page for reviewing a run, which needs no other file."""

import base64
import heapq
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import quote

import cv2

from trt_skin.answers.columns import SOURCE, Columns
from trt_skin.answers.legend import DISCLAIMER, Legend
from trt_skin.backends.base import AnyFrame, on_host
from trt_skin.bundle import Bundle
from trt_skin.decode.picture import shrink
from trt_skin.masks.runs import Runs
from trt_skin.outputs.rows import csv_header, csv_line
from trt_skin.result import Result

# A browser holds the whole page, at about 5 kB an image.
MOST_SCORED = 10_000
MOST_UNSCORED = 1_000  # errors, and images with no lesion

_THUMBNAIL_SIZE = 176
_OUTLINE_GRID = 400  # an outline is traced on a square of this many cells, stretched to the image
_START, _COMMENT = b"\xff\xd8", b"\xff\xfe"  # JPEG's markers
_LONGEST_COMMENT = 65_533
_JPEG_HEAD = 1 << 18  # holds its metadata
_TURNED_BY_XMP = re.compile(rb""":Orientation\s*(=\s*["']|>)\s*[2-8]""")

Entry = tuple[Sequence[Any], bytes | None, str | None]  # a row, its thumbnail, its overlay's path


def thumbnail(frame: AnyFrame, result: Result, path: object = None) -> bytes:
    """A small JPEG in the image's proportions, made from the frame to spare a second decoding.

    Its comment holds the outline, and whether a browser can be given the file at `path` instead.
    """
    assert result.width and result.height
    scale = _THUMBNAIL_SIZE / max(result.width, result.height)
    size = [max(1, round(side * scale)) for side in (result.width, result.height)]
    pixels = cv2.cvtColor(shrink(on_host(frame), *size), cv2.COLOR_RGB2BGR)
    options = [cv2.IMWRITE_JPEG_QUALITY, 70, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
    jpeg = cv2.imencode(".jpg", pixels, options)[1].tobytes()
    comment = json.dumps([_svg_path(result), _browsers_agree(path)]).encode()
    return _START + _COMMENT + (len(comment) + 2).to_bytes(2) + comment + jpeg[len(_START) :]


def _svg_path(result: Result) -> str:
    if result.label is None or result.raw is None:
        return ""
    path = ""
    for border in Runs.from_logits(result.raw.mask_logits, _OUTLINE_GRID, _OUTLINE_GRID).outline():
        corners = cv2.approxPolyDP(border, 0.8, closed=True).ravel().tolist()
        ring = f"M{' '.join(map(str, corners))}Z"
        if len(path) + len(ring) < _LONGEST_COMMENT - 20:
            path += ring
    return path


def _browsers_agree(path: object) -> bool:
    """Whether every browser shows this file the same way up as the model saw it.

    They heed a JPEG's EXIF orientation, ignore XMP's, and differ over a PNG's.
    """
    if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            content = file.read(_JPEG_HEAD)
            if content.startswith(b"\x89PNG"):
                content += file.read()
                if b"eXIf" in content or b"Raw profile type" in content:
                    return False
    except OSError:
        return False
    return content.startswith((_START, b"\x89PNG")) and not _TURNED_BY_XMP.search(content)


def _unpack(jpeg: bytes) -> tuple[bytes, str | None, bool]:
    """The parts of a `thumbnail`. One from trt-skin 0.1.0 has its outline drawn in."""
    if not jpeg.startswith(_START + _COMMENT):
        return jpeg, None, False
    end = 4 + int.from_bytes(jpeg[4:6])
    outline, browsers_agree = json.loads(jpeg[6:end])
    return _START + jpeg[end:], outline, browsers_agree


def write_gallery(file: TextIO, bundle: Bundle, entries: Iterable[Entry], folder: Path) -> None:
    """`folder` is where the page will be, from where it finds the images and their overlays."""
    legend = Legend.of(bundle)
    columns = Columns(legend.classes)
    kept, totals = _most_suspicious(entries, columns)
    run = {
        "columns": columns.names,
        "header": csv_header(columns),
        "classes": [
            {"code": code, "name": name, "column": column}
            for code, name, column in zip(
                legend.classes, legend.full_names, columns.of_class, strict=True
            )
        ],
        "threshold": legend.threshold,
        "totals": totals,
        "grid": _OUTLINE_GRID,
        "disclaimer": DISCLAIMER,
    }
    page = files(__package__).joinpath("gallery.html").read_text(encoding="utf-8")
    before, after = page.split("{{results}}")
    file.write(f"{before}[{_as_data(run)}")
    for values, jpeg, overlay in kept:
        jpeg, outline, browsers_agree = _unpack(jpeg or b"")
        card = {
            "values": values[: len(columns.names)],
            "line": csv_line(values[: len(columns.names)]),
            "thumbnail": base64.b64encode(jpeg).decode(),
            "outline": outline,
            "original": _link(values[SOURCE], folder) if browsers_agree else None,
            "overlay": overlay and _link(folder / overlay, folder),
        }
        file.write(f",\n{_as_data(card)}")
    file.write(f"]{after}")


def _most_suspicious(
    entries: Iterable[Entry], columns: Columns
) -> tuple[list[Entry], dict[str, int]]:
    """The entries that fit on a page, in their order, and the counts of them all."""
    label, malignant, suspicious = map(
        columns.place.__getitem__, ("label", "malignant", "suspicious")
    )
    scored: list[tuple[float, int, Entry]] = []
    unscored: list[tuple[float, int, Entry]] = []
    totals = Counter(images=0, suspicious=0)
    for number, entry in enumerate(entries):
        values = entry[0]
        totals["images"] += 1
        totals["suspicious"] += bool(values[suspicious])
        heap, room = (unscored, MOST_UNSCORED) if values[label] is None else (scored, MOST_SCORED)
        push = heapq.heappush if len(heap) < room else heapq.heappushpop
        push(heap, (values[malignant] or 0.0, -number, entry))
    return [entry for *_, entry in sorted(scored + unscored, key=lambda kept: -kept[1])], totals


def _link(path: str | Path, folder: Path) -> str:
    try:
        relative = os.path.relpath(os.path.realpath(path), os.path.realpath(folder))
    except ValueError:  # on another of Windows's drives
        return Path(path).absolute().as_uri()
    return quote(os.fsencode(relative.replace(os.sep, "/")))


def _as_data(value: Any) -> str:
    """JSON in which no file name can end the script element."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
