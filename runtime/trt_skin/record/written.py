"""Which files in an output folder are ours by name, so that a listing can leave them out."""

from contextlib import suppress
from pathlib import Path

import msgspec

from trt_skin.record.journal import any_still, journals_in, parsed, shard_count, whole_lines

_LISTS_OF_0_1_0 = (
    *("results.csv", "results.jsonl", "features.npy", "gallery.html"),
    "isic/classification.csv",
)


class _Mention(msgspec.Struct, gc=False):
    """The files that a line of either format names."""

    kind: str = msgspec.field(default="", name="is")
    files: list[str] | dict[str, int] = []
    name: str = ""
    film: dict[str, object] | None = None
    model: str = ""


_MENTIONS = msgspec.json.Decoder(_Mention)


class Written:
    """Keeps up with runs that are under way. A mask that the user has corrected is no input."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._read: dict[Path, tuple[bytes, int]] = {}  # each journal's first line, and how far
        self._claims: dict[Path, set[int]] = {}
        self._files: set[int] = set()

    def __contains__(self, path: str) -> bool:
        if hash(path) in self._files or shard_count(path):
            return True
        names = (hash(path), hash(any_still(path)))
        return any(not claims.isdisjoint(names) for claims in self._claims.values())

    def catch_up(self) -> None:
        """A name is claimed before it is written, so this covers every file that was seen."""
        with suppress(OSError):
            for path in journals_in(self._folder):
                with suppress(OSError):
                    self._catch_up(path)

    def _catch_up(self, path: Path) -> None:
        if not path.is_file():
            return
        claims = self._claims.setdefault(path, set())
        with path.open("rb") as file:
            first = file.readline()
            before, offset = self._read.get(path, (first, 0))
            offset = offset if before == first else 0
            for text in whole_lines(file, offset):
                offset += len(text)
                if (line := parsed(text, _MENTIONS)) is not None:
                    self._note(line, claims)
        self._read[path] = first, offset

    def _note(self, line: _Mention, claims: set[int]) -> None:
        if line.kind == "claim":
            claims.update(map(hash, line.files))
        elif line.kind == "end":
            claims.clear()
        elif line.files:
            self._files.update(names := list(map(hash, line.files)))
            claims.difference_update(names)
        if line.film:
            self._files.add(hash(f"videos/{line.name}_annotated.mp4"))
        if line.model and not line.kind:
            self._files.update(map(hash, _LISTS_OF_0_1_0))
