"""The check that a bundle's graph computes what its PyTorch weights do."""

import numpy as np
import torch
from numpy.typing import NDArray

from trt_skin.backends.base import Options, Outputs
from trt_skin.backends.onnxruntime import OnnxRuntimeBackend
from trt_skin.bundle import Bundle
from trt_skin.errors import BundleError
from trt_skin_training.pipeline import load_pipeline

TOLERANCE = 5e-4  # of an output's largest value for that frame, or of 1 if that is larger


def check_parity(bundle: Bundle, frames: NDArray[np.uint8]) -> float:
    """The largest relative difference, in one batch and singly. Raises if it is too large."""
    blank = np.full_like(frames[:1], (225, 180, 160))  # with no lesion, the box has no mass
    frames = np.concatenate([frames, blank])
    expected = [tensor.numpy() for tensor in load_pipeline(bundle)(torch.from_numpy(frames))]
    backend = OnnxRuntimeBackend(bundle, Options())
    worst = 0.0
    for count in (len(frames), 1):
        found = backend.run(list(frames[:count]))
        for name, ours, theirs in zip(Outputs._fields, found, expected, strict=True):
            ours, theirs = ours.reshape(count, -1), theirs[:count].reshape(count, -1)
            difference = (np.abs(ours - theirs).max(1) / np.abs(theirs).max(1, initial=1)).max()
            if not difference <= TOLERANCE:  # also true of NaN
                raise BundleError(
                    f"the graph's {name} differs from PyTorch's by {difference:.2g}, so no bundle "
                    "was written: check that training converged, or try another timm network"
                )
            worst = max(worst, float(difference))
    return worst
