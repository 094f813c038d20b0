"""Fine-tuning the backbone on lesion crops, under a linear layer that the KELM later replaces."""

import copy
from collections.abc import Sequence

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
        for frames in (self.train, self.val) if outliner else ():
            outliner.fill(frames)
        self.boxes = {frames: true_boxes(frames) for frames in (self.train, self.val)}
        if self.config.masked:
            black_out_skin(self.train)
            black_out_skin(self.val)
        self.model = Classifier(backbone, len(self.classes))

    def inputs(self, frames: Frames, rows: Sequence[int] | NDArray[np.int64]) -> Tensor:
        weights = Sampling(self.config.frame_size, self.config.crop_size)(self.boxes[frames][rows])
        crops = Crop()(as_batch(frames.images[rows]), weights)
        return crops.contiguous(memory_format=torch.channels_last)

    def batch(self, indices: NDArray[np.int64], rng: Generator, done: float) -> list[Tensor]:
        if self.config.flips:
            return super().batch(indices, rng, done)
        size = growing_size(self.config.crop_size, done if self.growing else 1)
        crops = []
        if self.consistency:
            twin = copy.deepcopy(rng)  # the copies get the very same view and colours
            copies = [augment.resaved(rng.spawn(1)[0], self.train.images[i]) for i in indices]
            crops += [
                self._augmented(x, i, size, twin) for x, i in zip(copies, indices, strict=True)
            ]
        crops += [self._augmented(self.train.images[i], i, size, rng) for i in indices]
        rows = np.resize(indices, len(crops))
        # Mixup: blending each crop and its targets with a neighbour's delays memorising.
        share = float(rng.beta(MIXUP, MIXUP))
        return [x.lerp(x.roll(1, 0), share) for x in (as_batch(crops), *self._targets(rows))]

    def _targets(self, rows: NDArray[np.int64]) -> list[Tensor]:
        return [self.targets[rows], self.offsets[rows]]

    def _augmented(self, image: NDArray, index: int, size: int, rng: Generator) -> NDArray:
        image = (augment.coarsened if rng.random() < 0.12 else augment.degrade)(rng, image)
        if rng.random() < 0.1:
            image = augment.vignette(rng, image)
        zoom = np.exp(rng.uniform(-0.2, 0.35))
        view = augment.random_view(
            rng, self.boxes[self.train][index].numpy(), zoom, len(image), size
        )
        crop = augment.recolour(rng, augment.warp(image, view, size), rng.uniform(0.2, 1.3))
        return augment.erase(rng, crop) if rng.random() < 0.15 else crop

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
