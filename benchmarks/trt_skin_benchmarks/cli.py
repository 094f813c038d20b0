"""`trt-skin bench`."""

import json
import tempfile
from pathlib import Path
from typing import Any

import click

import trt_skin
from trt_skin.cli.options import model_options, output_option
from trt_skin.errors import TrtSkinError
from trt_skin.files import refuse_to_replace, write_atomically


@click.command(context_settings={"show_default": True})
@click.argument("sources", metavar="[SOURCE]...", nargs=-1)
@output_option("Write report.json and report.html here.")
@click.option("--overwrite", is_flag=True, help="Replace a report that is in DIR.")
@click.option("--rivals", is_flag=True, help="Time what you could use instead, on the CPU.")
@click.option("--outputs", is_flag=True, help="Measure the CPU time that each kind of output adds.")
@click.option(
    "--growth",
    is_flag=True,
    help="Run 2,000 and 20,000 images, for the growth of memory and the main process's time.",
)
@click.option(
    "--compare",
    metavar="REPORT",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="Compare this run with a report. Given twice, compare the two and run nothing.",
)
@click.option(
    "--seconds", type=click.FloatRange(0, min_open=True), default=1.0, help="For a trial."
)
@click.option("--rounds", type=click.IntRange(min=1), default=5, help="Trials of each contender.")
@model_options
def bench(
    sources: tuple[str, ...],
    output: Path | None,
    overwrite: bool,
    rivals: bool,
    outputs: bool,
    growth: bool,
    compare: tuple[Path, ...],
    seconds: float,
    rounds: int,
    **options: Any,
) -> None:
    """Measure latency, throughput, start-up and memory, on your images or generated ones.

    It also finds the host's ceiling: how many images a second the stream could feed to a device
    that costs nothing. That is no figure for any GPU.

    \b
    Examples:
      trt-skin bench photos/ -o report --rivals
      trt-skin bench --compare before --compare after
    """
    from trt_skin_benchmarks import report, suite, trials

    earlier = [report.read_report(path) for path in compare]
    if len(earlier) > 1:
        if len(earlier) > 2 or sources or output:
            raise click.UsageError("Comparing two reports takes no third, no SOURCE and no -o.")
        return click.echo(report.comparison(*earlier))
    if output and not overwrite:
        refuse_to_replace(output, ["report.json", "report.html"])
    if output:
        output.mkdir(parents=True, exist_ok=True)

    flags = [f"--{name}={value}" for name, value in options.items() if isinstance(value, str)]
    flags += [f"--device={device}" for device in options["device"]]
    flags += ["--device-decode"] * options["device_decode"]
    with tempfile.TemporaryDirectory() as scratch, trt_skin.load(**options) as model:
        if rivals and model.bundle.metadata.host_steps:
            raise TrtSkinError("the rivals have no host-side steps: leave --rivals out")
        click.echo(f"Using {model.backend}", err=True)
        files = trials.workloads(sources, Path(scratch))
        found = suite.Suite(model, flags, seconds, rounds).run(files, rivals, outputs, growth)
    shown = [*report.tables(found), *(report.comparison(old, found) for old in earlier)]
    if output:
        write_atomically(output / "report.json", json.dumps(found, indent=1).encode())
        write_atomically(output / "report.html", report.page(found, shown))
    click.echo("\n\n".join(str(table) for table in shown if table.brief))
