"""From inputs to single images: videos, cameras and multi-frame DICOM files are opened here."""

import threading
from collections.abc import Iterator

from trt_skin.decode.read import dicom_frames_in
from trt_skin.errors import ImageError
from trt_skin.sources.camera import camera_stills
from trt_skin.sources.folders import Tally
from trt_skin.sources.inputs import Input, Still
from trt_skin.sources.video import video_stills


def stills_of(input: Input, tally: Tally, stop: threading.Event) -> Iterator[Still]:
    """What cannot be read comes as a still that holds an `ImageError`."""
    if input.kind == "image" or isinstance(input.content, ImageError):
        yield Still(input.content)
    elif input.kind == "dicom":
        yield from dicom_stills(input)
    elif input.kind == "video":
        yield from video_stills(input.content)
    else:
        yield from camera_stills(input, tally, stop)


def dicom_stills(input: Input) -> list[Still]:
    """Any other kind of file gives one still, which is the file."""
    try:
        content = input.load()
        frames = dicom_frames_in(content)
    except ImageError as error:
        return [Still(error)]
    # Inflated pixels would wait for their turn outside the memory budget.
    if frames is None or (len(frames) == 1 and frames[0].image.deflated):
        return [Still(content)]
    return [Still(frame, frame.number if len(frames) > 1 else None) for frame in frames]
