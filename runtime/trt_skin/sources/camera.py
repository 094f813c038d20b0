"""Cameras and RTSP streams, which do not wait: the newest frame wins."""

import re
import threading
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import cv2

from trt_skin.decode import Picture
from trt_skin.errors import ImageError, TrtSkinError
from trt_skin.sources.folders import Tally
from trt_skin.sources.inputs import Input, Still
from trt_skin.sources.video import DAMAGED, open_video

_DEVICE = re.compile(r"(?:camera:|/dev/video)(\d+)")


def is_camera(source: str) -> bool:
    return bool(_DEVICE.fullmatch(source)) or source.lower().startswith(("rtsp://", "rtsps://"))


def camera_stills(camera: Input, tally: Tally, stop: threading.Event) -> Iterator[Still]:
    """Frames keep the numbers that they arrived under, so each gap is a dropped frame."""
    receiver = _Receiver(camera.content)
    receiver.start()
    expected = 0
    try:
        while not stop.is_set():
            ended = not receiver.is_alive()
            if newest := receiver.take():
                number, content = newest
                tally["frames dropped to keep up"] += number - expected
                expected = number + 1
                yield Still(content, number, receiver.fps)
            elif ended and not expected:
                raise receiver.error or TrtSkinError(
                    f"{camera.source} gives no picture: check the address, the user name and "
                    "password, and that no other program holds the camera"
                )
            elif ended:
                cause = "the stream has ended or was lost: reconnect the camera and use --resume"
                yield Still(ImageError(cause), expected)
                return
    finally:
        receiver.stopping.set()
        receiver.join(0.3)


class _Receiver(threading.Thread):
    """Reads as fast as the camera sends, and holds one frame."""

    def __init__(self, address: str) -> None:
        super().__init__(name="trt-skin camera", daemon=True)
        self.stopping = threading.Event()
        self.fps = 0.0
        self.error: TrtSkinError | None = None
        self._address = address
        self._arrived = threading.Condition()
        self._newest: tuple[int, Any] | None = None

    def take(self) -> tuple[int, Any] | None:
        with self._arrived:
            self._arrived.wait_for(lambda: self._newest, timeout=0.1)
            newest, self._newest = self._newest, None
        return newest

    def run(self) -> None:
        device = _DEVICE.fullmatch(self._address)
        with closing(self._from_device(int(device[1])) if device else self._from_rtsp()) as stills:
            for newest in enumerate(stills):
                with self._arrived:
                    self._newest = newest
                    self._arrived.notify()
                if self.stopping.is_set():
                    return

    def _from_device(self, number: int) -> Generator[Picture, None, None]:
        capture = cv2.VideoCapture(number)
        self.fps = capture.get(cv2.CAP_PROP_FPS)
        try:
            while (read := capture.read())[0]:
                pixels = cv2.cvtColor(read[1], cv2.COLOR_BGR2RGB)
                yield Picture(pixels, pixels.shape[1], pixels.shape[0])
        finally:
            capture.release()

    def _from_rtsp(self) -> Generator[Any, None, None]:
        scheme, _, rest = self._address.partition(":")
        try:
            with closing(open_video(f"{scheme.lower()}:{rest}", live=True)) as video:
                self.fps = video.fps
                for still in video.stills():
                    yield still or ImageError(DAMAGED)
        except TrtSkinError as error:
            self.error = TrtSkinError(str(error))
        except Exception:  # FFmpeg's errors quote the address, with its password
            return
