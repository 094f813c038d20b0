"""Training a small classifier to answer as larger ones do."""

from typing import cast

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

from trt_skin.errors import TrtSkinError
from trt_skin_training.data.dataset import Dataset
from trt_skin_training.devices import in_parts
from trt_skin_training.networks.backbone import Backbone, Guess
from trt_skin_training.train.classifier import ClassifierTask
from trt_skin_training.train.teachers import Outliner, Teachers

TEMPERATURE = 2.0
LABEL_WEIGHT, FEATURE_WEIGHT = 0.5, 3.0  # beside a weight of 1 for the teachers' logits
SAMPLE = 1024  # images that show the features' mean and spread, where no answer is to be stored


class DistillationTask(ClassifierTask):
    """Learns the labels, the teachers' logits and, through a linear layer, their features.

    In the last `same_views` of the epochs, the teachers see each augmented crop, but without its
    blur or compression, which the student so learns to ignore. Until then their answer to the plain
    crop serves for all views of an image, which costs them one pass in all.
    """

    def __init__(
        self,
        backbone: Backbone,
        datasets: list[Dataset],
        teachers: Teachers,
        same_views: float,
        outliner: Outliner | None = None,
    ) -> None:
        if backbone.config.flips:
            raise TrtSkinError("--flips allows no other augmentation: drop it or --teacher")
        super().__init__(backbone, datasets, outliner=outliner)
        if teachers.classes != self.classes:
            raise TrtSkinError(
                f"the teacher knows {', '.join(teachers.classes)}, and DATA has "
                f"{', '.join(self.classes)}: train both on the same classes"
            )
        self.teachers, self.same_views = teachers, same_views
        self.recipe |= {"teachers": teachers.recipes, "same_views": same_views}
        self.imitation = nn.Linear(sum(backbone.sizes), teachers.feature_size)
        cast(nn.Sequential, self.model).append(self.imitation)
        device, asked = teachers.device, np.arange(len(self.train))
        if same_views == 1:
            asked = np.random.default_rng(0).permutation(asked)[:SAMPLE]
        parts = [asked[part] for part in in_parts(len(asked), device)]
        progress = tqdm(parts, "Asking the teacher", leave=False, disable=None)
        answers = torch.cat([teachers(self.inputs(self.train, rows, device)) for rows in progress])
        self.spread, self.mean = torch.std_mean(answers[:, len(self.classes) :], 0)
        self.stored = [lesson.cpu() for lesson in self._lessons(answers)] if same_views < 1 else []

    def batch(self, indices: NDArray[np.int64], rng: Generator, done: float) -> list[Tensor]:
        """The teachers' own views are of full size from the start."""
        return super().batch(indices, rng, 1 if self._live(done) else done)

    def prepared(self, images: Tensor, *targets: Tensor) -> list[Tensor]:
        crops, labels, offsets, *lessons = super().prepared(images, *targets)
        if len(crops) > len(labels):
            crops, clean = crops.chunk(2)
            lessons = self._lessons(self.teachers(clean))
        return [crops, labels, offsets, *lessons]

    def _live(self, done: float) -> bool:
        return done > 1 - self.same_views

    def _versions(self, image: NDArray, rng: Generator, done: float) -> list[NDArray]:
        return super()._versions(image, rng, done) + [image] * self._live(done)

    def _targets(self, rows: NDArray[np.int64]) -> list[Tensor]:
        return [*super()._targets(rows), *(lesson[rows] for lesson in self.stored)]

    def _lessons(self, answers: Tensor) -> list[Tensor]:
        """Softened probabilities, and features of mean 0 and spread 1."""
        logits, features = answers.tensor_split([len(self.classes)], dim=1)
        return [(logits / TEMPERATURE).softmax(1), (features - self.mean) / (self.spread + 1e-3)]

    def loss(self, outputs: Guess, *targets: Tensor) -> Tensor:
        labels, offsets, probabilities, features = targets
        softened = (self.logits(outputs) / TEMPERATURE).log_softmax(1)
        return (
            LABEL_WEIGHT * super().loss(outputs, labels, offsets)
            + TEMPERATURE**2 * F.kl_div(softened, probabilities, reduction="batchmean")
            + FEATURE_WEIGHT * F.mse_loss(self.imitation(outputs.features.float()), features)
        )
