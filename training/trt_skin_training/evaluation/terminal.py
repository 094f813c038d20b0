"""The evaluation in words: its sentences and its figures' names, and its text for a terminal."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from trt_skin.sources.tables import some
from trt_skin_training.evaluation.bootstrap import Estimate

Report = dict[str, Any]

HEADLINE = {
    "malignant.auc": "Malignant AUC",
    "malignant.sensitivity": "Sensitivity",
    "malignant.specificity": "Specificity",
    "label.balanced_accuracy": "Balanced accuracy",
    "mask.iou": "Mask IoU",
}
DECISIONS = {"sensitivity": "Sensitivity", "specificity": "Specificity", "ppv": "PPV", "npv": "NPV"}
_TITLES = {
    "malignant": "Malignant or benign",
    "label": "Labels",
    "recall": "Recall",
    "auc": "AUC",
    "mask": "Masks, mean over images",
    "pooled": "Masks, pixels pooled",
    "status": "Share with the status",
}


def sections(names: Iterable[str]) -> dict[str, list[str]]:
    grouped = defaultdict(list)
    for name in names:
        grouped[name.partition(".")[0]].append(name)
    return {title: grouped[key] for key, title in _TITLES.items() if key in grouped}


def spelt_out(name: str) -> str:
    """A figure's key as a heading."""
    initials = {"auc": "AUC", "iou": "IoU", "ppv": "PPV", "npv": "NPV", "jaccard": "Jaccard"}
    text = " ".join(initials.get(word, word) for word in name.split("_"))
    return text[:1].upper() + text[1:]


def headline(parts: Iterable[Report]) -> dict[str, str]:
    """The main figures that any of these parts has, with their titles."""
    present = {name for part in parts for name in part["figures"]}
    return {name: title for name, title in HEADLINE.items() if name in present}


def notes(report: Report) -> Iterator[str]:
    """What a reader must know of the images behind the figures."""
    if count := report["learnt_from"]:
        yield f"Left out, as a model learnt from them or from their lesions: {count:,} images."
    if count := report["learnt_from_but_scored"]:
        yield f"The model was trained or tuned on {count:,} of them, so the figures flatter it."
    if report["lacks_fingerprints"]:
        yield (
            "A bundle lacks fingerprints of images that it learnt from. If any are among these "
            "under other names, the figures flatter it."
        )
    if count := report["identical_masks"]:
        yield (
            f"{count:,} true masks are the model's own, pixel for pixel. If they were copied from "
            "its results, the masks' figures flatter it."
        )
    if not report["own_split"] and report["split"] == "test":
        yield "These are the fifth that refit and train hold out. --split all takes the others too."
    unknown = report["unknown_labels"].items()
    if judged := {k: n for k, counts in unknown if (n := counts["scored_for_malignancy"])}:
        yield f"Not among the model's classes, and scored for malignancy alone: {_tally(judged)}."
    if rest := {k: n for k, c in unknown if (n := c["images"] - c["scored_for_malignancy"])}:
        yield f"Labels not understood, and not scored: {_tally(rest)}. Give --map OLD=NEW."
    if against := report.get("against"):
        if not against["same_classes"]:
            yield "The two bundles have other classes, so their labels are not compared."
        if not against["same_malignant_classes"] and report["malignant_classes"]:
            yield (
                "They count other classes as malignant. Both are scored on one truth: a table's "
                f"own word, or else the first bundle's ({some(report['malignant_classes'])})."
            )


def verdict(report: Report) -> str | None:
    """Whether the threshold in force does here what it was set to do."""
    found, aim = report["figures"].get("malignant.sensitivity"), report["intended_sensitivity"]
    if found is None:
        return None
    span = "" if found["low"] is None else f" ({found['low']:.0%} to {found['high']:.0%})"
    text = (
        f"The threshold {report['malignant_threshold']:.3g} finds {found['value']:.1%}{span} of "
        f"the {report['malignant_images']:,} malignant images"
    )
    if aim is None:
        return f"{text}."
    if found["value"] >= aim:
        return f"{text}, and so reaches the {aim:.0%} that it was set for."
    doubt = (
        "" if found["high"] is not None and found["high"] < aim else ", though that may be chance"
    )
    return f"{text}: it falls short of the {aim:.0%} that it was set for{doubt}."


def lines(report: Report) -> Iterator[str]:
    yield (
        f"{report['data']}, --split {report['split']}: {report['images']:,} of "
        f"{report['listed']:,} images, in {report['groups']:,} groups, with 95% intervals"
    )
    yield from notes(report)
    against = report.get("against", {})
    for title, names in sections(report["figures"]).items():
        rows = [[title, "This bundle", "The other", "Difference"] if against else [title, ""]]
        for name in names:
            rows.append([f"  {name.partition('.')[2]}", _show(report["figures"][name], ".4f")])
            if name in against.get("difference", ()):
                rows[-1] += [_show(against["figures"][name], ".4f")]
                rows[-1] += [_show(against["difference"][name], "+.4f")]
        yield from _table(rows)
    for column, parts in report["by"].items():
        yield from _parts(f"By {column}", [(k or "(blank)", part) for k, part in parts.items()])
    if points := report["operating_points"]:
        rows = [["To find", "--threshold", *DECISIONS.values()]]
        for point in points:
            shown = [_show(point["figures"].get(name), ".2f") for name in DECISIONS]
            cells = (
                [point["why_not"]] if "why_not" in point else [f"{point['threshold']:g}", *shown]
            )
            rows.append([f"  {point['sensitivity']:.0%}", *cells])
        yield from _table(rows)
        yield "  Cross-validated: no image is scored at a threshold that it helped to choose."
    if text := verdict(report):
        yield from ("", text)


def overview(reports: list[Report]) -> Iterator[str]:
    return _parts("Each set", [(report["data"], report) for report in reports])


def _parts(title: str, parts: list[tuple[str, Report]]) -> Iterator[str]:
    names = headline(part for _, part in parts)
    rows = [[title, "Images", "Malignant", *names.values()]]
    for label, part in parts:
        shown = [_show(part["figures"].get(name), ".2f") for name in names]
        rows.append([f"  {label}", f"{part['images']:,}", f"{part['malignant_images']:,}", *shown])
    return _table(rows)


def _table(rows: list[list[str]]) -> Iterator[str]:
    """A row's last cell sets no width, so that it may be a sentence."""
    widths = [
        max((len(r[i]) for r in rows if len(r) > i + 1), default=0) for i in range(len(rows[0]))
    ]
    widths[0] = max(widths[0], 23 if len(rows[0]) <= 4 else 0)
    yield ""
    for row in rows:
        yield "  ".join(c.ljust(width) for c, width in zip(row, widths, strict=False)).rstrip()


def _tally(counts: Mapping[str, int]) -> str:
    return some([f"{label[:40]} ({count:,})" for label, count in counts.items()])


def _show(e: Estimate | None, form: str) -> str:
    if e is None:
        return "-"
    short = form.replace("4", "3")
    span = "too few" if e["low"] is None else f"{e['low']:{short}} to {e['high']:{short}}"
    return f"{e['value']:{form}} ({span})"
