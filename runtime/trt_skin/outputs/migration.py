"""The journals that trt-skin 0.1.0 wrote, as today's record.

They say neither where an input was nor what it held. Its place is found again from its `source`
and its `key`, a hash of its absolute path. It counts as unchanged unless it is newer than its mask.
"""

import base64
import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace as revised

from trt_skin.answers.columns import FRAME, STATUS, Columns
from trt_skin.bundle import Bundle
from trt_skin.outputs import layout
from trt_skin.outputs.identity import Places, have_same_bytes, stamp_of
from trt_skin.outputs.options import OutputOptions
from trt_skin.outputs.ownership import hash_of_file
from trt_skin.outputs.reports import cells_of, fits, lists_for
from trt_skin.record.journal import (
    NO_INPUT,
    Answer,
    Count,
    Files,
    Line,
    Listed,
    Run,
    Video,
    encoded,
    parsed,
    whole_lines,
)
from trt_skin.sources.camera import is_camera
from trt_skin.sources.kinds import ARCHIVES, kind_by_name
from trt_skin.system import origin

COMMIT = "23f945b"  # of 0.1.0
SHIPPED_DIGEST = "15845fcefc0cb01a2653d55c0317cbe965054752367082658b5ff2874dd92b42"  # of its bundle

_MOST_REPEATS = 1 << 20  # a file that was listed again got the next free key
_WITH_A_LIST = ("jsonl", "features", "gallery", "isic")
_MOST_BASES = 2000
_MOST_SEARCHES = 20


class OldHeader(Struct, forbid_unknown_fields=True):
    model: str
    options: list[str]
    shards: Annotated[int, Meta(ge=1)]


class _Film(Struct):
    still: str
    fps: float


class _OldLine(Struct):
    """An image's row or, with `moved`, an input's new place in the listing."""

    index: Count
    moved: str = ""
    name: str = ""
    key: Count = 0
    row: list[str | int | float | None] = []
    files: list[str] = []
    features: str = ""
    thumbnail: str = ""
    isic: list[str | float] | None = None
    film: _Film | None = None


HEADER = msgspec.json.Decoder(OldHeader)
_LINE = msgspec.json.Decoder(_OldLine)


def how_to_get_the_bundle() -> str:
    """For a user who may have no clone, and no longer has 0.1.0."""
    address = origin()
    return (
        f"To go on with the model that trt-skin 0.1.0 shipped, run `git clone "
        f"{address or 'REPOSITORY'} trt-skin-0.1.0` and `git -C trt-skin-0.1.0 checkout {COMMIT}`, "
        "then add --model trt-skin-0.1.0/runtime/trt_skin/shipped"
    ) + " (REPOSITORY is the address of trt-skin's source)" * (not address)


