"""What `export` and `refit` share: the data, the head's plan, and writing a checked bundle."""

import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from safetensors.numpy import save

from trt_skin.backends.base import BackendOptions, Frame, output_names
from trt_skin.backends.host_steps import HostSteps
from trt_skin.backends.onnxruntime import OnnxRuntimeBackend
from trt_skin.bundle import DIAGNOSES, GRAPHS, METADATA, WEIGHTS, Bundle, BundleGraph, Metadata
from trt_skin.errors import BundleError, TrtSkinError
from trt_skin.files import refuse_to_replace
from trt_skin.outputs.rows import printable
from trt_skin.sources.manifests import Glossary
from trt_skin_export.graph.assemble import with_head
from trt_skin_training.configs import FUSIONS, ClassifierConfig
from trt_skin_training.data import seen
from trt_skin_training.data.dataset import class_names, load_for_training, select
from trt_skin_training.data.frames import frame_of
from trt_skin_training.data.labels import malignant_among
from trt_skin_training.head.fitting import Fit, Plan
from trt_skin_training.head.selection import Selection

log = logging.getLogger("trt_skin.train")
TOLERANCE = 5e-4  # of an output's largest value for that frame, or of 1 if that is larger
_GRAPH_FILES = [f"{graph}.onnx" for graph in GRAPHS]

# What one of a draft bundle's graphs should give for a batch of inputs.
Reference = Callable[[BundleGraph, NDArray[np.uint8]], Sequence[NDArray]]


@dataclass(frozen=True)
class Request:
    """What both ways of making a bundle are told."""

    data: Sequence[Path]
    glossary: Glossary
    output: Path
    malignant: Sequence[str]
    names: Mapping[str, str]
    terms: str
    public: bool
    selection: str | None  # None takes that of the head being replaced, or the classifier's own
    fusion: str | None
    features: int
    landmarks: int
    overwrite: bool


@dataclass(frozen=True)
class Networks:
    """All of a bundle but its head."""

    graphs: list[onnx.ModelProto]  # in the order that they run
    tensors: dict[str, NDArray]  # the same weights, by PyTorch's names
    sizes: list[int]  # how many features each backbone gives
    metadata: Metadata  # of which the sizes, host steps, ranges and records hold

    @property
    def classifier(self) -> ClassifierConfig:
        return ClassifierConfig(**self.metadata.network["classifier"])


