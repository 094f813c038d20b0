"""The bundle's graph in ONNX Runtime, on the CPU or CUDA."""

import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort

from trt_skin.backends.base import (
    INPUT,
    Backend,
    BackendOptions,
    Frame,
    Outputs,
    abandon,
    brief,
    output_names,
)
from trt_skin.backends.cache import DerivedGraph
from trt_skin.backends.select import precisions_of
from trt_skin.bundle import BundleGraph
from trt_skin.errors import BackendError
from trt_skin.system import THREADS_ALONE, core_count, in_forked_child

CUDA = "CUDAExecutionProvider"


def cpu_session(graph: Path | bytes, threads: int) -> ort.InferenceSession:
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 3
    # Idle threads would otherwise spin on, and slow the caller's own work.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(graph, settings, providers=["CPUExecutionProvider"])


def cuda_session(graph: Path | bytes, device: str) -> ort.InferenceSession:
    if CUDA not in ort.get_available_providers():
        raise BackendError(
            "this onnxruntime has no CUDA provider: uninstall it and install onnxruntime-gpu"
        )
    ort.preload_dlls()
    provider = (CUDA, {"device_id": int(device.partition(":")[2]), "use_tf32": 0})
    session = ort.InferenceSession(graph, providers=[provider])
    # It falls back to the CPU without raising, both here and after a failed run.
    session.disable_fallback()
    if CUDA not in session.get_providers():
        raise BackendError(
            f"onnxruntime could not start CUDA on {device}: install the CUDA and cuDNN "
            "versions that it needs, with pip install 'onnxruntime-gpu[cuda,cudnn]'"
        )
    return session


class OnnxRuntimeBackend(Backend):
    """On a CPU, a stream runs one single-threaded image on each core, and a lone image uses all."""

    name = "onnxruntime"

    def __init__(self, graph: BundleGraph, options: BackendOptions) -> None:
        self.device = options.device or "cpu"
        offered = precisions_of(self.name, self.device)
        self.precision = options.precision or offered[0]
        if self.precision not in offered:
            raise BackendError(
                f"onnxruntime has no {self.precision} on {self.device}: "
                f"choose from {', '.join(offered)}"
            )
        self._outputs = output_names(graph)
        self._graph: Path | bytes = graph.path
        if self.precision != "fp32":
            self._graph = DerivedGraph(graph, self.precision).content
        self._wide: ort.InferenceSession | None = None  # with a pool of threads, for one image
        try:
            if self.device == "cpu":
                self.concurrency = core_count()
                self._session = cpu_session(self._graph, 1)
            else:
                self.batch_size, self.concurrency = 16, 2
                self._session = cuda_session(self._graph, self.device)
        except BackendError:
            raise
        except Exception as error:  # its own exceptions share no narrower base
            raise BackendError(
                f"onnxruntime cannot load {graph.path} ({brief(error)}): export the bundle again"
            ) from error
        _OPEN.add(self)

    def run(self, frames: Sequence[Frame]) -> Outputs:
        return self._run(self._session, frames)

    def run_alone(self, frames: Sequence[Frame]) -> Outputs:
        if self._wide is None and self.device == "cpu" and self.concurrency > 1:
            self._wide = cpu_session(self._graph, min(self.concurrency, THREADS_ALONE))
        return self._run(self._wide or self._session, frames)

    def _run(self, session: ort.InferenceSession, frames: Sequence[Frame]) -> Outputs:
        return Outputs(*session.run(self._outputs, {INPUT: np.stack(frames)}))


_OPEN: weakref.WeakSet[OnnxRuntimeBackend] = weakref.WeakSet()


def _forget_parents_threads() -> None:
    for backend in _OPEN:
        abandon(backend._wide)
        backend._wide = None


in_forked_child(_forget_parents_threads)
