"""Making a bundle: from two checkpoints, or from another bundle with a new head."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch

from trt_skin.bundle import GRAPH, METADATA, WEIGHTS, Bundle, Metadata
from trt_skin.errors import TrtSkinError
from trt_skin_export.graph.assemble import narrow_weights, with_head, without_head
from trt_skin_export.graph.farm import attach_body
from trt_skin_export.graph.observe import activation_ranges, features_of
from trt_skin_export.graph.parity import check_parity
from trt_skin_export.graph.trace import OPSET, trace_extractor, trace_head
from trt_skin_training.checkpoint import Checkpoint, serialise, under
from trt_skin_training.configs import ClassifierConfig, SegmenterConfig
from trt_skin_training.data import seen
from trt_skin_training.data.dataset import class_names, load_for_training, select
from trt_skin_training.data.frames import Frames
from trt_skin_training.data.labels import malignant_among
from trt_skin_training.data.splits import folds_of
from trt_skin_training.fitting import fit_head
from trt_skin_training.networks.afcf import AFCFNet
from trt_skin_training.networks.backbone import Backbone
from trt_skin_training.pipeline import Extractor, Pipeline, load_pipeline
from trt_skin_training.rounding import narrowed, round_weights

FOLDS, ENOUGH_VAL = 5, 500


@dataclass(frozen=True)
class Request:
    """What both ways of making a bundle are told."""

    data: Sequence[Path]
    output: Path
    malignant: Sequence[str] = ()
    terms: str = ""
    features: int = 1024
    landmarks: int = 512
    overwrite: bool = False


def export(segmenter: Path, classifier: Path, request: Request) -> Bundle:
    maker = _Maker(request)
    runs = {
        "segmenter": Checkpoint.read(segmenter, "segmenter"),
        "classifier": Checkpoint.read(classifier, "classifier"),
    }
    extractor = _extractor(**runs)
    graph = extractor_graph(extractor)
    ranges = activation_ranges(graph, maker.train, extractor.backbone.config.frame_size)
    training = {name: {**run.recipe, "kept": run.history[-1]} for name, run in runs.items()}
    starts = [run.recipe["start"] for run in runs.values()]
    return maker.finish(extractor, graph, ranges, training | maker.provenance(starts))


def refit(base: Bundle, request: Request) -> Bundle:
    maker, old = _Maker(request), base.metadata
    graph = without_head(onnx.load(base.graph_path))
    training = old.training | maker.provenance([old.training])
    # The networks have not seen these images, so each can stand in for a new one.
    folds = folds_of(maker.train + maker.val, FOLDS) if len(maker.val) < ENOUGH_VAL else None
    return maker.finish(load_pipeline(base), graph, old.int8_ranges, training, folds)


def extractor_graph(extractor: Extractor) -> onnx.ModelProto:
    model = trace_extractor(extractor)
    narrow_weights(model.graph)
    if (config := extractor.segmenter.config).farm:
        attach_body(model, config.size // config.strides[-1], OPSET)
    return model


def _extractor(segmenter: Checkpoint, classifier: Checkpoint) -> Extractor:
    outliner = AFCFNet(SegmenterConfig(**segmenter.recipe["config"]))
    backbone = Backbone(ClassifierConfig(**classifier.recipe["config"]))
    size = outliner.config.frame_size
    if size != backbone.config.frame_size:
        raise TrtSkinError(
            f"the segmenter has frames of {size} and the classifier of "
            f"{backbone.config.frame_size}: train both with one --frame-size"
        )
    outliner.load_state_dict(under("average", segmenter.tensors))
    backbone.load_state_dict(under("average.0", classifier.tensors))
    extractor = Extractor(outliner, backbone).eval().requires_grad_(False)
    example = 255 * torch.rand(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    for network in (outliner, backbone):
        round_weights(network, example)
    return extractor


class _Maker:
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
        graph: onnx.ModelProto,
        ranges: dict[str, list[float]],
        training: dict[str, Any],
        folds: list[int] | None = None,
    ) -> Bundle:
        request, size = self.request, extractor.backbone.config.frame_size
        train, val = (features_of(graph, s, size, self.classes) for s in (self.train, self.val))
        malignant = [self.classes.index(name) for name in self.malignant]
        dealt = None if folds is None else torch.tensor(folds)
        fit = fit_head(train, val, malignant, request.features, request.landmarks, dealt)
        head = trace_head(fit.head)
        narrow_weights(head.graph)
        data = [dataset.summary() for dataset in self.datasets]
        metadata = Metadata(
            classes=self.classes,
            malignant=self.malignant,
            label_weights=fit.label_weights,
            frame_size=size,
            mask_size=extractor.segmenter.config.mask_size,
            feature_size=extractor.backbone.feature_size,
            thresholds=fit.thresholds,
            network=extractor.network(),
            training={**training, "head": {**fit.settings, "data": data}},
            int8_ranges=ranges,
        )
        pipeline = Pipeline(extractor.segmenter, extractor.backbone, fit.head)
        return self._write(pipeline, with_head(graph, head), metadata)

    def _write(self, pipeline: Pipeline, graph: onnx.ModelProto, metadata: Metadata) -> Bundle:
        folder = self.request.output
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder.parent) as name:
            draft = Path(name)
            (draft / GRAPH).write_bytes(graph.SerializeToString())
            (draft / WEIGHTS).write_bytes(serialise(narrowed(pipeline.state_dict())))
            frames = Frames(self.val[:5], metadata.frame_size).images
            check_parity(Bundle.seal(draft, metadata), frames)
            folder.mkdir(exist_ok=True)
            for file in (GRAPH, WEIGHTS, METADATA):
                (draft / file).replace(folder / file)
        return Bundle.open(folder)
