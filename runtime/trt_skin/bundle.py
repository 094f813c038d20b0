"""The bundle format: a folder with `model.json`, one or two ONNX graphs, and PyTorch weights."""

import hashlib
import json
import math
import os
import re
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import msgspec

from trt_skin.errors import BundleError
from trt_skin.files import sha256, write_atomically

FORMAT_VERSION = 2
SHIPPED = Path(__file__).parent / "shipped"
METADATA, WEIGHTS = "model.json", "model.safetensors"
PUBLIC_FINGERPRINTS = "public-images.fingerprints"  # optional
MOST_FRAME_SIZE, MOST_FEATURES = 4096, 1 << 16
LCCHIV, CONTOUR = HOST_STEPS = "lcchiv", "saliency_contour"
WHOLE, SEGMENT, CLASSIFY = GRAPHS = "model", "segment", "classify"  # each is NAME.onnx
DIAGNOSES = {  # HAM10000's codes, in its challenge's order
    "MEL": "Melanoma",
    "NV": "Nevus",
    "BCC": "Basal cell carcinoma",
    "AKIEC": "Actinic keratosis or Bowen's disease",
    "BKL": "Benign keratosis",
    "DF": "Dermatofibroma",
    "VASC": "Vascular lesion",
}
_Version = Annotated[int, msgspec.Meta(ge=1, lt=1 << 31)]
_SINCE_FORMAT_2 = ("class_names", "curve")


@dataclass(frozen=True)
class Thresholds:
    lesion_area: float  # a mask that covers less of the frame than this is `no_lesion`
    familiarity: float  # a familiarity score below this is `unfamiliar`
    malignant: float | None  # the default for `suspicious`; None if `val` could not set one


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
    class_names: dict[str, str] = field(default_factory=dict)  # class: its full name
    curve: list[list[float]] = field(default_factory=list)  # [sensitivity, threshold], by the first

    def full_name(self, label: str) -> str:
        """A class as people call it."""
        return self.class_names.get(label) or DIAGNOSES.get(label, label)

    @property
    def graphs(self) -> list[str]:
        """A mask that is finished on the host cuts the model in two."""
        return [SEGMENT, CLASSIFY] if CONTOUR in self.host_steps else [WHOLE]

    def check(self) -> None:
        """Raise `ValueError` if the fields contradict each other."""
        if not 0 < len(self.classes) == len(self.label_weights) == len(set(self.classes)):
            raise ValueError("each class needs its own name and label weight")
        if len(set(self.malignant) & set(self.classes)) != len(self.malignant):
            raise ValueError("a malignant class is not among the classes, or is named twice")
        names = [*self.classes, *self.class_names.values()]
        if "" in self.classes or any(re.search("[\0\ud800-\udfff]", name) for name in names):
            raise ValueError("a class's name is empty, or is not text")
        if self.frame_size != self.network["classifier"]["frame_size"]:
            raise ValueError("the frame size is not the network's")
        if not (
            0 < self.mask_size <= self.frame_size <= MOST_FRAME_SIZE
            and 0 < self.feature_size <= MOST_FEATURES
        ):
            raise ValueError("a size is out of range")
        if any(len(pair) != 2 for pair in (*self.curve, *self.int8_ranges.values())):
            raise ValueError("each point of the curve, and each int8 range, needs two numbers")
        if self.curve != sorted(self.curve):
            raise ValueError("the curve is not in the order of its sensitivities")
        if not all(map(math.isfinite, chain(*self.int8_ranges.values()))):
            raise ValueError("an int8 range is not finite")
        limits = self.thresholds
        shares = [
            limits.lesion_area,
            limits.familiarity,
            limits.malignant or 0,
            *chain(*self.curve),
        ]
        if not all(0 <= share <= 1 for share in shares):  # also true of NaN
            raise ValueError("a threshold is not between 0 and 1")
        if not all(0 < weight < math.inf for weight in self.label_weights):
            raise ValueError("a label weight is not a positive number")


