"""The throughput of `infer --ray` and of `serve`, beside a local `infer` on the same cores."""

import csv
import json
import math
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import click
import psutil

from trt_skin.backends.select import NAMES
from trt_skin.errors import TrtSkinError
from trt_skin.files import write_atomically
from trt_skin.outputs import layout
from trt_skin.record.journal import journal_name, whole_lines
from trt_skin_benchmarks.ours import COMMAND
from trt_skin_benchmarks.report import describe_machine
from trt_skin_benchmarks.trials import ratio, workloads

WARM = 0.1  # the share of the images that counts as start-up
_POLL = 0.02  # seconds

Rows = list[dict[str, str]]


@dataclass(frozen=True)
class Trial:
    images_a_second: float
    cpu_milliseconds: float  # for an image, over every process, the load generator included
    wrong: int  # rows or answers that are not the local run's


def follow(done: Callable[[], int], total: int, alive: Callable[[], bool]) -> tuple[float, float]:
    """The rate from the end of start-up to the last image, and the CPU time of an image."""

    def reach(count: float) -> tuple[int, float]:
        while True:
            going = alive()
            if (found := done()) >= count:
                return found, time.perf_counter()
            if not going:
                raise TrtSkinError(f"a run ended after {found} of {total} images")
            time.sleep(_POLL)

    first, began = reach(WARM * total)
    cpu_before = _cpu_seconds()
    late, _ = reach((1 - WARM) * total)  # the processes may be gone by the last image
    cpu = _cpu_seconds() - cpu_before
    _, ended = reach(total)
    if late == first:
        raise TrtSkinError("the run was too short to time: raise --images")
    return (total - first) / (ended - began), 1000 * cpu / (late - first)


def _cpu_seconds() -> float:
    total, own = 0.0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])  # with the children that have ended
    return total


def run_infer(folder: Path, total: int, flags: Sequence[str]) -> tuple[float, float, Rows]:
    with tempfile.TemporaryDirectory(dir=folder.parent) as output:
        journal, offset, lines = Path(output, journal_name(0, 1)), 0, 0

        def done() -> int:
            nonlocal offset, lines
            with suppress(FileNotFoundError), journal.open("rb") as file:
                for line in whole_lines(file, offset):
                    offset += len(line)
                    lines += b'"is":"answer"' in line
            return lines

        with subprocess.Popen([*COMMAND, "infer", folder, "-o", output, *flags]) as process:
            figures = follow(done, total, lambda: process.poll() is None)
        with Path(output, layout.RESULTS).open(encoding="utf-8", newline="") as table:
            return *figures, list(csv.DictReader(table))


@contextmanager
def serving(flags: Sequence[str]) -> Iterator[int]:
    """The port of a server that runs for as long as the block."""
    command = [*COMMAND, "serve", "--port=0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = ""
            for line in process.stderr or ():
                if line.startswith("Serving on"):
                    break
            else:
                raise TrtSkinError(f"the server did not start: {line.strip()}")
            yield int(line.rpartition(":")[2])
        finally:
            process.terminate()


def run_server(rows: Rows, distinct: int, clients: int, flags: Sequence[str]) -> Trial:
    """Post the image of each row, with each client waiting for one answer at a time."""
    images = [Path(row["source"]).read_bytes() for row in rows[:distinct]]
    answers: dict[int, bytes] = {}
    numbers = iter(range(len(rows)))

    def client(port: int) -> None:
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            for number in numbers:
                connection.request("POST", "/predict", images[number % distinct])
                answers[number] = connection.getresponse().read()

    with serving([*flags, f"--queue={clients}"]) as port, ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, port) for _ in range(clients)]
        figures = follow(answers.__len__, len(rows), lambda: not all(r.done() for r in running))
    wrong = sum(not _agrees(json.loads(answers[number]), row) for number, row in enumerate(rows))
    return Trial(*figures, wrong)


def _agrees(answer: dict[str, Any], row: dict[str, str]) -> bool:
    """Within what another batch size may change on a GPU."""
    close = partial(math.isclose, rel_tol=0.005, abs_tol=0.005)
    return (
        answer.get("status") == row["status"]
        and close((answer["measures"] or {}).get("area", 0), float(row["area"] or 0))
        and all(close(value, float(row[name])) for name, value in answer["probabilities"].items())
    )


def measure(
    sources: Sequence[str], images: int, clients: int, rounds: int, flags: Sequence[str]
) -> dict[str, Any]:
    trials: dict[str, list[Trial]] = {"infer": [], "infer --ray": [], "serve": []}
    with tempfile.TemporaryDirectory() as scratch:
        workload = workloads(sources, Path(scratch))[0]
        distinct = len(workload.files)
        total = math.ceil(images / distinct) * distinct
        folder = workload.folder(total)
        setting = {"images": total, "clients": clients, "rounds": rounds, **workload.describe()}
        for _ in range(rounds):
            rate, cpu, rows = run_infer(folder, total, flags)
            trials["infer"].append(Trial(rate, cpu, 0))
            rate, cpu, theirs = run_infer(folder, total, [*flags, "--ray=local"])
            wrong = sum(a != b for a, b in zip(rows, theirs, strict=True))
            trials["infer --ray"].append(Trial(rate, cpu, wrong))
            trials["serve"].append(run_server(rows, distinct, clients, flags))
    local = [trial.images_a_second for trial in trials["infer"]]
    figures = {
        name: {
            "images_a_second": statistics.median(t.images_a_second for t in each),
            "of_infer": ratio([t.images_a_second for t in each], local),
            "cpu_milliseconds": statistics.median(t.cpu_milliseconds for t in each),
            "wrong": sum(t.wrong for t in each),
        }
        for name, each in trials.items()
    }
    return {"machine": describe_machine(), "setting": setting, "figures": figures}


@click.command(context_settings={"show_default": True})
@click.argument("sources", metavar="[SOURCE]...", nargs=-1)
@click.option("-o", "--output", metavar="FILE", type=click.Path(path_type=Path), help="For JSON.")
@click.option("--images", type=click.IntRange(min=1), default=9000, help="In each run.")
@click.option("--clients", type=click.IntRange(min=1), default=32, help="Of the server.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, help="Runs of each.")
@click.option("--model", metavar="BUNDLE")
@click.option("--backend", type=click.Choice(NAMES))
def main(
    sources: tuple[str, ...],
    output: Path | None,
    images: int,
    clients: int,
    rounds: int,
    **options: str | None,
) -> None:
    """Time Ray and the server beside a local run, leaving out each run's first tenth.

    \b
    Example: python -m trt_skin_benchmarks.scaling photos/ -o scaling.json
    """
    flags = [f"--{name}={value}" for name, value in options.items() if value]
    try:
        report = measure(sources, images, clients, rounds, flags)
    except TrtSkinError as error:
        raise click.ClickException(str(error)) from error
    if output:
        write_atomically(output, json.dumps(report, indent=1).encode())
    click.echo(f"{'':12}{'images/s':>10}{'of infer':>10}{'CPU ms':>10}{'wrong':>8}")
    for name, figures in report["figures"].items():
        click.echo("{:12}{:10.1f}{:10.0%}{:10.2f}{:8}".format(name, *figures.values()))


if __name__ == "__main__":
    main()
