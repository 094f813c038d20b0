"""The check that a bundle's graphs compute what its PyTorch weights do."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from trt_skin.backends.base import BackendOptions, Frame, output_names
from trt_skin.backends.host_steps import HostSteps
from trt_skin.backends.onnxruntime import OnnxRuntimeBackend
from trt_skin.bundle import Bundle, BundleGraph
from trt_skin.errors import BundleError
from trt_skin_training.networks.pipeline import load_graph

TOLERANCE = 5e-4  # of an output's largest value for that frame, or of 1 if that is larger


def check_parity(bundle: Bundle, frames: NDArray[np.uint8]) -> float:
    """The largest relative difference, in one batch and singly. Raises if it is too large."""
    blank = np.full_like(frames[0], (225, 180, 160))  # with no lesion, the box has no mass
    graphs = bundle.graphs()
    differences: list[float] = []

    def checked(graph: BundleGraph, inputs: Sequence[Frame]) -> NDArray[np.float32]:
        expected = [each.numpy() for each in load_graph(graph)(torch.from_numpy(np.stack(inputs)))]
        backend = OnnxRuntimeBackend(graph, BackendOptions())
        for count in (len(inputs), 1):
            found = backend.run(inputs[:count])
            for name, theirs in zip(output_names(graph), expected, strict=True):
                differences.append(_difference(name, getattr(found, name), theirs[:count]))
        return expected[0]

    steps = HostSteps(bundle.metadata.host_steps)
    checked(graphs[-1], steps([*frames, blank], lambda seen: checked(graphs[0], seen)))
    return max(differences)


def _difference(name: str, ours: NDArray[np.float32], theirs: NDArray[np.float32]) -> float:
    ours, theirs = (each.reshape(len(theirs), -1) for each in (ours, theirs))
    difference = (np.abs(ours - theirs).max(1) / np.abs(theirs).max(1, initial=1)).max()
    if not difference <= TOLERANCE:  # also true of NaN
        raise BundleError(
            f"the graph's {name} differs from PyTorch's by {difference:.2g}, so no bundle "
            "was written: check that training converged, or try another timm network"
        )
    return float(difference)
