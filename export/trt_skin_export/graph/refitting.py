"""`refit`: a bundle with a new head for a clinic's images. It needs no PyTorch."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx
from numpy.typing import NDArray
from safetensors.numpy import load_file

from trt_skin.backends.base import BackendOptions, output_names
from trt_skin.backends.onnxruntime import OnnxRuntimeBackend
from trt_skin.bundle import SEGMENT, Bundle, BundleGraph, Metadata
from trt_skin.errors import needs_extra
from trt_skin.outputs.rows import printable
from trt_skin.sources.tables import some
from trt_skin_export.graph.assemble import without_head
from trt_skin_export.graph.observe import FeatureExtractor
from trt_skin_export.graph.writer import BundleWriter, Networks, Request
from trt_skin_training.configs import ClassifierConfig
from trt_skin_training.data import seen
from trt_skin_training.data.flips import balance_by_flips
from trt_skin_training.data.splits import folds_of
from trt_skin_training.evaluation.bootstrap import Estimate, estimate
from trt_skin_training.evaluation.figures import Figures, Values, auc, mean
from trt_skin_training.head.features import Features
from trt_skin_training.head.fitting import refit_head
from trt_skin_training.head.weights import HeadWeights, softmax

log = logging.getLogger("trt_skin.train")
FOLDS = 5


def refit(base: Bundle, request: Request) -> Bundle:
    old = base.metadata
    writer = BundleWriter(request, old)
    log.info(printable(_intent(writer, old)))
    learnt = _count_learnt(base, writer)
    networks, head = _taken_apart(base)
    samples = writer.train + writer.val
    samples = balance_by_flips(samples) if networks.classifier.flips else samples
    extractor = FeatureExtractor(networks.graphs, old.host_steps, old.frame_size)
    clinic, folds = extractor.features(samples, writer.classes), np.array(folds_of(samples, FOLDS))
    # A stored bundle's rule for `label` goes into the probabilities of the head that follows it.
    start = replace(head, bias=head.bias + np.log(old.label_weights, dtype=np.float32))
    plan = writer.plan(networks)
    fit, unseen = refit_head(
        start, old.thresholds.familiarity, clinic, folds, plan, writer.continues
    )
    held = clinic.labelled().originals()
    figures = _compared(held, unseen, softmax(head.logits(held.values)), writer, old)

    def reference(graph: BundleGraph, inputs: NDArray[np.uint8]) -> Sequence[NDArray]:
        found = OnnxRuntimeBackend(replace(graph, bundle=base), BackendOptions()).run(list(inputs))
        if graph.name != SEGMENT:
            found = found._replace(
                probabilities=softmax(fit.head.logits(found.features)),
                familiarity=fit.head.familiarity(found.features),
            )
        return [getattr(found, name) for name in output_names(graph)]

    scores = {"images": len(held), "learnt_from": learnt, "folds": FOLDS, "figures": figures}
    return writer.write(networks, fit, reference, [old.training], [base], cross_validation=scores)


def _intent(writer: BundleWriter, old: Metadata) -> str:
    """One stray label is enough to cost the bundle its head, so say which."""
    if writer.continues:
        return "The bundle's head is corrected, and keeps all its classes."
    text = f"A new head is made, which knows only {some(writer.classes, 30)}."
    if unknown := [name for name in writer.classes if name not in old.classes]:
        text += (
            f" The bundle has no class {some(unknown)}: to keep its head, give "
            "--map LABEL=CLASS for each, or --map LABEL= to drop the label."
        )
    return text


def _count_learnt(base: Bundle, writer: BundleWriter) -> int:
    """How many of the images that will be scored are not new to the `base`."""
    return sum(
        sum(seen.learnt_from([base], d, [s for s in d.samples if s.label and s.split != "test"]))
        for d in writer.datasets
    )


def _taken_apart(bundle: Bundle) -> tuple[Networks, HeadWeights]:
    *graphs, last = (onnx.load(graph.path) for graph in bundle.graphs())
    tensors = load_file(bundle.weights_path)
    head = {name[5:]: tensors.pop(name) for name in list(tensors) if name.startswith("head.")}
    wide = {k: v.astype(np.float32) if v.dtype.kind == "f" else v for k, v in head.items()}
    graphs.append(without_head(last))
    return Networks(graphs, tensors, _sizes(bundle.metadata), bundle.metadata), HeadWeights(**wide)


def _sizes(metadata: Metadata) -> list[int]:
    """How many features each backbone gives, which a bundle of format 1 does not say."""
    config = ClassifierConfig(**metadata.network["classifier"])
    if len(config.backbones) == 1:
        return [metadata.feature_size]
    if "sizes" in metadata.training["head"]:
        return metadata.training["head"]["sizes"]
    with needs_extra("train"):
        from trt_skin_training.networks.backbone import make_backbone
    return make_backbone(config).sizes


def _compared(
    held: Features, after: NDArray, before: NDArray, writer: BundleWriter, old: Metadata
) -> dict[str, Estimate]:
    """Each figure as NAME.after and, where the old classes allow, NAME.before and NAME.gain."""
    true = np.array(writer.classes)[held.labels]
    sick = np.isin(true, writer.malignant)

    def scored(
        weights: Values, p: NDArray, classes: list[str], malignant: list[str], rule: Sequence[float]
    ) -> Figures:
        found = {}
        if malignant:
            found["malignant_auc"] = auc(weights, p @ np.isin(classes, malignant), sick)
        if set(true) <= set(classes):
            right = np.array(classes)[(p * rule).argmax(1)] == true
            recalls = np.array([mean(weights, right, true == name) for name in np.unique(true)])
            found["accuracy"] = mean(weights, right)
            found["balanced_accuracy"] = np.nanmean(recalls, axis=0)
        return found

    @np.errstate(invalid="ignore", divide="ignore")
    def figures(weights: Values) -> Figures:
        new = scored(weights, after, writer.classes, writer.malignant, [1.0])
        base = scored(weights, before, old.classes, old.malignant, old.label_weights)
        found = {f"{name}.after": values for name, values in new.items()}
        for name in sorted(new.keys() & base.keys()):
            found |= {f"{name}.before": base[name], f"{name}.gain": new[name] - base[name]}
        return found

    return estimate(figures, held.groups)
