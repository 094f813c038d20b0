"""Timing that survives a noisy machine: contenders take turns, and are compared round by round."""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np

Trial = Callable[[], float]  # does some work, and returns its figure
SETTLE = 0.05  # seconds for the last contender's threads to stop spinning


def seconds(work: Callable[..., object], *arguments: Any) -> float:
    """Every call that is timed returns host arrays, so a GPU has finished by then."""
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def interleave(trials: dict[str, Trial], rounds: int) -> dict[str, list[float]]:
    """Each trial's figure in each round. A different trial goes first each time."""
    figures: dict[str, list[float]] = {name: [] for name in trials}
    for turn in range(rounds):
        for name in islice(cycle(trials), turn, turn + len(trials)):
            time.sleep(SETTLE)
            figures[name].append(trials[name]())
    return figures


def ratio(top: Sequence[float], bottom: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(top, bottom, strict=True))


def milliseconds_each(
    work: Callable[[Any], object], inputs: Sequence[Any], span: float
) -> list[float]:
    """The time of each call, over whole passes through `inputs` for `span` seconds, once warm."""
    work(inputs[0])
    times, end = [], time.perf_counter() + span
    while True:
        times += [1000 * seconds(work, each) for each in inputs]
        if time.perf_counter() >= end:
            return times


def percentiles(times: Sequence[float]) -> dict[str, float]:
    found = {f"p{q}": float(np.percentile(times, q)) for q in (50, 90, 99)}
    return {**found, "calls": len(times)}
