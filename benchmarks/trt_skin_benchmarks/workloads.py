"""The files that a benchmark runs on: the user's, or generated ones."""

import random
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from trt_skin import synthetic
from trt_skin.decode import read_frame
from trt_skin.errors import ImageError, TrtSkinError
from trt_skin.sources import Listing

MOST_FILES, MOST_LISTED = 48, 100_000
LARGE = 1_000_000  # pixels
_GENERATED = [(600, 450)] * 12 + [(1280, 960), (2048, 1536), (3008, 2000), (4288, 2848)]


@dataclass(frozen=True)
class Workload:
    name: str  # "small" or "large"
    files: tuple[Path, ...]
    megapixels: tuple[float, ...]
    scratch: Path

    def describe(self) -> dict[str, object]:
        return {
            "files": len(self.files),
            "megapixels": [min(self.megapixels), max(self.megapixels)],
            "mean_kilobytes": sum(f.stat().st_size for f in self.files) / len(self.files) / 1000,
        }

    @cache  # noqa: B019
    def folder(self, passes: int) -> Path:
        """A folder that holds each file `passes` times, as hard links."""
        folder = self.scratch / f"{self.name}-{passes}"
        folder.mkdir()
        for index, file in enumerate(self.files * passes):
            (folder / f"{index:06}{file.suffix}").hardlink_to(file)
        return folder


def workloads(sources: Sequence[str], scratch: Path) -> list[Workload]:
    """The files below a megapixel and those above, copied to `scratch`."""
    sized: dict[str, dict[Path, float]] = {"small": {}, "large": {}}
    for file in _copied(sources, scratch) if sources else _generated(scratch):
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
    return [Workload(n, tuple(f), tuple(f.values()), scratch) for n, f in sized.items() if f]


def _copied(sources: Sequence[str], scratch: Path) -> list[Path]:
    listing = Listing(sources)
    listing.check_sources()
    items = islice(listing.inputs(), MOST_LISTED)
    files = [Path(i.source) for i in items if i.kind == "image" and Path(i.source).is_file()]
    chosen = random.Random(0).sample(files, min(len(files), MOST_FILES))
    return [shutil.copyfile(f, scratch / f"{i}{f.suffix}") for i, f in enumerate(chosen)]


def _generated(scratch: Path) -> list[Path]:
    files = []
    for seed, (width, height) in enumerate(_GENERATED):
        pixels = cv2.resize(synthetic.draw(seed, 600, 450)[0], (width, height))
        # Sensor noise keeps a large file as costly to decode as a camera's.
        noise = np.random.default_rng(seed).integers(0, 5, pixels.shape, np.uint8)
        files.append(scratch / f"{seed}.jpg")
        content = cv2.imencode(".jpg", cv2.add(pixels, noise)[..., ::-1])[1]
        files[-1].write_bytes(content.tobytes())
    return files
