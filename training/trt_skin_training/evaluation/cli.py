"""`trt-skin evaluate`."""

from pathlib import Path
from typing import Any

import click

from trt_skin.cli.options import data_options, model_options, output_option


@click.command(context_settings={"show_default": True})
@click.argument("data", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--split", type=click.Choice(["train", "val", "test", "all"]), default="test")
@output_option("Write evaluation.json, evaluation.csv and evaluation.html here.")
@click.option("--overwrite", is_flag=True, help="Replace an evaluation that is in DIR.")
@click.option("--by", metavar="COLUMN", multiple=True, help="Break the figures down; repeatable.")
@data_options
@model_options
@click.option("--against", metavar="BUNDLE", help="Compare with this bundle, or with 'shipped'.")
def evaluate(**options: Any) -> None:
    """Score a bundle, as `infer` runs it, and find the thresholds that suit your images.

    DATA is a table of images (CSV or a workbook) or a folder: of classes, of images and masks, or
    of a public set. Several are reported apart.

    \b
    Example:
      trt-skin evaluate clinic --split all --by site -o scores
    """
    from trt_skin_training.evaluation import run

    run.evaluate(**options)
