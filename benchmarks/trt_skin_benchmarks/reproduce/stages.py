"""Khan et al.'s stages up to the features, from the modules that a bundle is made of."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from trt_skin.backends.base import Floats, Frame
from trt_skin.backends.host_steps import HostSteps
from trt_skin_benchmarks.reproduce.study import Study, fingerprint, weights_digest
from trt_skin_training.configs import (
    CLASSIFIER_PRESETS,
    KHAN_SCHEDULES,
    ClassifierConfig,
    SaliencyConfig,
)
from trt_skin_training.data.dataset import Dataset, class_names, load_for_training, select
from trt_skin_training.data.flips import balance_by_flips, flipped
from trt_skin_training.data.frames import frame_of
from trt_skin_training.data.samples import Sample
from trt_skin_training.devices import as_batch, choose_device, keep_freed_memory, mixed_precision
from trt_skin_training.head.features import Features
from trt_skin_training.networks.backbone import make_backbone
from trt_skin_training.networks.pipeline import Extractor
from trt_skin_training.networks.saliency import SaliencyNet

CHUNK, BATCH = 256, 8  # images whose features are saved together, and run together


class Saliency:
    """The saliency CNN with its host steps. With no epochs it keeps its random weights."""

    def __init__(self, study: Study, data: Path, config: SaliencyConfig, epochs: int) -> None:
        self._device, self._steps = choose_device(study.device), HostSteps(config.host_steps)
        torch.manual_seed(0)
        self.network, self.key = SaliencyNet(config), [asdict(config), ""]
        if epochs:
            run = study.trained(config, data, replace(KHAN_SCHEDULES["segmenter"], epochs=epochs))
            self.network.load_state_dict(run.weights)
            self.key = [asdict(config), weights_digest(run)]
        self.network.eval().requires_grad_(False).to(self._device)

    def with_mask(self, frame: Frame) -> Frame:
        def segment(seen: Sequence[Frame]) -> Floats:
            return self.network(as_batch(list(seen)).to(self._device).float()).cpu().numpy()

        return self._steps([frame], segment)[0]


@dataclass(frozen=True)
class Stages:
    study: Study
    data: Path
    backbones: str
    pretrained: bool
    saliency_size: int
    saliency_epochs: int
    epochs: int = 0  # of fine-tuning; with none, the backbones are frozen

    @cached_property
    def dataset(self) -> Dataset:
        return load_for_training([self.data])[0]

    def with_masks(self, others: Sequence[Path]) -> list[Dataset]:
        """The data sets to score masks on, less any image that the saliency CNN learns from."""
        learnt = {sample.identity for sample in self.dataset.samples if sample.split == "train"}
        datasets = [self.dataset] * any(sample.mask for sample in self.dataset.samples)
        for other in (load_for_training([path])[0] for path in others):
            unseen = [sample for sample in other.samples if sample.identity not in learnt]
            datasets.append(replace(other, samples=unseen))
        for dataset in datasets:
            select([dataset], self.study.split, "mask")
        return datasets

    def classes(self) -> list[str]:
        train, scored = (select([self.dataset], s, "label") for s in ("train", self.study.split))
        return class_names(train, scored)

    @property
    def config(self) -> ClassifierConfig:
        return replace(CLASSIFIER_PRESETS["khan"], backbone=self.backbones)

    def saliency(self, lcchiv: bool = True, trained: bool = True) -> Saliency:
        config = SaliencyConfig(size=self.saliency_size, lcchiv=lcchiv)
        return Saliency(self.study, self.data, config, self.saliency_epochs * trained)

    @cached_property
    def _networks(self) -> tuple[Saliency, Extractor, list[object]]:
        self.classes()  # this and the backbones may be refused, so they come before any training
        torch.manual_seed(0)
        backbone, digest = make_backbone(self.config, self.pretrained), ""
        saliency = self.saliency()
        if self.epochs:
            schedule = replace(KHAN_SCHEDULES["classifier"], epochs=self.epochs)
            run = self.study.trained(self.config, self.data, schedule, pretrained=self.pretrained)
            backbone.load_state_dict(run.weights)
            digest = weights_digest(run)
        device = choose_device(self.study.device)
        extractor = (
            Extractor(copy.deepcopy(saliency.network), backbone).eval().requires_grad_(False)
        )
        extractor.set_precision(mixed_precision(device) or torch.float32)
        extractor.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        key = [saliency.key, asdict(self.config), self.pretrained, digest]
        return saliency, extractor, [*key, fingerprint(self.dataset)]

    @property
    def key(self) -> list[object]:
        """All that decides the features."""
        return self._networks[2]

    @property
    def sizes(self) -> list[int]:
        return self._networks[1].backbone.sizes

    def features(self, split: str) -> tuple[list[Sample], Features]:
        """Of the masked crops. `train` alone is balanced by flips."""
        samples, classes = select([self.dataset], split, "label"), self.classes()
        views = defaultdict(list)
        for sample in balance_by_flips(samples) if split == "train" else samples:
            views[sample.image].append(sample)
        images = list(views.values())
        chunks = [
            self.study.array(
                "features", [self.key, split, at], partial(self._extract, images[at : at + CHUNK])
            )
            for at in tqdm(range(0, len(images), CHUNK), "Features", leave=False, disable=None)
        ]
        rows = [sample for image in images for sample in image]
        return rows, Features.of(np.concatenate(chunks), rows, classes)

    def _extract(self, images: list[list[Sample]]) -> NDArray:
        keep_freed_memory()
        (saliency, extractor, _), device = self._networks, choose_device(self.study.device)
        frames = []
        for views in images:
            masked = saliency.with_mask(frame_of(views[0], self.config.frame_size).frame)
            frames += [flipped(masked, sample.view) for sample in views]
        batches = torch.from_numpy(np.stack(frames)).split(BATCH)
        return torch.cat([extractor(batch.to(device))[2] for batch in batches]).cpu().numpy()
