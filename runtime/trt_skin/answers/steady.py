"""A video's answer, steadied over time.

Noise flips a borderline lesion's label from still to still. So the probabilities are averaged for
as long as the scene lasts, and an answer is kept until the average is clearly against it.
"""

import base64
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from numpy.typing import NDArray

from trt_skin.answers.columns import DIGITS, FRAME, SOURCE, STATUS, Columns
from trt_skin.answers.legend import Legend
from trt_skin.backends.base import AnyFrame, on_host
from trt_skin.bundle import Bundle
from trt_skin.decode.picture import shrink

if TYPE_CHECKING:
    from trt_skin.result import Result

_MEMORY = 30  # stills; older ones fade from the average
_VIEW_SIZE = 8
# A scene goes on while either view is this near its average: the RMS, in 8-bit levels. The whole
# picture holds still when the outline wavers, and the lesion's view when the camera moves.
_SAME_SCENE = np.array([2.0, 6.0])

_Steady = tuple[str | None, float | None, bool | None]  # label, malignant, suspicious
_NO_ANSWER: _Steady = (None, None, None)


def scene_of(frame: AnyFrame, result: "Result") -> str | None:
    """Two tiny views, of the whole frame and of its lesion, in base64. None without a lesion."""
    if result.label is None or result.raw is None:
        return None
    pixels, inside = on_host(frame), (result.raw.mask_logits > 0).view(np.uint8)
    size, moments = len(pixels), cv2.moments(inside)
    lesion: NDArray[Any] = pixels
    if area := moments["m00"]:
        scale = size / len(inside)
        centre = [(moments[axis] / area + 0.5) * scale - 0.5 for axis in ("m10", "m01")]
        side = math.ceil(1.3 * scale * math.sqrt(area))
        lesion = cv2.getRectSubPix(pixels, (side, side), centre)
    views = [shrink(view, _VIEW_SIZE, _VIEW_SIZE) for view in (pixels, lesion)]
    return base64.b64encode(np.stack(views)).decode()


class _Scene:
    """The stills so far of one lesion."""

    def __init__(self, legend: Legend, views: NDArray[Any], label: str) -> None:
        self._legend, self._views = legend, views
        self._probabilities = np.zeros(len(legend.classes))
        self._count = 0
        self._label = legend.classes.index(label)
        self._mean_malignant = 0.0
        self._malignant: float | None = None
        self._suspicious: bool | None = None

    def shows(self, views: NDArray[Any]) -> bool:
        return bool((np.sqrt(np.square(views - self._views).mean(axis=1)) < _SAME_SCENE).any())

    def add(self, views: NDArray[Any], scores: Sequence[Any], suspicious: bool | None) -> _Steady:
        """`scores` are the still's probabilities and then its `malignant`."""
        *probabilities, malignant = scores
        self._count += 1
        share = 1 / min(self._count, _MEMORY)
        self._views += share * (views - self._views)
        self._probabilities += share * (probabilities - self._probabilities)
        self._mean_malignant += share * ((malignant or 0.0) - self._mean_malignant)
        if self._count == 1:
            self._malignant, self._suspicious = malignant, suspicious
        else:
            self._reconsider()
        return self._legend.classes[self._label], self._malignant, self._suspicious

    def _reconsider(self) -> None:
        clearly = math.exp(0.15 + 1 / math.sqrt(self._count))  # a short average is noisier
        weighted = self._legend.weighted(self._probabilities.tolist())
        if max(weighted) > clearly * weighted[self._label]:
            self._label = weighted.index(max(weighted))
        if self._malignant is None:
            return
        malignant, threshold = round(self._mean_malignant, DIGITS), self._legend.threshold
        if threshold is None:
            self._malignant = malignant
        # A lesion turns suspicious at once. Until it is clearly not, its score is held as well.
        elif not self._suspicious or not _odds(threshold) / clearly < _odds(malignant) < _odds(
            threshold
        ):
            self._malignant, self._suspicious = malignant, malignant >= threshold


def _odds(probability: float) -> float:
    return probability / max(1 - probability, 1e-9)


class Steadier:
    """Give it the stills of each video in order. It goes by their rows and scenes alone."""

    def __init__(self, bundle: Bundle) -> None:
        self._legend = Legend.of(bundle)
        self._columns = Columns(self._legend.classes)
        self._scene: _Scene | None = None
        self._last = ("", 0)

    def fill(self, values: Sequence[Any], scene: str | None) -> list[Any]:
        """The row with its steady columns. `scene` is what `scene_of` gave for that still."""
        place = self._columns.place
        first = place["steady_label"]
        scores = values[place["label"] + 1 : place["malignant"] + 1]
        self._move_to(values[SOURCE], values[FRAME], values[STATUS])
        steady = self._see(scene, values[place["label"]], scores, values[place["suspicious"]])
        return [*values[:first], *steady, *values[first + len(steady) :]]

    def apply(self, result: "Result") -> None:
        """Set the result's steady attributes, to what `fill` would give its row."""
        if result.frame is None:
            return
        scores = [*result.probabilities.values(), result.malignant]
        scores = [None if score is None else round(score, DIGITS) for score in scores]
        self._move_to(result.source, result.frame, result.status)
        steady = self._see(result.scene, result.label, scores, result.suspicious)
        result.steady_label, result.steady_malignant, result.steady_suspicious = steady

    def _move_to(self, source: str, frame: int | None, status: str) -> None:
        """A damaged still does not end a scene. A lost lesion does, and so does another video."""
        last_source, last_frame = self._last
        if status == "no_lesion" or source != last_source or (frame or 0) <= last_frame:
            self._scene = None
        self._last = source, frame or 0

    def _see(
        self, scene: str | None, label: str | None, scores: Sequence[Any], suspicious: bool | None
    ) -> _Steady:
        if scene is None or label is None:
            return _NO_ANSWER
        views = np.frombuffer(base64.b64decode(scene), np.uint8).reshape(2, -1).astype(float)
        if self._scene is None or not self._scene.shows(views):
            self._scene = _Scene(self._legend, views, label)
        return self._scene.add(views, scores, suspicious)
