"""Checkpoints: a safetensors file of tensors, with JSON in its header."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from trt_skin.errors import TrtSkinError
from trt_skin.files import atomic_path
from trt_skin_training.configs import ClassifierConfig, SaliencyConfig, segmenter_config

FORMAT_VERSION = 1
BEST, LAST = "best.safetensors", "last.safetensors"

Tensors = dict[str, Tensor]


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    start = f"{prefix}."
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}


def serialise(tensors: Tensors, header: dict[str, str] | None = None) -> bytes:
    return save({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, header)


@dataclass(frozen=True)
class Checkpoint:
    tensors: Tensors
    recipe: dict[str, Any]  # kind, config, schedule and data: what decides the weights
    history: list[dict[str, float]]  # an entry for each finished epoch

    @property
    def config(self) -> Any:
        """The network's settings, with the default for each that is newer than this file."""
        fields = self.recipe["config"]
        is_segmenter = self.recipe["kind"] == "segmenter"
        return segmenter_config(fields) if is_segmenter else ClassifierConfig(**fields)

    @property
    def weights(self) -> Tensors:
        """Of the network that `config` describes, without the layer that it was trained under."""
        inside = {ClassifierConfig: ".0", SaliencyConfig: ".network"}.get(type(self.config), "")
        return under(f"average{inside}", self.tensors)

    def write(self, path: Path) -> None:
        notes = {"format_version": FORMAT_VERSION, "recipe": self.recipe, "history": self.history}
        with atomic_path(path) as temporary, temporary.open("wb") as file:
            file.write(serialise(self.tensors, {"trt_skin": json.dumps(notes)}))
            file.flush()
            os.fsync(file.fileno())

    @classmethod
    def read(cls, path: Path, kind: str) -> "Checkpoint":
        """Read a checkpoint of a segmenter or classifier, or the best one in a run's folder."""
        path = path / BEST if path.is_dir() else path
        try:
            with safe_open(path, "pt") as file:
                notes = json.loads(file.metadata()["trt_skin"])
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            raise TrtSkinError(
                f"{path} is not a checkpoint ({error}): give a folder that `trt-skin train` wrote"
            ) from error
        if notes["format_version"] > FORMAT_VERSION:
            raise TrtSkinError(f"{path} is from a later trt-skin: upgrade trt-skin")
        if notes["recipe"]["kind"] != kind:
            raise TrtSkinError(f"{path} holds a {notes['recipe']['kind']}: give a {kind}")
        return cls(tensors, notes["recipe"], notes["history"])
