"""The bundle format: a folder with `model.json`, one or two ONNX graphs, and PyTorch weights."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from trt_skin.errors import BundleError
from trt_skin.files import sha256, write_atomically

FORMAT_VERSION = 1
SHIPPED = Path(__file__).parent / "shipped"
METADATA, WEIGHTS = "model.json", "model.safetensors"
LCCHIV, CONTOUR = HOST_STEPS = "lcchiv", "saliency_contour"
WHOLE, SEGMENT, CLASSIFY = GRAPHS = "model", "segment", "classify"  # each is NAME.onnx


@dataclass(frozen=True)
class Thresholds:
    lesion_area: float  # a mask that covers less of the frame than this is `no_lesion`
    familiarity: float  # a familiarity score below this is `unfamiliar`
    malignant: float | None  # the malignant probability that gave 90% sensitivity on `val`


@dataclass(frozen=True)
class Metadata:
    """The content of `model.json`."""

    classes: list[str]
    malignant: list[str]
    label_weights: list[float]  # the label is the class with the largest probability × weight
    frame_size: int
    mask_size: int
    feature_size: int
    thresholds: Thresholds
    network: dict[str, Any]  # what PyTorch needs to rebuild the modules
    training: dict[str, Any]  # the data, its terms and the settings that made the weights
    host_steps: list[str] = field(default_factory=list)
    int8_ranges: dict[str, list[float]] = field(default_factory=dict)  # tensor: [low, high]
    hashes: dict[str, str] = field(default_factory=dict)  # file name: SHA-256

    @property
    def graphs(self) -> list[str]:
        """A mask that is finished on the host cuts the model in two."""
        return [SEGMENT, CLASSIFY] if CONTOUR in self.host_steps else [WHOLE]

    def check(self) -> None:
        """Raise `ValueError` if the fields contradict each other."""
        if len(self.label_weights) != len(set(self.classes)):
            raise ValueError("each class needs its own name and label weight")
        if not set(self.malignant) <= set(self.classes):
            raise ValueError("a malignant class is not among the classes")
        if self.frame_size != self.network["classifier"]["frame_size"]:
            raise ValueError("the frame size is not the network's")


@dataclass(frozen=True)
class Bundle:
    folder: Path
    metadata: Metadata
    graph: str = WHOLE  # the one that a back end or an engine is for: see `parts`

    @classmethod
    def open(cls, folder: str | os.PathLike[str] | None = None) -> "Bundle":
        """Read the bundle in `folder`, or the shipped one."""
        folder = SHIPPED if folder is None else Path(folder)
        try:
            fields = json.loads((folder / METADATA).read_bytes())
            version = fields.pop("format_version")
            if version > FORMAT_VERSION:
                raise BundleError(
                    f"{folder} has bundle format {version}, and this trt-skin reads up to "
                    f"{FORMAT_VERSION}: upgrade trt-skin"
                )
            metadata = Metadata(**{**fields, "thresholds": Thresholds(**fields["thresholds"])})
            metadata.check()
        except OSError as error:
            raise BundleError(
                f"{folder} is not a bundle ({METADATA}: {error.strerror}): "
                "give the folder that `trt-skin export` wrote"
            ) from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BundleError(
                f"{folder / METADATA} is damaged ({error}): copy or export the bundle again"
            ) from error
        if unknown := [name for name in metadata.host_steps if name not in HOST_STEPS]:
            raise BundleError(
                f"{folder} needs the host-side steps {', '.join(unknown)}, "
                "which this trt-skin lacks: upgrade trt-skin"
            )
        return cls(folder, metadata)

    @classmethod
    def seal(cls, folder: Path, metadata: Metadata) -> "Bundle":
        """Finish a folder that holds the graphs and the weights, by writing `model.json`."""
        files = [*(f"{graph}.onnx" for graph in metadata.graphs), WEIGHTS]
        hashes = {name: sha256(folder / name) for name in files}
        fields = {"format_version": FORMAT_VERSION, **asdict(metadata), "hashes": hashes}
        write_atomically(folder / METADATA, json.dumps(fields, indent=1).encode() + b"\n")
        return cls.open(folder)

    def parts(self) -> "list[Bundle]":
        """This bundle once for each of its graphs, in the order that they run."""
        return [replace(self, graph=graph) for graph in self.metadata.graphs]

    @cached_property
    def graph_path(self) -> Path:
        return self._verified(f"{self.graph}.onnx")

    @cached_property
    def weights_path(self) -> Path:
        return self._verified(WEIGHTS)

    @cached_property
    def digest(self) -> str:
        """A hash of everything that decides this bundle's answers."""
        content = json.dumps(asdict(self.metadata), sort_keys=True)
        content += "" if self.graph == WHOLE else self.graph
        return hashlib.sha256(content.encode()).hexdigest()

    def _verified(self, name: str) -> Path:
        path = self.folder / name
        if not path.is_file() or sha256(path) != self.metadata.hashes.get(name):
            raise BundleError(f"{path} is missing or damaged: copy or export the bundle again")
        return path
