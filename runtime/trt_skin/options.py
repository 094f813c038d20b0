"""The options with which a command chooses a model. They are the arguments of `load`."""

from collections.abc import Callable
from typing import Any

import click

from trt_skin.backends import NAMES, PRECISIONS

_OPTIONS = (
    click.option(
        "--model", metavar="BUNDLE", help="A bundle's folder.  [default: the shipped model]"
    ),
    click.option("--engine", metavar="FILE", help="A TensorRT engine from `trt-skin build`."),
    click.option("--backend", type=click.Choice(NAMES), default="auto", show_default=True),
    click.option(
        "--device", metavar="cpu|cuda:N", multiple=True, help="Repeat it for several GPUs."
    ),
    click.option(
        "--precision", type=click.Choice(PRECISIONS), help="[default: the back end's own]"
    ),
    click.option("--device-decode", is_flag=True, help="Decode JPEGs on the GPU."),
)


def model_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
