"""Fine-tuning the backbone on lesion crops, under a linear layer that the KELM later replaces."""

import cv2
import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from trt_skin.errors import TrtSkinError
from trt_skin_training.data import augment
from trt_skin_training.data.dataset import Dataset
from trt_skin_training.data.frames import Frames
from trt_skin_training.devices import as_batch
from trt_skin_training.networks.backbone import Backbone, Classifier, Guess
from trt_skin_training.networks.crop import Box, Crop, Sampling
from trt_skin_training.train.labelled import LabelTask
from trt_skin_training.train.loop import growing_size
from trt_skin_training.train.teachers import Outliner

MIXUP = 0.25


def true_boxes(frames: Frames) -> Tensor:
    """The box of each true mask, and the whole frame where there is none."""
    masks = (torch.from_numpy(np.array(mask[None])) for mask in frames.masks)
    return torch.cat([Box()(mask - 127.5) for mask in masks])


def black_out_skin(frames: Frames) -> None:
    for sample, image, mask in zip(frames.samples, frames.images, frames.masks, strict=True):
        if sample.mask:
            image[:] = cv2.multiply(image, cv2.merge([mask] * 3), scale=1 / 255)


def _augmented(image: NDArray, box: NDArray, size: int, rng: Generator) -> NDArray:
    if rng.random() < 0.1:
        image = augment.vignette(rng, image)
    view = augment.random_view(rng, box, np.exp(rng.uniform(-0.2, 0.35)), len(image), size)
    crop = augment.recolour(rng, augment.warp(image, view, size), rng.uniform(0.2, 1.3))
    return augment.erase(rng, crop) if rng.random() < 0.15 else crop


class ClassifierTask(LabelTask):
    """Each of several timm networks has its own loss, so learns as it would alone.

    With `consistency`, each image comes with a copy saved as a JPEG again, and the loss gains that
    many times the gap between their features.
    """

    def __init__(
        self,
        backbone: Backbone,
        datasets: list[Dataset],
        consistency: float = 0,
        outliner: Outliner | None = None,
    ) -> None:
        self.config, self.consistency = backbone.config, consistency
        if consistency and self.config.flips:
            raise TrtSkinError("--flips allows no other augmentation: drop it or --consistency")
        size = self.config.crop_size
        self.growing = all(backbone.takes(growing_size(size, done)) for done in (0, 0.5))
        super().__init__(self.config, datasets, self.config.flips)
        self.recipe["consistency"] = consistency
        if outliner:
            outliner.fill(self.train)
            outliner.fill(self.val)
        self.boxes = {frames: true_boxes(frames) for frames in (self.train, self.val)}
        if self.config.masked:
            black_out_skin(self.train)
            black_out_skin(self.val)
        self.model = Classifier(backbone, len(self.classes))

    def inputs(self, frames: Frames, rows: NDArray[np.int64], device: torch.device) -> Tensor:
        sampling = Sampling(self.config.frame_size, self.config.crop_size)
        weights = sampling(self.boxes[frames][rows].to(device))
        crops = Crop()(as_batch(frames.images[rows]).to(device).float(), weights)
        return crops.contiguous(memory_format=torch.channels_last)

    def batch(self, indices: NDArray[np.int64], rng: Generator, done: float) -> list[Tensor]:
        """The crops, their targets, and the share of its neighbour that is to go into each."""
        if self.config.flips:
            return [*super().batch(indices, rng, done), torch.tensor(0.0)]
        size = growing_size(self.config.crop_size, done if self.growing else 1)
        versions = zip(*(self._views(i, size, rng, done) for i in indices), strict=True)
        crops = as_batch([crop for version in versions for crop in version])
        rows = np.tile(indices, 2 if self.consistency else 1)
        return [crops, *self._targets(rows), torch.tensor(rng.beta(MIXUP, MIXUP)).float()]

    def prepared(self, images: Tensor, *targets: Tensor) -> list[Tensor]:
        """Mixup: blending each crop and its targets with a neighbour's delays memorising."""
        *blended, share = images.float(), *targets
        return [x.lerp(x.roll(1, 0), share) for x in blended]

    def _targets(self, rows: NDArray[np.int64]) -> list[Tensor]:
        return [self.targets[rows], self.offsets[rows]]

    def _versions(self, image: NDArray, rng: Generator, done: float) -> list[NDArray]:
        image = (augment.coarsened if rng.random() < 0.15 else augment.degrade)(rng, image)
        return [augment.resaved(rng, image), image] if self.consistency else [image]

    def _views(self, index: int, size: int, rng: Generator, done: float) -> list[NDArray]:
        """Each version of a training image, under one and the same view and change of colour."""
        versions = self._versions(self.train.images[index], rng, done)
        box, start = self.boxes[self.train][index].numpy(), rng.bit_generator.state
        crops: dict[int, NDArray] = {}
        for image in versions:
            if id(image) not in crops:
                rng.bit_generator.state = start
                crops[id(image)] = _augmented(image, box, size, rng)
        return [crops[id(image)] for image in versions]

    def logits(self, outputs: Guess) -> Tensor:
        return outputs.logits.float().mean(0)

    def loss(self, outputs: Guess, *targets: Tensor) -> Tensor:
        labels, offsets = targets
        losses = [F.cross_entropy(each + offsets, labels) for each in outputs.logits.float()]
        loss = torch.stack(losses).sum()
        if self.consistency:
            features = outputs.features.float()
            copies, originals = features.chunk(2)
            gap = F.mse_loss(copies, originals) / features.var(0).mean()
            loss = loss + self.consistency * gap
        return loss
