"""The bundle's graph in OpenVINO, on the CPU."""

import hashlib
import sys
import threading
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version

import numpy as np

from trt_skin.backends.base import (
    INPUT,
    Backend,
    BackendOptions,
    Frame,
    Outputs,
    input_shape,
    output_names,
)
from trt_skin.bundle import BundleGraph
from trt_skin.errors import BackendError, needs_extra
from trt_skin.files import write_atomically
from trt_skin.graph.precision import derive_graph
from trt_skin.system import THREADS_ALONE, cache_folder, core_count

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
        offered = ("bf16", "fp32") if has_bf16() else ("fp32",)
        self.precision = options.precision or offered[0]
        if self.precision not in offered:
            raise BackendError(
                f"openvino has no {self.precision} on this CPU: choose from {', '.join(offered)}"
            )
        self.concurrency = core_count()
        self._bundle = graph
        self._path = graph.path  # a damaged bundle is refused now
        self._runners: dict[tuple[int, int], _Runner] = {}

    def run(self, frames: Sequence[Frame]) -> Outputs:
        return self._runner(self.concurrency, 1).run(frames)

    def run_alone(self, frames: Sequence[Frame]) -> Outputs:
        return self._runner(1, min(self.concurrency, THREADS_ALONE)).run(frames)

    def close(self) -> None:
        self._runners.clear()

    def _runner(self, streams: int, threads: int) -> "_Runner":
        if runner := self._runners.get((streams, threads)):
            return runner
        with _FIRST_USE:
            if (streams, threads) not in self._runners:
                runner = _Runner(self._compiled(streams, threads), output_names(self._bundle))
                runner.run([np.zeros(input_shape(self._bundle), np.uint8)])
                self._runners[streams, threads] = runner
            return self._runners[streams, threads]

    def _compiled(self, streams: int, threads: int) -> ov.CompiledModel:
        settings = {
            "EXECUTION_MODE_HINT": "ACCURACY",  # compute in the graph's own types
            "NUM_STREAMS": streams,
            "INFERENCE_NUM_THREADS": streams * threads,
            "ENABLE_CPU_PINNING": False,
        }
        facts = [_core().get_property("CPU", "FULL_DEVICE_NAME"), ov.get_version(), settings]
        facts += [self._bundle.digest, self.precision, version("trt-skin")]
        path = cache_folder() / "openvino" / f"{hashlib.sha256(repr(facts).encode()).hexdigest()}"
        with suppress(OSError, RuntimeError):
            blob = path.read_bytes()
            # OpenVINO would run damaged weights without a word.
            if zlib.crc32(blob[4:]).to_bytes(4) == blob[:4]:
                return _core().import_model(blob[4:], "CPU", settings)
        compiled = _core().compile_model(self._model(), "CPU", settings)
        with suppress(OSError):  # a cache that cannot be written only costs time
            blob = compiled.export_model().getvalue()
            write_atomically(path, zlib.crc32(blob).to_bytes(4) + blob)
        return compiled

    def _model(self) -> ov.Model:
        with needs_extra("openvino"):
            import onnx.inliner

        derived = derive_graph(self._bundle, self.precision, grid_crop=True)
        # OpenVINO does not read function bodies.
        inlined = onnx.inliner.inline_local_functions(onnx.load_from_string(derived))
        model = _core().read_model(inlined.SerializeToString())
        model.reshape([1, *input_shape(self._bundle)])
        return model


class _Runner:
    """A model compiled for one image, with a request for each thread that is running it."""

    def __init__(self, compiled: ov.CompiledModel, outputs: Sequence[str]) -> None:
        self._compiled, self._outputs = compiled, outputs
        self._idle: list[tuple[ov.InferRequest, list[np.ndarray]]] = []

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
