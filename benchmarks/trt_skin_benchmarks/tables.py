"""A report as tables of text, which the terminal and the page both show."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trt_skin.errors import TrtSkinError
from trt_skin_benchmarks.suite import FORMAT_VERSION, OURS
from trt_skin_benchmarks.timing import ratio

Report = dict[str, Any]


@dataclass(frozen=True)
class Table:
    header: list[str]  # the first cell is the title
    rows: list[list[str]]
    brief: bool = True  # whether the terminal shows it too

    def __str__(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        pad = [str.ljust] + [str.rjust] * (len(widths) - 1)
        return "\n".join(
            "  ".join(p(cell, w) for p, cell, w in zip(pad, line, widths, strict=True)).rstrip()
            for line in lines
        )


def read_report(path: Path) -> Report:
    path = path / "report.json" if path.is_dir() else path
    try:
        report = json.loads(path.read_bytes())
        if report["format_version"] > FORMAT_VERSION:
            raise TrtSkinError(f"{path} is from a later trt-skin: upgrade trt-skin")
        _figures(report)
    except (ValueError, KeyError, TypeError) as error:
        raise TrtSkinError(f"{path} is not a report: give a report.json from `bench`") from error
    return report


def tables(report: Report) -> Iterator[Table]:
    for name, found in report["workloads"].items():
        yield from _workload(name, found, report)
    rates = report["model_by_batch"]
    rows = [[f"batch {batch}", number(rate)] for batch, rate in rates.items()]
    yield Table(["The model alone", "images/s"], rows, brief=False)
    if "rivals" in report:
        yield Table(["Rival", "Settings"], [list(pair) for pair in report["rivals"].items()])
    if not report["targets"]:
        return
    yield Table(
        ["CPU target", "measured", "goal", ""],
        [
            [
                t["name"],
                number(t["value"]) + t["unit"],
                f"{'≥' if t['unit'] == '×' else '≤'} {t['bound']}{t['unit']}",
                "met" if t["met"] else "missed",
            ]
            for t in report["targets"]
        ],
    )


def _workload(name: str, found: Report, report: Report) -> Iterator[Table]:
    low, high = found["megapixels"]
    title = f"{found['files']} {name} images, {low:.2g} to {high:.2g} megapixels"
    rounds = found["rounds"]
    yield Table(
        [title, "images/s", "infer is"],
        [
            [
                who,
                number(rate),
                f"{number(ratio(rounds[OURS], rounds[who]))}×" * ("trt-" not in who),
            ]
            for who, rate in found["images_per_second"].items()
        ],
    )
    rows = [
        [way, *(number(times[q]) for q in ("p50", "p90", "p99")), str(times["calls"])]
        for way, times in found["latency_ms"].items()
    ]
    yield Table([f"Latency, {name}, ms", "p50", "p90", "p99", "calls"], rows)
    stages = found["stage_ms"]
    rows = [
        [stage, number(time)] for stage, time in [*stages.items(), ("sum", sum(stages.values()))]
    ]
    if "arithmetic" in report and " on cpu" in report["backend"]:
        floor = stages["read and decode"] + report["arithmetic"]["milliseconds"]
        rows.append(["floor: decoding, and arithmetic at the peak rate", number(floor)])
    yield Table([f"Stages, {name}", "ms"], rows, brief=False)
    if agreed := found.get("agreement"):
        rows = [
            ["same label", f"{agreed['same_label']} of {agreed['images']}"],
            ["mean IoU of the two masks", f"{agreed['mask_iou']:.4f}"],
            ["largest gap in a probability", f"{agreed['largest_probability_gap']:.4f}"],
        ]
        yield Table([f"Agreement with the same networks, {name}", ""], rows)


def comparison(before: Report, after: Report) -> Table:
    old, new = _figures(before), _figures(after)
    rows = [
        [name, number(old[name]), number(value), f"{value / old[name] - 1:+.0%}"]
        for name, value in new.items()
        if old.get(name)
    ]
    backends = (", ".join(r["backend"].split(", ")[:2]) for r in (before, after))
    heads = [["back end", *backends, ""]]
    return Table(["Comparison", before["date"], after["date"], "change"], heads + rows)


def _figures(report: Report) -> dict[str, float]:
    figures = {f"start-up s, {name}": time for name, time in report["start_up_seconds"].items()}
    figures["peak memory MB"] = report["memory"].get("peak_megabytes", 0)
    for size, found in report["workloads"].items():
        figures |= {f"{size}, images/s, {n}": v for n, v in found["images_per_second"].items()}
        figures |= {f"{size}, p50 ms, {n}": v["p50"] for n, v in found["latency_ms"].items()}
        figures |= {f"{size}, speed-up on {n}": v for n, v in found.get("speed_up", {}).items()}
    return figures


def number(value: float) -> str:
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"
