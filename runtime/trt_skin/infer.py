"""The `infer` command: its options. `trt_skin.run` does the work."""

import re
from pathlib import Path
from typing import Any

import click

from trt_skin.backends import NAMES, PRECISIONS
from trt_skin.errors import TrtSkinError
from trt_skin.outputs.settings import Settings

_EXAMPLES = """\b
Examples:
  trt-skin infer photos/ -o out
  trt-skin infer 'visits/**/*.jpg' clip.mp4 -o out --overlays --gallery
  trt-skin infer archive.zip -o out --shard 0/4 --resume
  find photos -newer last-run | trt-skin infer - > results.jsonl
"""


def _shard(_context: click.Context, _option: click.Parameter, text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if match is None or int(match[1]) >= int(match[2]):
        raise click.BadParameter(f"{text!r} is not I/N with I from 0 to N-1, such as 0/4.")
    return int(match[1]), int(match[2])


def _flag(name: str, text: str) -> Any:
    return click.option(name, is_flag=True, help=text)


@click.command(epilog=_EXAMPLES)
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write results.csv and masks here. Without it, results are printed.",
)
@click.option("--model", metavar="BUNDLE", help="A bundle's folder.  [default: the shipped model]")
@click.option("--engine", metavar="FILE", help="A TensorRT engine from `trt-skin build`.")
@click.option("--backend", type=click.Choice(NAMES), default="auto", show_default=True)
@click.option("--device", metavar="cpu|cuda:N", multiple=True, help="Repeat it for several GPUs.")
@click.option("--precision", type=click.Choice(PRECISIONS), help="[default: the back end's own]")
@_flag("--device-decode", "Decode JPEGs on the GPU.")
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
def infer(
    sources: tuple[str, ...],
    output: Path | None,
    watch: bool,
    resume: bool,
    overwrite: bool,
    shard: tuple[int, int],
    no_masks: bool,
    **options: Any,
) -> None:
    """Outline and classify the lesion in each image.

    A SOURCE is an image, a DICOM file, a video, a folder, a pattern, a zip or tar archive, a CSV
    manifest, a list of paths, - for paths on standard input, camera:N or an rtsp:// address.

    The exit status is 0 when every input was read, 1 when some failed and 2 for a wrong call.
    """
    wanted = {name: options.pop(name) for name in vars(Settings()) if name != "masks"}
    settings = Settings(masks=not no_masks, **wanted)
    if resume and overwrite:
        raise TrtSkinError("--resume keeps results and --overwrite discards them: give only one")
    for_files = [o for o in settings.options() if o not in ("--no-masks", "--features", "--jsonl")]
    if output is None and (
        needy := for_files + ["--resume"] * resume + ["--overwrite"] * overwrite
    ):
        raise TrtSkinError(f"{needy[0]} needs an output folder: add -o DIR")

    from trt_skin import run

    with run.as_a_command():
        listing = run.checked_listing(sources, watch, shard)
        with run.announced_model(options) as model:
            if output is None:
                failed = run.print_results(model, listing, settings, shard)
            else:
                mode: Any = "resume" if resume else "overwrite" if overwrite else "new"
                failed = run.write_results(model, listing, settings, shard, output, mode)
    raise SystemExit(1 if failed else 0)
