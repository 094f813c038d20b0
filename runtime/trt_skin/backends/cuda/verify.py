"""Checks an engine's answers against ONNX Runtime's on the CPU.

An engine can build without complaint and still return, say, a near-constant mask.
"""

from dataclasses import dataclass

import numpy as np

from trt_skin.backends.base import BackendOptions, Outputs, input_shape
from trt_skin.backends.cuda.executor import Executor
from trt_skin.backends.onnxruntime import OnnxRuntimeBackend
from trt_skin.bundle import BundleGraph
from trt_skin.errors import BackendError
from trt_skin.synthetic import draw

_PICTURES = 3


@dataclass(frozen=True)
class Gap:
    """How far two sets of outputs are apart, on the frame where it is farthest."""

    mask: float  # the norm of the logits' difference, over the norm of the expected logits
    features: float  # likewise
    probability: float  # the largest difference

    @classmethod
    def between(cls, found: Outputs, expected: Outputs) -> "Gap":
        def relative(ours: np.ndarray, theirs: np.ndarray) -> float:
            if not len(theirs):  # this graph has no such output
                return 0.0
            ours, theirs = ours.reshape(len(ours), -1), theirs.reshape(len(theirs), -1)
            scale = np.maximum(np.linalg.norm(theirs, axis=1), 1e-6)
            return float((np.linalg.norm(ours - theirs, axis=1) / scale).max())

        return cls(
            relative(found.mask_logits, expected.mask_logits),
            relative(found.features, expected.features),
            float(np.abs(found.probabilities - expected.probabilities).max(initial=0)),
        )


# Wide enough for rounding, since the aim is to catch a broken engine.
LIMITS = {
    "fp32": Gap(0.02, 0.05, 0.05),
    "fp16": Gap(0.05, 0.15, 0.15),
    "int8": Gap(0.25, 0.90, 0.60),
}


def verify(executor: Executor, graph: BundleGraph, precision: str) -> None:
    """Run every row of every batch size, since TensorRT picks its kernels for each size."""
    size, _, channels = input_shape(graph)
    drawn = (draw(seed, size, size) for seed in range(_PICTURES))
    frames = [np.dstack([image, mask * np.uint8(255)])[..., :channels] for image, mask in drawn]
    like = "int8" if precision == "int8" else "fp32"
    expected = OnnxRuntimeBackend(graph, BackendOptions(precision=like)).run(frames)
    limit = LIMITS[precision]
    for batch in executor.batch_sizes:
        rows = np.arange(batch) % _PICTURES
        found = executor.run([frames[row] for row in rows])
        gap = Gap.between(found, Outputs(*(each[rows] for each in expected if len(each))))
        if not all(value <= vars(limit)[name] for name, value in vars(gap).items()):  # or NaN
            fix = "use the onnxruntime or torch back end" if precision == "fp32" else "use fp32"
            raise BackendError(
                f"the {precision} engine disagrees with ONNX Runtime at batch {batch} (mask logits "
                f"by {gap.mask:.0%}, features by {gap.features:.0%}, a probability by "
                f"{gap.probability:.2f}): {fix}"
            )
