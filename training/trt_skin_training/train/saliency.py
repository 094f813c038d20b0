"""Training the saliency CNN, which learns from image labels and sees no mask."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trt_skin_training.data.dataset import Dataset
from trt_skin_training.data.frames import Frames
from trt_skin_training.devices import as_batch
from trt_skin_training.networks.saliency import SaliencyNet
from trt_skin_training.train.labelled import LabelTask


class SaliencyClassifier(nn.Module):
    """The network under its fully connected layer, which a bundle leaves out."""

    def __init__(self, network: SaliencyNet, classes: int) -> None:
        super().__init__()
        self.network, self.places = network, (network.config.size // 2) ** 2
        self.connected = nn.Linear(network.config.widths[-1] * self.places, classes)

    def forward(self, frames: Tensor) -> Tensor:
        # Undivided, one step on each of a million weights would throw the logits far off.
        return self.connected(self.network.channels(frames).flatten(1) / self.places)


class SaliencyTask(LabelTask):
    def __init__(self, network: SaliencyNet, datasets: list[Dataset]) -> None:
        super().__init__(network.config, datasets, flips=False)
        self.model = SaliencyClassifier(network, len(self.classes))

    def inputs(self, frames: Frames, rows: NDArray[np.int64], device: torch.device) -> Tensor:
        return as_batch(frames.images[rows]).to(device).float()
