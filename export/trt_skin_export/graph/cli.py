"""`trt-skin export` and `trt-skin refit`."""

from pathlib import Path
from typing import Any

import click

from trt_skin.bundle import Bundle
from trt_skin.cli.options import output_option, together
from trt_skin.errors import needs_extra
from trt_skin_training.cli import DATA, EXISTING, POSITIVE
from trt_skin_training.configs import FUSIONS, SELECTIONS

head_options = together(
    DATA,
    output_option("Folder for the bundle.", required=True),
    click.option(
        "--malignant",
        multiple=True,
        metavar="CLASS",
        help="A malignant class, or 'none'; repeatable. Not needed for HAM10000's names.",
    ),
    click.option("--terms", default="", help="The data's terms of use, to store in the bundle."),
    click.option(
        "--selection",
        type=click.Choice(SELECTIONS),
        help="How the KELM's features are chosen.  "
        "[default: fisher, or the preset's or the bundle's own]",
    ),
    click.option(
        "--features", type=POSITIVE, default=1024, help="How many fisher keeps of each backbone."
    ),
    click.option(
        "--fusion",
        type=click.Choice(FUSIONS),
        help="Of several backbones.  [default: mmca, or the bundle's own]",
    ),
    click.option("--landmarks", type=POSITIVE, default=512, help="Most landmarks for the KELM."),
    click.option("--overwrite", is_flag=True, help="Replace a bundle that is in the folder."),
)


@click.command(context_settings={"show_default": True})
@click.option("--segmenter", required=True, type=EXISTING, help="A run's folder or a checkpoint.")
@click.option("--classifier", required=True, type=EXISTING, help="A run's folder or a checkpoint.")
@head_options
def export(segmenter: Path, classifier: Path, **request: Any) -> None:
    """Fit the KELM on DATA, and write both networks and that head as a bundle.

    Images with no label only widen what counts as familiar. Nothing is written unless the ONNX
    graph agrees with PyTorch.

    \b
    Example:
      trt-skin export ham10000 --segmenter runs/segmenter --classifier runs/classifier -o bundle
    """
    with needs_extra("train"):
        from trt_skin_export.graph import bundling
    _report(bundling.export(segmenter, classifier, bundling.Request(**request)))


@click.command(context_settings={"show_default": True})
@click.option("--model", type=EXISTING, help="The bundle to start from.  [default: the shipped]")
@head_options
def refit(model: Path | None, **request: Any) -> None:
    """Keep a bundle's networks, and fit a new head to the labelled images in DATA.

    \b
    Example:
      trt-skin refit clinic/manifest.csv --malignant melanoma -o clinic-bundle
    """
    with needs_extra("train"):
        from trt_skin_export.graph import bundling
    _report(bundling.refit(Bundle.open(model), bundling.Request(**request)))


def _report(bundle: Bundle) -> None:
    metadata = bundle.metadata
    click.echo(
        f"Wrote {bundle.folder}. Classes: {', '.join(metadata.classes)}. "
        f"Malignant: {', '.join(metadata.malignant) or 'none'}."
    )
    if metadata.malignant and metadata.thresholds.malignant is None:
        click.echo("Too few malignant images were held out to set a threshold for 90% sensitivity.")
