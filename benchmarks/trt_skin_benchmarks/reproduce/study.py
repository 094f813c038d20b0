"""A folder of finished steps, so that a study resumes, and shares its work with the others."""

import hashlib
import json
import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import trt_skin
from trt_skin.files import atomic_path
from trt_skin_training.checkpoint import LAST, Checkpoint
from trt_skin_training.configs import Config, Schedule
from trt_skin_training.data.dataset import Dataset, load_for_training
from trt_skin_training.train import runs

log = logging.getLogger("trt_skin.train")


@dataclass(frozen=True)
class Study:
    """A step is filed under trt-skin's version and a hash of its data and settings."""

    folder: Path
    split: str  # the one that is scored
    device: str | None

    def path(self, name: str, key: Any) -> Path:
        digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
        return self.folder / "cache" / trt_skin.__version__ / f"{name}-{digest[:16]}"

    def array(self, name: str, key: Any, compute: Callable[[], NDArray]) -> NDArray:
        path = self.path(name, key).with_suffix(".npy")
        if not path.exists():
            values = compute()
            with atomic_path(path) as temporary, temporary.open("wb") as file:
                np.save(file, values)
        return np.load(path)

    def trained(self, config: Config, data: Path, schedule: Schedule, **options: Any) -> Checkpoint:
        """The last epoch, not the best on `val`, so that `val` stays fit to report on."""
        key = [asdict(config), asdict(schedule), options, fingerprint(load_for_training([data])[0])]
        run = self.path(config.kind, key)
        if not (run / LAST).exists() or (
            len(Checkpoint.read(run / LAST, config.kind).history) < schedule.epochs
        ):
            log.info("Training a %s into %s", config.kind, run)
            settings = asdict(schedule) | options
            runs.train(config, [data], run, device=self.device, resume=True, **settings)
        return Checkpoint.read(run / LAST, config.kind)


def fingerprint(dataset: Dataset) -> str:
    """Changes with any label, group or split, or any file's name or size."""
    rows = [
        [s.label, s.group, s.split, *((f.name, f.stat().st_size) for f in (s.image, s.mask) if f)]
        for s in dataset.samples
    ]
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()


def weights_digest(checkpoint: Checkpoint) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(checkpoint.tensors.items()):
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()
