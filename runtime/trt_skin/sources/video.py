"""Every frame of a video file, upright."""

import os
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import cv2

from trt_skin.decode import Picture
from trt_skin.decode.read import unreadable
from trt_skin.errors import ImageError
from trt_skin.sources.item import Item

_RETRIES = 30  # reads that fail in a row before the video is taken to have ended


def open_capture(address: str, *settings: int) -> cv2.VideoCapture:
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # its messages can quote a password
    capture = cv2.VideoCapture(address, cv2.CAP_FFMPEG, list(settings))
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    return capture


def as_picture(bgr: Any) -> Picture:
    return Picture(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), bgr.shape[1], bgr.shape[0])


def video_frames(video: Item) -> Iterator[Item]:
    try:
        with open(video.content, "rb") as file:
            truncated = _is_truncated(file)
    except OSError as error:
        yield replace(video, content=unreadable(error))
        return
    # An absolute path, since FFmpeg takes "12:30.mp4" for a protocol and an address.
    capture = open_capture(os.path.abspath(video.content))
    video = replace(video, fps=capture.get(cv2.CAP_PROP_FPS))
    count = 0
    try:
        for count, content in enumerate(_read_all(capture), 1):
            yield replace(video, content=content, frame=count - 1)
    finally:
        capture.release()
    if not count:
        cause = "the video is truncated, damaged or in an unknown format: export it again as MP4"
        yield replace(video, content=ImageError(cause))
    elif truncated:
        cause = f"the video is truncated after {count} frames: copy it again"
        yield replace(video, content=ImageError(cause), frame=count)


def _read_all(capture: cv2.VideoCapture) -> Iterator[Picture | ImageError]:
    """OpenCV reports a damaged frame as it does the end, so only reading on tells them apart."""
    failures = 0
    while failures < _RETRIES:
        found, pixels = capture.read()
        if not found:
            failures += 1
            continue
        for _ in range(failures):
            yield ImageError("the video's frame is damaged: copy or export the video again")
        failures = 0
        yield as_picture(pixels)


def _is_truncated(file: IO[bytes]) -> bool:
    """Whether the container declares more bytes than there are. Frame counts are only estimates."""
    size = os.fstat(file.fileno()).st_size
    head = file.read(256)
    if head.startswith(b"RIFF"):  # AVI
        return int.from_bytes(head[4:8], "little") + 8 > size
    if head.startswith(b"\x1a\x45\xdf\xa3"):  # Matroska and WebM; all ones is an unknown length
        _, _, segment = head.partition(b"\x18\x53\x80\x67\x01")
        return segment[:7] != b"\xff" * 7 and int.from_bytes(segment[:7]) > size
    offset = 0
    while head[4:8] == b"ftyp" and offset + 16 <= size:  # MP4 and QuickTime: a chain of boxes
        file.seek(offset)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16))
        length = long_length if length == 1 else length
        if length < 8 or not kind.isalpha():
            break
        offset += length
    return offset > size
