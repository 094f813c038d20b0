"""From inputs to single images: videos, cameras and multi-frame DICOM files are opened here."""

import io
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from trt_skin.decode import Picture
from trt_skin.decode.formats import HEAD_SIZE, format_of
from trt_skin.decode.read import decoding, open_file
from trt_skin.errors import ImageError
from trt_skin.sources.camera import camera_frames
from trt_skin.sources.folders import Tally
from trt_skin.sources.item import Item, LazyContent
from trt_skin.sources.video import video_frames


def frames_of(inputs: Iterable[Item], tally: Tally, stop: threading.Event) -> Iterator[Item]:
    for item in inputs:
        if item.kind == "image":
            yield item
        elif item.kind == "dicom":
            yield from dicom_frames(item)
        elif item.kind == "video":
            yield from video_frames(item)
        else:
            yield from camera_frames(item, tally, stop)


def dicom_frames(item: Item) -> list[Item]:
    """Any other kind of file comes back as it is."""
    try:
        content = item.load()
        with io.BytesIO(content) if isinstance(content, bytes) else open_file(content) as file:
            if format_of(file.read(HEAD_SIZE)) != "DICOM":
                return [item]
            file.seek(0)
            with decoding("DICOM"):
                from trt_skin.decode.dicom import DicomImage

                image = DicomImage(file)
    except ImageError as error:
        return [replace(item, content=error)]
    return [
        replace(
            item,
            content=LazyContent(partial(_decode, image, frame), owner=image),
            frame=frame if image.frames > 1 else None,
        )
        for frame in range(image.frames)
    ]


def _decode(image: Any, frame: int) -> Picture:
    with decoding("DICOM"):
        return image.picture(frame)
