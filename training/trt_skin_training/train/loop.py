"""The training loop that both networks share."""

import copy
import json
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor, nn
from tqdm import tqdm

from trt_skin.errors import TrtSkinError
from trt_skin.files import write_atomically
from trt_skin_training.checkpoint import BEST, LAST, Checkpoint, prefixed, under
from trt_skin_training.configs import Schedule
from trt_skin_training.devices import autocast, mixed_precision
from trt_skin_training.train.batches import Batches

log = logging.getLogger("trt_skin.train")
AVERAGE_EVERY = 8  # steps between updates of the averaged weights
AVERAGE_SPAN = 0.05  # the share of all steps that the average remembers


class Task(ABC):
    """What is particular to one network's training."""

    model: nn.Module
    recipe: dict[str, Any]
    weights: NDArray[np.float64]  # how often each training sample is drawn, summing to 1

    @abstractmethod
    def batch(self, indices: NDArray[np.int64], rng: Generator, done: float) -> list[Tensor]:
        """Augmented images and targets, for the epoch that ends the share `done` of them.

        This may run in another process, and never on a GPU.
        """

    def prepared(self, images: Tensor, *targets: Tensor) -> list[Tensor]:
        """The model's input and the loss's targets, from a batch that is on the model's device."""
        return [images.float(), *targets]

    @abstractmethod
    def loss(self, outputs: Any, *targets: Tensor) -> Tensor: ...

    @abstractmethod
    def validate(self, model: nn.Module, device: torch.device) -> dict[str, float]:
        """Figures on `val`. The epoch with the highest `score` is kept as the best."""

    def rate(self, done: float) -> float:
        """The learning rate's factor: a short warm-up, then half a cosine."""
        return min(done / 0.05 + 0.02, (1 + math.cos(math.pi * done)) / 2)


def growing_size(size: int, done: float, step: int = 1) -> int:
    """The input's side, a multiple of `step`: early epochs learn as much from smaller images."""
    share = 2 / 3 if done < 0.35 else 5 / 6 if done < 0.7 else 1
    return max(2, round(size * share / step)) * step


class Trainer:
    def __init__(self, task: Task, schedule: Schedule, folder: Path, device: torch.device) -> None:
        self.task, self.schedule, self.folder, self.device = task, schedule, folder, device
        self.recipe = json.loads(json.dumps({**task.recipe, "schedule": asdict(schedule)}))
        self.model = task.model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.average = copy.deepcopy(self.model).eval()
        trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(
            [
                {"params": [p for p in trained if p.ndim > 1], "weight_decay": 0.05},
                {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
            ],
            fused=True,
        )
        in_fp16 = mixed_precision(device) == torch.float16
        self.scaler = torch.amp.GradScaler(device.type, enabled=in_fp16)
        self.batches = Batches(task.batch, task.weights, schedule)
        self.steps = self.batches.per_epoch
        self.history: list[dict[str, float]] = []

    def resume(self, new_length: bool) -> None:
        """Take up the saved state. With `new_length`, the cycle may now end at another epoch."""
        saved = Checkpoint.read(self.folder / LAST, self.recipe["kind"])
        saved.recipe["config"] = json.loads(json.dumps(asdict(saved.config)))
        if new_length:
            saved.recipe["schedule"]["epochs"] = self.schedule.epochs
        keys = self.recipe | saved.recipe
        if changed := [key for key in keys if self.recipe.get(key) != saved.recipe.get(key)]:
            raise TrtSkinError(
                f"the run in {self.folder} had another {' and '.join(changed)}: "
                "resume with the same arguments, or train into a new folder"
            )
        self.model.load_state_dict(under("model", saved.tensors))
        self.average.load_state_dict(under("average", saved.tensors))
        for name, parameter in self.model.named_parameters():
            if state := under(f"optimizer.{name}", saved.tensors):
                # The fused step needs each moment laid out in memory as its parameter is.
                self.optimizer.state[parameter] = {
                    key: torch.empty_like(parameter).copy_(t) if t.ndim else t.to(self.device)
                    for key, t in state.items()
                }
        self.history = saved.history
        self._write_log()
        log.info("Resuming after epoch %d", len(self.history))

    def run(self) -> None:
        batches = self.batches.on(self.device, len(self.history))
        for epoch in range(len(self.history), self.schedule.epochs):
            start = time.monotonic()
            loss = self._train_epoch(epoch, islice(batches, self.steps))
            with torch.inference_mode():
                figures = self.task.validate(self.average, self.device)
            seconds = time.monotonic() - start
            self.history.append({"epoch": epoch + 1, "loss": loss, **figures, "seconds": seconds})
            self._save()
            log.info("  ".join(f"{name} {value:.4g}" for name, value in self.history[-1].items()))

    def _train_epoch(self, epoch: int, batches: Iterable[list[Tensor]]) -> float:
        # Seeding each epoch afresh makes a resumed run repeat an unbroken one.
        torch.manual_seed(int(np.random.default_rng([self.schedule.seed, epoch]).integers(2**31)))
        self.model.train()
        total = torch.zeros((), device=self.device)
        title = f"Epoch {epoch + 1}/{self.schedule.epochs}"
        progress = tqdm(batches, title, self.steps, leave=False, disable=None)
        for step, batch in enumerate(progress, start=epoch * self.steps):
            total += self._step(step, *self.task.prepared(*batch))
        if not total.isfinite():
            raise TrtSkinError("the loss is no longer finite: lower --learning-rate")
        return total.item() / self.steps

    def _step(self, step: int, inputs: Tensor, *targets: Tensor) -> Tensor:
        steps = self.steps * self.schedule.epochs
        for group in self.optimizer.param_groups:
            group["lr"] = self.schedule.learning_rate * self.task.rate(step / steps)
        with autocast(self.device):
            outputs = self.model(inputs)
        loss = self.task.loss(outputs, *targets)
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        every = min(AVERAGE_EVERY, self.steps)
        if (steps - 1 - step) % every == 0:
            span = min(AVERAGE_SPAN * steps, 0.2 * step)
            self._update_average(every / max(span, every))
        return loss.detach()

    def _update_average(self, weight: float) -> None:
        current = self.model.state_dict()
        for name, tensor in self.average.state_dict().items():
            if tensor.is_floating_point():
                tensor.lerp_(current[name], weight)

    def _save(self) -> None:
        weights = self.average.state_dict()
        if self.history[-1]["score"] >= max(entry["score"] for entry in self.history):
            Checkpoint(prefixed("average", weights), self.recipe, self.history).write(
                self.folder / BEST
            )
        tensors = prefixed("average", weights) | prefixed("model", self.model.state_dict())
        for name, parameter in self.model.named_parameters():
            tensors |= prefixed(f"optimizer.{name}", self.optimizer.state.get(parameter, {}))
        Checkpoint(tensors, self.recipe, self.history).write(self.folder / LAST)
        self._write_log()

    def _write_log(self) -> None:
        lines = "".join(json.dumps(entry) + "\n" for entry in self.history)
        write_atomically(self.folder / "metrics.jsonl", lines.encode())
