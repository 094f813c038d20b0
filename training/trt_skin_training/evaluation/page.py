"""The evaluation's HTML page: plots, tables and the worst cases."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any

import cv2
import numpy as np
from leather import Chart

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
        plots=[pages.embed_plot(chart, 350) for chart in _plots(scored)],
        worst=worst,
    )


def _plots(scored: Scored) -> Iterator[Chart]:
    if np.isfinite(ious := scored.ious()).any():
        chart = pages.new_plot("Overlap with the true mask", "IoU", "share of images above it")
        steps = np.linspace(0, 1, 101)
        above = (ious[np.isfinite(ious)] >= steps[:, None]).mean(1)
        chart.add_line(_points(steps, above), stroke_color=pages.COLOURS[0])
        yield _unit_square(chart)
    known = scored.answers[(scored.answers.true_label >= 0) & (scored.answers.label >= 0)]
    if len(present := np.unique(known.true_label)) < 2:
        return
    chart = pages.new_plot("Each class against the rest", "1 - specificity", "sensitivity")
    for c, colour in zip(present, cycle(pages.COLOURS)):
        scores, true = known.probabilities[:, c], known.true_label == c
        cuts = np.append(np.inf, np.quantile(scores, np.linspace(1, 0, 400)))[:, None]
        curve = _points((scores[~true] >= cuts).mean(1), (scores[true] >= cuts).mean(1))
        chart.add_line(curve, name=scored.model.bundle.metadata.classes[c], stroke_color=colour)
    yield _unit_square(chart)
    confidence, right, bins = confidence_bins(known)
    shares = bins[:, bins.any(0)] / bins.sum(0)[bins.any(0)]
    chart = pages.new_plot("Calibration", "top probability", "share right")
    chart.add_line([(0, 0), (1, 1)], name="ideal", stroke_color="#aaaaaa", width=1)
    dots = _points(confidence @ shares, right @ shares)
    chart.add_dots(dots, name="measured", fill_color=pages.COLOURS[0])
    yield _unit_square(chart)


def _points(x: np.ndarray, y: np.ndarray) -> list[list[float]]:
    return np.column_stack([x, y]).round(4).tolist()


def _unit_square(chart: Chart) -> Chart:
    chart.add_x_scale(0, 1)
    chart.add_y_scale(0, 1)
    return chart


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
