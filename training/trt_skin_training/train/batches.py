"""A run's batches, augmented by other processes where a GPU would otherwise wait for them."""

import shutil
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache

import cv2
import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from trt_skin.system import core_count
from trt_skin_training.configs import Schedule
from trt_skin_training.data.mixes import draw_epoch

MOST_HELPERS = 12
SHARED_BYTES = 256 << 20  # of /dev/shm for each helper's batches


def helpers_for(device: torch.device) -> int:
    """Helpers are forked, so that they share the frames. A CPU has no core to spare for them."""
    if device.type == "cpu" or sys.platform != "linux":
        return 0
    room = shutil.disk_usage("/dev/shm").free // SHARED_BYTES
    return min(core_count() - 1, room, MOST_HELPERS)


class Batches(Dataset[list[Tensor]]):
    """Each is seeded by its step, so neither helpers nor a resume change what is learnt."""

    def __init__(
        self,
        make: Callable[[NDArray[np.int64], Generator, float], list[Tensor]],
        weights: NDArray[np.float64],
        schedule: Schedule,
    ) -> None:
        self.make, self.weights, self.schedule = make, weights, schedule
        self.per_epoch = -(-len(weights) // schedule.batch_size)
        self._order = lru_cache(1)(self._draw)

    def _draw(self, epoch: int) -> NDArray[np.int64]:
        rng = np.random.default_rng([self.schedule.seed, epoch])
        order = draw_epoch(self.weights, self.per_epoch * self.schedule.batch_size, rng)
        return order.reshape(self.per_epoch, -1)

    def __getitem__(self, step: int) -> list[Tensor]:
        epoch, place = divmod(step, self.per_epoch)
        rng = np.random.default_rng([self.schedule.seed, epoch, place + 1])
        return self.make(self._order(epoch)[place], rng, (epoch + 1) / self.schedule.epochs)

    def on(self, device: torch.device, first_epoch: int) -> Iterator[list[Tensor]]:
        """Those from that epoch to the run's end."""
        if helpers := helpers_for(device):
            cv2.setNumThreads(0)  # its pool of threads does not survive a fork
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=range(first_epoch * self.per_epoch, self.schedule.epochs * self.per_epoch),
            num_workers=helpers,
            multiprocessing_context="fork" if helpers else None,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or it would draw from the one that dropout uses
        )
        for batch in loader:
            yield [tensor.to(device, non_blocking=True) for tensor in batch]
