"""What the model says about one image."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from trt_skin.backends.base import Outputs
from trt_skin.bundle import Bundle
from trt_skin.decode.picture import Spacing
from trt_skin.masks.measures import Measures, measure
from trt_skin.masks.runs import Runs

Status = Literal["ok", "no_lesion", "unfamiliar", "error"]


@dataclass(slots=True, eq=False)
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
    features: NDArray[np.float32] | None = field(default=None, repr=False)
    spacing: Spacing | None = None
    # The graph's outputs for this image alone, whatever the status made of them.
    raw: Outputs | None = field(default=None, repr=False)
    _runs: Runs | None = field(default=None, repr=False, init=False)
    _mask: NDArray[np.bool_] | None = field(default=None, repr=False, init=False)
    _measures: Measures | None = field(default=None, repr=False, init=False)

    def interpret(self, raw: Outputs, bundle: Bundle) -> None:
        """Fill in the answer from one row of the graph's outputs."""
        metadata = bundle.metadata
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
        weighted = [p * weight for p, weight in zip(scores, metadata.label_weights, strict=True)]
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
            self._measures = measure(self.raw.mask_logits, runs, self.spacing)
        return self._measures
