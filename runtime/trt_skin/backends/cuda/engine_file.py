"""An engine on disk: TensorRT's plan, and a JSON file beside it that says what the plan is."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from trt_skin.bundle import WHOLE, BundleGraph
from trt_skin.errors import BackendError
from trt_skin.files import write_atomically

_LARGEST_DESCRIPTION = 65_536  # bytes, where a real one has under a thousand
# Fit for a one-line message.
_Name = Annotated[str, msgspec.Meta(pattern=r"\A[^\x00-\x1f\ud800-\udfff]{0,256}\Z")]
_BatchSize = Annotated[int, msgspec.Meta(ge=1, le=256)]  # it sizes buffers


class EngineError(BackendError):
    """An engine does not suit this bundle, GPU or TensorRT. Building it again should cure that."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} {cause}: build it again with `trt-skin build`")
        self.cause = cause


@dataclass(frozen=True)
class EngineInfo:
    bundle: _Name  # `BundleGraph.digest`
    precision: Literal["fp16", "fp32", "int8"]
    # Optimisation profile i has the one batch size batch_sizes[i].
    batch_sizes: Annotated[list[_BatchSize], msgspec.Meta(min_length=1, max_length=16)]
    architectures: list[_Name]
    library: _Name  # the Python module that built it
    library_version: _Name
    trt_skin_version: _Name
    plugin: bool  # whether FARM's attention is the fused kernel
    gpu: _Name | None = None  # the card that TensorRT 11 tuned it on
    milliseconds: dict[str, dict[str, float]] = field(default_factory=dict)  # FARM: batch: time

    @classmethod
    def read(cls, engine: Path) -> tuple["EngineInfo", str]:
        """What the file beside an engine says, and the hash that it gives for the engine."""
        beside = engine.parent / f"{engine.stem}.json"
        try:
            with _readable(), beside.open("rb") as file:
                fields = json.loads(file.read(_LARGEST_DESCRIPTION))
            digest = fields.pop("sha256")
            # The class refuses a field that it lacks, and msgspec one of the wrong kind.
            info = msgspec.convert(vars(cls(**fields)), cls)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise EngineError(beside, "is damaged, or from another version") from error
        return info, digest


@dataclass(frozen=True)
class EngineFile:
    path: Path
    info: EngineInfo
    plan: bytes = field(repr=False)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.plan).hexdigest()

    @classmethod
    def read(cls, path: Path) -> "EngineFile":
        with _readable():
            path.open("rb").close()  # name a missing engine before its missing description
            info, digest = EngineInfo.read(path)
            engine = cls(path, info, path.read_bytes())
        if engine.digest != digest:
            raise EngineError(
                path, f"is damaged, or is not the engine that {path.stem}.json describes"
            )
        return engine

    def write(self) -> None:
        fields = {**asdict(self.info), "sha256": self.digest}
        write_atomically(self.path, self.plan)
        write_atomically(self.path.with_suffix(".json"), json.dumps(fields, indent=1).encode())


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BackendError(
            f"cannot read {error.filename} ({error.strerror}): give a .engine file that "
            "`trt-skin build` wrote, with its .json file beside it"
        ) from error


def path_for(given: Path, graph: BundleGraph) -> Path:
    """Two graphs' engines lie side by side, and either's name leads to both."""
    if graph.name == WHOLE:
        return given
    name, _, rest = given.name.partition("-")
    if name not in graph.metadata.graphs:
        raise BackendError(
            f"{graph.bundle.folder} runs as two engines, and {given} is neither: give its "
            "segment-*.engine or classify-*.engine, as `trt-skin build` named them"
        )
    return given.with_name(f"{graph.name}-{rest}")
