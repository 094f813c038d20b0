"""The speeds that trt-skin aims for on a CPU, read off a report."""

from typing import Any, NamedTuple

SAME, SAME_BF16 = "Same networks", "Same networks in bf16"
USUAL, PAPERS = "U-Net and EfficientNet-B0", "The papers' stack"


class Target(NamedTuple):
    name: str
    path: tuple[str, ...]  # to the figure in the report
    bound: float
    unit: str  # a speed-up, "×", must reach its bound; anything else must stay below it


TARGETS = (
    Target("Small images, against the same networks", ("small", "speed_up", SAME), 2, "×"),
    Target("Large images, against the same networks", ("large", "speed_up", SAME), 2.5, "×"),
    Target("Small images, against U-Net and B0", ("small", "speed_up", USUAL), 8, "×"),
    Target("Small images, against the papers' stack", ("small", "speed_up", PAPERS), 30, "×"),
    Target("predict(), against the same networks", ("small", "rival_latency", "ratio"), 1.5, "×"),
    Target("The model alone, against the papers' stack", ("budget", "ratio"), 15, "×"),
    Target("--help", ("start_up_seconds", "--help"), 0.15, " s"),
    Target("infer on one image, start to exit", ("start_up_seconds", "infer"), 1, " s"),
    Target("Peak memory", ("memory", "peak_megabytes"), 500, " MB"),
    Target("Its growth from 2,000 to 20,000 images", ("memory", "growth_percent"), 5, "%"),
)


def judge(report: dict[str, Any]) -> list[dict[str, Any]]:
    """A row for each target that the report has a figure for."""
    rows = []
    for name, path, bound, unit in TARGETS:
        value: Any = report | report["workloads"]
        for key in path:
            value = (value or {}).get(key)
        if value is not None:
            met = value >= bound if unit == "×" else value <= bound
            rows.append({"name": name, "value": value, "bound": bound, "unit": unit, "met": met})
    return rows
