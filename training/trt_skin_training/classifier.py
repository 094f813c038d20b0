"""Fine-tuning the backbone on lesion crops, under a linear layer that the KELM later replaces."""

from dataclasses import asdict

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from sklearn.metrics import recall_score, roc_auc_score
from torch import Tensor, nn
from torch.nn import functional as F

from trt_skin_training.data import augment
from trt_skin_training.data.dataset import Dataset, class_names, select
from trt_skin_training.data.frames import Frames
from trt_skin_training.devices import as_batch
from trt_skin_training.loop import Task, balanced, growing_size
from trt_skin_training.networks.backbone import Backbone
from trt_skin_training.networks.crop import Box, Crop, Sampling


def true_boxes(frames: Frames) -> Tensor:
    """The box of each true mask, and the whole frame where there is none."""
    masks = (torch.from_numpy(np.array(mask[None])) for mask in frames.masks)
    return torch.cat([Box()(mask - 127.5) for mask in masks])


class ClassifierTask(Task):
    """Square-root class weights draw the samples, and again weigh the loss's logits."""

    def __init__(self, backbone: Backbone, datasets: list[Dataset]) -> None:
        self.config = backbone.config
        train, val = (select(datasets, split, "label") for split in ("train", "val"))
        classes = class_names(train, val)
        self.train, self.val = (Frames(s, self.config.frame_size) for s in (train, val))
        self.train_boxes, self.val_boxes = true_boxes(self.train).numpy(), true_boxes(self.val)
        self.train_labels, self.val_labels = (
            np.array([classes.index(sample.label or "") for sample in samples])
            for samples in (train, val)
        )
        self.weights = balanced(list(self.train_labels), 0.5)
        self.log_prior = torch.tensor(np.bincount(self.train_labels, self.weights)).float().log()
        linear = nn.Linear(backbone.feature_size, len(classes))
        self.model = nn.Sequential(backbone, nn.Dropout(0.2), linear)
        self.recipe = {
            "kind": "classifier",
            "config": asdict(self.config),
            "classes": classes,
            "data": [dataset.summary() for dataset in datasets],
        }

    def batch(self, indices: NDArray[np.int64], rng: Generator, done: float) -> list[Tensor]:
        size = growing_size(self.config.crop_size, done)
        crops = [self._augmented(index, size, rng) for index in indices]
        return [as_batch(crops), torch.from_numpy(self.train_labels[indices])]

    def _augmented(self, index: int, size: int, rng: Generator) -> NDArray:
        image = augment.degrade(rng, self.train.images[index])
        if rng.random() < 0.1:
            image = augment.vignette(rng, image)
        zoom = np.exp(rng.uniform(-0.15, 0.3))
        view = augment.random_view(rng, self.train_boxes[index], zoom, len(image), size)
        return augment.recolour(rng, augment.warp(image, view, size), rng.uniform(0.2, 1.0))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = outputs + self.log_prior.to(outputs.device)
        return F.cross_entropy(logits, targets, label_smoothing=0.03)

    def validate(self, model: nn.Module, device: torch.device) -> dict[str, float]:
        sampling = Sampling(self.config.frame_size, self.config.crop_size)
        logits = []
        for start in range(0, len(self.val), 16):
            part = slice(start, start + 16)
            crops = Crop()(as_batch(self.val.images[part]), sampling(self.val_boxes[part]))
            logits.append(model(crops.to(device, memory_format=torch.channels_last)))
        p, true = torch.cat(logits).softmax(1).cpu().numpy(), self.val_labels
        present = np.unique(true)
        recall = recall_score(true, p.argmax(1), labels=present, average="macro")
        return {
            "accuracy": float(np.mean(p.argmax(1) == true)),
            "balanced_accuracy": float(recall),
            # The mean AUC over classes: with few rare cases it is far steadier than recall.
            "score": float(np.mean([roc_auc_score(true == c, p[:, c]) for c in present])),
        }
