"""`trt-skin export` and `trt-skin refit`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from trt_skin.bundle import Bundle
from trt_skin.cli.options import data_options, output_option, together
from trt_skin.errors import needs_extra
from trt_skin_training.cli import DATA, EXISTING, POSITIVE, show_progress
from trt_skin_training.configs import FUSIONS, SELECTIONS

RUN_HELP = "A run's folder, a checkpoint, a bundle or 'shipped'."
FIGURES = {
    "malignant_auc": "AUC of malignant",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
}


def _pairs(_: click.Context, __: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    if any("=" not in text for text in given):
        raise click.BadParameter("give CLASS=TEXT.")
    return dict(text.split("=", 1) for text in given)


head_options = together(
    DATA,
    data_options,
    output_option("Folder for the bundle.", required=True),
    click.option(
        "--malignant",
        multiple=True,
        metavar="CLASS",
        help="A malignant class, or 'none'; repeatable. Not needed for ordinary diagnoses.",
    ),
    click.option(
        "--name",
        "names",
        multiple=True,
        metavar="CLASS=TEXT",
        callback=_pairs,
        help="A class's full name, which people see; repeatable.",
    ),
    click.option(
        "--public",
        is_flag=True,
        help="DATA is public, so its fingerprints stay in the bundle for good.",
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
@click.option("--segmenter", required=True, metavar="RUN", help=RUN_HELP)
@click.option("--classifier", required=True, metavar="RUN", help=RUN_HELP)
@click.option(
    "--unfamiliar",
    multiple=True,
    metavar="DATA",
    type=EXISTING,
    help="Pictures of a kind to flag, such as ordinary close-ups; repeatable.",
)
@head_options
def export(segmenter: str, classifier: str, unfamiliar: Sequence[Path], **request: Any) -> None:
    """Fit the KELM on DATA, and write both networks and that head as a bundle.

    Images with no label only widen what counts as familiar. Nothing is written unless the ONNX
    graph agrees with PyTorch.

    \b
    Example:
      trt-skin export ham10000 --segmenter runs/segmenter --classifier runs/classifier -o bundle
    """
    show_progress()
    with needs_extra("train"):
        from trt_skin_export.graph import bundling, writer
    _report(bundling.export(segmenter, classifier, unfamiliar, writer.Request(**request)))


@click.command(context_settings={"show_default": True})
@click.option("--model", metavar="BUNDLE", default="shipped", help="The bundle to start from.")
@head_options
def refit(model: str, **request: Any) -> None:
    """Keep a bundle's networks, and fit its head to the labelled images in DATA.

    With the bundle's own classes it corrects the head, and with others it makes a new one.

    \b
    Example:
      trt-skin refit clinic/manifest.csv --malignant melanoma -o clinic-bundle
    """
    show_progress()
    with needs_extra("refit"):
        from trt_skin_export.graph import refitting, writer
    bundle = refitting.refit(Bundle.open(model), writer.Request(**request))
    _compare(**bundle.metadata.training["head"]["cross_validation"])
    _report(bundle)


def _compare(images: int, learnt_from: int, folds: int, figures: dict[str, Any]) -> None:
    def cell(name: str, sign: str = "") -> str:
        if not (found := figures.get(name)):
            return "-"
        text = f"{found['value']:{sign}.3f}"
        if found["low"] is not None:
            text += f" ({found['low']:{sign}.3f} to {found['high']:{sign}.3f})"
        return text

    click.echo(f"On {images} images, in {folds} folds of whole groups, with 95% intervals:")
    rows = [["", "Before", "Refitted", "Gain"]] + [
        [title, cell(f"{name}.before"), cell(f"{name}.after"), cell(f"{name}.gain", "+")]
        for name, title in FIGURES.items()
        if f"{name}.after" in figures
    ]
    for row in rows:
        click.echo("{:19}{:24}{:24}{}".format(*row))
    if gain := figures.get("malignant_auc.gain"):
        click.echo(_verdict(gain["low"], gain["high"]))
    if learnt_from:
        click.echo(
            f"The bundle had already learnt from {learnt_from:,} of these images, so the figures "
            "flatter it, and the new threshold may find fewer malignant lesions than it should."
        )


def _verdict(low: float | None, high: float | None) -> str:
    """From the interval of the gain in AUC."""
    if low is None or high is None:
        return "These images are too few to show whether the refit helped."
    if low > 0:
        return "The refit tells malignant from benign better than before."
    if high < 0:
        return "The refit tells malignant from benign worse: keep the old bundle, with --threshold."
    return "These images do not show that the refit tells malignant from benign any better."


def _report(bundle: Bundle) -> None:
    metadata = bundle.metadata
    click.echo(
        f"Wrote {bundle.folder}. Classes: {', '.join(metadata.classes)}. "
        f"Malignant: {', '.join(metadata.malignant) or 'none'}."
    )
    if metadata.malignant and metadata.thresholds.malignant is None:
        click.echo("Too few images are malignant to set a threshold, so `suspicious` stays empty.")
