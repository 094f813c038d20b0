"""Each GPU back end against the fp32 model on the CPU, from files to full-size masks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import trt_skin
from trt_skin.result import Result
from trt_skin_benchmarks.gpu.job import Job, part
from trt_skin_training.evaluation.overlap import iou

LEAST_IOU, LEAST_LABELS = 0.995, 0.99


def compare(found: Sequence[Result], expected: Sequence[Result]) -> dict[str, Any]:
    pairs = [(a, b) for a, b in zip(found, expected, strict=True) if b.status != "error"]
    ious = [_iou(ours, theirs) for ours, theirs in pairs]
    gaps = [
        np.abs(a.raw.probabilities - b.raw.probabilities).max() for a, b in pairs if a.raw and b.raw
    ]
    labels = float(np.mean([ours.label == theirs.label for ours, theirs in pairs]))
    broken = sum(not a.raw or not all(np.isfinite(each).all() for each in a.raw) for a, _ in pairs)
    return {
        "images": len(pairs),
        "mean_IoU": float(np.mean(ious)),
        "least_IoU": min(ious),
        "same_label": labels,
        "largest_probability_gap": float(max(gaps, default=np.nan)),
        "NaN_or_error": broken,
        "target_met": bool(np.mean(ious) >= LEAST_IOU and labels >= LEAST_LABELS and not broken),
    }


def _iou(ours: Result, theirs: Result) -> float:
    if ours.runs is None or theirs.runs is None:
        return 0.0
    # Not `Result.mask`, which would keep every full-size mask in memory.
    return iou(ours.runs.to_array(), theirs.runs.to_array())


@part
def main(job: Job) -> None:
    """Write each back end's agreement with the fp32 model on the CPU to OUT."""
    if job.rehearse and not job.has_torch("torch, which stands in for a GPU"):
        return
    with trt_skin.load(job.bundle.folder, backend="onnxruntime", device="cpu") as model:
        expected = list(model.stream(job.images))
    names = ["torch"] if job.rehearse else [choice.name for choice in job.choices]
    for name in sorted({"tensorrt", "torch", "onnxruntime"} - {*names}):
        job.skip(f"{name}: it needs a GPU, and its packages for one")
    trials = [(name, job.amount("fp16", "fp32"), False) for name in names]
    if names[0] != "onnxruntime" and True in job.decoders():
        trials.append((names[0], "fp16", True))
    if "torch" in names and not job.rehearse:
        trials.append(("torch", "fp32", False))
    for name, precision, decode in trials:
        what = f"{name}, {precision}{', decoding on the GPU' * decode}"
        with job.attempt(what), job.load(name, precision=precision, device_decode=decode) as model:
            row = compare(list(model.stream(job.images)), expected)
            job.add(what=what, fused_FARM=model.backend.fused_farm, **row)
            job.failed |= not row["target_met"]


if __name__ == "__main__":
    main()
