"""A name for each input's files, which no other input has and which stays inside the folder."""

import hashlib
import os
import posixpath
import re
import unicodedata
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import chain, count

from trt_skin.sources import Item

_LONGEST_PART = 200  # bytes: file systems allow 255, and endings are added
_UNSAFE = re.compile(r'[\x00-\x1f<>:"|?*\\\ud800-\udfff]')


class Naming:
    """Names follow from the listing alone: of two inputs that want one, the earlier gets it.

    `a.jpg` is `a`; an `a.png` beside it is `a.png`; a further claim is `a.png~2`. Names that a
    file system may not tell apart, by letter case or by Unicode form, count as the same.
    """

    def __init__(self, root: str) -> None:
        self._root = os.path.join(root, "")
        self._working_folder = os.getcwd()
        self._taken = _Digests()
        self._keys = _Digests()
        self._earlier: dict[int, str] = {}

    def remember(self, key: int, name: str) -> None:
        """Keep the name that an earlier run gave, in case inputs have been added since."""
        self._claim(name)
        self._earlier[key] = name

    def assign(self, inputs: Iterable[Item], first: int = 0) -> Iterator[Item]:
        for index, item in enumerate(inputs, first):
            place, wish = self._locate(item)
            item.index, item.key = index, _digest(f"{place}\0{item.member}\0{item.version}")
            while not self._keys.add(item.key):  # the same file, listed again
                item.key += 1
            # A camera's frames are new each time, so they never go on under an old name.
            earlier = self._earlier.get(item.key) if item.kind != "camera" else None
            item.name = earlier or self._new_name(wish, item)
            yield item

    def _locate(self, item: Item) -> tuple[str, str]:
        """The absolute path, and the path to mirror."""
        if item.kind == "camera":
            return item.source, re.sub(r"[^\w.]+", "-", item.source).strip("-")
        path = item.source[: -len(item.member) - 1] if item.member else item.source
        place = os.path.normpath(os.path.join(self._working_folder, path))
        mirrored = place.removeprefix(self._root).replace(os.sep, "/")
        return place, mirrored + "/" + item.member.replace("\\", "/")

    def _new_name(self, wish: str, item: Item) -> str:
        parts = [_safe(part) for part in wish.split("/") if part not in ("", ".", "..")]
        whole = "/".join(parts) or "input"
        stem, ending = posixpath.splitext(whole)
        # Frames go in a folder under the file's whole name. The last number of a UID is no ending.
        short = [] if item.kind in ("video", "camera") or ending[1:].isdigit() else [stem]
        choices = chain(short, [whole], (f"{whole}~{number}" for number in count(2)))
        return next(filter(self._claim, choices))

    def _claim(self, name: str) -> bool:
        return self._taken.add(_digest(unicodedata.normalize("NFC", name).casefold()))


class _Digests:
    """A set at 8 bytes a member. Python's own takes over 100, and there is one for each input."""

    def __init__(self) -> None:
        self._buckets = [array("q") for _ in range(256)]

    def add(self, digest: int) -> bool:
        """Whether it was new."""
        bucket = self._buckets[digest % 256]
        place = bisect_left(bucket, digest)
        new = place == len(bucket) or bucket[place] != digest
        if new:
            bucket.insert(place, digest)
        return new


def _safe(part: str) -> str:
    part = _UNSAFE.sub("_", part)
    if len(encoded := part.encode()) > _LONGEST_PART:
        stem, ending = posixpath.splitext(part)
        start = stem.encode()[: _LONGEST_PART - 50].decode(errors="ignore")
        return f"{start}~{hashlib.blake2b(encoded, digest_size=4).hexdigest()}{ending[:8]}"
    return part


def _digest(text: str) -> int:
    encoded = text.encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(encoded, digest_size=8).digest()) >> 4
