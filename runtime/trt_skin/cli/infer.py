"""The `infer` command: its options. `run` and `printing` do the work."""

import os
import re
from pathlib import Path
from typing import Any

import click

from trt_skin.cli.options import data_options, model_options, output_option, pixel_size_option
from trt_skin.errors import TrtSkinError
from trt_skin.outputs.options import Mode, OutputOptions

_EXAMPLES = """\b
Examples:
  trt-skin infer photos/ -o out
  trt-skin infer 'visits/**/*.jpg' clip.mp4 -o out --overlays --gallery
  trt-skin infer visits.xlsx -o out --column image=Photo --keep Site
  trt-skin infer archive.zip -o out --shard 0/4 --resume
  trt-skin infer /data/archive -o /data/out --ray auto --resume
  find photos -newer last-run | trt-skin infer - > results.jsonl
"""


def _shard(_context: click.Context, _option: click.Parameter, text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if match is None or int(match[1]) >= int(match[2]):
        raise click.BadParameter(f"{text!r} is not I/N with I from 0 to N-1, such as 0/4.")
    return int(match[1]), int(match[2])


def _address(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    if text == "":
        text = os.environ.get("RAY_ADDRESS") or "local"
    if text is not None and not re.fullmatch(r"local|auto|[\w.:\[\]-]+:\d{1,5}", text):
        raise click.BadParameter(
            f"{text!r} is not local, auto or HOST:PORT. Without an address, put --ray last."
        )
    return text


def _flag(name: str, text: str) -> Any:
    return click.option(name, is_flag=True, help=text)


@click.command(epilog=_EXAMPLES)
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@output_option("Write results.csv and masks here. Without it, results are printed.")
@model_options
@pixel_size_option
@data_options
@click.option(
    "--keep", metavar="COLUMN", multiple=True, help="Add a manifest's column to the results."
)
@_flag("--no-masks", "Write no masks.")
@_flag("--features", "Write features.npy, or add the features to printed JSON Lines.")
@_flag("--jsonl", "Write results.jsonl too, or print JSON Lines even to a terminal.")
@_flag("--overlays", "Write each image with its outline and label.")
@_flag("--video", "Write an annotated MP4 of each video or camera.")
@_flag("--gallery", "Write gallery.html, sorted by malignant probability.")
@_flag("--dicom-seg", "Write a DICOM SEG for each DICOM image. It names the patient.")
@_flag("--isic", "Write a submission for the ISIC challenge.")
@_flag("--watch", "Go on reading files as they arrive in the folders, until Ctrl-C.")
@_flag("--resume", "Go on with the run in DIR.")
@_flag("--overwrite", "Replace the results in DIR.")
@click.option(
    "--shard", metavar="I/N", default="0/1", callback=_shard, help="Do part I of N, counted from 0."
)
@click.option(
    "--workers",
    metavar="N",
    type=click.IntRange(min=0),
    help="Worker processes; 0 is this process alone.  "
    "[default: by cores, memory and the size of the job]",
)
@click.option(
    "--ray",
    "address",
    metavar="[ADDRESS]",
    is_flag=False,
    flag_value="",
    callback=_address,
    help="Run on the Ray cluster at HOST:PORT or auto. Without an address, start one here.",
)
@click.option(
    "--actor-cores",
    metavar="N",
    type=click.IntRange(min=1),
    help="Cores for each Ray actor.  [default: 1, or a GPU's share]",
)
def infer(
    sources: tuple[str, ...],
    output: Path | None,
    watch: bool,
    resume: bool,
    overwrite: bool,
    shard: tuple[int, int],
    no_masks: bool,
    workers: int | None,
    address: str | None,
    actor_cores: int | None,
    **options: Any,
) -> None:
    """Outline and classify the lesion in each image.

    A SOURCE is an image, a DICOM file, a video, a folder, a pattern, a zip or tar archive, a
    manifest (CSV or a workbook), a list of paths, - for paths on standard input, camera:N or an
    rtsp:// address.

    The exit status is 0 when every input was read, 1 when some failed and 2 for a wrong call.
    """
    wanted = {name: options.pop(name) for name in vars(OutputOptions()) if name != "masks"}
    outputs, glossary = OutputOptions(masks=not no_masks, **wanted), options.pop("glossary")
    if resume and overwrite:
        raise TrtSkinError("--resume keeps results and --overwrite discards them: give only one")
    for_files = [o for o in outputs.flags() if o not in ("--no-masks", "--features", "--jsonl")]
    needy = for_files + ["--resume"] * resume + ["--overwrite"] * overwrite
    if output is None and (needy := needy + ["--ray"] * bool(address)):
        raise TrtSkinError(f"{needy[0]} needs an output folder: add -o DIR")
    if actor_cores and not address:
        raise TrtSkinError("--actor-cores is for a run on Ray: add --ray")
    if workers is not None and address:
        raise TrtSkinError("--workers is for this machine, and Ray has its own: give only one")

    from trt_skin.cli import printing, process, run

    with process.as_a_command():
        listing = run.checked_listing(sources, watch, shard, glossary, outputs.keep, output)
        mode: Mode = "resume" if resume else "overwrite" if overwrite else "new"
        call = run.Call(listing, outputs, mode, shard, workers)
        if output is None:
            with process.announced_model(options) as model:
                failed = printing.print_results(call, model)
        elif address:
            failed = run.fill_folder(call, output, run.on_ray(options, address, actor_cores))
        else:
            failed = run.fill_folder(call, output, run.on_this_machine(options))
    raise SystemExit(1 if failed else 0)
