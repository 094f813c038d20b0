"""Choosing the features that the KELM sees. Every method ends in a list of indices."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trt_skin.errors import needs_extra
from trt_skin_training.head.features import Features
from trt_skin_training.head.selection.fisher import fisher
from trt_skin_training.head.selection.mmca import mmca


def columns_of(sizes: Sequence[int]) -> Sequence[Tensor]:
    """Where each backbone's features lie among them all."""
    return torch.arange(sum(sizes)).split(list(sizes))


@dataclass(frozen=True)
class Selection:
    """Selects among each backbone's features, and then fuses what is left."""

    sizes: Sequence[int]  # how many features each backbone gives
    method: str  # one of `configs.SELECTIONS`
    most: int  # how many of each backbone's features `fisher` keeps
    fusion: str = "mmca"

    def __call__(self, train: Features) -> Tensor:
        chosen = [part[self._among(train.columns(part))] for part in columns_of(self.sizes)]
        return torch.cat(chosen) if self.fusion == "concatenate" else mmca(train.values, *chosen)

    def _among(self, train: Features) -> Tensor:
        if self.method == "fisher":
            return fisher(train, self.most)
        with needs_extra("train"):  # scikit-learn takes a second to import
            from trt_skin_training.head.selection.moths import moth_flame
        return moth_flame(train, improved=self.method == "imfo")