class BundleWriter:
    """Checks a request before any slow work, and later writes its bundle.

    With a `base` that knows every label, the bundle has all of the base's classes.
    """

    def __init__(self, request: Request, base: Metadata | None = None) -> None:
        if not request.overwrite:
            refuse_to_replace(request.output, [METADATA, WEIGHTS, *_GRAPH_FILES])
        self.request, known = request, base.classes if base else []
        self.datasets = load_for_training(request.data, request.glossary, known)
        for dataset in self.datasets:
            log.info("\n".join(map(printable, dataset.describe())))
        self.train, self.val = (select(self.datasets, split, "image") for split in ("train", "val"))
        self.classes = class_names(*(select(self.datasets, s, "label") for s in ("train", "val")))
        self.names, named = DIAGNOSES | (base.class_names if base else {}), request.malignant
        self.continues = set(self.classes) <= set(known) and not request.selection
        if base and self.continues:
            self.classes, named = known, named or base.malignant or ["none"]
        self.malignant = malignant_among(self.classes, named, self.train + self.val)
        if unknown := [name for name in request.names if name not in self.classes]:
            raise TrtSkinError(
                f"there is no class '{unknown[0]}' to name: choose from {', '.join(self.classes)}"
            )
        self.names |= request.names

    def plan(self, networks: Networks) -> Plan:
        request, before = self.request, networks.metadata.training.get("head", {})
        method = request.selection or before.get("selection", networks.classifier.selection)
        fusion = request.fusion or before.get("fusion", FUSIONS[0])
        selection = Selection(networks.sizes, method, request.features, fusion)
        malignant = [self.classes.index(name) for name in self.malignant]
        return Plan(len(self.classes), malignant, selection, request.landmarks)

    def write(
        self,
        networks: Networks,
        fit: Fit,
        reference: Reference,
        earlier: list[dict[str, Any]],
        bases: Sequence[Bundle | Path],
        **notes: Any,
    ) -> Bundle:
        """`earlier` has the training records of the bundles that this began from, and `bases`
        hold their fingerprints. `notes` go into the head's record."""
        folder, metadata = self.request.output, self._metadata(networks, fit, earlier, notes)
        graphs = [*networks.graphs[:-1], with_head(networks.graphs[-1], fit.head)]
        tensors = networks.tensors | {f"head.{k}": v for k, v in fit.head.tensors().items()}
        stale = [*_GRAPH_FILES, seen.PUBLIC, seen.PRIVATE]
        stale *= (folder / METADATA).exists()
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder.parent) as name:
            draft = Path(name)
            for graph, model in zip(metadata.graphs, graphs, strict=True):
                (draft / f"{graph}.onnx").write_bytes(model.SerializeToString())
            (draft / WEIGHTS).write_bytes(save({k: _narrowed(v) for k, v in tensors.items()}))
            seen.write(draft, self.train + self.val, bases, self.request.public)
            frames = [frame_of(sample, metadata.frame_size).frame for sample in self.val[:5]]
            check_parity(Bundle.seal(draft, metadata), frames, reference)
            folder.mkdir(exist_ok=True)
            files = sorted((file.name for file in draft.iterdir()), key=METADATA.__eq__)
            for file in files:
                (draft / file).replace(folder / file)
        for file in set(stale) - set(files):
            (folder / file).unlink(missing_ok=True)
        return Bundle.open(folder)

    def _metadata(
        self, networks: Networks, fit: Fit, earlier: list[dict[str, Any]], notes: dict[str, Any]
    ) -> Metadata:
        terms = dict.fromkeys([*(record.get("terms") for record in earlier), self.request.terms])
        selection = self.plan(networks).select
        head = {
            **fit.settings,
            "mix": dict(zip(self.classes, fit.mix.round(4).tolist(), strict=True)),
            "selection": selection.method,
            "fusion": selection.fusion,
            "sizes": networks.sizes,
            "data": [dataset.summary() for dataset in self.datasets],
            **notes,
        }
        return replace(
            networks.metadata,
            classes=self.classes,
            class_names={name: self.names[name] for name in self.classes if name in self.names},
            malignant=self.malignant,
            label_weights=[1.0] * len(self.classes),
            thresholds=fit.thresholds,
            curve=fit.curve,
            training={
                **networks.metadata.training,
                "terms": " ".join(filter(None, terms)),
                **seen.record(self.train + self.val, earlier, self.request.public),
                "head": head,
            },
        )


def _narrowed(array: NDArray) -> NDArray:
    """In fp16, where that loses nothing."""
    with np.errstate(over="ignore"):
        half = array.astype(np.float16) if array.dtype.kind == "f" else array
    return np.asarray(half if np.array_equal(half, array) else array, order="C")


def check_parity(bundle: Bundle, frames: Sequence[Frame], reference: Reference) -> None:
    """Raise unless the graphs agree with the `reference`, in one batch and singly."""
    blank = np.full_like(frames[0], (225, 180, 160))  # with no lesion, the box has no mass
    graphs = bundle.graphs()

    def checked(graph: BundleGraph, inputs: Sequence[Frame]) -> NDArray[np.float32]:
        expected = reference(graph, np.stack(inputs))
        backend = OnnxRuntimeBackend(graph, BackendOptions())
        for count in (len(inputs), 1):
            found = backend.run(inputs[:count])
            for name, theirs in zip(output_names(graph), expected, strict=True):
                _compare(name, getattr(found, name), theirs[:count])
        return expected[0]

    steps = HostSteps(bundle.metadata.host_steps)
    checked(graphs[-1], steps([*frames, blank], lambda inputs: checked(graphs[0], inputs)))


def _compare(name: str, ours: NDArray[np.float32], theirs: NDArray[np.float32]) -> None:
    ours, theirs = (each.reshape(len(theirs), -1) for each in (ours, theirs))
    difference = (np.abs(ours - theirs).max(1) / np.abs(theirs).max(1, initial=1)).max()
    if not difference <= TOLERANCE:  # also true of NaN
        raise BundleError(
            f"the graph's {name} differs from the model's by {difference:.2g}, so no bundle "
            "was written: check that training converged, or try another timm network"
        )
