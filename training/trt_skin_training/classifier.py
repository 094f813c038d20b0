"""Fine-tuning the backbone on lesion crops, under a linear layer that the KELM later replaces."""

import copy
from dataclasses import asdict

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from trt_skin_training.data import augment
from trt_skin_training.data.dataset import Dataset, class_names, select
from trt_skin_training.data.frames import Frames
from trt_skin_training.devices import as_batch
from trt_skin_training.evaluation.figures import auc
from trt_skin_training.loop import Task, balanced, growing_size
from trt_skin_training.networks.backbone import Backbone
from trt_skin_training.networks.crop import Box, Crop, Sampling

MIXUP = 0.25


def true_boxes(frames: Frames) -> Tensor:
    """The box of each true mask, and the whole frame where there is none."""
    masks = (torch.from_numpy(np.array(mask[None])) for mask in frames.masks)
    return torch.cat([Box()(mask - 127.5) for mask in masks])


class Classifier(nn.Sequential):
    """Crops → logits and features, side by side."""

    def __init__(self, backbone: Backbone, classes: int) -> None:
        super().__init__(backbone, nn.Dropout(0.2), nn.Linear(backbone.feature_size, classes))

    def forward(self, crops: Tensor) -> Tensor:
        features = self[0](crops)
        return torch.cat([self[2](self[1](features)), features], dim=1)


class ClassifierTask(Task):
    """Rare classes are drawn more often, by the square root of their rarity.

    With `consistency`, each image comes with a copy saved as a JPEG again, and the loss gains that
    many times the gap between their features.
    """

    def __init__(self, backbone: Backbone, datasets: list[Dataset], consistency: float = 0) -> None:
        self.config, self.consistency = backbone.config, consistency
        train, val = (select(datasets, split, "label") for split in ("train", "val"))
        classes = class_names(train, val)
        self.train, self.val = (Frames(s, self.config.frame_size) for s in (train, val))
        self.train_boxes, self.val_boxes = true_boxes(self.train).numpy(), true_boxes(self.val)
        self.train_labels, self.val_labels = (
            np.array([classes.index(sample.label or "") for sample in samples])
            for samples in (train, val)
        )
        self.weights = balanced(list(self.train_labels), 0.5)
        self.targets = F.one_hot(torch.from_numpy(self.train_labels)).float()
        self.model = Classifier(backbone, len(classes))
        self.recipe = {
            "kind": "classifier",
            "config": asdict(self.config),
            "classes": classes,
            "consistency": consistency,
            "data": [dataset.summary() for dataset in datasets],
        }

    def batch(self, indices: NDArray[np.int64], rng: Generator, done: float) -> list[Tensor]:
        size = growing_size(self.config.crop_size, done)
        crops = []
        if self.consistency:
            twin = copy.deepcopy(rng)  # the copies get the very same view and colours
            copies = [augment.resaved(rng.spawn(1)[0], self.train.images[i]) for i in indices]
            crops += [
                self._augmented(x, i, size, twin) for x, i in zip(copies, indices, strict=True)
            ]
        crops += [self._augmented(self.train.images[i], i, size, rng) for i in indices]
        # Mixup: blending each crop and its target with a neighbour's delays memorising.
        share = float(rng.beta(MIXUP, MIXUP))
        targets = self.targets[np.resize(indices, len(crops))]
        return [x.lerp(x.roll(1, 0), share) for x in (as_batch(crops), targets)]

    def _augmented(self, image: NDArray, index: int, size: int, rng: Generator) -> NDArray:
        image = augment.degrade(rng, image)
        if rng.random() < 0.1:
            image = augment.vignette(rng, image)
        zoom = np.exp(rng.uniform(-0.15, 0.3))
        view = augment.random_view(rng, self.train_boxes[index], zoom, len(image), size)
        crop = augment.recolour(rng, augment.warp(image, view, size), rng.uniform(0.1, 0.9))
        return augment.erase(rng, crop) if rng.random() < 0.3 else crop

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits, features = outputs.tensor_split([targets.shape[1]], dim=1)
        loss = F.cross_entropy(logits, targets)
        if self.consistency:
            copies, originals = features.chunk(2)
            gap = F.mse_loss(copies, originals) / features.var(0).mean()
            loss = loss + self.consistency * gap
        return loss

    def validate(self, model: nn.Module, device: torch.device) -> dict[str, float]:
        sampling = Sampling(self.config.frame_size, self.config.crop_size)
        logits = []
        for start in range(0, len(self.val), 16):
            part = slice(start, start + 16)
            crops = Crop()(as_batch(self.val.images[part]), sampling(self.val_boxes[part]))
            logits.append(model(crops.to(device, memory_format=torch.channels_last)))
        p = torch.cat(logits)[:, : self.targets.shape[1]].softmax(1).cpu().numpy()
        true = self.val_labels
        right, present, even = p.argmax(1) == true, np.unique(true), np.ones((1, len(true)))
        return {
            "accuracy": float(right.mean()),
            "balanced_accuracy": float(np.mean([right[true == c].mean() for c in present])),
            "mean_auc": float(np.mean([auc(even, p[:, c], true == c) for c in present])),
            # The log likelihood, weighted as in training: far steadier than a rare class's recall.
            "score": float(np.log(p[np.arange(len(p)), true] + 1e-6) @ balanced(list(true), 0.5)),
        }
