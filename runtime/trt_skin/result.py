"""What the model says about one image."""

import base64
import html
import math
import os
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trt_skin.answers import drawing
from trt_skin.answers.columns import Columns, Row
from trt_skin.answers.legend import DISCLAIMER, Legend
from trt_skin.backends.base import Outputs
from trt_skin.bundle import Bundle
from trt_skin.decode import ImageSource, Picture, read_picture
from trt_skin.decode.picture import Pixels, Spacing, shrink
from trt_skin.errors import ImageError
from trt_skin.masks.measures import Measures, measure
from trt_skin.masks.runs import Runs
from trt_skin.sources.inputs import Input
from trt_skin.sources.kinds import kind_of_file
from trt_skin.sources.stills import stills_of

Status = Literal["ok", "no_lesion", "unfamiliar", "error"]

_NOTEBOOK_SIZE = 600  # the longer side of a result's picture there


@dataclass(slots=True, eq=False, repr=False)
class Result:
    """`no_lesion` has an empty mask and no scores. `error` has only its source and the cause."""

    source: str  # the path as found; for what is not a file, its type and place, as "<bytes 3>"
    frame: int | None = None  # counted from 0, in a video or a multi-frame DICOM file
    status: Status = "error"
    error: str | None = None
    width: int | None = None  # of the upright image
    height: int | None = None
    label: str | None = None
    probabilities: dict[str, float] = field(default_factory=dict)
    malignant: float | None = None  # the summed probability of the malignant classes
    suspicious: bool | None = None  # `malignant` is at or above the threshold; None without either
    familiarity: float | None = None
    features: NDArray[np.float32] | None = None
    spacing: Spacing | None = None
    pixel_aspect: float = 1.0  # a pixel's width over its height, where there is no `spacing`
    # The graph's outputs for this image alone, whatever the status made of them.
    raw: Outputs | None = None
    legend: Legend = field(default_factory=Legend)
    # For a still of a video or a camera: see `trt_skin.answers.steady`.
    scene: str | None = None
    steady_label: str | None = None
    steady_malignant: float | None = None
    steady_suspicious: bool | None = None
    _runs: Runs | None = field(default=None, init=False)
    _mask: NDArray[np.bool_] | None = field(default=None, init=False)
    _measures: Measures | None = field(default=None, init=False)

    def interpret(self, raw: Outputs, bundle: Bundle) -> None:
        """Fill in the answer from one row of the graph's outputs."""
        metadata = bundle.metadata
        if not self.legend.classes:
            self.legend = Legend.of(bundle)
        scores, familiarity = raw.probabilities.tolist(), float(raw.familiarity)
        share = np.count_nonzero(raw.mask_logits > 0) / raw.mask_logits.size
        found = share >= metadata.thresholds.lesion_area
        if not math.isfinite(raw.mask_logits.sum() + (sum(scores) + familiarity if found else 0)):
            self.error = "the model's output is not a number: try --precision fp32"
            return
        self.raw = raw
        if not found:
            self.status = "no_lesion"
            return
        self.status = "unfamiliar" if familiarity < metadata.thresholds.familiarity else "ok"
        weighted = self.legend.weighted(scores)
        self.label = metadata.classes[weighted.index(max(weighted))]
        self.probabilities = dict(zip(metadata.classes, scores, strict=True))
        if metadata.malignant:
            self.malignant = min(1.0, sum(self.probabilities[name] for name in metadata.malignant))
            if bundle.threshold is not None:
                self.suspicious = self.malignant >= bundle.threshold
        self.familiarity, self.features = familiarity, raw.features

    @property
    def runs(self) -> Runs | None:
        """The mask in its compact form."""
        if self._runs is None and self.raw is not None and self.width and self.height:
            if self.status == "no_lesion":
                self._runs = Runs.empty(self.width, self.height)
            else:
                self._runs = Runs.from_logits(self.raw.mask_logits, self.width, self.height)
        return self._runs

    @property
    def mask(self) -> NDArray[np.bool_] | None:
        """True on the lesion, [height, width]. Computed when first asked for."""
        if self._mask is None and (runs := self.runs):
            self._mask = runs.to_array()
        return self._mask

    @property
    def measures(self) -> Measures | None:
        if self._measures is None and self.raw is not None and (runs := self.runs):
            self._measures = measure(self.raw.mask_logits, runs, self.spacing, self.pixel_aspect)
        return self._measures

    @property
    def label_name(self) -> str | None:
        """The label as people call it, such as "Melanoma"."""
        return self.label and self.legend.names.get(self.label, self.label)

    @property
    def outline(self) -> list[NDArray[Any]] | None:
        """A polygon for each region and hole of the mask: its border pixels, as rows of x, y."""
        return None if self.runs is None else self.runs.outline()

    def to_dict(self) -> Row:
        """The row that `results.csv` would have. `mask` names a file there, and is None here."""
        columns = Columns(self.legend.classes)
        return columns.row(columns.values(self))

    def overlay(self, image: ImageSource | None = None, *, bgr: bool = False) -> Image.Image:
        """The upright image with the outline and the answer on it.

        A result keeps no pixels. So a file is read again, and any other `image` must be given.
        """
        return Image.fromarray(self.annotated(self._picture(image, bgr).pixels.copy()))

    def annotated(self, pixels: Pixels) -> Pixels:
        """Draw the outline and the answer on the image's own pixels, at whatever size."""
        self.outlined(pixels)
        drawing.draw_caption(pixels, self._caption())
        return pixels

    def outlined(self, pixels: Pixels) -> Pixels:
        """Draw the outline alone."""
        if self.label is not None and self.raw is not None and (runs := self.runs):
            height, width = pixels.shape[:2]
            if (width, height) != (runs.width, runs.height):
                runs = Runs.from_logits(self.raw.mask_logits, width, height)
            drawing.draw_outline(pixels, runs)
        return pixels

    def __repr__(self) -> str:
        parts = [self.error if self.error else self.status]
        if self.label is not None:
            parts.append(f"{self.label} {self.probabilities[self.label]:.3f}")
        if self.malignant is not None:
            parts.append(f"malignant {self.malignant:.3f}")
        if self.suspicious:
            parts.append("suspicious")
        return f"<Result {self._name()}: {', '.join(parts)}>"

    def _repr_html_(self) -> str:
        """How a notebook shows it. With no file to read again, the outline stands alone."""
        lines = [self._name(), self.error] if self.error else [self._name()]
        picture = ""
        if self.raw is not None:
            lines += [line.text for line in self._caption()]
            lines += [", ".join(f"{name} {p:.3f}" for name, p in self.probabilities.items())]
            jpeg = drawing.encode_jpeg(self.annotated(self._preview()), 85)
            data = base64.b64encode(jpeg).decode()
            picture = f'<img alt="The lesion\'s outline" src="data:image/jpeg;base64,{data}">'
        text = "<br>".join(html.escape(line) for line in lines if line)
        return f"<div>{picture}<p>{text}<br><small>{DISCLAIMER}</small></p></div>"

    def _name(self) -> str:
        return self.source if self.frame is None else f"{self.source} #{self.frame}"

    def _caption(self) -> list[drawing.Line]:
        cut = self.measures is not None and self.measures.touches_edge
        return drawing.caption(
            self.legend, self.status, self.label, self.malignant, self.suspicious, cut
        )

    def _preview(self) -> Pixels:
        assert self.width and self.height
        scale = _NOTEBOOK_SIZE / max(self.width, self.height)
        width, height = (max(1, round(side * scale)) for side in (self.width, self.height))
        with suppress(ImageError):
            return shrink(self._picture(None, False, _NOTEBOOK_SIZE).pixels, width, height)
        return np.full((height, width, 3), 110, np.uint8)

    def _picture(self, image: ImageSource | None, bgr: bool, longest: int | None = None) -> Picture:
        if self.raw is None:
            raise ImageError(f"{self.source} has no overlay, since {self.error}")
        content = self._content() if image is None else image
        picture = read_picture(content, bgr=bgr, longest=longest)
        if (picture.width, picture.height) != (self.width, self.height):
            raise ImageError(
                f"the image is {picture.width}×{picture.height} pixels, and the result is for "
                f"{self.width}×{self.height}: give overlay() the image that the model saw"
            )
        return picture

    def _content(self) -> Any:
        """The file, or this result's still of it."""
        if os.path.isfile(self.source):
            if self.frame is None:
                return self.source
            file = Input(self.source, self.source, kind_of_file(self.source) or "video")
            for still in stills_of(file, Counter(), threading.Event()):
                if still.frame == self.frame:
                    return still.load()
        raise ImageError(f"{self._name()} is no file to read again: give overlay() the image")
