"""Options that several commands share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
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


def _add_to_glossary(context: click.Context, option: click.Parameter, given: Sequence[str]) -> None:
    from trt_skin.sources.manifests import COLUMNS, Glossary

    pairs: dict[str, str] = {}
    for text in given:
        # A column's title, or a label as written, may itself hold an equals sign.
        left, sign, right = (
            text.partition("=") if option.name == "columns" else text.rpartition("=")
        )
        left, right = left.strip(), right.strip()
        if not (sign and left):
            raise click.BadParameter(f"'{text}' is not {option.metavar}.")
        if option.name == "columns" and (left := left.lower()) not in COLUMNS:
            raise click.BadParameter(f"'{left}' is no role: choose from {', '.join(COLUMNS)}.")
        if pairs.setdefault(left, right) != right:
            raise click.BadParameter(f"'{left}' is given twice.")
    glossary = context.params.get("glossary", Glossary())
    context.params["glossary"] = replace(glossary, **{str(option.name): pairs})


def _glossary_option(flag: str, name: str, metavar: str, text: str) -> Decorator:
    return click.option(
        flag,
        name,
        metavar=metavar,
        multiple=True,
        expose_value=False,
        callback=_add_to_glossary,
        help=text,
    )


# Both reach the command as one argument, `glossary`.
data_options = together(
    _glossary_option(
        "--column",
        "columns",
        "ROLE=NAME",
        "The table's column for image, mask, label, malignant, lesion, patient, group, split or "
        "type; repeatable.",
    ),
    _glossary_option("--map", "labels", "OLD=NEW", "Read the label OLD as NEW; repeatable."),
)
