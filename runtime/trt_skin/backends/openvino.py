"""The bundle's graph in OpenVINO, on the CPU."""

import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np

from trt_skin.backends.base import (
    INPUT,
    Backend,
    BackendOptions,
    Frame,
    Outputs,
    abandon,
    brief,
    input_shape,
    output_names,
)
from trt_skin.backends.cache import DerivedGraph, key, only_maker, read_entry, write_entry
from trt_skin.backends.select import precisions_of
from trt_skin.bundle import BundleGraph
from trt_skin.errors import BackendError
from trt_skin.system import THREADS_ALONE, cache_folder, core_count, in_forked_child

# OpenVINO's converter reports each import to Intel. OpenVINO runs without it.
_CONVERTER = "openvino.tools.ovc"
sys.modules.setdefault(_CONVERTER, None)  # type: ignore[arg-type]
try:
    import openvino as ov
finally:
    if sys.modules[_CONVERTER] is None:
        del sys.modules[_CONVERTER]

# The bindings deadlock if two threads make their first array at once, so one thread goes first.
_FIRST_USE = threading.Lock()


class _Threads:
    """OpenVINO starts its threads once in a process, and a forked child waits for them for good."""

    started = lost = False
    users: ClassVar["weakref.WeakSet[_Runner]"] = weakref.WeakSet()

    @classmethod
    def after_fork(cls) -> None:
        cls.lost = cls.started
        if cls.lost:
            abandon([_core(), *cls.users])

    @classmethod
    def require(cls) -> None:
        if cls.lost:
            raise BackendError(
                "OpenVINO has run in the parent of this forked process, so it cannot run here: "
                "start processes with 'spawn', or fork before the first image"
            )


in_forked_child(_Threads.after_fork)


def has_bf16() -> bool:
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


@cache
def _core() -> ov.Core:
    return ov.Core()


class OpenVinoBackend(Backend):
    """A stream runs one single-threaded image on each core, and a lone image uses several.

    bf16 is the default on a CPU that has it. The box and the head stay in fp32.
    """

    name, device = "openvino", "cpu"

    def __init__(self, graph: BundleGraph, options: BackendOptions) -> None:
        if options.device not in (None, "cpu"):
            raise BackendError(f"openvino cannot run on {options.device}: use --device cpu")
        _Threads.require()
        offered = [each for each in precisions_of(self.name, "cpu") if each != "bf16" or has_bf16()]
        self.precision = options.precision or offered[0]
        if self.precision not in offered:
            raise BackendError(
                f"openvino has no {self.precision} on this CPU: choose from {', '.join(offered)}"
            )
        self.concurrency = core_count()
        self._graph, self._path = graph, graph.path  # a damaged bundle is refused now
        self._derived = DerivedGraph(graph, self.precision, for_openvino=True)
        self._runners: dict[tuple[int, int], _Runner] = {}
        processor = _core().get_property("CPU", "FULL_DEVICE_NAME")
        self._key = key(self._derived.digest, processor, ov.get_version())
        # Compiling waits for the first image, which says how many threads to compile for.
        if not any((cache_folder() / "openvino").glob(f"{self._key}-*")):
            _ = self._model  # but a graph that OpenVINO has never taken must fail here

    def run(self, frames: Sequence[Frame]) -> Outputs:
        return self._runner(self.concurrency, 1).run(frames)

    def run_alone(self, frames: Sequence[Frame]) -> Outputs:
        return self._runner(1, min(self.concurrency, THREADS_ALONE)).run(frames)

    def close(self) -> None:
        self._runners.clear()

    def _runner(self, streams: int, threads: int) -> "_Runner":
        _Threads.require()
        if runner := self._runners.get((streams, threads)):
            return runner
        with _FIRST_USE:
            if (streams, threads) not in self._runners:
                _Threads.started = True
                runner = _Runner(self._compiled(streams, threads), output_names(self._graph))
                runner.run([np.zeros(input_shape(self._graph), np.uint8)])
                self._runners[streams, threads] = runner
            return self._runners[streams, threads]

    def _compiled(self, streams: int, threads: int) -> ov.CompiledModel:
        settings = {
            "EXECUTION_MODE_HINT": "ACCURACY",  # compute in the graph's own types
            "NUM_STREAMS": streams,
            "INFERENCE_NUM_THREADS": streams * threads,
            "ENABLE_CPU_PINNING": False,
        }
        path = cache_folder() / "openvino" / f"{self._key}-{key(settings)}"
        if compiled := _imported(path, settings):
            return compiled
        with only_maker(path):
            if not (compiled := _imported(path, settings)):
                with self._refusing():
                    compiled = _core().compile_model(self._model, "CPU", settings)
                write_entry(path, compiled.export_model().getvalue())
        return compiled

    @cached_property
    def _model(self) -> ov.Model:
        with self._refusing():
            model = _core().read_model(self._derived.content)
            model.reshape([1, *input_shape(self._graph)])
        return model

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise BackendError(
                f"OpenVINO cannot compile {self._path} ({brief(error)}): "
                "use the onnxruntime back end, or export the bundle again"
            ) from error


def _imported(path: Path, settings: dict[str, object]) -> ov.CompiledModel | None:
    if blob := read_entry(path):
        with suppress(RuntimeError):
            return _core().import_model(blob, "CPU", settings)
    return None


class _Runner:
    """A model compiled for one image, with a request for each thread that is running it."""

    def __init__(self, compiled: ov.CompiledModel, outputs: Sequence[str]) -> None:
        self._compiled, self._outputs = compiled, outputs
        self._idle: list[tuple[ov.InferRequest, list[np.ndarray]]] = []
        _Threads.users.add(self)

    def run(self, frames: Sequence[Frame]) -> Outputs:
        try:
            request, (source, *results) = lease = self._idle.pop()
        except IndexError:
            request = self._compiled.create_infer_request()
            buffers = [request.get_tensor(name).data for name in (INPUT, *self._outputs)]
            request, (source, *results) = lease = request, buffers
        outputs = [np.empty((len(frames), *each.shape[1:]), np.float32) for each in results]
        for row, frame in enumerate(frames):
            source[0] = frame
            request.infer(share_outputs=True)
            for output, result in zip(outputs, results, strict=True):
                output[row] = result[0]
        self._idle.append(lease)
        return Outputs(*outputs)
