"""What the run record costs on a large archive: to write, and to resume from."""

import os
import tempfile
import time
from contextlib import closing
from itertools import batched
from pathlib import Path
from typing import Any

import click
import simplejpeg

import trt_skin
from trt_skin.outputs.folder import OutputFolder
from trt_skin.outputs.options import OutputOptions
from trt_skin.record.journal import Settings, journal_name
from trt_skin.sources.inputs import Still
from trt_skin.sources.listing import Listing
from trt_skin.synthetic import draw
from trt_skin.workers.worker import Work
from trt_skin_benchmarks.ours import COMMAND, run_command
from trt_skin_benchmarks.report import describe_machine

_PER_FOLDER = 10_000
_CHUNK = 32


def write_archive(folder: Path, count: int) -> Path:
    """Small copies of one picture, since a resume reads no unchanged image. Returns the first."""
    content = simplejpeg.encode_jpeg(draw(0, 128, 96)[0])
    for number in reversed(range(count)):
        path = folder / f"visit-{number // _PER_FOLDER:03}" / f"ISIC_{number:07}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    time.sleep(2.5)  # a file that has only just been written is not trusted by its time alone
    return path


def finished_run(images: Path, first: Path, output: Path) -> float:
    """Fill `output` as `infer` does, but with the first image's result for each of its copies.

    Returns the CPU seconds of all that `infer` leaves to its main process: listing, naming,
    claiming, the journal and the CSV.
    """
    with trt_skin.load() as model:
        result, bundle = model.predict(first), model.bundle
    began, in_workers = time.thread_time(), 0.0
    listing, settings = Listing([str(images)], output=output), Settings(bundle.threshold)
    with closing(OutputFolder(output, listing, bundle, settings, OutputOptions())) as folder:
        saver = folder.saver
        for tasks in batched(folder.tasks(), _CHUNK):
            handed = time.thread_time()
            chunk = [saver(Work(saver.before(task), Still(None), result)) for task in tasks]
            in_workers += time.thread_time() - handed
            folder.commit(chunk)
        folder.publish()
        folder.settle(finished=True)
    return time.thread_time() - began - in_workers


def resume(images: Path, output: Path, count: int) -> dict[str, float]:
    """The whole command, from its start to its exit. It must leave `count` answers, and no more."""
    before, began = os.times(), time.perf_counter()
    words = [*COMMAND, "infer", str(images), "-o", str(output), "--resume"]
    finished = run_command(words, watch_memory=True)
    seconds, after = time.perf_counter() - began, os.times()
    with (output / journal_name(0, 1)).open("rb") as journal:
        if (answers := sum(line.startswith(b'{"is":"answer"') for line in journal)) != count:
            raise click.ClickException(f"{count} images were answered {answers} times")
    cpu = sum(after[2:4]) - sum(before[2:4])
    return {"seconds": seconds, "cpu_seconds": cpu, "megabytes": finished.peak_megabytes}


def measure(count: int, scratch: Path | None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        images, output = Path(folder, "images"), Path(folder, "out")
        first = write_archive(images, count)
        writing = finished_run(images, first, output)
        figures = {"nothing new": resume(images, output, count)}
        (images / "added.jpg").write_bytes(first.read_bytes())
        figures["one new image, listed first"] = resume(images, output, count + 1)
    return {"microseconds": 1e6 * writing / count, "resumes": figures}


@click.command(context_settings={"show_default": True})
@click.option("--images", type=click.IntRange(min=1), default=200_000)
@click.option(
    "--scratch",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder on the disk to measure, with 10 kB free for each image.",
)
def main(images: int, scratch: Path | None) -> None:
    """Time the record of a run, and `infer --resume` once that run has finished.

    At 200,000 images, a resume with nothing new should take under 10 s and 300 MB.
    """
    report = measure(images, scratch)
    click.echo(f"{images:,} images on {describe_machine()['cpu']}")
    click.echo(f"Listing, record and CSV: {report['microseconds']:.1f} µs an image")
    click.echo(f"{'Resume with':30}{'seconds':>10}{'CPU s':>10}{'MB':>8}")
    for name, figures in report["resumes"].items():
        click.echo("{:30}{:10.1f}{:10.1f}{:8.0f}".format(name, *figures.values()))


if __name__ == "__main__":
    main()
