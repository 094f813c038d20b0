"""`trt-skin evaluate`."""

from pathlib import Path
from typing import Any

import click

from trt_skin.cli.options import model_options, output_option


@click.command(context_settings={"show_default": True})
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--split", type=click.Choice(["train", "val", "test", "all"]), default="test")
@output_option("Write evaluation.json, evaluation.csv and evaluation.html here.")
@click.option("--overwrite", is_flag=True, help="Replace an evaluation that is in DIR.")
@click.option("--by", metavar="COLUMN", multiple=True, help="Break the figures down; repeatable.")
@model_options
@click.option("--against", metavar="BUNDLE", help="Compare with this bundle, or with 'shipped'.")
def evaluate(**options: Any) -> None:
    """Score a bundle, as `infer` runs it, on DATA: a manifest or a public set's own folder.

    \b
    Example:
      trt-skin evaluate ham10000/manifest.csv --by sex -o scores
    """
    from trt_skin_training.evaluation import run

    run.evaluate(**options)
