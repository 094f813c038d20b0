"""Which images a bundle has learnt from, so that none of them is scored as new.

A fingerprint is 128 bits: the signs of fixed random sums over an image's fine texture, in grey and
with its contrast levelled. Resizing and saving change few of them. They hold no colour, brightness
or name, and are far too few to draw a picture from.
"""

import base64
import hashlib
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from trt_skin.bundle import PUBLIC_FINGERPRINTS, Bundle
from trt_skin.errors import BundleError
from trt_skin.files import write_atomically
from trt_skin_training.data.dataset import Dataset
from trt_skin_training.data.frames import frame_of
from trt_skin_training.data.samples import Sample

# In a bundle's `training` record.
_ISIC_NUMBERS, _HAD_PRIVATE = "isic_images_seen", "had_private_fingerprints"

PUBLIC = PUBLIC_FINGERPRINTS  # hashed in model.json
PRIVATE = "your-images.fingerprints"  # not hashed, so that it can be deleted

# These define the files' format: a change to any of them needs another header.
_HEADER = b"trt-skin fingerprints 1\n"
_BITS, _SIDE = 128, 64
_BAND = (4, 24)  # of cosine frequencies: lower ones are alike in all lesions, higher ones fragile

_NEAR = 24  # bits that two copies of one picture may differ in
_AT_ONCE = 64

type Prints = NDArray[np.uint8]  # [N, 16]


def write(
    folder: Path,
    samples: Sequence[Sample],
    bases: Sequence[Bundle | Path] = (),
    public: bool = False,
) -> None:
    """Give a bundle's `folder` the fingerprints of `samples`, and those that its `bases` have.

    A base is a bundle, or the folder of a training run.
    """
    files = {name: [_stored(base, name) for base in bases] for name in (PUBLIC, PRIVATE)}
    files[PUBLIC if public else PRIVATE] += _each(lambda s: _prints([_grey(s)]), samples)
    for name, parts in files.items():
        if any(map(len, parts)):
            # Sorted, so that their order says nothing of the images'.
            prints = np.unique(np.concatenate(parts), axis=0)
            write_atomically(folder / name, _HEADER + prints.tobytes())


def learnt_from(
    bundles: Sequence[Bundle], dataset: Dataset, samples: Sequence[Sample]
) -> list[bool]:
    """Whether any of the bundles learnt from each of the data set's `samples`.

    An image is known by its content, by its ISIC number, or by its data set's name and listing.
    """
    records = [bundle.metadata.training for bundle in bundles]
    numbers = set().union(*map(seen_in, records))
    unmarked = [b.metadata.training for b in bundles if not (b.folder / PRIVATE).exists()]
    listed = _listed_in(unmarked, dataset)
    stored = np.concatenate([_stored(b, name) for b in bundles for name in (PUBLIC, PRIVATE)])
    alike = _has_copy(samples, stored) if len(stored) else [False] * len(samples)
    return [
        copy or sample.isic_number in numbers or sample.image in listed
        for sample, copy in zip(samples, alike, strict=True)
    ]


def lacks_fingerprints(bundle: Bundle) -> bool:
    """True of a bundle of format 1, and of one whose private fingerprints have been deleted."""
    if (bundle.folder / PRIVATE).exists():
        return False
    return bundle.metadata.training.get(_HAD_PRIVATE) or not (bundle.folder / PUBLIC).exists()


def seen_in(training: dict[str, Any]) -> set[int]:
    """The ISIC numbers in a bundle's `training` record."""
    packed = training.get(_ISIC_NUMBERS)
    steps = zlib.decompress(base64.b64decode(packed)) if packed else b""
    return set(accumulate(map(int, steps.split())))


def record(
    samples: Iterable[Sample], earlier: Sequence[dict[str, Any]], public: bool
) -> dict[str, Any]:
    """The entries for a bundle that was made from `samples`, on top of the `earlier` records."""
    numbers = {sample.isic_number for sample in samples if sample.isic_number is not None}
    ordered = sorted(numbers.union(*map(seen_in, earlier)))
    steps = " ".join(str(b - a) for a, b in pairwise([0, *ordered]))
    return {
        _ISIC_NUMBERS: base64.b64encode(zlib.compress(steps.encode())).decode(),
        _HAD_PRIVATE: not public or any(training.get(_HAD_PRIVATE) for training in earlier),
    }


