"""What every network that learns from image labels shares."""

from abc import abstractmethod
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from trt_skin_training.configs import ClassifierConfig, SaliencyConfig
from trt_skin_training.data.dataset import Dataset, class_names, select
from trt_skin_training.data.flips import balance_by_flips
from trt_skin_training.data.frames import Frames
from trt_skin_training.data.labels import malignancy_of
from trt_skin_training.data.mixes import Mixes, balanced
from trt_skin_training.devices import autocast, in_parts
from trt_skin_training.evaluation.figures import auc, balanced_accuracy
from trt_skin_training.train.loop import Task


class LabelTask(Task):
    """Rare classes are drawn more often: as flipped copies, or by the square root of their rarity.

    Data sets differ in their mix of diagnoses, so a network would gain by telling their cameras
    apart. Each set's mix is added to its images' logits, which leaves nothing to gain.
    """

    def __init__(
        self, config: ClassifierConfig | SaliencyConfig, datasets: list[Dataset], flips: bool
    ) -> None:
        train, val = (select(datasets, split, "label") for split in ("train", "val"))
        self.classes = class_names(train, val)
        train = balance_by_flips(train) if flips else train
        self.train, self.val = (Frames(s, config.frame_size, config.lcchiv) for s in (train, val))
        labels, self.val_labels = (
            np.array([self.classes.index(sample.label or "") for sample in samples])
            for samples in (train, val)
        )
        self.weights = balanced([f"{s.dataset}/{s.label}" for s in train], 0 if flips else 0.5)
        self.targets = F.one_hot(torch.from_numpy(labels)).float()
        sets, self.val_sets = (np.array([s.dataset for s in samples]) for samples in (train, val))
        mixes = Mixes(sets, labels, self.weights, len(self.classes))
        self.offsets, self.val_offsets = (
            torch.from_numpy(mixes.offsets(names, mixes.pooled)).float()
            for names in (sets, self.val_sets)
        )
        self.malignant = np.array([bool(malignancy_of(name)) for name in self.classes])
        self.recipe = {
            "kind": config.kind,
            "config": asdict(config),
            "classes": self.classes,
            "data": [dataset.summary() for dataset in datasets],
        }

    def logits(self, outputs: Any) -> Tensor:
        return outputs.float()

    @abstractmethod
    def inputs(self, frames: Frames, rows: NDArray[np.int64], device: torch.device) -> Tensor:
        """What the model sees of those images, with no augmentation."""

    def batch(self, indices: NDArray[np.int64], rng: Generator, done: float) -> list[Tensor]:
        images = self.inputs(self.train, indices, torch.device("cpu"))
        return [images, self.targets[indices], self.offsets[indices]]

    def loss(self, outputs: Any, *targets: Tensor) -> Tensor:
        labels, offsets = targets
        return F.cross_entropy(self.logits(outputs) + offsets, labels)

    def validate(self, model: nn.Module, device: torch.device) -> dict[str, float]:
        parts = in_parts(len(self.val), device)
        with autocast(device):
            outputs = [model(self.inputs(self.val, rows, device)) for rows in parts]
        logits = torch.cat([self.logits(each) for each in outputs]).cpu()
        p = (logits + self.val_offsets).softmax(1).numpy()
        true = self.val_labels
        right, present, even = p.argmax(1) == true, np.unique(true), np.ones((1, len(true)))
        risk, sick = logits.softmax(1).numpy() @ self.malignant, self.malignant[true]
        by_set = {
            f"auc_{name}": float(auc(even[:, rows], risk[rows], sick[rows])[0])
            for name in np.unique(self.val_sets)
            if len(set(sick[rows := self.val_sets == name])) == 2
        }
        return {
            **by_set,
            "accuracy": float(right.mean()),
            "balanced_accuracy": balanced_accuracy(right, true),
            "mean_auc": float(np.mean([auc(even, p[:, c], true == c) for c in present])),
            # The log likelihood, weighted as in training: far steadier than a rare class's recall.
            "score": float(np.log(p[np.arange(len(p)), true] + 1e-6) @ balanced(list(true), 0.5)),
        }
