"""Annotated videos, put together from their frames' overlays so that a run can resume."""

from collections.abc import Iterable
from itertools import chain, groupby
from pathlib import Path

import cv2
import numpy as np

from trt_skin.errors import TrtSkinError
from trt_skin.outputs import layout
from trt_skin.outputs.journal import Record
from trt_skin.outputs.rows import FRAME
from trt_skin.sources.video import open_capture

_USUAL_FPS = 25.0  # for a camera that states none


def film_path(name: str) -> str:
    return f"{layout.VIDEOS}/{name}_annotated.mp4"


def write_films(folder: Path, records: Iterable[Record]) -> None:
    filmed = (record for record in records if "film" in record)
    for name, frames in groupby(filmed, key=lambda record: record["name"]):
        path = folder / film_path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f".{path.name}")  # the ending chooses the container
        try:
            count = _encode(temporary, folder, frames)
            # OpenCV's writer reports no failure, not even a full disk.
            if open_capture(str(temporary.absolute())).get(cv2.CAP_PROP_FRAME_COUNT) != count:
                raise TrtSkinError(f"{path} cannot be written: free some space and use --resume")
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def _encode(path: Path, folder: Path, frames: Iterable[Record]) -> int:
    """A frame fills the gap before it, so a video with dropped frames keeps its pace."""
    stills = (
        (record, cv2.imdecode(np.fromfile(folder / record["film"]["still"], np.uint8), 1))
        for record in frames
    )
    first, pixels = next(stills)
    assert pixels is not None
    size, fps = pixels.shape[1::-1], first["film"]["fps"]
    codec = cv2.VideoWriter.fourcc(*"mp4v")
    writer = cv2.VideoWriter(
        str(path.absolute()), codec, round(fps, 2) if 0 < fps <= 1000 else _USUAL_FPS, size
    )
    count = 0
    try:
        for record, still in chain([(first, pixels)], stills):
            assert still is not None
            still = cv2.resize(still, size)  # a stream may change its size on the way
            for _ in range(count, end := record["row"][FRAME] - first["row"][FRAME] + 1):
                writer.write(still)
            count = end
    finally:
        writer.release()
    return count
