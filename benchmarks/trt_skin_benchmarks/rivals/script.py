"""The script around every rival's networks: OpenCV in, full-size masks and a CSV out."""

import csv
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

# One uint8 RGB frame, [1, size, size, 3] → mask logits and class probabilities, for a batch of 1.
Networks = Callable[[NDArray[np.uint8]], tuple[NDArray[np.float32], NDArray[np.float32]]]
PNG = [cv2.IMWRITE_PNG_COMPRESSION, 1, cv2.IMWRITE_PNG_STRATEGY, cv2.IMWRITE_PNG_STRATEGY_RLE]
PNG += [cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_SUB]  # together, OpenCV's fast default


@dataclass(frozen=True)
class Rival:
    family: str  # rivals of one family differ only in how they are run
    runtime: str
    precision: str
    networks: Networks
    size: int
    workers: int
    threads: int  # for each worker's inference

    @property
    def name(self) -> str:
        form = "thread pool" if self.workers > 1 else "loop"
        return f"{self.family}, {self.runtime} {self.precision}, {form}"

    def settings(self) -> str:
        return (
            f"{self.workers} × {self.threads} threads, {self.precision}, cv2.imread, "
            f"INTER_AREA to {self.size}, PNG level 1 with RLE"
        )

    def analyse(self, file: Path) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        image = cv2.imread(str(file), cv2.IMREAD_COLOR_RGB)
        assert image is not None
        frame = cv2.resize(image, (self.size, self.size), interpolation=cv2.INTER_AREA)
        logits, probabilities = self.networks(np.asarray(frame[None], np.uint8))
        enlarged = cv2.resize(logits[0], (image.shape[1], image.shape[0]))
        return np.asarray(cv2.compare(enlarged, 0.0, cv2.CMP_GT)), probabilities[0]  # type: ignore[call-overload]

    def run(self, folder: Path, output: Path) -> None:
        def row(file: Path) -> list[object]:
            mask, probabilities = self.analyse(file)
            cv2.imwrite(str(output / f"{file.stem}_segmentation.png"), mask, PNG)
            return [file, probabilities.argmax(), *probabilities.tolist()]

        before = cv2.getNumThreads()
        cv2.setNumThreads(self.threads)
        with (
            (output / "results.csv").open("w", newline="", encoding="utf-8") as table,
            ThreadPoolExecutor(self.workers) as pool,
        ):
            csv.writer(table).writerows(pool.map(row, sorted(folder.iterdir())))
        cv2.setNumThreads(before)
