"""Each rival's networks under each runtime that it is timed in."""

import threading
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch

from trt_skin.backends.openvino import has_bf16, ov
from trt_skin.bundle import Bundle
from trt_skin.system import core_count
from trt_skin_benchmarks.rivals import networks
from trt_skin_benchmarks.rivals.script import Networks, Rival
from trt_skin_benchmarks.targets import PAPERS, SAME, SAME_BF16, USUAL


def lineup(bundle: Bundle) -> list[Rival]:
    cores, size = core_count(), bundle.metadata.frame_size
    same = same_networks(bundle)
    usual = networks.exported("usual", networks.usual_stack, networks.SIZE)
    rivals = []
    for workers, threads in dict.fromkeys([(1, cores), (cores, 1)]):
        form = (workers, threads)
        rivals += [
            Rival(SAME, "ONNX Runtime", "fp32", in_onnxruntime(same, threads), size, *form),
            Rival(SAME, "OpenVINO", "fp32", in_openvino(same, "f32", *form), size, *form),
        ]
    pool = (cores, 1)
    if has_bf16():  # what OpenVINO does here unless it is told otherwise
        rivals += [
            Rival(SAME_BF16, "OpenVINO", "bf16", in_openvino(same, "bf16", *pool), size, *pool)
        ]
    return [
        *rivals,
        Rival(USUAL, "OpenVINO", "fp32", in_openvino(usual, "f32", *pool), networks.SIZE, *pool),
        Rival(
            PAPERS, "eager PyTorch", "fp32", in_torch(networks.papers_stack()), networks.SIZE, *pool
        ),
    ]


def same_networks(bundle: Bundle) -> Path:
    make = partial(networks.SameNetworks, bundle)
    return networks.exported(bundle.digest[:16], make, bundle.metadata.frame_size)


def in_onnxruntime(graph: Path, threads: int) -> Networks:
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = threads
    session = ort.InferenceSession(graph, settings, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda frames: tuple(session.run(None, {name: frames}))


def in_openvino(graph: Path, precision: str, workers: int, threads: int) -> Networks:
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "NUM_STREAMS": workers,
        "INFERENCE_NUM_THREADS": workers * threads,
        "ENABLE_CPU_PINNING": False,
    }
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
