"""The evaluation's HTML page: plots, tables and the worst cases."""

from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np
from matplotlib.axes import Axes
from sklearn.metrics import roc_curve

from trt_skin_training import pages
from trt_skin_training.data.frames import frame_of, read_mask
from trt_skin_training.data.samples import Sample
from trt_skin_training.evaluation.figures import confidence_bins
from trt_skin_training.evaluation.report import Scored
from trt_skin_training.evaluation.terminal import HEADLINE, sections

CASES, PICTURE = 10, 224


def page(report: dict[str, Any], samples: Sequence[Sample], scored: Scored) -> bytes:
    answers, ious, labels = scored.answers, scored.ious(), scored.labels()
    right = answers.probabilities[np.arange(len(samples)), answers.true_label]
    wrong = (answers.true_label >= 0) & (answers.label != answers.true_label)
    worst = {
        "The worst masks": [
            _case(samples[i], scored, f"IoU {ious[i]:.2f}")
            for i in np.argsort(ious)[:CASES]
            if np.isfinite(ious[i])
        ],
        "The worst labels": [
            _case(s, scored, f"{s.label} at {right[i]:.3f}, called {labels[i] or 'no lesion'}")
            for i in np.flatnonzero(wrong)[np.argsort(right[wrong])][:CASES]
            for s in [samples[i]]
        ],
    }
    return pages.render(
        "trt_skin_training.evaluation",
        "report.html",
        report=report,
        sections=sections(report["figures"]),
        headline=[name for name in HEADLINE if name in report["figures"]],
        plots=[pages.embed_plot(axes) for axes in _plots(scored)],
        worst=worst,
    )


def _plots(scored: Scored) -> Iterator[Axes]:
    if np.isfinite(ious := scored.ious()).any():
        axes = pages.new_plot("Overlap with the true mask", "IoU", "images", 3.8)
        axes.hist(ious[np.isfinite(ious)], bins=25, range=(0, 1))
        yield axes
    known = scored.answers[scored.answers.true_label >= 0]
    if len(present := np.unique(known.true_label)) < 2:
        return
    axes = pages.new_plot("Each class against the rest", "1 - specificity", "sensitivity", 3.8)
    for c in present:
        curve = roc_curve(known.true_label == c, known.probabilities[:, c])[:2]
        axes.plot(*curve, label=pages.plain(scored.model.bundle.metadata.classes[c]))
    axes.legend(frameon=False)
    yield axes
    confidence, right, bins = confidence_bins(known)
    bins = bins[:, bins.any(0)]
    axes = pages.new_plot("Calibration", "top probability", "share right", 3.8)
    axes.plot([0, 1], [0, 1], color="grey", linewidth=1)
    counts = bins.sum(0)
    axes.scatter(confidence @ bins / counts, right @ bins / counts, 8 + 200 * counts / counts.sum())
    yield axes


def _case(sample: Sample, scored: Scored, caption: str) -> dict[str, str]:
    picture = cv2.cvtColor(frame_of(sample, PICTURE).frame, cv2.COLOR_RGB2BGR)
    true = read_mask(sample.mask) if sample.mask else None
    found = scored.model.predict(sample.image).mask
    for mask, colour in ((true, (0, 220, 0)), (found, (255, 90, 0))):
        if mask is not None:
            small = cv2.resize(mask.astype(np.uint8), (PICTURE, PICTURE))
            outlines = cv2.findContours(small, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
            cv2.drawContours(picture, outlines, -1, colour, 1, cv2.LINE_AA)
    source = pages.data_uri(cv2.imencode(".jpg", picture)[1].tobytes(), "image/jpeg")
    return {"source": source, "name": sample.image.name, "caption": caption}
