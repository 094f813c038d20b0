"""`trt-skin train`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from trt_skin.errors import needs_extra
from trt_skin.options import output_option, together
from trt_skin_training.configs import SEGMENTER_PRESETS, ClassifierConfig, SegmenterConfig

POSITIVE = click.IntRange(min=1)
DATA = click.argument("data", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))


@click.group()
def train() -> None:
    """Train the segmenter or the classifier.

    \b
    Example:
      trt-skin train segmenter data/manifest.csv -o runs/segmenter
    """


def run_options(epochs: int, batch_size: int, rate: float) -> Callable[[Any], Any]:
    """The options that both trainers take, with one's defaults."""
    return together(
        DATA,
        output_option("Folder for the checkpoints and metrics.jsonl.", required=True),
        click.option("--epochs", type=POSITIVE, default=epochs),
        click.option("--batch-size", type=click.IntRange(min=2), default=batch_size),
        click.option(
            "--learning-rate",
            type=click.FloatRange(0, min_open=True),
            default=rate,
            help="With --init, the default is a fifth of this.",
        ),
        click.option("--seed", type=click.IntRange(min=0), default=0),
        click.option("--device", help="cpu or cuda:N.  [default: a GPU if there is one]"),
        click.option(
            "--resume", is_flag=True, help="Go on after the last epoch; --epochs may change."
        ),
        click.option(
            "--init",
            metavar="BUNDLE",
            help="Start from this bundle's network and weights, or from 'shipped'.",
        ),
        click.option(
            "--pretrained/--no-pretrained", default=True, help="Start from timm's ImageNet weights."
        ),
        click.option("--frame-size", type=POSITIVE, help="Side that images are squashed to."),
    )


def given(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """Take `names` out of `options`, and return those that the user set."""
    values = {name: options.pop(name) for name in names}
    shape = {name: value for name, value in values.items() if value is not None}
    if shape and options["init"]:
        raise click.UsageError("--init fixes the network's shape: drop the options that set it")
    return shape


def start(config: SegmenterConfig | ClassifierConfig, options: dict[str, Any]) -> None:
    with needs_extra("train"):
        from trt_skin_training import runs
    source = click.get_current_context().get_parameter_source
    if options["init"] and source("learning_rate") is ParameterSource.DEFAULT:
        options["learning_rate"] /= 5
    runs.train(config, new_length=source("epochs") is not ParameterSource.DEFAULT, **options)


def parse_widths(text: str) -> tuple[int, ...]:
    return tuple(int(width) for width in text.split(","))


@train.command(context_settings={"show_default": True})
@run_options(epochs=30, batch_size=16, rate=1.5e-3)
@click.option(
    "--preset",
    type=click.Choice(list(SEGMENTER_PRESETS)),
    help="The shape that the options below adjust.  [default: shipped]",
)
@click.option("--size", type=POSITIVE, help="Side of the network's input; divides the frame's.")
@click.option("--widths", type=parse_widths, metavar="N,N,...", help="Channels, finest first.")
@click.option("--encoder", help="A timm network to use as the encoder.")
@click.option("--first-stride", type=POSITIVE, help="The encoder's stride at the finest level.")
@click.option("--subpixels", type=POSITIVE, help="Logits along each axis of a finest pixel.")
@click.option("--scfc/--no-scfc", default=None, help="SCFCConv, or a plain convolution.")
@click.option("--fsf/--no-fsf", default=None, help="FSFConv, or plain skip connections.")
@click.option("--farm/--no-farm", default=None, help="FARM at the deepest level.")
@click.option("--aggregation/--no-aggregation", default=None, help="The ECA aggregation branch.")
def segmenter(**options: Any) -> None:
    """Train AFCF-Net on the masks in DATA: manifests, or public sets' own folders.

    \b
    Example:
      trt-skin train segmenter isic2017/manifest.csv -o runs/segmenter --epochs 12
    """
    sizes = ("frame_size", "size", "widths", "encoder", "first_stride", "subpixels")
    shape = given(options, "preset", *sizes, "scfc", "fsf", "farm", "aggregation")
    config = replace(SEGMENTER_PRESETS[shape.pop("preset", "shipped")], **shape)
    start(config, options)


@train.command(context_settings={"show_default": True})
@run_options(epochs=16, batch_size=32, rate=5e-4)
@click.option("--backbone", help=f"A timm network.  [default: {ClassifierConfig.backbone}]")
@click.option("--crop-size", type=click.IntRange(min=32), help="Side of the backbone's input.")
@click.option(
    "--consistency",
    type=click.FloatRange(min=0),
    default=0.0,
    help="Weight of a loss that keeps the features of a re-saved JPEG alike. It doubles the time.",
)
def classifier(**options: Any) -> None:
    """Fine-tune a backbone on the labelled images in DATA. `export` then fits its KELM.

    \b
    Example:
      trt-skin train classifier ham10000/manifest.csv -o runs/classifier
    """
    config = ClassifierConfig(**given(options, "backbone", "frame_size", "crop_size"))
    start(config, options)
