"""Running the graphs over a data set, for the features and the activation ranges."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
from tqdm import tqdm

from trt_skin.backends.base import INPUT, Floats, Frame
from trt_skin.backends.host_steps import HostSteps
from trt_skin.backends.onnxruntime import cpu_session
from trt_skin.graph.quantise import quantised_inputs
from trt_skin.system import core_count
from trt_skin_training.data.clutter import clutter
from trt_skin_training.data.frames import frame_of
from trt_skin_training.data.samples import Sample
from trt_skin_training.head.features import Features

RANGE_IMAGES, CLUTTER_IMAGES = 128, 1000


class FeatureExtractor:
    """Feeds the extractor, which is the last of `graphs`, exactly as `infer` will."""

    def __init__(self, graphs: Sequence[onnx.ModelProto], steps: Sequence[str], size: int) -> None:
        self._steps, self._size, self._extractor = HostSteps(steps), size, graphs[-1]
        self._sessions = [cpu_session(graph.SerializeToString(), 1) for graph in graphs]

    def features(self, samples: Sequence[Sample], classes: list[str]) -> Features:
        return Features.of(self.values(samples), samples, classes)

    def values(self, samples: Sequence[Sample]) -> Floats:
        """The features of the predicted crops."""
        return self._extracted(self._frame, samples)

    def clutter_values(self) -> Floats:
        def draw(seed: int) -> Frame:
            return clutter(np.random.default_rng(seed), self._size)

        return self._extracted(draw, range(CLUTTER_IMAGES))

    def _extracted[T](self, frame: Callable[[T], Frame], sources: Sequence[T]) -> Floats:
        def extract(source: T) -> Floats:
            return self._sessions[-1].run(["features"], self._input(frame(source)))[0][0]

        with ThreadPoolExecutor(core_count()) as pool:
            rows = pool.map(extract, sources)
            return np.array(list(tqdm(rows, "Features", len(sources), leave=False, disable=None)))

    def ranges(self, samples: Sequence[Sample]) -> dict[str, list[float]]:
        """The span of each tensor that int8 quantises, over images from all through `samples`."""
        if not (names := quantised_inputs(self._extractor.graph)):
            return {}
        probe = onnx.ModelProto()
        probe.CopyFrom(self._extractor)
        probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        session = cpu_session(probe.SerializeToString(), core_count())
        spans = [
            [(tensor.min(), tensor.max()) for tensor in session.run(names, self._input(frame))]
            for frame in map(self._frame, samples[:: -(-len(samples) // RANGE_IMAGES)])
        ]
        lows, highs = np.array(spans).transpose(2, 1, 0)
        # One odd image should not coarsen every other's steps.
        bounds = zip(names, np.quantile(lows, 0.02, 1), np.quantile(highs, 0.98, 1), strict=True)
        return {name: [float(f"{low:.5g}"), float(f"{high:.5g}")] for name, low, high in bounds}

    def _frame(self, sample: Sample) -> Frame:
        return frame_of(sample, self._size).frame

    def _input(self, frame: Frame) -> dict[str, Frame]:
        def segment(seen: Sequence[Frame]) -> Floats:
            return self._sessions[0].run(None, {INPUT: np.stack(seen)})[0]

        return {INPUT: np.stack(self._steps([frame], segment))}
