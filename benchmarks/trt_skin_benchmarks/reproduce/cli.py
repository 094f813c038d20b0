"""`trt-skin reproduce`."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from trt_skin.cli.options import output_option, together
from trt_skin.errors import needs_extra
from trt_skin.files import write_atomically
from trt_skin_training.cli import DEVICE, EXISTING, POSITIVE, show_progress
from trt_skin_training.configs import AFCF_SCHEDULE, CLASSIFIER_PRESETS, KHAN_SCHEDULES

DEFAULTS = {"show_default": True}

study_options = together(
    click.argument("data", type=EXISTING),
    output_option("Folder for the tables, and for the cache that a run resumes from.", True),
    DEVICE,
)
split_option = click.option(
    "--split", type=click.Choice(["val", "test"]), default="val", help="The split to score."
)
stage_options = together(
    click.option(
        "--backbone",
        "backbones",
        metavar="NAME,...",
        default=CLASSIFIER_PRESETS["khan"].backbone,
        help="One or more timm networks.",
    ),
    click.option("--pretrained/--no-pretrained", default=True, help="Use ImageNet weights."),
    click.option("--saliency-size", type=POSITIVE, default=224, help="The saliency CNN's input."),
    click.option("--saliency-epochs", type=POSITIVE, default=KHAN_SCHEDULES["segmenter"].epochs),
)


@click.group()
def reproduce() -> None:
    """Measure the two papers' methods. The defaults are the papers', and need a GPU or days.

    \b
    Example:
      trt-skin reproduce afcf isic2017 --size 96 --epochs 12 --learning-rate 3e-3 -o study
    """
    show_progress()


@reproduce.command(context_settings=DEFAULTS)
@study_options
@split_option
@click.option("--size", type=POSITIVE, default=256, help="Side of the network's input.")
@click.option("--epochs", type=POSITIVE, default=AFCF_SCHEDULE.epochs)
@click.option(
    "--learning-rate", type=click.FloatRange(0, min_open=True), default=AFCF_SCHEDULE.learning_rate
)
@click.option("--seeds", type=POSITIVE, default=1, help="Runs of each network, to average.")
def afcf(data: Path, size: int, epochs: int, learning_rate: float, seeds: int, **rest: Any) -> None:
    """Train AFCF-Net on the masks in DATA, with each block alone and with all.

    \b
    Example:
      trt-skin reproduce afcf isic2017 -o study
    """
    with needs_extra("train"):
        from trt_skin_benchmarks.reproduce.afcf import ablation
    study = _study(rest)
    schedule = replace(AFCF_SCHEDULE, epochs=epochs, learning_rate=learning_rate)
    _report(study.folder, [ablation(study, data, size, schedule, seeds)])


@reproduce.command(context_settings=DEFAULTS)
@study_options
@split_option
@stage_options
@click.option(
    "--epochs",
    type=click.IntRange(min=0),
    default=KHAN_SCHEDULES["classifier"].epochs,
    help="Of fine-tuning; 0 keeps the backbones frozen.",
)
@click.option("--masks", multiple=True, type=EXISTING, help="Score masks on this data set too.")
def khan(masks: tuple[Path, ...], **options: Any) -> None:
    """Run each stage of Khan et al.'s method on the labelled images in DATA, against controls.

    \b
    Example:
      trt-skin reproduce khan ham10000 --masks isic2017 --epochs 0 -o study
    """
    with needs_extra("train"):
        from trt_skin_benchmarks.reproduce.khan_labels import classification
        from trt_skin_benchmarks.reproduce.khan_masks import segmentation
        from trt_skin_benchmarks.reproduce.stages import Stages
    stages = Stages(_study(options), **options)
    datasets = stages.with_masks(masks)
    _report(stages.study.folder, [*classification(stages), segmentation(stages, datasets)])


@reproduce.command(context_settings=DEFAULTS)
@study_options
@stage_options
def leakage(**options: Any) -> None:
    """Score Khan et al.'s classifier on a random split, as they do, and on two stricter ones.

    It divides the train split of DATA alone, and keeps the backbones frozen.

    \b
    Example:
      trt-skin reproduce leakage ham10000 -o study
    """
    with needs_extra("train"):
        from trt_skin_benchmarks.reproduce import khan_labels
        from trt_skin_benchmarks.reproduce.stages import Stages
    stages = Stages(_study(options), **options)
    _report(stages.study.folder, [khan_labels.leakage(stages)])


def _study(options: dict[str, Any]) -> Any:
    """Take a study's own options out of `options`."""
    from trt_skin_benchmarks.reproduce.study import Study

    return Study(options.pop("output"), options.pop("split", "val"), options.pop("device"))


def _report(folder: Path, tables: Iterable[object]) -> None:
    context, text = click.get_current_context(), "\n\n".join(map(str, tables))
    names = sorted(context.params.keys() - {"data", "masks", "output"})
    settings = ", ".join(f"{name} {context.params[name]}" for name in names)
    write_atomically(folder / f"{context.command.name}.txt", f"{settings}\n\n{text}\n".encode())
    click.echo(text)
