"""The evaluation as text."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from trt_skin_training.evaluation.bootstrap import Estimate

HEADLINE = ("mask.iou", "label.accuracy", "label.balanced_accuracy", "malignant.auc")
_TITLES = {
    "mask": "Masks, mean over images",
    "pooled": "Masks, pixels pooled",
    "label": "Labels",
    "recall": "Recall",
    "auc": "AUC",
    "malignant": "Malignant, at the bundle's threshold",
    "status": "Share with the status",
}


def sections(names: Iterable[str]) -> dict[str, list[str]]:
    grouped = defaultdict(list)
    for name in names:
        grouped[name.partition(".")[0]].append(name)
    return {title: grouped[key] for key, title in _TITLES.items() if key in grouped}


def lines(report: dict[str, Any]) -> Iterator[str]:
    yield (
        f"{report['data']}, --split {report['split']}: {report['images']} of {report['listed']} "
        f"images, of {report['groups']} lesions, with 95% intervals"
    )
    if report["learnt_from"]:
        yield f"Left out, as the model learnt from their lesions: {report['learnt_from']} images"
    if report["learnt_from_but_scored"]:
        yield f"The model was trained or tuned on {report['learnt_from_but_scored']} of them"
    if not report.get("against", {}).get("same_malignant_classes", True):
        yield "The two bundles count other classes as malignant, so those figures are not compared"
    differences = report.get("against", {}).get("difference", {})
    for title, names in sections(report["figures"]).items():
        yield f"\n{title}"
        for name in names:
            line = f"  {name.partition('.')[2]:<20} {_show(report['figures'][name])}"
            if name in differences:
                line += f"   minus the other: {_show(differences[name], '+')}"
            yield line
    for column, parts in report["by"].items():
        yield f"\nBy {column}"
        for value, part in parts.items():
            shown = [
                f"{n} {part['figures'][n]['value']:.3f}" for n in HEADLINE if n in part["figures"]
            ]
            yield f"  {value or '(blank)':<20} {part['images']:>5} images  {'  '.join(shown)}"


def _show(e: Estimate, sign: str = "") -> str:
    span = (
        "too few lesions" if e["low"] is None else f"{e['low']:{sign}.3f} to {e['high']:{sign}.3f}"
    )
    return f"{e['value']:{sign}.4f}  ({span})"
