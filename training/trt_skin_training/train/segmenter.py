"""Training AFCF-Net."""

from dataclasses import asdict

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from trt_skin_training.data import augment
from trt_skin_training.data.dataset import Dataset, select
from trt_skin_training.data.frames import Frames
from trt_skin_training.data.mixes import balanced
from trt_skin_training.devices import as_batch, in_parts
from trt_skin_training.evaluation.overlap import iou
from trt_skin_training.networks.afcf import AFCFNet
from trt_skin_training.train.loop import Task, growing_size
from trt_skin_training.train.teachers import Outliner


def enlarge_logits(logits: Tensor, size: int) -> Tensor:
    return F.interpolate(logits[:, None], size=(size, size), mode="bilinear")[:, 0]


def bce_dice(logits: Tensor, targets: Tensor) -> Tensor:
    """Binary cross-entropy plus the mean over images of 1 - Dice."""
    p = torch.sigmoid(logits)
    dice = (2 * (p * targets).sum((1, 2)) + 1) / ((p + targets).sum((1, 2)) + 1)
    return F.binary_cross_entropy_with_logits(logits, targets) + 1 - dice.mean()


class SegmenterTask(Task):
    """Every data set fills an equal share of each epoch, and counts equally in the score.

    The images whose masks an `outliner` draws make one more share, and are never scored.
    """

    def __init__(
        self, model: AFCFNet, datasets: list[Dataset], outliner: Outliner | None = None
    ) -> None:
        self.model, self.size = model, model.config.frame_size
        self.step = model.config.strides[-1] * self.size // model.config.size
        train = select(datasets, "train", "image" if outliner else "mask")
        self.train, self.val = (
            Frames(samples, self.size, model.config.lcchiv)
            for samples in (train, select(datasets, "val", "mask"))
        )
        if outliner:
            outliner.fill(self.train)
        self.weights = balanced([s.dataset if s.mask else "" for s in self.train.samples], 1.0)
        self.recipe = {
            "kind": "segmenter",
            "config": asdict(model.config),
            "data": [dataset.summary() for dataset in datasets],
        }

    def batch(self, indices: NDArray[np.int64], rng: Generator, done: float) -> list[Tensor]:
        size = growing_size(self.size, done, self.step)
        images, masks = zip(*(self._augmented(i, size, rng) for i in indices), strict=True)
        return [as_batch(list(images)), torch.from_numpy(np.array(masks))]

    def prepared(self, images: Tensor, *targets: Tensor) -> list[Tensor]:
        return [images.float(), targets[0] / 255]

    def _augmented(self, index: int, size: int, rng: Generator) -> tuple[NDArray, NDArray]:
        if rng.random() < 0.01:
            return augment.blank(rng, size), np.zeros((size, size), np.uint8)
        zoom = rng.uniform(1.3, 2.0) if rng.random() < 0.15 else rng.uniform(0.85, 1.3)
        view = augment.random_view(rng, augment.WHOLE_FRAME, zoom, self.size, size)
        image = augment.warp(self.train.images[index], view, size)
        image = augment.recolour(rng, image, rng.uniform(0.3, 1.3))
        if rng.random() < 0.25:
            image = augment.vignette(rng, image)
        return augment.degrade(rng, image), augment.warp(self.train.masks[index], view, size)

    def loss(self, outputs: Tensor, *targets: Tensor) -> Tensor:
        (masks,) = targets
        # Twice the logits' resolution is enough to place an edge between two of them.
        size = min(2 * outputs.shape[1], masks.shape[1])
        return bce_dice(enlarge_logits(outputs.float(), size), F.adaptive_avg_pool2d(masks, size))

    def validate(self, model: nn.Module, device: torch.device) -> dict[str, float]:
        scores: list[float] = []
        for part in in_parts(len(self.val), device):
            logits = model(as_batch(self.val.images[part]).to(device).float())
            found = (enlarge_logits(logits, self.size) > 0).cpu().numpy()
            scores += map(iou, found, self.val.masks[part] > 127)
        names = np.array([sample.dataset for sample in self.val.samples])
        means = {f"iou_{n}": float(np.mean(scores, where=names == n)) for n in np.unique(names)}
        return {**means, "score": float(np.mean(list(means.values())))}


class PaperSegmenterTask(SegmenterTask):
    """AFCF-Net's own recipe: rotation and noise, at a rate that halves after each quarter."""

    def __init__(
        self, model: AFCFNet, datasets: list[Dataset], outliner: Outliner | None = None
    ) -> None:
        super().__init__(model, datasets, outliner)
        self.recipe["paper_recipe"] = True

    def batch(self, indices: NDArray[np.int64], rng: Generator, done: float) -> list[Tensor]:
        return super().batch(indices, rng, 1.0)

    def _augmented(self, index: int, size: int, rng: Generator) -> tuple[NDArray, NDArray]:
        view = augment.rotation(rng, size)
        image = augment.noisy(rng, augment.warp(self.train.images[index], view, size))
        return image, augment.warp(self.train.masks[index], view, size)

    def rate(self, done: float) -> float:
        return 0.5 ** int(4 * done)
