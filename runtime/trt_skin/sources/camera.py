"""Cameras and RTSP streams, which do not wait: the newest frame wins."""

import re
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import cv2

from trt_skin.errors import ImageError, TrtSkinError
from trt_skin.sources.folders import Tally
from trt_skin.sources.item import Item
from trt_skin.sources.video import as_picture, open_capture

_TIMEOUT_MS = 10_000
_DEVICE = re.compile(r"(?:camera:|/dev/video)(\d+)")


def is_camera(source: str) -> bool:
    return bool(_DEVICE.fullmatch(source)) or source.lower().startswith(("rtsp://", "rtsps://"))


def camera_frames(camera: Item, tally: Tally, stop: threading.Event) -> Iterator[Item]:
    """Frames keep the numbers that they arrived under, so each gap is a dropped frame."""
    receiver = _Receiver(camera.content)
    receiver.start()
    expected = 0
    try:
        while not stop.is_set():
            ended = not receiver.is_alive()
            if newest := receiver.take():
                number, pixels = newest
                tally["frames dropped to keep up"] += number - expected
                expected = number + 1
                yield replace(camera, content=as_picture(pixels), frame=number, fps=receiver.fps)
            elif ended and not expected:
                raise TrtSkinError(
                    f"{camera.source} gives no picture: check the address, the user name and "
                    "password, and that no other program holds the camera"
                )
            elif ended:
                cause = "the stream has ended or was lost: reconnect the camera and use --resume"
                yield replace(camera, content=ImageError(cause), frame=expected)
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
        self._address = address
        self._arrived = threading.Condition()
        self._newest: tuple[int, Any] | None = None

    def take(self) -> tuple[int, Any] | None:
        with self._arrived:
            self._arrived.wait_for(lambda: self._newest, timeout=0.1)
            newest, self._newest = self._newest, None
        return newest

    def run(self) -> None:
        capture = _connect(self._address)
        self.fps = capture.get(cv2.CAP_PROP_FPS)
        number = 0
        try:
            while not self.stopping.is_set() and (frame := capture.read())[0]:
                with self._arrived:
                    self._newest = (number, frame[1])
                    self._arrived.notify()
                number += 1
        finally:
            capture.release()


def _connect(address: str) -> cv2.VideoCapture:
    if device := _DEVICE.fullmatch(address):
        return cv2.VideoCapture(int(device[1]))
    return open_capture(
        address,
        *(cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, _TIMEOUT_MS),
        *(cv2.CAP_PROP_READ_TIMEOUT_MSEC, _TIMEOUT_MS),
    )
