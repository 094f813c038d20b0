"""An engine on disk: TensorRT's plan, and a JSON file beside it that says what the plan is."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from trt_skin.bundle import WHOLE, BundleGraph
from trt_skin.errors import BackendError
from trt_skin.files import write_atomically


class EngineError(BackendError):
    """An engine does not suit this bundle, GPU or TensorRT. Building it again should cure that."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} {cause}: build it again with `trt-skin build`")
        self.cause = cause


@dataclass(frozen=True)
class EngineInfo:
    bundle: str  # `BundleGraph.digest`
    precision: str
    batch_sizes: list[int]  # optimisation profile i has the one batch size batch_sizes[i]
    architectures: list[str]
    library: str  # the Python module that built it
    library_version: str
    trt_skin_version: str
    plugin: bool  # whether FARM's attention is the fused kernel
    gpu: str | None = None  # the card that TensorRT 11 tuned it on
    milliseconds: dict[str, dict[str, float]] = field(default_factory=dict)  # FARM: batch: time


@dataclass(frozen=True)
class EngineFile:
    path: Path
    info: EngineInfo
    plan: bytes = field(repr=False)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.plan).hexdigest()

    @classmethod
    def read(cls, path: Path) -> "EngineFile":
        beside = path.with_suffix(".json")
        try:
            plan = path.read_bytes()
            fields = json.loads(beside.read_bytes())
            digest = fields.pop("sha256")
            engine = cls(path, EngineInfo(**fields), plan)
        except OSError as error:
            raise BackendError(
                f"cannot read {error.filename} ({error.strerror}): give a .engine file that "
                "`trt-skin build` wrote, with its .json file beside it"
            ) from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise EngineError(beside, "is damaged, or from another version") from error
        if engine.digest != digest:
            raise EngineError(
                path, f"is damaged, or is not the engine that {beside.name} describes"
            )
        return engine

    def write(self) -> None:
        fields = {**asdict(self.info), "sha256": self.digest}
        write_atomically(self.path, self.plan)
        write_atomically(self.path.with_suffix(".json"), json.dumps(fields, indent=1).encode())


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