@dataclass(frozen=True)
class Bundle:
    folder: Path
    metadata: Metadata
    chosen_threshold: float | None = None  # see `at`

    @classmethod
    def open(cls, folder: str | os.PathLike[str] | None = None) -> "Bundle":
        """Read the bundle in `folder`, or the shipped one for None or the text "shipped"."""
        folder = SHIPPED if folder in (None, "shipped") else Path(folder or "")
        try:
            if (folder / METADATA).exists() and not (folder / METADATA).is_file():
                raise ValueError("it is not a file")  # a pipe would never end
            fields = json.loads((folder / METADATA).read_bytes())
            version = msgspec.convert(fields.pop("format_version"), _Version)
            if version > FORMAT_VERSION:
                raise BundleError(
                    f"{folder} has bundle format {version}, and this trt-skin reads up to "
                    f"{FORMAT_VERSION}: upgrade trt-skin"
                )
            metadata = msgspec.convert(fields, Metadata)
            metadata.check()
        except OSError as error:
            raise BundleError(
                f"{folder} is not a bundle ({METADATA}: {error.strerror}): "
                "give the folder that `trt-skin export` or `refit` wrote"
            ) from error
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise BundleError(
                f"{folder / METADATA} is damaged ({cause}): copy or export the bundle again"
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
        files += [PUBLIC_FINGERPRINTS] * (folder / PUBLIC_FINGERPRINTS).exists()
        hashes = {name: sha256(folder / name) for name in files}
        fields = {"format_version": FORMAT_VERSION, **asdict(metadata), "hashes": hashes}
        write_atomically(folder / METADATA, json.dumps(fields, indent=1).encode() + b"\n")
        return cls.open(folder)

    @property
    def threshold(self) -> float | None:
        """An image is `suspicious` if its `malignant` is at or above this."""
        chosen = self.chosen_threshold
        return self.metadata.thresholds.malignant if chosen is None else chosen

    def at(self, sensitivity: float | None = None, threshold: float | None = None) -> "Bundle":
        """This bundle at another operating point: from its stored curve, or given outright."""
        if sensitivity is None and threshold is None:
            return self
        if sensitivity is not None and threshold is not None:
            raise BundleError("a sensitivity chooses a threshold: give only one of the two")
        if not self.metadata.malignant:
            raise BundleError(f"{self.folder} has no malignant class, so it takes no threshold")
        if sensitivity is not None:
            threshold = self._threshold_for(sensitivity)
        if threshold is None or not 0 <= threshold <= 1:
            raise BundleError(f"the threshold {threshold} is no probability: give 0 to 1")
        return replace(self, chosen_threshold=float(threshold))

    def _threshold_for(self, sensitivity: float) -> float:
        if not (curve := self.metadata.curve):
            raise BundleError(
                f"{self.folder} stores no curve of sensitivities, being of format 1 or fitted on "
                "too few malignant images: give a threshold, which `trt-skin evaluate` can find"
            )
        if not curve[0][0] <= sensitivity <= curve[-1][0]:
            raise BundleError(
                f"the sensitivity {sensitivity:g} is outside the bundle's curve: "
                f"give {curve[0][0]:g} to {curve[-1][0]:g}"
            )
        return next(threshold for reached, threshold in curve if reached >= sensitivity)

    def graphs(self) -> "list[BundleGraph]":
        """Its one or two ONNX graphs, in the order that they run."""
        return [BundleGraph(self, name) for name in self.metadata.graphs]

    @cached_property
    def weights_path(self) -> Path:
        return self.verified(WEIGHTS)

    @cached_property
    def digest(self) -> str:
        """A hash of everything that decides this bundle's scores, which a threshold does not."""
        return self.digest_with("")

    def digest_with(self, suffix: str) -> str:
        stored = asdict(self.metadata)
        fields = {k: value for k, value in stored.items() if value or k not in _SINCE_FORMAT_2}
        return hashlib.sha256((json.dumps(fields, sort_keys=True) + suffix).encode()).hexdigest()

    def verified(self, name: str) -> Path:
        """The path of one of its files, which has the hash that `model.json` gives."""
        path = self.folder / name
        if not path.is_file() or sha256(path) != self.metadata.hashes.get(name):
            raise BundleError(f"{path} is missing or damaged: copy or export the bundle again")
        return path


@dataclass(frozen=True)
class BundleGraph:
    """One of a bundle's ONNX graphs: what a back end runs, and what an engine is built from."""

    bundle: Bundle
    name: str  # one of `GRAPHS`

    @property
    def metadata(self) -> Metadata:
        return self.bundle.metadata

    @cached_property
    def path(self) -> Path:
        return self.bundle.verified(f"{self.name}.onnx")

    @cached_property
    def digest(self) -> str:
        """The bundle's digest, told apart for each of two graphs."""
        return self.bundle.digest if self.name == WHOLE else self.bundle.digest_with(self.name)