def _listed_in(records: list[dict[str, Any]], dataset: Dataset) -> set[Path]:
    """For a bundle of format 1, and one whose fingerprints have been deleted."""
    stages = [stage for record in records for stage in record.values() if isinstance(stage, dict)]
    listings = {
        (data["name"], data["listing"]) for stage in stages for data in stage.get("data", ())
    }
    trained = dataset.with_val()
    if (dataset.name, trained.summary()["listing"]) not in listings:
        return set()
    return {sample.image for sample in trained.samples if sample.split != "test"}


def _stored(base: Bundle | Path, name: str) -> Prints:
    if isinstance(base, Path):
        path = base / name
    else:
        path = base.verified(name) if name in base.metadata.hashes else base.folder / name
    content = path.read_bytes() if path.exists() else _HEADER
    if not content.startswith(_HEADER) or (len(content) - len(_HEADER)) % (_BITS // 8):
        raise BundleError(f"{path} is damaged: copy the bundle again, or delete that file")
    return np.frombuffer(content[len(_HEADER) :], np.uint8).reshape(-1, _BITS // 8)


def _has_copy(samples: Sequence[Sample], stored: Prints) -> list[bool]:
    known, found = _signs(stored).T, []
    tried = _each(lambda sample: _prints(_views(sample)), samples)
    for start in range(0, len(tried), _AT_ONCE):
        part = tried[start : start + _AT_ONCE]
        agreement = (_signs(np.concatenate(part)) @ known).max(1)
        firsts = np.cumsum([0, *map(len, part[:-1])])
        found += (np.maximum.reduceat(agreement, firsts) >= _BITS - 2 * _NEAR).tolist()
    return found


def _each(function: Callable[[Sample], Prints], samples: Sequence[Sample]) -> list[Prints]:
    pool = ThreadPoolExecutor()
    try:
        done = pool.map(function, samples)
        return list(tqdm(done, "Fingerprints", len(samples), leave=False, disable=None))
    finally:
        pool.shutdown(cancel_futures=True)


def _grey(sample: Sample, side: int = _SIDE) -> NDArray:
    return cv2.cvtColor(frame_of(sample, side).frame.astype(np.float32), cv2.COLOR_RGB2GRAY)


def _views(sample: Sample) -> list[NDArray]:
    """The image turned and mirrored, and also without the bars that pad it to a square."""
    greys = [_grey(sample)]
    if any(np.ptp(edges) < 4 for edges in (greys[0][[0, -1]], greys[0][:, [0, -1]])):
        large = _grey(sample, 8 * _SIDE)
        differs = np.abs(large - large[0, 0]) > 16
        rows, columns = (np.flatnonzero(differs.mean(axis) > 0.3) for axis in (1, 0))
        if len(rows) and len(columns):
            inside = large[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
            greys.append(cv2.resize(inside, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA))
    return [
        np.rot90(side, turns) for grey in greys for side in (grey, grey.T) for turns in range(4)
    ]


def _prints(greys: list[NDArray]) -> Prints:
    def blurred(image: NDArray, sigma: float) -> NDArray:
        return cv2.GaussianBlur(image, (0, 0), sigma, borderType=cv2.BORDER_REFLECT)

    band, sums = _projection()
    spectra = []
    for grey in greys:
        detail = blurred(grey, 1) - blurred(grey, 2.5)
        spectra.append(cv2.dct(detail / (blurred(np.abs(detail), 3) + 0.5))[band])
    # The root keeps a few strong terms, such as a dermatoscope's dark ring, from deciding the bits.
    return np.packbits((np.sign(spectra) * np.sqrt(np.abs(spectra))) @ sums > 0, axis=1)


@cache
def _projection() -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
    frequency = np.hypot(*np.indices((_SIDE, _SIDE)))
    band = (frequency >= _BAND[0]) & (frequency < _BAND[1])
    # From a hash, since NumPy does not promise that its generators stay the same.
    noise = hashlib.shake_128(_HEADER).digest(int(band.sum()) * _BITS // 8)
    return band, _signs(np.frombuffer(noise, np.uint8).reshape(-1, _BITS // 8))


def _signs(prints: Prints) -> NDArray[np.float32]:
    return np.unpackbits(prints, axis=1).astype(np.float32) * 2 - 1
