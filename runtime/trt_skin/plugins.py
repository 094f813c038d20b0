"""Entry points, which let the heavier packages extend a runtime that does not import them."""

from functools import cache
from importlib.metadata import EntryPoints, distribution
from typing import Any


@cache
def registered(group: str) -> EntryPoints:
    """The entry points of `commands`, `backends` or `services`, none of them loaded."""
    return distribution("trt-skin").entry_points.select(group=f"trt_skin.{group}")


def load_plugin(group: str, name: str) -> Any:
    return registered(group)[name].load()
