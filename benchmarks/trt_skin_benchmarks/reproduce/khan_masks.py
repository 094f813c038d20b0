"""Khan et al.'s segmentation tables."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from trt_skin.backends.base import Floats, Frame
from trt_skin_benchmarks.report import Table
from trt_skin_benchmarks.reproduce.scores import mask_counts, percent, with_interval
from trt_skin_benchmarks.reproduce.stages import Saliency, Stages
from trt_skin_benchmarks.reproduce.study import fingerprint
from trt_skin_training.data.dataset import Dataset, select
from trt_skin_training.evaluation.overlap import overlap


def segmentation(stages: Stages, datasets: Sequence[Dataset]) -> Table:
    """The paper's tables 1 and 2, beside an untrained network and an empty mask."""
    study, rows = stages.study, []
    variants = {
        "with LCcHIV": stages.saliency(),
        "without": stages.saliency(lcchiv=False),
        "without, untrained": stages.saliency(lcchiv=False, trained=False),
    }
    for dataset in datasets:
        samples = select([dataset], study.split, "mask")
        groups, counts = [sample.group for sample in samples], {}
        scored = [fingerprint(dataset), study.split]
        for name, saliency in variants.items():
            size = saliency.network.config.frame_size
            compute = partial(mask_counts, samples, size, partial(_logits, saliency))
            counts[name] = study.array("masks", [saliency.key, *scored], compute)
        tp, fp, fn, tn = counts["without"].T
        counts["an empty mask"] = np.stack([0 * tp, 0 * fp, tp + fn, fp + tn], 1)
        plain = overlap(counts["without"])["iou"]
        for name, figures in zip(counts, map(overlap, counts.values()), strict=True):
            cells = [percent(figures[figure].mean()) for figure in ("accuracy", "iou", "dice")]
            gain = with_interval(figures["iou"] - plain, groups, "+") if name != "without" else ""
            rows.append([f"{dataset.name} ({len(samples)}), {name}", *cells, gain])
    header = ["Pixel accuracy", "IoU", "Dice", "IoU minus without's"]
    return Table([f"Saliency masks on {study.split}, %", *header], rows)


def _logits(saliency: Saliency, frame: Frame) -> Floats:
    return saliency.with_mask(frame)[..., 3] - np.float32(127.5)
