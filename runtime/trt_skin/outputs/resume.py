"""What an output folder already holds: refusing it, resuming it, or clearing it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from trt_skin.errors import TrtSkinError
from trt_skin.files import TEMPORARY
from trt_skin.outputs import isic, layout
from trt_skin.outputs.journal import Record, is_in_use, read_header, read_records
from trt_skin.outputs.rows import STATUS
from trt_skin.outputs.spool import spool_path
from trt_skin.outputs.video import film_path

Mode = Literal["new", "resume", "overwrite"]


def journals_in(folder: Path) -> list[Path]:
    return sorted(folder / name for name in os.listdir(folder) if layout.is_journal(name))


def make_room(own: Path, header: Record, mode: Mode) -> None:
    """Leave only results that this run may be joined with, or raise."""
    folder = own.parent
    journals = journals_in(folder)
    if not journals and mode != "overwrite":
        for name in (*layout.FILES, *layout.FOLDERS):
            if (folder / name).is_file() or any((folder / name).glob("*")):
                raise TrtSkinError(
                    f"{folder} already has {name}, with no journal to resume from: "
                    "choose another folder, or add --overwrite"
                )
    stale = [path for path in journals if not _may_stay(path, own, header, mode)]
    for path in stale:
        _remove(path)
    if stale:
        for name in (*layout.FILES, isic.TABLE):
            (folder / name).unlink(missing_ok=True)
    for leftover in folder.glob(TEMPORARY):
        leftover.unlink()


def finished_records(path: Path) -> Iterator[Record]:
    """What need not be done again. Errors are retried, as are images whose files are gone."""
    if path.exists():
        for record in read_records(path):
            if "moved" in record or (
                record["row"][STATUS] != "error" and _is_whole(path.parent, record)
            ):
                yield record


def _is_whole(folder: Path, record: Record) -> bool:
    try:
        return all(os.path.getsize(f"{folder}/{name}") for name in record["files"])
    except OSError:
        return False


def _may_stay(path: Path, own: Path, header: Record, mode: Mode) -> bool:
    folder, theirs = path.parent, read_header(path)
    difference = _difference(theirs, header)
    if path != own and theirs["shards"] == header["shards"] and not difference:
        return True  # another shard of this run
    if is_in_use(path):
        raise TrtSkinError(f"another run is writing to {folder}: wait, or choose another folder")
    if mode == "overwrite" or next(read_records(path), None) is None:
        return False
    if mode == "new":
        raise TrtSkinError(
            f"{folder} already has results: add --resume to go on with them, "
            "--overwrite to replace them, or choose another folder"
        )
    if difference:
        raise TrtSkinError(f"{folder} {difference}, or choose another folder")
    return True


def _difference(theirs: Record, ours: Record) -> str | None:
    if theirs["model"] != ours["model"]:
        return "holds another model's results: give that model with --model"
    if theirs["options"] != ours["options"]:
        options = " ".join(theirs["options"]) or "no output options"
        return f"was begun with {options}: give the same"
    return None


def _remove(journal: Path) -> None:
    """Delete what the journal lists, and nothing else that the user may keep here."""
    folder, emptied = journal.parent, set()
    for record in read_records(journal):
        films = [film_path(record["name"])] if "film" in record else []
        for name in (*record.get("files", ()), *films):
            if name.partition("/")[0] in layout.FOLDERS and ".." not in Path(name).parts:
                (folder / name).unlink(missing_ok=True)
                emptied.add((folder / name).parent)
    for path in emptied:
        with suppress(OSError):
            os.removedirs(path)  # it stops at the output folder, which still has the journal
    spool_path(journal).unlink(missing_ok=True)
    journal.unlink()
