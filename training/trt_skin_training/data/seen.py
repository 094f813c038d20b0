"""Which of the ISIC Archive's images a bundle has learnt from, so that none is scored as new.

The public sets overlap, and everyone splits them differently. No other image is recorded.
"""

import base64
import zlib
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

from trt_skin_training.data.samples import Sample

KEY = "isic_images_seen"


def seen_in(training: dict[str, Any]) -> set[int]:
    """The ISIC numbers in a bundle's `training` record."""
    steps = zlib.decompress(base64.b64decode(training[KEY])) if KEY in training else b""
    return set(accumulate(map(int, steps.split())))


def record(samples: Iterable[Sample], earlier: Iterable[dict[str, Any]]) -> dict[str, str]:
    """The entry for a bundle that was made from `samples`, on top of the `earlier` records."""
    numbers = {sample.isic_number for sample in samples if sample.isic_number is not None}
    ordered = sorted(numbers.union(*map(seen_in, earlier)))
    steps = " ".join(str(b - a) for a, b in pairwise([0, *ordered]))
    return {KEY: base64.b64encode(zlib.compress(steps.encode())).decode()}
