"""The benchmark's HTML page."""

from collections.abc import Iterator

from trt_skin_benchmarks.tables import Report, Table
from trt_skin_training import pages


def page(report: Report, tables: list[Table]) -> bytes:
    plots = list(_plots(report))
    return pages.render(__package__, "report.html", report=report, tables=tables, plots=plots)


def _plots(report: Report) -> Iterator[dict[str, str]]:
    for name, found in report["workloads"].items():
        yield _bars(
            f"Throughput, {name} images", "images a second", found["images_per_second"], 800
        )
        yield _bars(f"Stages, {name} images", "ms an image", found["stage_ms"], 400)
    for name, found in report["workloads"].items():
        times = {q: found["latency_ms"]["predict(path).mask"][q] for q in ("p50", "p90", "p99")}
        yield _bars(f"Latency, {name} images", "ms to the full mask", times, 390)
    chart = pages.new_plot("The model alone", "batch size", "images a second")
    rates = [(str(batch), rate) for batch, rate in report["model_by_batch"].items()]
    chart.add_columns(rates, fill_color=pages.COLOURS[0])
    yield pages.embed_plot(chart)


def _bars(title: str, unit: str, values: dict[str, float], width: int) -> dict[str, str]:
    chart = pages.new_plot(title, unit)
    chart.add_bars([(v, name) for name, v in reversed(values.items())], fill_color=pages.COLOURS[0])
    return pages.embed_plot(chart, width)
