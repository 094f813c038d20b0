"""What only the rivals can tell: agreement, latency, the model's budget and the floor."""

import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from trt_skin import Model
from trt_skin.decode import read_frame
from trt_skin_benchmarks.rivals import lineup, networks
from trt_skin_benchmarks.rivals.script import Rival
from trt_skin_benchmarks.timing import interleave, milliseconds_each, ratio
from trt_skin_training.evaluation.overlap import iou


def agreement(model: Model, rival: Rival, files: Sequence[Path]) -> dict[str, float]:
    """How closely a rival with our networks gives our answers."""
    weights, same, ious, gaps = model.bundle.metadata.label_weights, 0, [], []
    for file in files:
        (mask, probabilities), ours = rival.analyse(file), model.predict(file)
        assert ours.raw is not None and ours.mask is not None
        same += (probabilities * weights).argmax() == (ours.raw.probabilities * weights).argmax()
        ious.append(iou(mask > 0, ours.mask))
        gaps.append(np.abs(probabilities - ours.raw.probabilities).max())
    return {
        "images": len(files),
        "same_label": int(same),
        "mask_iou": statistics.mean(ious),
        "largest_probability_gap": float(max(gaps)),
    }


def _median(work: Any, inputs: Sequence[Any], span: float) -> float:
    return statistics.median(milliseconds_each(work, inputs, span))


def latency_ratio(
    model: Model, rivals: list[Rival], files: Sequence[Path], span: float, rounds: int
) -> dict[str, Any]:
    """From a path to the full-size mask and the probabilities, against the quickest rival."""
    ways = {"ours": lambda file: model.predict(file).mask} | {r.name: r.analyse for r in rivals}
    times = interleave(
        {n: partial(_median, way, files, span / 3) for n, way in ways.items()}, rounds
    )
    ours = times.pop("ours")
    best = min(times, key=lambda name: statistics.median(times[name]))
    return {
        "rival": best,
        "rival_ms": statistics.median(times[best]),
        "ours_ms": statistics.median(ours),
        "ratio": ratio(times[best], ours),
    }


def budget(model: Model, file: Path, span: float, rounds: int) -> dict[str, float]:
    """The networks alone against the papers' stack, both in ONNX Runtime on one core."""
    papers = networks.exported("papers", networks.papers_stack, networks.SIZE)
    graphs = {
        "ours": (model.bundle.graph_path, model.bundle.metadata.frame_size),
        "papers": (papers, networks.SIZE),
    }
    trials: dict[str, Any] = {
        name: partial(
            _median, lineup.in_onnxruntime(graph, 1), [read_frame(file, size).frame[None]], span / 3
        )
        for name, (graph, size) in graphs.items()
    }
    times = interleave(trials, rounds)
    medians = {f"{name}_ms": statistics.median(values) for name, values in times.items()}
    return {**medians, "ratio": ratio(times["papers"], times["ours"])}


def arithmetic(model: Model, span: float) -> dict[str, float]:
    """The model's operations, and their time on one core at a large convolution's rate."""
    size = model.bundle.metadata.frame_size
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        networks.SameNetworks(model.bundle)(torch.zeros(1, size, size, 3, dtype=torch.uint8))
    dtype = torch.bfloat16 if model.backend.precision == "bf16" else torch.float32
    conv = torch.nn.Conv2d(256, 256, 3, dtype=dtype).requires_grad_(False)
    maps = torch.randn(4, 256, 66, 66, dtype=dtype).contiguous(memory_format=torch.channels_last)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    peak = 2 * conv.weight.numel() * 4 * 64 * 64 / min(milliseconds_each(conv, [maps], span)) / 1e6
    torch.set_num_threads(threads)
    work = counter.get_total_flops() / 1e9
    return {"gigaflop": work, "peak_gigaflops_a_core": peak, "milliseconds": 1000 * work / peak}
