"""Options that several commands share."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click

from trt_skin.backends.select import NAMES, PRECISIONS

Decorator = Callable[[Any], Any]


def together(*options: Decorator) -> Decorator:
    """One decorator that adds all of `options`, in their order."""
    return lambda command: reduce(lambda done, option: option(done), reversed(options), command)


def output_option(text: str, required: bool = False) -> Decorator:
    folder = click.Path(file_okay=False, path_type=Path)
    return click.option("-o", "--output", metavar="DIR", type=folder, required=required, help=text)


# The arguments of `trt_skin.load`.
model_options = together(
    click.option("--model", metavar="BUNDLE", help="A bundle's folder.  [default: shipped]"),
    click.option("--engine", metavar="FILE", help="A TensorRT engine from `trt-skin build`."),
    click.option("--backend", type=click.Choice(NAMES), default="auto", show_default=True),
    click.option(
        "--device", metavar="cpu|cuda:N", multiple=True, help="Repeat it for several GPUs."
    ),
    click.option(
        "--precision", type=click.Choice(PRECISIONS), help="[default: the back end's own]"
    ),
    click.option("--device-decode", is_flag=True, help="Decode JPEGs on the GPU."),
    click.option(
        "--sensitivity",
        metavar="S",
        type=float,
        help="Set the threshold for `suspicious` from the bundle's curve, as in 0.95.",
    ),
    click.option("--threshold", metavar="T", type=float, help="Or set that threshold outright."),
)

pixel_size_option = click.option(
    "--pixel-size", metavar="MM", type=float, help="A pixel's side, for files that state none."
)
