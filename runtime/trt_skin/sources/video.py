"""Every still of a video file."""

import os
import struct
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import IO, Any

from trt_skin.decode.failures import decoding
from trt_skin.decode.formats import HEAD_SIZE, format_of
from trt_skin.decode.read import open_file
from trt_skin.errors import ImageError, TrtSkinError
from trt_skin.sources.inputs import Still
from trt_skin.system import core_count

DAMAGED = "the video's frame is damaged, or predicted from a damaged one: copy or export it again"
_MOST_THREADS = 8


def video_stills(path: str) -> Iterator[Still]:
    count, fps = 0, None
    try:
        with open_file(path, lazily=True) as file:
            if format_of(file.read(HEAD_SIZE)):  # an image under a video's name
                yield Still(path)
                return
            truncated = _is_truncated(file)
        with decoding("video"):
            for content, fps in _contents(path):
                yield Still(content, count, fps)
                count += 1
        if truncated:
            raise ImageError(f"the video is truncated after {count} frames: copy it again")
        if not count:
            raise ImageError("the video has no frame that can be decoded: export it again as MP4")
    except ImageError as error:
        yield Still(error, count or None, fps)


def open_video(address: str, **options: Any) -> Any:
    try:
        from trt_skin.decode.video import Video
    except ModuleNotFoundError as error:
        raise TrtSkinError("PyAV is not installed: pip install av") from error
    return Video(address, **options)


def _contents(path: str) -> Iterator[tuple[Any, float]]:
    """A decoder's threads report damage some packets late. At the first, one thread takes over."""
    address, given = os.path.abspath(path), 0
    for threads in (min(_MOST_THREADS, core_count()), 1):
        with closing(open_video(address, threads=threads)) as video:
            for still in islice(video.stills(), given, None):
                if video.threads > 1 and (still is None or not video.flawless):
                    break
                yield still or ImageError(DAMAGED), video.fps
                given += 1
            else:
                if video.threads == 1 or video.flawless:
                    return


def _is_truncated(file: IO[bytes]) -> bool:
    """Whether the container declares more bytes than there are. Frame counts are only estimates."""
    size = os.fstat(file.fileno()).st_size
    file.seek(0)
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
