"""Images as rows of features, which selection and the head are fitted on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from trt_skin.errors import TrtSkinError
from trt_skin_training.data.samples import Sample


@dataclass(frozen=True)
class Features:
    values: NDArray[np.float32]  # [N, F]
    labels: NDArray[np.int64]  # [N]: a class's index, or -1 if it only shows what is familiar
    groups: NDArray  # [N]: the same for images of one lesion
    copies: NDArray[np.bool_]  # [N]: a flipped copy, which may be fitted on but is never counted
    sets: NDArray  # [N]: the name of its data set

    @classmethod
    def of(cls, values: NDArray, samples: Sequence[Sample], classes: list[str]) -> "Features":
        labels = [classes.index(sample.label) if sample.label else -1 for sample in samples]
        groups = np.array([sample.group for sample in samples])
        copies = np.array([sample.view > 0 for sample in samples])
        sets = np.array([sample.dataset for sample in samples])
        return cls(values.astype(np.float32), np.array(labels), groups, copies, sets)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: NDArray) -> "Features":
        return Features(*(column[rows] for column in vars(self).values()))

    def __add__(self, other: "Features") -> "Features":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Features(*map(np.concatenate, pairs))

    def labelled(self) -> "Features":
        return self[self.labels >= 0]

    def originals(self) -> "Features":
        return self[~self.copies]

    def columns(self, chosen: NDArray) -> "Features":
        return replace(self, values=self.values[:, chosen])

    def trial(self, fitted: int, scored: int) -> "tuple[Features, Features]":
        """Two random samples of at most these sizes, to fit on and to score, with no group in both.

        The first holds each class.
        """
        rng, labels = np.random.default_rng(0), self.labels
        names, member = np.unique(self.groups, return_inverse=True)
        to_fit = rng.permutation(len(names)) < len(names) / 2
        order = rng.permutation(len(self))
        firsts = order[np.unique(labels[order], return_index=True)[1]]
        to_fit[member[firsts]] = True
        order = np.concatenate([firsts, order[~np.isin(order, firsts)]])
        fit, score = order[to_fit[member[order]]], order[~to_fit[member[order]]]
        if not len(score):
            raise TrtSkinError("too few lesions to hold some out: add labelled images")
        return self[fit[: max(fitted, len(firsts))]], self[score[:scored]]
