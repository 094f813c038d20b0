"""Selection by Fisher's ratio."""

import torch
from torch import Tensor

from trt_skin_training.head.features import Features


def fisher(train: Features, count: int) -> Tensor:
    """The features whose class means differ the most, for their spread within a class."""
    by_class = [train.values[train.labels == label] for label in train.labels.unique()]
    between = torch.stack([x.mean(0) for x in by_class]).var(0)
    within = torch.stack([x.var(0, correction=0) for x in by_class]).mean(0)
    return (between / (within + 1e-6)).argsort(descending=True, stable=True)[:count].sort().values
