"""Checks an engine's answers against ONNX Runtime's on the CPU.

An engine can build without complaint and still return, say, a near-constant mask.
"""

from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from trt_skin.backends.base import INPUT, Frame, Outputs, input_shape, output_names
from trt_skin.backends.cache import DerivedGraph
from trt_skin.backends.cuda.executor import Executor
from trt_skin.backends.onnxruntime import cpu_session
from trt_skin.bundle import BundleGraph
from trt_skin.errors import BackendError, needs_extra
from trt_skin.synthetic import draw

_PICTURES = 8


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

    def within(self, limit: "Gap") -> bool:
        """False if any part is NaN."""
        return bool(np.less_equal(astuple(self), astuple(limit)).all())

    def __str__(self) -> str:
        return (
            f"{self.mask:.1%} of the mask's logits, {self.features:.1%} of the features "
            f"and {self.probability:.3f} of a probability"
        )


# No rounding excuses more than this. int8's own rounding is in its reference, which TensorRT
# follows only loosely, so there the aim is just to catch a broken engine.
CEILINGS = {
    "fp32": Gap(0.02, 0.05, 0.05),
    "fp16": Gap(0.05, 0.15, 0.15),
    "int8": Gap(0.25, 0.90, 0.60),
}
# How many times further off than simulated fp16 an engine may be. It rounds in other places and
# may add up in fp16: PyTorch's own fp16 lands up to five times as far off. In an fp32 engine, only
# the fused kernel rounds to fp16.
_ROOM = {"fp32": 2, "fp16": 10}
_FLOOR = Gap(0.005, 0.01, 0.02)  # for a model that happens to round well on these frames


def verify(executor: Executor, graph: BundleGraph, precision: str) -> None:
    """Run every row of every batch size, since TensorRT picks its kernels for each size."""
    frames = sample_frames(graph)
    reference = DerivedGraph(graph, precision).content if precision == "int8" else graph.path
    expected = run_on_cpu(reference, graph, frames)
    limit = limits(graph, precision, frames, expected)
    fix = "use the onnxruntime or torch back end" if precision == "fp32" else "use fp32"
    # These are where a sum overflows. Their box is too unsteady for their answers to be compared.
    noise = np.random.default_rng(0).integers(0, 256, frames[0].shape, np.uint8)
    extremes = [noise, np.zeros_like(noise), np.full_like(noise, 255)]
    for batch in executor.batch_sizes:
        rows = np.arange(batch) % len(frames)
        found = executor.run([frames[row] for row in rows])
        gap = Gap.between(found, Outputs(*(each[rows] for each in expected if len(each))))
        if not gap.within(limit):
            raise BackendError(
                f"the {precision} engine disagrees with ONNX Runtime at batch {batch} ({gap}, "
                f"where rounding explains {limit}): {fix}"
            )
        for start in range(0, len(extremes), batch):
            padded = [*extremes[start:], *frames[:1] * batch][:batch]
            if not all(np.isfinite(output).all() for output in executor.run(padded)):
                raise BackendError(
                    f"the {precision} engine overflows on a blank or noisy image: {fix}"
                )


def limits(graph: BundleGraph, precision: str, frames: list[Frame], expected: Outputs) -> Gap:
    """How far from `expected` an engine may be, by what fp16's rounding does to this very model."""
    ceiling = CEILINGS[precision]
    if precision not in _ROOM:
        return ceiling
    with needs_extra("tensorrt", BackendError):
        from trt_skin.graph.precision import simulate_fp16
    rounding = Gap.between(run_on_cpu(simulate_fp16(graph), graph, frames), expected)
    wanted = _ROOM[precision] * np.array(astuple(rounding)) + astuple(_FLOOR)
    return Gap(*np.fmin(wanted, astuple(ceiling)).tolist())


def sample_frames(graph: BundleGraph) -> list[Frame]:
    size, _, channels = input_shape(graph)
    drawn = (draw(seed, size, size) for seed in range(_PICTURES))
    return [np.dstack([image, mask * np.uint8(255)])[..., :channels] for image, mask in drawn]


def run_on_cpu(model: Path | bytes, graph: BundleGraph, frames: list[Frame]) -> Outputs:
    return Outputs(*cpu_session(model, 1).run(output_names(graph), {INPUT: np.stack(frames)}))
