"""The evaluation's HTML page: plots, tables and the worst cases."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any

import cv2
import numpy as np

from trt_skin_training import pages
from trt_skin_training.data.frames import frame_of, read_mask
from trt_skin_training.data.samples import Sample
from trt_skin_training.evaluation import terminal
from trt_skin_training.evaluation.figures import Flags, Values, confidence_bins
from trt_skin_training.evaluation.report import Evaluation, Scored
from trt_skin_training.evaluation.terminal import Report

CASES, PICTURE = 10, 224
_TICKS = [0, 20, 40, 60, 80, 100]
_FALSE_ALARMS = "100 − specificity (%)"  # noqa: RUF001

type Captioned = tuple[pages.Plot, str]


def page(evaluations: Sequence[Evaluation], reports: Sequence[Report]) -> bytes:
    sets = [
        {
            "report": report,
            "plots": [
                pages.embed_plot(chart, 390, 390) | {"caption": caption, "legend": chart.legend}
                for chart, caption in _plots(evaluation, report)
            ],
            "worst": _worst(evaluation.samples, evaluation.scored),
            "full_name": evaluation.scored.metadata.full_name,
        }
        for evaluation, report in zip(evaluations, reports, strict=True)
    ]
    return pages.render(__package__, "report.html", sets=sets, words=terminal, plots=[])


def _plots(evaluation: Evaluation, report: Report) -> Iterator[Captioned]:
    scored, figures = evaluation.scored, report["figures"]
    if "malignant.auc" in figures:
        yield _malignancy_plot(evaluation, report)
        yield _threshold_plot(scored)
    if "label.mean_auc" in figures:
        yield _classes_plot(scored, figures)
    if "label.calibration_error" in figures:
        yield _calibration_plot(scored)
    if "mask.iou" in figures:
        yield _overlap_plot(scored)


def _malignancy_plot(evaluation: Evaluation, report: Report) -> Captioned:
    chart = _square("Malignant or benign", _FALSE_ALARMS, "Sensitivity (%)")
    models = [("This bundle", evaluation.scored, report)]
    if evaluation.rival and "malignant.auc" in report["against"]["figures"]:
        models.append(("The other", evaluation.rival, report["against"]))
    for (name, scored, findings), colour in zip(models, pages.COLOURS, strict=False):
        name = f"{name}, AUC {findings['figures']['malignant.auc']['value']:.3f}"
        chart.curve(_roc(*_malignancy(scored)), colour, name)
    if threshold := report["malignant_threshold"]:
        found, passed = (
            report["figures"][f"malignant.{name}"]["value"]
            for name in ("sensitivity", "specificity")
        )
        dot, name = _per_cent([1 - passed], [found]), f"Threshold {threshold:.3g}"
        chart.dots(dot, "#1c2330", name)
    return chart, "Each point of the curve is a threshold. The upper left corner is perfect."


def _threshold_plot(scored: Scored) -> Captioned:
    chart = pages.Plot("Choosing a threshold")
    chart.add_x_axis(name="Threshold (malignant probability)", ticks=[t / 100 for t in _TICKS])
    chart.add_y_axis(name="Images judged rightly (%)", ticks=_TICKS)
    chart.add_x_scale(0, 1)
    chart.add_y_scale(0, 100)
    (scores, true), cuts = _malignancy(scored), np.linspace(0, 1, 201)
    curves = {
        "Sensitivity": _reaching(scores[true], cuts),
        "Specificity": 1 - _reaching(scores[~true], cuts),
    }
    for (name, shares), colour in zip(curves.items(), pages.COLOURS[2:], strict=False):
        chart.curve(_per_cent(cuts / 100, shares), colour, name)
    return chart, "A lower threshold finds more malignant lesions, and flags more benign ones."


def _classes_plot(scored: Scored, figures: dict[str, Any]) -> Captioned:
    chart = _square("Each class against the rest", _FALSE_ALARMS, "Sensitivity (%)")
    known, metadata = scored.answers[scored.answers.true_label >= 0], scored.metadata
    commonest = np.argsort(-np.bincount(known.true_label), stable=True)[: len(pages.COLOURS)]
    drawn = [c for c in sorted(commonest) if f"auc.{metadata.classes[c]}" in figures]
    for c, colour in zip(drawn, cycle(pages.COLOURS)):
        curve = _roc(known.probabilities[:, c], known.true_label == c)
        chart.curve(curve, colour, metadata.full_name(metadata.classes[c]))
    return chart, "By each class's own probability."


def _calibration_plot(scored: Scored) -> Captioned:
    chart = _square("Calibration", "Probability of the top class (%)", "That class is right (%)")
    confidence, right, bins = confidence_bins(scored.answers[scored.answers.true_label >= 0])
    sizes = bins.sum(0)[bins.any(0)]
    shares = bins[:, bins.any(0)] / sizes
    chart.curve([[0, 0], [100, 100]], "#aab1bb", "Ideal")
    dots = _per_cent(confidence @ shares, right @ shares)
    chart.dots(dots, pages.COLOURS[0], "Measured")
    caption = f"Each dot is {sizes.min():,} to {sizes.max():,} images of like probability."
    return chart, f"{caption} Below the line, the model is too sure."


def _overlap_plot(scored: Scored) -> Captioned:
    chart = _square("Overlap with the true mask", "IoU (%)", "Images at or above that IoU (%)")
    ious, steps = scored.ious(), np.linspace(0, 1, 101)
    curve = _per_cent(steps, _reaching(ious[np.isfinite(ious)], steps))
    chart.curve(curve, pages.COLOURS[0])
    return chart, "IoU is the area in both masks, over the area in either."


def _square(title: str, x: str, y: str) -> pages.Plot:
    chart = pages.Plot(title)
    chart.add_x_axis(name=x, ticks=_TICKS)
    chart.add_y_axis(name=y, ticks=_TICKS)
    chart.add_x_scale(0, 100)
    chart.add_y_scale(0, 100)
    return chart


def _malignancy(scored: Scored) -> tuple[Values, Flags]:
    truth = scored.answers.true_malignant
    return np.nan_to_num(scored.malignant())[truth >= 0], truth[truth >= 0] == 1


def _roc(scores: Values, true: Flags) -> list[list[float]]:
    cuts = np.append(np.inf, np.quantile(scores, np.linspace(1, 0, 400)))
    return _per_cent(_reaching(scores[~true], cuts), _reaching(scores[true], cuts))


def _reaching(values: Values, cuts: Values) -> Values:
    return 1 - np.searchsorted(np.sort(values), cuts) / len(values)


def _per_cent(x: Any, y: Any) -> list[list[float]]:
    return (100 * np.column_stack([x, y])).round(3).tolist()


def _worst(samples: Sequence[Sample], scored: Scored) -> dict[str, list[dict[str, str]]]:
    answers, ious, labels = scored.answers, scored.ious(), scored.labels()
    right = answers.probabilities[np.arange(len(samples)), answers.true_label]
    wrong = (answers.true_label >= 0) & (answers.label != answers.true_label)
    malignant = np.nan_to_num(scored.malignant())
    missed = (answers.true_malignant == 1) & (
        malignant < (scored.metadata.thresholds.malignant or 0)
    )

    def lowest(values: Values, among: Flags) -> list[int]:
        return np.flatnonzero(among)[np.argsort(values[among])][:CASES].tolist()

    captions = {
        "Malignant, but not suspicious": {
            i: f"{samples[i].label or 'Malignant'}, malignant probability {malignant[i]:.3f}"
            for i in lowest(malignant, missed)
        },
        "The worst labels": {
            i: f"{samples[i].label} (probability {right[i]:.3f}), called {labels[i] or 'no lesion'}"
            for i in lowest(right, wrong)
        },
        "The worst masks": {i: f"IoU {ious[i]:.2f}" for i in lowest(ious, np.isfinite(ious))},
    }
    return {
        title: [_case(samples[i], scored, caption) for i, caption in cases.items()]
        for title, cases in captions.items()
    }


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
