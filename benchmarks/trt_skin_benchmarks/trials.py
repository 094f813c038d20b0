"""The files that a benchmark runs on, and timing that survives a noisy machine.

Contenders take turns, and are compared round by round.
"""

import math
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from trt_skin import synthetic
from trt_skin.decode import read_frame
from trt_skin.errors import ImageError, TrtSkinError
from trt_skin.sources import Listing

MOST_FILES, MOST_LISTED = 48, 100_000
LARGE = 1_000_000  # pixels
SMALL_SIZE = (600, 450)  # as in HAM10000
_GENERATED = [SMALL_SIZE] * 12 + [(1280, 960), (2048, 1536), (3008, 2000), (4288, 2848)]
_MOST_LINKS = 1000  # NTFS allows a file 1,023
_SETTLE = 0.05  # seconds for the last contender's threads to stop spinning

Contender = Callable[[Path, Path], object]  # from a folder of images to an empty output folder
Trial = Callable[[], float]  # does some work, and returns its figure
Clock = Callable[[], float]


@dataclass(frozen=True)
class Workload:
    name: str
    files: tuple[Path, ...]
    scratch: Path
    megapixels: tuple[float, ...] = ()
    stills: int = 1  # in each file
    _folders: dict[int, Path] = field(default_factory=dict, init=False)

    def describe(self) -> dict[str, object]:
        return {
            "files": len(self.files),
            "megapixels": [min(self.megapixels), max(self.megapixels)],
            "mean_kilobytes": statistics.mean(f.stat().st_size for f in self.files) / 1000,
        }

    def folder(self, count: int) -> Path:
        """A folder of `count` files: hard links to ours in turn, named as `--isic` needs."""
        if count not in self._folders:
            folder = Path(tempfile.mkdtemp(prefix=self.name, dir=self.scratch))
            copies: dict[Path, Path] = {}
            for index, file in enumerate(islice(cycle(self.files), count)):
                path = folder / f"ISIC_{index:07}{file.suffix}"
                if index // len(self.files) % _MOST_LINKS:
                    path.hardlink_to(copies[file])
                else:
                    copies[file] = shutil.copyfile(file, path)
            self._folders[count] = folder
        return self._folders[count]

    def trial(self, contender: Contender, span: float, clock: Clock = time.perf_counter) -> Trial:
        """Images a second, once warm, over as many whole passes as fill `span` seconds."""

        def timed(passes: int, clock: Clock = time.perf_counter) -> float:
            folder = self.folder(passes * len(self.files))
            with tempfile.TemporaryDirectory(dir=self.scratch) as output:
                return seconds(contender, folder, Path(output), clock=clock)

        passes = max(1, math.ceil(span / min(timed(1), timed(1))))
        # Windows counts CPU time in steps of 16 ms, so a short trial may seem to take none.
        return lambda: passes * len(self.files) * self.stills / max(timed(passes, clock), 1e-6)


def workloads(sources: Sequence[str], scratch: Path) -> list[Workload]:
    """Of the user's files or generated ones: those below a megapixel, then those above."""
    sized: dict[str, dict[Path, float]] = {"small": {}, "large": {}}
    for file in _chosen(sources) if sources else generated(_GENERATED, scratch):
        try:
            decoded = read_frame(file, 32)
        except ImageError:
            continue
        pixels = decoded.width * decoded.height
        sized["large" if pixels >= LARGE else "small"][file] = pixels / 1e6
    if not any(sized.values()):
        raise TrtSkinError(
            f"found no readable image files in {', '.join(sources)}: "
            "give files or folders, or no source for generated images"
        )
    return [Workload(n, tuple(f), scratch, tuple(f.values())) for n, f in sized.items() if f]


def _chosen(sources: Sequence[str]) -> list[Path]:
    listing = Listing(sources)
    listing.check_sources()
    inputs = islice(listing.inputs(), MOST_LISTED)
    files = [Path(i.source) for i in inputs if i.kind == "image" and Path(i.source).is_file()]
    return random.Random(0).sample(files, min(len(files), MOST_FILES))


def generated(sizes: Sequence[tuple[int, int]], folder: Path) -> Iterator[Path]:
    """A JPEG of a drawn lesion at each width and height."""
    for seed, size in enumerate(sizes):
        pixels = cv2.resize(synthetic.draw(seed, *SMALL_SIZE)[0], size)
        # Sensor noise keeps a large file as costly to decode as a camera's.
        noise = np.random.default_rng(seed).integers(0, 5, pixels.shape, np.uint8)
        path = folder / f"generated_{seed}.jpg"
        path.write_bytes(cv2.imencode(".jpg", cv2.add(pixels, noise)[..., ::-1])[1].tobytes())
        yield path


def seconds(
    work: Callable[..., object], *arguments: Any, clock: Clock = time.perf_counter
) -> float:
    """Every call that is timed returns host arrays, so a GPU has finished by then."""
    start = clock()
    work(*arguments)
    return clock() - start


def interleave(trials: dict[str, Trial], rounds: int) -> dict[str, list[float]]:
    """Each trial's figure in each round. A different trial goes first each time."""
    figures: dict[str, list[float]] = {name: [] for name in trials}
    for turn in range(rounds):
        for name in islice(cycle(trials), turn, turn + len(trials)):
            time.sleep(_SETTLE)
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


def median_ms(work: Callable[[Any], object], inputs: Sequence[Any], span: float) -> float:
    return statistics.median(milliseconds_each(work, inputs, span))
