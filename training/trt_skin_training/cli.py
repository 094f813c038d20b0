"""`trt-skin train`."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from trt_skin.bundle import CONTOUR, Bundle
from trt_skin.cli.options import data_options, output_option, together
from trt_skin.errors import needs_extra
from trt_skin_training.configs import (
    AFCF_SCHEDULE,
    CLASSIFIER_PRESETS,
    KHAN_SCHEDULES,
    SEGMENTER_PRESETS,
    ClassifierConfig,
    Config,
)

POSITIVE = click.IntRange(min=1)
EXISTING = click.Path(exists=True, path_type=Path)
DATA = click.argument("data", nargs=-1, required=True, type=EXISTING)
DEVICE = click.option("--device", help="cpu or cuda:N.  [default: a GPU if there is one]")


@click.group()
def train() -> None:
    """Train the segmenter or the classifier.

    \b
    Example:
      trt-skin train segmenter data/manifest.csv -o runs/segmenter
    """
    show_progress()


def show_progress() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("trt_skin.train").setLevel(logging.INFO)


def run_options(epochs: int, batch_size: int, rate: float) -> Callable[[Any], Any]:
    """The options that both trainers take, with one's defaults."""
    return together(
        DATA,
        data_options,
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
        DEVICE,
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
        click.option(
            "--freeze",
            metavar="SHARE",
            type=click.FloatRange(0, 1),
            default=0.0,
            help="Keep this share of a pretrained network's layers, from its input on.",
        ),
        click.option(
            "--outliner",
            metavar="BUNDLE",
            help="Draw the masks that DATA lacks with this bundle, or with 'shipped'.",
        ),
        click.option("--frame-size", type=POSITIVE, help="Side that images are squashed to."),
        click.option("--lcchiv/--no-lcchiv", default=None, help="Enhance the contrast first."),
    )


def start(presets: Mapping[str, Config], options: dict[str, Any]) -> None:
    """Train the preset, as adjusted by those of `options` that are a network's settings."""
    settings = {"preset"}.union(*map(asdict, presets.values()))
    shape = {n: v for n in sorted(settings) if (v := options.pop(n, None)) is not None}
    if shape and options["init"]:
        raise click.UsageError("--init fixes the network's shape: drop the options that set it")
    preset = shape.pop("preset", None) or _preset_of(options["init"])
    foreign = [name for name in shape if name not in asdict(presets[preset])]
    foreign += ["paper_recipe"] * (preset == "khan" and options.get("paper_recipe", False))
    if foreign:
        raise click.UsageError(f"The {preset} preset has no --{foreign[0].replace('_', '-')}.")

    source = click.get_current_context().get_parameter_source
    unset = {name for name in options if source(name) is ParameterSource.DEFAULT}
    if preset == "khan" or options.get("paper_recipe"):
        schedule = KHAN_SCHEDULES[presets[preset].kind] if preset == "khan" else AFCF_SCHEDULE
        options |= {name: value for name, value in asdict(schedule).items() if name in unset}
    if options["init"] and "learning_rate" in unset:
        options["learning_rate"] /= 5
    with needs_extra("train"):
        from trt_skin_training.train import runs
    base = presets[preset]
    base = runs.resumed_config(base, options["output"]) if options["resume"] else base
    runs.train(replace(base, **shape), new_length="epochs" not in unset, **options)


def _preset_of(init: str | None) -> str:
    if init in (None, "shipped"):
        return "shipped"
    return "khan" if CONTOUR in Bundle.open(init).metadata.host_steps else "shipped"


def preset_option(presets: Mapping[str, Config]) -> Callable[[Any], Any]:
    return click.option(
        "--preset",
        type=click.Choice(list(presets)),
        help="What the other options adjust. khan has its own schedule too.  [default: shipped]",
    )


def parse_widths(text: str) -> tuple[int, ...]:
    return tuple(int(width) for width in text.split(","))


@train.command(context_settings={"show_default": True})
@run_options(epochs=30, batch_size=16, rate=1.5e-3)
@preset_option(SEGMENTER_PRESETS)
@click.option("--size", type=POSITIVE, help="Side of the network's input; divides the frame's.")
@click.option("--widths", type=parse_widths, metavar="N,N,...", help="Channels, finest first.")
@click.option("--encoder", help="A timm network to use as the encoder.")
@click.option("--first-stride", type=POSITIVE, help="The encoder's stride at the finest level.")
@click.option("--subpixels", type=POSITIVE, help="Logits along each axis of a finest pixel.")
@click.option("--smooth/--no-smooth", default=None, help="Average each logit with its neighbours.")
@click.option("--scfc/--no-scfc", default=None, help="SCFCConv, or a plain convolution.")
@click.option("--fsf/--no-fsf", default=None, help="FSFConv, or plain skip connections.")
@click.option("--farm/--no-farm", default=None, help="FARM at the deepest level.")
@click.option("--aggregation/--no-aggregation", default=None, help="The ECA aggregation branch.")
@click.option("--paper-recipe", is_flag=True, help="AFCF-Net's own augmentation and schedule.")
def segmenter(**options: Any) -> None:
    """Train AFCF-Net on the masks in DATA.

    DATA is manifests, or public sets' own folders. With --preset khan, the saliency CNN is
    trained instead, on the labels.

    \b
    Example:
      trt-skin train segmenter isic2017/manifest.csv -o runs/segmenter --epochs 12
    """
    start(SEGMENTER_PRESETS, options)


@train.command(context_settings={"show_default": True})
@run_options(epochs=16, batch_size=32, rate=5e-4)
@preset_option(CLASSIFIER_PRESETS)
@click.option(
    "--backbone",
    metavar="NAME,...",
    help=f"One or more timm networks.  [default: {ClassifierConfig.backbone}]",
)
@click.option("--crop-size", type=click.IntRange(min=32), help="Side of the backbone's input.")
@click.option("--masked/--no-masked", default=None, help="Black out the skin around the lesion.")
@click.option(
    "--flips/--no-flips",
    default=None,
    help="Balance the classes by flipped copies, with no other augmentation.",
)
@click.option(
    "--consistency",
    type=click.FloatRange(min=0),
    default=0.0,
    help="Weight of a loss that keeps the features of a re-saved JPEG alike. It doubles the time.",
)
@click.option(
    "--teacher",
    multiple=True,
    type=EXISTING,
    help="A classifier's run, to learn its logits and features too; repeatable.",
)
@click.option(
    "--same-views",
    metavar="SHARE",
    type=click.FloatRange(0, 1),
    default=1.0,
    help="The teacher sees the augmented crops in this last share of the epochs. Less is quicker.",
)
def classifier(**options: Any) -> None:
    """Fine-tune a backbone on the labelled images in DATA. `export` then fits its KELM.

    \b
    Example:
      trt-skin train classifier ham10000/manifest.csv -o runs/classifier
    """
    if options["teacher"] and options["consistency"]:
        raise click.UsageError("Give --teacher or --consistency, not both.")
    start(CLASSIFIER_PRESETS, options)
