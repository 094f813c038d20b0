"""What the back ends keep between runs. A cache that is damaged or read-only costs only time."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import trt_skin.graph
from trt_skin.bundle import BundleGraph
from trt_skin.errors import BackendError
from trt_skin.files import write_atomically
from trt_skin.system import cache_folder

GRAPH_CODE = Path(trt_skin.graph.__file__).parent


def key(*facts: object) -> str:
    """A name for whatever these facts decide. Each must have a `repr` that never varies."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def code_key(files: Iterable[Path]) -> str:
    """A key that any edit to these source files changes, and that their line endings do not."""
    return key(*(path.read_text("utf-8") for path in sorted(files)))


def read_entry(path: Path) -> bytes | None:
    """None unless it is whole: OpenVINO, for one, would run damaged weights without a word."""
    with suppress(OSError), path.open("rb") as file:
        checksum, content = file.read(4), file.read()
        if checksum == zlib.crc32(content).to_bytes(4):
            return content
    return None


def write_entry(path: Path, content: bytes) -> None:
    with suppress(OSError):
        write_atomically(path, zlib.crc32(content).to_bytes(4) + content)


@contextmanager
def only_maker(path: Path) -> Iterator[None]:
    """Wait for any other process that is making `path`, so that each entry is made once."""
    from filelock import FileLock

    with ExitStack() as held:
        with suppress(OSError):
            held.enter_context(FileLock(cache_folder() / "locks" / path.name))
        yield


@dataclass(frozen=True)
class DerivedGraph:
    """The graph that is handed to a compiler: `derive_graph`, run only when it is needed."""

    graph: BundleGraph
    precision: str
    for_openvino: bool = False

    @cached_property
    def content(self) -> bytes:
        try:
            from trt_skin.graph.precision import derive_graph
        except ModuleNotFoundError as error:
            raise BackendError(
                f"making the {self.precision} graph needs the onnx package: pip install onnx"
            ) from error
        return derive_graph(self.graph, self.precision, for_openvino=self.for_openvino)

    @cached_property
    def digest(self) -> str:
        """The hash of `content`, remembered until the bundle or the code that derives it changes.

        So a warm start neither imports onnx nor derives anything.
        """
        code = code_key(GRAPH_CODE.glob("*.py"))
        recipe = key(self.graph.digest, self.precision, self.for_openvino, code)
        path = cache_folder() / "graphs" / recipe
        if not (digest := read_entry(path)):
            write_entry(path, digest := hashlib.sha256(self.content).digest())
        return digest.hex()
