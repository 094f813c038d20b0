"""A model's answers beside the truth, as arrays with a row for each image."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from trt_skin import Model, Result
from trt_skin.bundle import Metadata
from trt_skin.errors import ImageError, TrtSkinError
from trt_skin.model import Work
from trt_skin.sources import Item
from trt_skin_training.data.frames import true_mask
from trt_skin_training.data.samples import Sample
from trt_skin_training.evaluation.overlap import pixel_counts

_BINARY = {"benign": 0, "malignant": 1}  # ISIC 2016's labels, which any model can be scored on


@dataclass(frozen=True)
class Answers:
    """-1 marks a class that is unknown or, for `no_lesion`, not given."""

    status: NDArray[np.str_]
    counts: NDArray[np.float64]  # [N, 4] as in `pixel_counts`; 0 where there is no true mask
    label: NDArray[np.int64]
    probabilities: NDArray[np.float64]  # [N, classes]; 0 for `no_lesion`
    true_label: NDArray[np.int64]
    true_malignant: NDArray[np.int64]
    group: NDArray[np.str_]

    def __getitem__(self, rows: NDArray) -> "Answers":
        return replace(self, **{f.name: getattr(self, f.name)[rows] for f in fields(self)})


def answer(model: Model, samples: Sequence[Sample]) -> Answers:
    """Stream the images as `infer` does, and compare the masks at their full size."""
    metadata = model.bundle.metadata
    truths = np.array([truth(sample, metadata) for sample in samples])

    def finish(work: Work) -> tuple[str, NDArray[np.float64], int, list[float]]:
        result = work.result
        if result.error:
            # Leaving an image out would flatter the figures.
            raise ImageError(f"{result.source}: {result.error}")
        return (
            result.status,
            _counts(result, samples[work.item.index]),
            metadata.classes.index(result.label) if result.label else -1,
            [result.probabilities.get(name, 0.0) for name in metadata.classes],
        )

    items = (Item(str(sample.image), sample.image, index=i) for i, sample in enumerate(samples))
    rows = tqdm(model.process(items, finish), "Scoring", len(samples), leave=False, disable=None)
    status, counts, label, probabilities = map(np.array, zip(*rows, strict=True))
    groups = np.array([sample.group for sample in samples])
    return Answers(status, counts, label, probabilities, truths[:, 0], truths[:, 1], groups)


def _counts(result: Result, sample: Sample) -> NDArray[np.float64]:
    if sample.mask is None or result.mask is None:
        return np.zeros(4)
    return pixel_counts(result.mask, true_mask(sample, *result.mask.shape[::-1]))


def truth(sample: Sample, metadata: Metadata) -> tuple[int, int]:
    names = [name.lower() for name in metadata.classes]
    if not (label := (sample.label or "").lower()):
        return -1, -1
    if label in names:
        return names.index(label), int(metadata.classes[names.index(label)] in metadata.malignant)
    if label in _BINARY:
        return -1, _BINARY[label]
    raise TrtSkinError(
        f"{sample.image} is labelled '{sample.label}', and the model knows "
        f"{', '.join(metadata.classes)}: use those names, or fit yours with `trt-skin refit`"
    )
