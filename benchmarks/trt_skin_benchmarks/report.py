"""A benchmark's report: its machine and targets, and its figures as tables and as a page."""

import json
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, NamedTuple

from trt_skin.errors import TrtSkinError
from trt_skin.system import core_count
from trt_skin_benchmarks.trials import ratio

Report = dict[str, Any]

FORMAT_VERSION = 1
OURS = "trt-skin infer"
SAME, YOLO = "Same networks", "YOLO26n-seg"
USUAL, PAPERS = "U-Net and EfficientNet-B0", "The papers' stack"
FREE, LOADED = "a device that costs nothing", "this back end"

_PACKAGES = re.compile(
    r"trt.skin|numpy|pillow|simplejpeg|opencv.*|onnxruntime.*|openvino|torch|tensorrt(.rtx)?"
    r"|cuda.bindings|ultralytics",
    re.IGNORECASE,
)


def describe_machine() -> dict[str, object]:
    versions = {d.name: d.version for d in distributions() if _PACKAGES.fullmatch(d.name or "")}
    return {
        "cpu": _cpu(),
        "cores": core_count(),
        "gpus": _gpus(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {"python": platform.python_version(), **dict(sorted(versions.items()))},
    }


def _cpu() -> str:
    listing = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    return name[1] if name else platform.processor() or platform.machine()


def _gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, check=False)
    return [] if done.returncode else done.stdout.splitlines()


class Target(NamedTuple):
    """A speed that trt-skin aims for on a CPU."""

    name: str
    path: tuple[str, ...]  # to the figure in the report
    sense: str  # ≥ or ≤
    bound: float
    unit: str


TARGETS = (
    Target("Small images, against YOLO26n-seg", ("small", "speed_up", YOLO), "≥", 2, "×"),
    Target("Small images, against U-Net and B0", ("small", "speed_up", USUAL), "≥", 6, "×"),
    Target("Small images, against the papers' stack", ("small", "speed_up", PAPERS), "≥", 30, "×"),
    Target("Large images, against the same networks", ("large", "speed_up", SAME), "≥", 2.5, "×"),
    Target(
        "predict(), against the same networks", ("small", "rival_latency", "ratio"), "≥", 1.5, "×"
    ),
    Target("The model alone, against the papers' stack", ("budget", "ratio"), "≥", 15, "×"),
    Target(f"Main process, with {FREE}", ("host", FREE, "microseconds"), "≤", 50, " µs"),
    Target(f"Main process, with {LOADED}", ("host", LOADED, "microseconds"), "≤", 50, " µs"),
    Target(f"Mean batch, with {FREE}", ("host", FREE, "mean_batch"), "≥", 16, ""),
    Target("--help", ("start_up_seconds", "--help"), "≤", 0.15, " s"),
    Target("infer on one image, start to exit", ("start_up_seconds", "infer"), "≤", 1, " s"),
    Target("Peak memory", ("memory", "peak_megabytes"), "≤", 500, " MB"),
    Target("Its growth from 2,000 to 20,000 images", ("memory", "growth_percent"), "≤", 5, "%"),
)


def judge(report: Report) -> list[dict[str, Any]]:
    """A row for each target that the report has a figure for."""
    rows = []
    for name, path, sense, bound, unit in TARGETS:
        value: Any = report | report["workloads"]
        for key in path:
            value = (value or {}).get(key)
        if value is not None:
            row = {"name": name, "value": value, "sense": sense, "bound": bound, "unit": unit}
            rows.append(row | {"met": value >= bound if sense == "≥" else value <= bound})
    return rows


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
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise TrtSkinError(f"{path} is not a report: give a report.json from `bench`") from error
    return report


def tables(report: Report) -> Iterator[Table]:
    for name, found in report["workloads"].items():
        yield from _workload(name, found, report)
    rates = report["model_by_batch"]
    rows = [[f"batch {batch}", number(rate)] for batch, rate in rates.items()]
    yield Table(["The model alone", "images/s"], rows, brief=False)
    yield from _host(report["host"])
    rows = [
        [f"Start-up, {name}", f"{number(s)} s"] for name, s in report["start_up_seconds"].items()
    ]
    rows.append(["Peak memory, with workers", f"{number(report['memory']['peak_megabytes'])} MB"])
    yield Table(["The command", ""], rows, brief=not report["targets"])
    if "rivals" in report:
        yield Table(["Rival", "Settings"], [list(pair) for pair in report["rivals"].items()])
    if report["targets"]:
        rows = [
            [
                each["name"],
                number(each["value"]) + each["unit"],
                f"{each['sense']} {each['bound']}{each['unit']}",
                "met" if each["met"] else "missed",
            ]
            for each in report["targets"]
        ]
        yield Table(["CPU target", "measured", "goal", ""], rows)


def _host(found: Report) -> Iterator[Table]:
    labels = {
        "microseconds": "main process, CPU µs an image",
        "ceiling": "so it could feed, images/s",
        "workers": "worker processes",
        "images_per_second": "what they reached, images/s",
        "mean_batch": "mean batch",
    }
    rows = [
        [label, *(number(each[key]) if key in each else "" for each in found.values())]
        for key, label in labels.items()
    ]
    yield Table(["The host's ceiling; no GPU figure", *found], rows)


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
    if costs := found.get("output_ms"):
        rows = [[option, number(cost)] for option, cost in costs.items()]
        yield Table([f"What an output adds, {name}", "CPU ms an image"], rows)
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
        figures |= {f"{size}, CPU ms, {n}": v for n, v in found.get("output_ms", {}).items()}
    for name, found in report.get("host", {}).items():
        figures[f"main process µs, {name}"] = found["microseconds"]
    return figures


def number(value: float) -> str:
    whole = isinstance(value, int) or abs(value) >= 100
    return f"{value:,.{0 if whole else 1 if abs(value) >= 10 else 2}f}"


def page(report: Report, tables: list[Table]) -> bytes:
    from trt_skin_training import pages

    def bars(title: str, unit: str, values: dict[str, float], width: int = 600) -> dict[str, str]:
        chart = pages.new_plot(title, unit)
        data = [(value, f"{name}: {number(value)}") for name, value in values.items()]
        chart.add_bars(data, fill_color=lambda bar: pages.COLOURS[_is_rival(bar.y, report)])
        return pages.embed_plot(chart, width, 110 + 26 * len(values))

    plots = []
    for size, found in report["workloads"].items():
        rates = found["images_per_second"]
        plots.append(bars(f"Throughput, {size} images", "images a second", rates, 1000))
    for size, found in report["workloads"].items():
        times = found["latency_ms"]["predict(path).mask"]
        quantiles = {f"{q}th percentile": times[f"p{q}"] for q in (50, 90, 99)}
        plots.append(bars(f"Stages, {size} images", "ms an image", found["stage_ms"]))
        plots.append(bars(f"Latency, {size} images", "ms from a path to its mask", quantiles))
    for size, found in report["workloads"].items():
        if costs := found.get("output_ms"):
            plots.append(bars(f"What an output adds, {size} images", "CPU ms an image", costs))
    rates = {f"batch {batch}": rate for batch, rate in report["model_by_batch"].items()}
    plots.append(bars("The model alone", "images a second", rates))
    values = {"report": report, "tables": tables, "plots": plots, "colours": pages.COLOURS}
    return pages.render("trt_skin_benchmarks", "report.html", **values)


def _is_rival(label: str, report: Report) -> bool:
    return label.rpartition(": ")[0] in report.get("rivals", ())
