"""From the network's small logits to a mask of the original image's size."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Box = tuple[int, int, int, int]  # x, y, width, height


@dataclass(frozen=True, slots=True)
class Runs:
    """A mask as stretches of lesion pixels in reading order: `start <= x < stop` in each `row`.

    An image has thousands of times fewer runs than pixels, so files and measures start here.
    """

    row: NDArray[np.int64]
    start: NDArray[np.int64]
    stop: NDArray[np.int64]
    width: int
    height: int

    @classmethod
    def from_logits(cls, logits: NDArray[np.float32], width: int, height: int) -> "Runs":
        """Where the logits are above 0, once enlarged bilinearly with half-pixel centres.

        Only the rows are interpolated. Along a row the logits are straight lines between their
        samples, so each edge of the lesion is where one such line crosses 0.
        """
        size = logits.shape[1]
        padded = np.full((logits.shape[0], size + 2), -1, np.float32)
        padded[:, 1:-1] = logits
        values = cv2.resize(padded, (size + 2, height), interpolation=cv2.INTER_LINEAR).ravel()
        inside = values > 0
        crossing = (inside[:-1] != inside[1:]).nonzero()[0]
        row, column = np.divmod(crossing, size + 2)
        before, after = values[crossing], values[crossing + 1]
        x = _sample_positions(size, width)[column] + before / (before - after) * (width / size)
        start = np.maximum(np.floor(x[0::2]) + 1, 0).astype(np.int64)
        stop = np.minimum(np.ceil(x[1::2]), width).astype(np.int64)
        kept = start < stop
        return cls(row[0::2][kept], start[kept], stop[kept], width, height)

    @classmethod
    def empty(cls, width: int, height: int) -> "Runs":
        none = np.zeros(0, np.int64)
        return cls(none, none, none, width, height)

    def lengths(self, margin: int = 0) -> NDArray[np.int64]:
        """Background and lesion in turn, along the rows laid end to end, each after a margin."""
        stride = self.width + margin
        offset = self.row * stride + margin
        edges = np.empty(2 * len(offset) + 2, np.int64)
        edges[0], edges[-1] = 0, stride * self.height
        edges[1:-1:2] = offset + self.start
        edges[2:-1:2] = offset + self.stop
        return edges[1:] - edges[:-1]

    def to_array(self) -> NDArray[np.bool_]:
        lengths = self.lengths()
        return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(self.height, self.width)

    def box(self) -> Box:
        """The bounding box of a mask that is not empty."""
        x, y = int(self.start.min()), int(self.row[0])
        return x, y, int(self.stop.max()) - x, int(self.row[-1]) + 1 - y

    def outline(self) -> list[NDArray[Any]]:
        """The border pixels of every region and hole, as polygons of (x, y)."""
        if not len(self.row):
            return []
        x, y, width, height = self.box()
        box = Runs(self.row - y, self.start - x, self.stop - x, width, height).to_array()
        borders, _ = cv2.findContours(
            box.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(x, y)
        )
        return [border.reshape(-1, 2) for border in borders]

    def largest_region(self) -> "Runs":
        """That region alone, with its holes filled."""
        borders = self.outline()
        if len(borders) <= 1:
            return self
        border = max(borders, key=cv2.contourArea)
        x, y, width, height = cv2.boundingRect(border)
        box = np.zeros((height, width + 2), np.uint8)  # with a margin, so that every run ends
        cv2.fillPoly(box, [border], 1, offset=(1 - x, -y))
        flat = box.ravel()
        row, column = np.divmod((flat[:-1] != flat[1:]).nonzero()[0], width + 2)
        return Runs(row[0::2] + y, column[0::2] + x, column[1::2] + x, self.width, self.height)


def full_mask(logits: NDArray[np.float32], width: int, height: int) -> NDArray[np.bool_]:
    """The mask as [height, width] booleans."""
    return Runs.from_logits(logits, width, height).to_array()


@lru_cache(maxsize=64)
def _sample_positions(size: int, width: int) -> NDArray[np.float64]:
    """Each padded column's x in the image. The outer samples hold as far as the image's edges."""
    positions = (np.arange(-1, size + 1) + 0.5) * (width / size) - 0.5
    positions[0], positions[size] = -np.inf, np.inf
    return positions
