"""Each rival under each runtime that it is timed in, and what only the rivals can tell.

No rival is held to a precision: each runs at its runtime's own defaults, in a loop, and again with
an image on each core, which is faster. The faster form counts.
"""

import statistics
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
from torch.utils.flop_counter import FlopCounterMode

from trt_skin import Model
from trt_skin.backends.openvino import ov
from trt_skin.bundle import Bundle
from trt_skin.decode import read_frame
from trt_skin.system import core_count
from trt_skin_benchmarks.report import PAPERS, SAME, USUAL, YOLO
from trt_skin_benchmarks.rivals import networks, yolo
from trt_skin_benchmarks.rivals.script import Networks, Rival, Script
from trt_skin_benchmarks.trials import interleave, median_ms, milliseconds_each, ratio
from trt_skin_training.evaluation.overlap import iou


def lineup(bundle: Bundle) -> list[Rival]:
    """The first is the same networks in fp32, which agreement is measured against."""
    return list(_rivals(bundle, core_count()))


def _rivals(bundle: Bundle, cores: int) -> Iterator[Rival]:
    def scripted(family: str, runtime: str, run: Networks, size: int, workers: int) -> Rival:
        settings = f"cv2.imread, INTER_AREA to {size}, PNG level 1 with RLE"
        return rival(family, runtime, settings, Script(run, size, workers), workers)

    def rival(family: str, runtime: str, settings: str, run: Any, workers: int) -> Rival:
        form = "loop" if workers == 1 else f"{workers} threads"
        return Rival(family, f"{runtime}, {form}", settings, run)

    forms, size = sorted({1, cores}), bundle.metadata.frame_size
    same = same_networks(bundle)
    usual = networks.exported("usual", networks.usual_stack, networks.SIZE)
    chosen = ov.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    openvino = f"OpenVINO {'fp32' if chosen == 'f32' else chosen}"
    for workers in forms:
        run = in_onnxruntime(same, threads=0 if workers == 1 else 1)
        yield scripted(SAME, "ONNX Runtime fp32", run, size, workers)
        yield scripted(SAME, openvino, in_openvino(same, workers), size, workers)
    for workers in forms if yolo.is_installed() else ():
        settings = f"predict() at {yolo.SIZE}, one full-size mask, PNG level 1 with RLE"
        yield rival(YOLO, "Ultralytics on OpenVINO", settings, yolo.Yolo(workers), workers)
    for workers in forms:
        yield scripted(USUAL, openvino, in_openvino(usual, workers), networks.SIZE, workers)
    run = in_torch(networks.papers_stack())
    yield scripted(PAPERS, "eager PyTorch fp32", run, networks.SIZE, cores)


def same_networks(bundle: Bundle) -> Path:
    make = partial(networks.SameNetworks, bundle)
    return networks.exported(bundle.digest[:16], make, bundle.metadata.frame_size)


def in_onnxruntime(graph: Path, threads: int) -> Networks:
    """0 threads leaves the number to ONNX Runtime."""
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = threads
    session = ort.InferenceSession(graph, settings, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda frames: tuple(session.run(None, {name: frames}))


def in_openvino(graph: Path, workers: int) -> Networks:
    pooled = {"NUM_STREAMS": workers, "INFERENCE_NUM_THREADS": workers, "ENABLE_CPU_PINNING": False}
    settings = pooled if workers > 1 else {}
    compiled, local = ov.Core().compile_model(graph, "CPU", settings), threading.local()

    def run(frames: Any) -> Any:
        if not hasattr(local, "request"):
            local.request = compiled.create_infer_request()
        return local.request.infer(frames, share_inputs=True).to_tuple()

    run(np.zeros(list(compiled.input().shape), np.uint8))  # the first call must not be a race
    return run


def in_torch(model: torch.nn.Module) -> Networks:
    model.to(memory_format=torch.channels_last)

    @torch.inference_mode()
    def run(frames: Any) -> Any:
        torch.set_num_threads(1)  # for this worker's thread
        return tuple(output.numpy() for output in model(torch.from_numpy(frames)))

    return run


def agreement(model: Model, script: Script, files: Sequence[Path]) -> dict[str, float]:
    """How closely a script around our networks gives our answers."""
    weights, same, ious, gaps = model.bundle.metadata.label_weights, 0, [], []
    for file in files:
        (mask, probabilities), ours = script.analyse(file), model.predict(file)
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


def latency_ratio(
    model: Model, rivals: list[Rival], files: Sequence[Path], span: float, rounds: int
) -> dict[str, Any]:
    """From a path to the full-size mask and the probabilities, against the quickest rival."""
    ways = {"ours": lambda file: model.predict(file).mask}
    ways |= {rival.name: rival.run.analyse for rival in rivals if rival.run.workers == 1}
    times = interleave(
        {n: partial(median_ms, way, files, span / 3) for n, way in ways.items()}, rounds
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
        "ours": (model.bundle.graphs()[0].path, model.bundle.metadata.frame_size),
        "papers": (papers, networks.SIZE),
    }
    trials: dict[str, Any] = {
        name: partial(
            median_ms, in_onnxruntime(graph, 1), [read_frame(file, size).frame[None]], span / 3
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
