"""A model's answers beside the truth, as arrays with a row for each image."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from trt_skin import Model
from trt_skin.bundle import Metadata
from trt_skin.errors import ImageError
from trt_skin.sources.inputs import Input, Task
from trt_skin.workers.worker import Work
from trt_skin_training.data.frames import true_mask
from trt_skin_training.data.labels import class_among, malignancy_of
from trt_skin_training.data.samples import Sample
from trt_skin_training.evaluation.overlap import pixel_counts


@dataclass(frozen=True)
class Answers:
    """-1 marks what is unknown or, for `no_lesion`, not given."""

    status: NDArray[np.str_]
    counts: NDArray[np.float64]  # [N, 4] as in `pixel_counts`; 0 where there is no true mask
    label: NDArray[np.int64]
    probabilities: NDArray[np.float64]  # [N, classes]; 0 for `no_lesion`
    true_label: NDArray[np.int64]
    true_malignant: NDArray[np.int64]
    group: NDArray[np.str_]

    def __getitem__(self, rows: NDArray | slice) -> "Answers":
        return replace(self, **{f.name: getattr(self, f.name)[rows] for f in fields(self)})


def answer(model: Model, samples: Sequence[Sample], judges: Sequence[Metadata]) -> Answers:
    """Stream the images as `infer` does, and compare the masks at their full size.

    `judges` are the bundles being compared, which must all meet one truth of what is malignant.
    """
    classes = model.bundle.metadata.classes
    tasks = (Task(Input(str(s.image), s.image), tag=Sample(s.image, s.mask)) for s in samples)
    with closing(model.answer(tasks, partial(_row, classes))) as chunks:
        rows = tqdm(chain.from_iterable(chunks), "Scoring", len(samples), leave=False, disable=None)
        status, counts, label, probabilities = map(np.array, zip(*rows, strict=True))
    names = [true_class(sample, classes) for sample in samples]
    malignant = [true_malignancy(sample, judges) for sample in samples]
    return Answers(
        status,
        counts,
        label,
        probabilities,
        true_label=np.array([classes.index(name) if name else -1 for name in names]),
        true_malignant=np.array([-1 if truth is None else int(truth) for truth in malignant]),
        group=np.array([sample.group for sample in samples]),
    )


def true_class(sample: Sample, classes: Sequence[str]) -> str | None:
    return class_among(sample.label, classes) if sample.label else None


def true_malignancy(sample: Sample, judges: Sequence[Metadata]) -> bool | None:
    """As its table states, or as a bundle counts its class, or as its diagnosis is known to be."""
    if sample.malignant is not None:
        return sample.malignant
    for metadata in judges:
        if metadata.malignant and (name := true_class(sample, metadata.classes)):
            return name in metadata.malignant
    return malignancy_of(sample.label)


def _row(classes: list[str], work: Work) -> tuple[str, NDArray[np.float64], int, list[float]]:
    result, sample, counts = work.result, work.task.tag, np.zeros(4)
    if result.error:
        # Leaving an image out would flatter the figures.
        raise ImageError(f"{result.source}: {result.error}")
    if sample.mask and result.mask is not None:
        counts = pixel_counts(result.mask, true_mask(sample, *result.mask.shape[::-1]))
    label = classes.index(result.label) if result.label else -1
    return result.status, counts, label, [result.probabilities.get(name, 0.0) for name in classes]
