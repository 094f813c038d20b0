"""`export`: a bundle from a segmenter and a classifier's backbone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray

from trt_skin.bundle import METADATA, Bundle, BundleGraph, Metadata, Thresholds
from trt_skin.errors import TrtSkinError
from trt_skin.outputs.rows import printable
from trt_skin_export.graph.assemble import narrow_weights
from trt_skin_export.graph.farm import attach_body
from trt_skin_export.graph.observe import FeatureExtractor
from trt_skin_export.graph.trace import trace_extractor, trace_segment
from trt_skin_export.graph.writer import BundleWriter, Networks, Request, log
from trt_skin_training.checkpoint import Checkpoint
from trt_skin_training.configs import SaliencyConfig
from trt_skin_training.data.dataset import load_for_training, select
from trt_skin_training.data.flips import balance_by_flips
from trt_skin_training.head.familiarity import CLUTTER_NEEDS, Others
from trt_skin_training.head.fitting import fit_head
from trt_skin_training.networks.backbone import make_backbone
from trt_skin_training.networks.pipeline import (
    Extractor,
    Segment,
    load_graph,
    load_pipeline,
    make_segmenter,
)
from trt_skin_training.networks.portable import OPSET
from trt_skin_training.networks.rounding import round_weights


@dataclass(frozen=True)
class Trained:
    """A network, and where it came from."""

    network: Any
    record: dict[str, Any]  # how it was trained
    earlier: list[dict[str, Any]]  # the training records of the bundles that it began from
    base: Bundle | Path  # what holds the fingerprints of those


def export(segmenter: str, classifier: str, unfamiliar: Sequence[Path], request: Request) -> Bundle:
    writer = BundleWriter(request)
    others = load_for_training(unfamiliar)
    strangers = [select(others, split, "image") for split in ("train", "val") if others]
    parts = _trained(segmenter, "segmenter"), _trained(classifier, "classifier")
    if names := unrecorded(parts, [dataset.name for dataset in writer.datasets]):
        log.warning(
            "A network learnt from %s, which DATA lacks, so `evaluate` may score those images as "
            "new: add it to DATA.",
            printable(", ".join(names)),
        )
    networks = _networks(*parts)
    metadata = networks.metadata
    extractor = FeatureExtractor(networks.graphs, metadata.host_steps, metadata.frame_size)
    samples = balance_by_flips(writer.train) if networks.classifier.flips else writer.train
    train, val = (extractor.features(each, writer.classes) for each in (samples, writer.val))
    clutter = extractor.clutter_values() if len(val) >= CLUTTER_NEEDS else None
    given = [extractor.values(each) for each in strangers]
    fit = fit_head(train, val, writer.plan(networks), Others(given, clutter))
    metadata = replace(metadata, int8_ranges=extractor.ranges(writer.train))
    return writer.write(
        replace(networks, metadata=metadata),
        fit,
        _in_pytorch,
        earlier=[record for part in parts for record in part.earlier],
        bases=[part.base for part in parts],
        unfamiliar=[dataset.summary() for dataset in others],
    )


def unrecorded(parts: Sequence[Trained], given: Sequence[str]) -> list[str]:
    """The data sets that runs or their teachers learnt from, and that leave no fingerprints."""
    runs = [part.record for part in parts if isinstance(part.base, Path)]
    recipes = [recipe for run in runs for recipe in (run, *run.get("teachers", ()))]
    sets = [data for recipe in recipes for data in recipe["data"]]
    return sorted({data["name"] for data in sets if "train" in data["images"]}.difference(given))


def _trained(source: str, kind: str) -> Trained:
    """From a run's folder, a checkpoint, a bundle or "shipped"."""
    if source == "shipped" or Path(source, METADATA).exists():
        bundle = Bundle.open(source)
        pipeline, training = load_pipeline(bundle), bundle.metadata.training
        network = pipeline.segmenter if kind == "segmenter" else pipeline.backbone
        return Trained(network, training[kind], [training], bundle)
    run = Checkpoint.read(Path(source), kind)
    network = (make_segmenter if kind == "segmenter" else make_backbone)(run.config)
    network.load_state_dict(run.weights)
    earlier = [recipe["start"] for recipe in (run.recipe, *run.recipe.get("teachers", ()))]
    folder = Path(source) if Path(source).is_dir() else Path(source).parent
    return Trained(network, {**run.recipe, "kept": run.history[-1]}, earlier, folder)


def _networks(segmenter: Trained, classifier: Trained) -> Networks:
    outliner, backbone = segmenter.network, classifier.network
    first, second = outliner.config, backbone.config
    if first.frame_size != second.frame_size:
        raise TrtSkinError(
            f"the segmenter has frames of {first.frame_size} and the classifier of "
            f"{second.frame_size}: train both with one --frame-size"
        )
    if second.lcchiv != (enhanced := first.lcchiv and not isinstance(first, SaliencyConfig)):
        raise TrtSkinError(
            f"after this segmenter, the classifier sees frames {'with' if enhanced else 'without'} "
            f"LCcHIV: train it with --{'lcchiv' if enhanced else 'no-lcchiv'}"
        )
    extractor = Extractor(outliner, backbone).eval().requires_grad_(False)
    for network, size in ((outliner, first.frame_size), (backbone, second.crop_size)):
        example = 255 * torch.rand(1, 3, size, size, generator=torch.Generator().manual_seed(0))
        round_weights(network, example)
    metadata = Metadata(
        classes=[],
        malignant=[],
        label_weights=[],
        thresholds=Thresholds(0, 0, None),
        frame_size=first.frame_size,
        mask_size=first.mask_size,
        feature_size=sum(backbone.sizes),
        network=extractor.network(),
        training={"segmenter": segmenter.record, "classifier": classifier.record},
        host_steps=first.host_steps,
    )
    tensors = {name: tensor.numpy() for name, tensor in extractor.state_dict().items()}
    return Networks(traced(extractor), tensors, backbone.sizes, metadata)


def traced(extractor: Extractor) -> list[onnx.ModelProto]:
    """The bundle's graphs in the order that they run, with no head yet."""
    config, model = extractor.segmenter.config, trace_extractor(extractor)
    narrow_weights(model.graph)
    if isinstance(config, SaliencyConfig):
        segment = trace_segment(Segment(extractor.segmenter))
        narrow_weights(segment.graph)
        return [segment, model]
    if config.farm:
        attach_body(model, config.size // config.strides[-1], OPSET)
    return [model]


def _in_pytorch(graph: BundleGraph, inputs: NDArray[np.uint8]) -> list[NDArray]:
    return [output.numpy() for output in load_graph(graph)(torch.from_numpy(inputs))]
