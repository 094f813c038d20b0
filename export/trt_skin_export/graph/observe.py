"""Running the extractor's graph over a data set, for the features and the activation ranges."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import torch
from tqdm import tqdm

from trt_skin.backends.base import INPUT
from trt_skin.backends.cpu import core_count
from trt_skin.backends.onnxruntime import cpu_session
from trt_skin_training.data.frames import Frames, frame_of
from trt_skin_training.data.samples import Sample
from trt_skin_training.fitting import Features

RANGE_IMAGES = 128


def features_of(
    extractor: onnx.ModelProto, samples: Sequence[Sample], size: int, classes: list[str]
) -> Features:
    """The features of the predicted crops, exactly as `infer` will compute them."""
    session = cpu_session(extractor.SerializeToString(), 1)

    def extract(sample: Sample) -> np.ndarray:
        return session.run(["features"], {INPUT: frame_of(sample, size).frame[None]})[0][0]

    with ThreadPoolExecutor(core_count()) as pool:
        rows = tqdm(pool.map(extract, samples), "Features", len(samples), leave=False, disable=None)
        values = torch.from_numpy(np.array(list(rows)))
    labels = [classes.index(sample.label) if sample.label else -1 for sample in samples]
    return Features(values, torch.tensor(labels))


def activation_ranges(
    extractor: onnx.ModelProto, samples: Sequence[Sample], size: int
) -> dict[str, list[float]]:
    """The span of each tensor that int8 may quantise, over images from all through `samples`."""
    names = _quantisable(extractor.graph)
    probe = onnx.ModelProto()
    probe.CopyFrom(extractor)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = cpu_session(probe.SerializeToString(), core_count())
    spans = [
        [(tensor.min(), tensor.max()) for tensor in session.run(names, {INPUT: frame[None]})]
        for frame in Frames(samples[:: -(-len(samples) // RANGE_IMAGES)], size).images
    ]
    lows, highs = np.array(spans).transpose(2, 1, 0)
    # One odd image should not coarsen every other's steps.
    bounds = zip(names, np.quantile(lows, 0.02, 1), np.quantile(highs, 0.98, 1), strict=True)
    return {name: [float(f"{low:.5g}"), float(f"{high:.5g}")] for name, low, high in bounds}


def _quantisable(graph: onnx.GraphProto) -> list[str]:
    weights = {tensor.name for tensor in graph.initializer}
    weights |= {node.output[0] for node in graph.node if node.input and node.input[0] in weights}
    activated = {node.input[0]: node.output[0] for node in graph.node if node.op_type == "Relu"}
    names = [
        name
        for node in graph.node
        if node.op_type in ("Conv", "Add") and node.name.startswith(("segmenter/", "backbone/"))
        for name in (*node.input, activated.get(node.output[0], node.output[0]))
    ]
    return [name for name in dict.fromkeys(names) if name not in weights]
