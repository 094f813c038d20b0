"""The script around a rival's networks: OpenCV in, full-size masks and a CSV out."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

# One uint8 RGB frame, [1, size, size, 3] → mask logits, class probabilities and perhaps more.
Networks = Callable[[Any], Sequence[NDArray[np.float32]]]
_PNG = [cv2.IMWRITE_PNG_COMPRESSION, 1, cv2.IMWRITE_PNG_STRATEGY, cv2.IMWRITE_PNG_STRATEGY_RLE]
_PNG += [cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_SUB]  # together, OpenCV's fast default


@dataclass(frozen=True)
class Rival:
    family: str  # rivals of one family differ only in how they are run
    form: str
    settings: str
    run: Any  # a `Script`, or another `Contender`

    @property
    def name(self) -> str:
        return f"{self.family}, {self.form}"


@dataclass(frozen=True)
class Script:
    networks: Networks
    size: int
    workers: int = 1  # threads, each with an image of its own
    masks: bool = True

    def analyse(self, file: Path) -> tuple[Any, NDArray[np.float32]]:
        image = cv2.imread(str(file), cv2.IMREAD_COLOR_RGB)
        assert image is not None
        frame = cv2.resize(image, (self.size, self.size), interpolation=cv2.INTER_AREA)
        logits, probabilities, *_ = self.networks(frame[None])
        if not self.masks:
            return None, probabilities[0]
        enlarged = cv2.resize(logits[0], (image.shape[1], image.shape[0]))
        return cv2.compare(enlarged, 0.0, cv2.CMP_GT), probabilities[0]  # type: ignore[call-overload]

    def __call__(self, folder: Path, output: Path) -> None:
        def row(file: Path) -> list[object]:
            mask, probabilities = self.analyse(file)
            if self.masks:
                write_mask(output, file, mask)
            return [file, probabilities.argmax(), *probabilities.tolist()]

        files = sorted(folder.iterdir())
        if self.workers == 1:
            return write_rows(output, map(row, files))
        with opencv_threads(1), ThreadPoolExecutor(self.workers) as pool:
            write_rows(output, pool.map(row, files))


def write_mask(output: Path, file: Path, mask: Any) -> None:
    cv2.imwrite(str(output / f"{file.stem}_segmentation.png"), mask, _PNG)


def write_rows(output: Path, rows: Iterable[Sequence[object]]) -> None:
    with (output / "results.csv").open("w", newline="", encoding="utf-8") as table:
        csv.writer(table).writerows(rows)


@contextmanager
def opencv_threads(count: int) -> Iterator[None]:
    before = cv2.getNumThreads()
    cv2.setNumThreads(count)
    try:
        yield
    finally:
        cv2.setNumThreads(before)