class Migration:
    """`run` is today's. Journals of another model keep only their files, to be overwritten."""

    def __init__(
        self, journals: list[Path], run: Run, bundle: Bundle, places: Places, root: str
    ) -> None:
        self._run, self._bundle, self._places, self._root = run, bundle, places, root
        self._columns = Columns(bundle.metadata.classes)
        self._indices: dict[str, int] = {}
        self._latest: dict[str, tuple[int, int]] = {}  # by source: the index and the key
        for line in (line for path in journals for line in _lines(path)):
            if line.moved:
                self._indices[line.moved] = line.index
            else:
                source, first = str(line.row[0]), (line.index, -line.key)
                self._latest[source] = max(self._latest.get(source, first), first)
        self._bases = [os.getcwd()]  # where 0.1.0 may have been started
        self._searches = 0
        self._copied: dict[tuple[str, str], bool] = {}
        self._met: dict[tuple[str, str], list[int]] = {}

    def write(self, old: Path, header: OldHeader, rank: int, new: Path) -> None:
        """`rank` tells the folder's journals apart."""
        threshold = self._bundle.metadata.thresholds.malignant
        same = header.model == self._run.model
        asked = {name: f"--{name}" in header.options for name in _WITH_A_LIST}
        run = revised(
            self._run,
            number=0,
            model=header.model,
            options=header.options,
            settings=revised(self._run.settings, threshold=threshold, pixel_size=None),
            files=lists_for(OutputOptions(**asked), lesions=False),  # type: ignore[arg-type]
        )
        with new.open("wb") as file:
            file.write(encoded(run))
            file.writelines(map(encoded, self._converted(old, rank << 28, same)))
            file.flush()
            os.fsync(file.fileno())

    def _converted(self, journal: Path, first_key: int, same_model: bool) -> Iterator[Line]:
        inputs: dict[str, tuple[int, str, bool]] = {}  # by name: the key, the place, if proved
        filmed: dict[str, int] = {}
        for line in _lines(journal):
            if line.moved:
                continue
            if line.name not in inputs:
                listed, proved = self._listed(line, first_key + len(inputs))
                inputs[line.name] = listed.key, listed.path, proved
                yield listed
            key, place, proved = inputs[line.name]
            answer = Answer(key, files=self._hashed(line.files))
            try:
                if same_model:
                    self._fill(answer, line)
                    answer.stamp = self._stamp(place, line, journal, proved)
            except (ValueError, TypeError):  # a damaged line has no row to keep, but its files
                answer = Answer(NO_INPUT, files=answer.files)
            yield answer
            if line.film:
                filmed[line.name] = filmed.get(line.name, 0) + 1
        for name, stills in filmed.items():
            yield Video(
                inputs[name][0], stills, self._hashed([layout.path_of(layout.VIDEOS, name)])
            )

    def _fill(self, answer: Answer, line: _OldLine) -> None:
        if len(line.row) != self._columns.place["touches_edge"]:
            raise ValueError("the row is not of this model")
        row = self._columns.upgraded(line.row, self._bundle.metadata.thresholds.malignant)
        answer.frame, answer.failed = row[FRAME], row[STATUS] == "error"
        answer.row, answer.cells, answer.isic = row[1:], cells_of(row), line.isic
        answer.features = base64.b64decode(line.features) or None
        answer.thumbnail = base64.b64decode(line.thumbnail) or None
        if line.film:
            answer.overlay, answer.fps = line.film.still, line.film.fps
        if not fits(answer, self._columns):
            raise ValueError("the row is damaged")

    def _hashed(self, names: list[str]) -> Files:
        inside = filter(layout.is_inside, names)
        return {name: hash_of_file(f"{self._run.folder}/{name}") or 0 for name in inside}

    def _stamp(self, place: str, line: _OldLine, journal: Path, unmoved: bool) -> str:
        """Empty for an input to do again. So is a video, whose stills lack what steadies them."""
        if line.film or kind_by_name(place) == "video":
            return ""
        try:
            read = os.stat(place)
            written = os.stat(f"{self._run.folder}/{line.files[0]}" if line.files else journal)
        except (OSError, ValueError):
            return ""
        # A file that was moved into place keeps its old time of writing.
        swapped = unmoved and read.st_ctime_ns > written.st_ctime_ns
        return "" if swapped or read.st_mtime_ns > written.st_mtime_ns else stamp_of(place)

    def _listed(self, line: _OldLine, key: int) -> tuple[Listed, bool]:
        source = str(line.row[0])
        index = self._indices.get(line.name, line.index)
        stills = line.row[FRAME] is not None or kind_by_name(source) in ("dicom", "video")
        if is_camera(source):
            return Listed(key, line.name, index, source, source, "", True, state="past"), False
        path, member = _split(source)
        then = self._proved(path, member, line.key)
        place = self._places.of(self._today(path, line.name, member, then))
        listed = Listed(key, line.name, index, source, place, member, stills)
        met = self._met.setdefault((place, member), [])
        if abs(line.key + self._latest[source][1]) > _MOST_REPEATS and then is None:
            listed.state = "past" if line.index < self._latest[source][0] else "listed"
        if listed.state == "listed":
            listed.repeat = then[1] if then and then[1] not in met else len(met)
            met.append(listed.repeat)
        return listed, then is not None and self._places.of(then[0]) == place

    def _proved(self, path: str, member: str, key: int) -> tuple[str, int] | None:
        """The absolute path that gives this key, and how often it had been listed before."""
        search = self._searches < _MOST_SEARCHES and not os.path.isabs(path)
        for base in [*self._bases, *(self._near if search else ())]:
            place = os.path.normpath(os.path.join(base, path))
            watched = " ".join(stamp_of(place).split()[:2])
            for version in {"", watched}:
                text = f"{place}\0{member}\0{version}".encode(errors="surrogatepass")
                first = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) >> 4
                if 0 <= key - first < _MOST_REPEATS:
                    self._bases += [base] * (base not in self._bases)
                    return place, key - first
        self._searches += 1
        return None

    def _today(self, path: str, name: str, member: str, then: tuple[str, int] | None) -> str:
        """Where the file is now: in its old place, unless the project has moved or been copied."""
        depth = name.count("/") - member.count("/") - bool(member)
        mirrored = os.path.join(self._root, *Path(path).parts[-depth - 1 :])
        here = mirrored if os.path.isabs(path) or not os.path.exists(path) else path
        if then is None:
            return here if os.path.exists(here) else path
        old = self._places.of(then[0])
        if self._places.is_listed(old) or not os.path.exists(here):
            return old
        pair = os.path.dirname(old), os.path.dirname(here)
        if pair not in self._copied:
            self._copied[pair] = not os.path.isdir(pair[0]) or _is_copy(*pair)
        return here if self._copied[pair] else old

    @cached_property
    def _near(self) -> list[str]:
        """The folders around this one, the sources and the output folder, and those beside them."""
        starts = (os.getcwd(), self._root, self._run.folder)
        above = [folder for start in starts for folder in (Path(start), *Path(start).parents)]
        near = dict.fromkeys(sorted(above, key=lambda folder: -len(folder.parts)))
        for folder in list(near):
            with suppress(OSError), os.scandir(folder) as entries:
                near.update(dict.fromkeys(Path(entry) for entry in entries if entry.is_dir()))
        return [str(folder) for folder in near][:_MOST_BASES]


def _lines(journal: Path) -> Iterator[_OldLine]:
    with journal.open("rb") as file:
        for text in whole_lines(file):
            line = parsed(text, _LINE)
            if line and (line.moved or (line.name and len(line.row) > STATUS)):
                yield line


def _is_copy(old: str, new: str) -> bool:
    with suppress(OSError):
        names = sorted(os.listdir(old))[:50]
        return any(have_same_bytes(os.path.join(old, n), os.path.join(new, n)) for n in names)
    return False


def _split(source: str) -> tuple[str, str]:
    """A file's path, and the member that `source` names if the file is an archive."""
    parts = source.split("/")
    for end in range(1, len(parts)):
        path = "/".join(parts[:end])
        if path.lower().endswith(ARCHIVES) and not os.path.isdir(path):
            return path, "/".join(parts[end:])
    return source, ""
