"""AFCF-Net's ablation: a narrow U-Net, each block alone, and all together."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from trt_skin_benchmarks.report import Table
from trt_skin_benchmarks.reproduce.scores import mask_counts, percent, with_interval
from trt_skin_benchmarks.reproduce.study import Study, fingerprint, weights_digest
from trt_skin_training.configs import Schedule, SegmenterConfig
from trt_skin_training.data.dataset import load_for_training, select
from trt_skin_training.devices import as_batch
from trt_skin_training.evaluation.overlap import overlap
from trt_skin_training.networks.afcf import AFCFNet

BLOCKS = {"scfc": "SCFCConv", "fsf": "FSFConv", "farm": "FARM", "aggregation": "aggregation"}
VARIANTS = {
    "Baseline": [],
    **{f"+ {title}": [block] for block, title in BLOCKS.items()},
    "All: AFCF-Net": list(BLOCKS),
}


def ablation(study: Study, data: Path, size: int, schedule: Schedule, seeds: int) -> Table:
    (dataset,) = load_for_training([data])
    samples = select([dataset], study.split, "mask")
    scored = [fingerprint(dataset), study.split]

    def counts(network: AFCFNet, seed: int) -> NDArray:
        seeded = replace(schedule, seed=seed)
        run = study.trained(network.config, data, seeded, pretrained=False, paper_recipe=True)
        network.load_state_dict(run.weights)
        return study.array(
            "masks",
            [weights_digest(run), *scored],
            lambda: mask_counts(samples, size, lambda f: network(as_batch([f]).float())[0].numpy()),
        )

    rows, groups, ious = [], [sample.group for sample in samples], []
    for name, blocks in VARIANTS.items():
        config = SegmenterConfig(size, size, **{block: block in blocks for block in BLOCKS})  # type: ignore[arg-type]
        network = AFCFNet(config).eval().requires_grad_(False)
        figures = overlap(np.stack([counts(network, seed) for seed in range(seeds)]))
        ious.append(figures["iou"].mean(0))
        rows.append(
            [
                name,
                f"{sum(map(torch.numel, network.parameters())) / 1e6:.2f} M",
                *(percent(figures[f].mean()) for f in ("iou", "dice", "accuracy", "sensitivity")),
                with_interval(ious[-1] - ious[0], groups, "+") if blocks else "",
                ", ".join(map(percent, figures["iou"].mean(1))),
            ]
        )
    title = f"{dataset.name} {study.split}, {len(samples)} images, %"
    figures_ = ["IoU", "Dice", "Accuracy", "Sensitivity", "IoU minus the baseline's", "IoU by seed"]
    return Table([title, "Parameters", *figures_], rows)
