"""Decoded frames and masks, held in a temporary file that the system pages in as needed."""

import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from tqdm import tqdm

from trt_skin.backends.host_steps.lcchiv import enhance
from trt_skin.decode import Decoded, read_frame
from trt_skin.errors import ImageError
from trt_skin_training.data.flips import flipped
from trt_skin_training.data.samples import Sample

_FEW_LEVELS = 4


def read_mask(path: Path) -> NDArray[np.bool_]:
    """An upright mask, whether saved as 0/1, 0/255, 16 bits, a palette or RGB.

    The lesion is the brighter part, with what is transparent as the darkest.
    """
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, Image.DecompressionBombError) as error:
        raise ImageError(f"cannot read the mask {path}: {error}") from error
    if image.mode in ("1", "L", "I", "I;16", "F"):
        values = np.asarray(image)
    else:
        colours = np.asarray(image.convert("RGBA"))
        alpha = colours[..., 3]
        values = colours[..., :3].max(2) * (alpha > 127)
        values = values if values.any() or alpha.min() == alpha.max() else alpha
    # A soft or compressed edge has many levels. A few mean several kinds of region.
    few = image.mode != "I;16" and len(image.getcolors(_FEW_LEVELS) or ()) > 2
    if few and len(levels := np.unique(values)) > 2:
        raise ImageError(f"the mask {path} has the levels {levels.tolist()}: save it with two")
    low, high = float(values.min()), float(values.max())
    return values > ((low + high) / 2 if low < high else 0)


def frame_of(sample: Sample, size: int) -> Decoded:
    try:
        decoded = read_frame(sample.image, size)
    except ImageError as error:
        raise ImageError(f"{sample.image}: {error}") from error
    return replace(decoded, frame=flipped(decoded.frame, sample.view))


class Frames:
    """`images`, [N, size, size, 3], and `masks`, [N, size, size] in 0 to 255 (0 where absent)."""

    def __init__(self, samples: Sequence[Sample], size: int, lcchiv: bool = False) -> None:
        self.samples, self._lcchiv = list(samples), lcchiv
        with tempfile.TemporaryFile() as images, tempfile.TemporaryFile() as masks:
            self.images = np.memmap(images, np.uint8, "w+", shape=(len(samples), size, size, 3))
            self.masks = np.memmap(masks, np.uint8, "w+", shape=(len(samples), size, size))
        with ThreadPoolExecutor() as pool:
            loaded = pool.map(self._load, range(len(samples)))
            for _ in tqdm(loaded, "Reading", len(samples), leave=False, disable=None):
                pass

    def __len__(self) -> int:
        return len(self.samples)

    def _load(self, index: int) -> None:
        sample, size = self.samples[index], self.images.shape[1]
        decoded = frame_of(sample, size)
        self.images[index] = enhance(decoded.frame) if self._lcchiv else decoded.frame
        if sample.mask:
            mask = true_mask(sample, decoded.width, decoded.height)
            grey = flipped(mask, sample.view).astype(np.uint8) * 255
            self.masks[index] = cv2.resize(grey, (size, size), interpolation=cv2.INTER_AREA)


def true_mask(sample: Sample, width: int, height: int) -> NDArray[np.bool_]:
    """The mask of a sample that has one, which must be of its upright image's size."""
    assert sample.mask is not None
    mask = read_mask(sample.mask)
    if mask.shape != (height, width):
        raise ImageError(
            f"the mask {sample.mask} is {mask.shape[1]}×{mask.shape[0]}, but its upright image "
            f"is {width}×{height}: save both at one size and orientation"
        )
    return mask
