"""Making a bundle: from two checkpoints, or from another bundle with a new head."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch

from trt_skin.bundle import GRAPHS, METADATA, WEIGHTS, Bundle, Metadata
from trt_skin.errors import TrtSkinError
from trt_skin_export.graph.assemble import narrow_weights, with_head, without_head
from trt_skin_export.graph.farm import attach_body
from trt_skin_export.graph.observe import FeatureExtractor
from trt_skin_export.graph.parity import check_parity
from trt_skin_export.graph.trace import OPSET, trace_extractor, trace_head, trace_segment
from trt_skin_training.checkpoint import Checkpoint, serialise
from trt_skin_training.configs import FUSIONS, SaliencyConfig
from trt_skin_training.data import seen
from trt_skin_training.data.dataset import class_names, load_for_training, select
from trt_skin_training.data.flips import balance_by_flips
from trt_skin_training.data.frames import Frames
from trt_skin_training.data.labels import malignant_among
from trt_skin_training.data.splits import folds_of
from trt_skin_training.head.fitting import fit_head
from trt_skin_training.head.selection import Selection
from trt_skin_training.networks.backbone import make_backbone
from trt_skin_training.networks.pipeline import (
    Extractor,
    Pipeline,
    Segment,
    load_pipeline,
    make_segmenter,
)
from trt_skin_training.networks.rounding import narrowed, round_weights

FOLDS, ENOUGH_VAL = 5, 500


@dataclass(frozen=True)
class Request:
    """What both ways of making a bundle are told."""

    data: Sequence[Path]
    output: Path
    malignant: Sequence[str]
    terms: str
    selection: str | None  # None takes that of the head being replaced, or the classifier's own
    fusion: str | None
    features: int
    landmarks: int
    overwrite: bool


def export(segmenter: Path, classifier: Path, request: Request) -> Bundle:
    maker = BundleWriter(request)
    runs = {
        "segmenter": Checkpoint.read(segmenter, "segmenter"),
        "classifier": Checkpoint.read(classifier, "classifier"),
    }
    extractor = _extractor(**runs)
    training = {name: {**run.recipe, "kept": run.history[-1]} for name, run in runs.items()}
    starts = [run.recipe["start"] for run in runs.values()]
    return maker.finish(extractor, traced(extractor), training | maker.provenance(starts))


def refit(base: Bundle, request: Request) -> Bundle:
    maker, old = BundleWriter(request), base.metadata
    *graphs, last = (onnx.load(graph.path) for graph in base.graphs())
    training = old.training | maker.provenance([old.training])
    # The networks have not seen these images, so each can stand in for a new one.
    folded = len(maker.val) < ENOUGH_VAL
    graphs.append(without_head(last))
    return maker.finish(load_pipeline(base), graphs, training, old.int8_ranges, folded)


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


def _extractor(segmenter: Checkpoint, classifier: Checkpoint) -> Extractor:
    first, second = segmenter.config, classifier.config
    if (size := first.frame_size) != second.frame_size:
        raise TrtSkinError(
            f"the segmenter has frames of {size} and the classifier of {second.frame_size}: "
            "train both with one --frame-size"
        )
    if second.lcchiv != (enhanced := first.lcchiv and not isinstance(first, SaliencyConfig)):
        raise TrtSkinError(
            f"after this segmenter, the classifier sees frames {'with' if enhanced else 'without'} "
            f"LCcHIV: train it with --{'lcchiv' if enhanced else 'no-lcchiv'}"
        )
    outliner, backbone = make_segmenter(first), make_backbone(second)
    outliner.load_state_dict(segmenter.weights)
    backbone.load_state_dict(classifier.weights)
    extractor = Extractor(outliner, backbone).eval().requires_grad_(False)
    example = 255 * torch.rand(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    for network in (outliner, backbone):
        round_weights(network, example)
    return extractor


class BundleWriter:
    """Checks a request before any slow work, and later fits the head and writes the bundle."""

    def __init__(self, request: Request) -> None:
        if (request.output / METADATA).exists() and not request.overwrite:
            raise TrtSkinError(
                f"{request.output} already holds a bundle: pass --overwrite, or choose a new folder"
            )
        self.request = request
        self.datasets = load_for_training(request.data)
        self.classes = class_names(*(select(self.datasets, s, "label") for s in ("train", "val")))
        self.malignant = malignant_among(self.classes, request.malignant)
        self.train, self.val = (select(self.datasets, split, "image") for split in ("train", "val"))

    def provenance(self, earlier: list[dict[str, Any]]) -> dict[str, str]:
        """The terms and the public images, joined to those of the bundles that this began from."""
        terms = dict.fromkeys([*(record.get("terms") for record in earlier), self.request.terms])
        return {
            "terms": " ".join(filter(None, terms)),
            **seen.record(self.train + self.val, earlier),
        }

    def finish(
        self,
        extractor: Extractor,
        graphs: list[onnx.ModelProto],
        training: dict[str, Any],
        ranges: dict[str, list[float]] | None = None,
        folded: bool = False,
    ) -> Bundle:
        request, config = self.request, extractor.backbone.config
        steps, sizes = extractor.segmenter.config.host_steps, extractor.backbone.sizes
        observer = FeatureExtractor(graphs, steps, config.frame_size)
        samples = balance_by_flips(self.train) if config.flips else self.train
        train, val = (observer.features(each, self.classes) for each in (samples, self.val))
        folds = torch.tensor(folds_of(samples + self.val, FOLDS)) if folded else None
        before = {"selection": config.selection, "fusion": FUSIONS[0]} | training.get("head", {})
        choices = {name: getattr(request, name) or before[name] for name in ("selection", "fusion")}
        selection = Selection(sizes, choices["selection"], request.features, choices["fusion"])
        malignant = [self.classes.index(name) for name in self.malignant]
        fit = fit_head(train, val, malignant, selection, request.landmarks, folds)
        head = trace_head(fit.head)
        narrow_weights(head.graph)
        data = [dataset.summary() for dataset in self.datasets]
        metadata = Metadata(
            classes=self.classes,
            malignant=self.malignant,
            label_weights=fit.label_weights,
            frame_size=config.frame_size,
            mask_size=extractor.segmenter.config.mask_size,
            feature_size=sum(sizes),
            thresholds=fit.thresholds,
            network=extractor.network(),
            training={**training, "head": {**fit.settings, **choices, "data": data}},
            host_steps=steps,
            int8_ranges=ranges or observer.ranges(self.train),
        )
        pipeline = Pipeline(extractor.segmenter, extractor.backbone, fit.head)
        return self._write(pipeline, [*graphs[:-1], with_head(graphs[-1], head)], metadata)

    def _write(
        self, pipeline: Pipeline, graphs: list[onnx.ModelProto], metadata: Metadata
    ) -> Bundle:
        folder = self.request.output
        replacing = (folder / METADATA).exists()
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder.parent) as name:
            draft = Path(name)
            for graph, model in zip(metadata.graphs, graphs, strict=True):
                (draft / f"{graph}.onnx").write_bytes(model.SerializeToString())
            (draft / WEIGHTS).write_bytes(serialise(narrowed(pipeline.state_dict())))
            frames = Frames(self.val[:5], metadata.frame_size).images
            check_parity(sealed := Bundle.seal(draft, metadata), frames)
            folder.mkdir(exist_ok=True)
            for file in (*sealed.metadata.hashes, METADATA):
                (draft / file).replace(folder / file)
        for graph in set(GRAPHS) - set(metadata.graphs) if replacing else ():
            (folder / f"{graph}.onnx").unlink(missing_ok=True)
        return Bundle.open(folder)
