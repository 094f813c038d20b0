"""Whether a run may go into a folder, and which of the journals there it joins."""

import errno
from pathlib import Path
from typing import Literal

import msgspec
from filelock import BaseFileLock, FileLock, Timeout

from trt_skin.errors import TrtSkinError
from trt_skin.outputs import layout, migration
from trt_skin.outputs.migration import OldHeader
from trt_skin.record.journal import FORMAT, Run, Settings, decoded, parsed, shard_count

Mode = Literal["new", "resume", "overwrite"]
Header = Run | OldHeader | None  # None for a journal whose first line was never finished

_START = b'{"is":"run",'
_LONGEST_HEADER = 1 << 20


class _Version(msgspec.Struct):
    format: int


def hold(journal: Path) -> BaseFileLock:
    """The lock of the run that writes this journal. It ends with the process, however that ends."""
    lock = FileLock(journal.with_name(f".{journal.stem}.lock"), thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        shard = journal.stem.partition(".")[2].replace("-of-", "/")
        who = f"another run of shard {shard}" if shard else "another run"
        raise TrtSkinError(
            f"{who} is writing to {journal.parent}: wait, or choose another folder"
        ) from None
    return lock


def is_in_use(journal: Path) -> bool:
    try:
        hold(journal).release()
    except TrtSkinError:
        return True
    return False


def read_header(journal: Path) -> Header:
    if not journal.is_file():
        raise OSError(errno.EINVAL, "It is not a file", str(journal))
    with journal.open("rb") as file:
        first = file.readline(_LONGEST_HEADER)
    if not first.endswith(b"\n") and _START.startswith(first[: len(_START)]):
        return None
    version = decoded(first, msgspec.json.Decoder(_Version))
    if version is not None and version.format > FORMAT:
        raise TrtSkinError(
            f"{journal} has format {version.format}, and this trt-skin reads up to {FORMAT}: "
            "upgrade trt-skin"
        )
    header = decoded(first) or parsed(first, migration.HEADER)
    if not isinstance(header, Run | OldHeader):
        raise TrtSkinError(
            f"{journal} is damaged, or is not the journal of a run: choose another folder with -o"
        )
    return header


def may_stay(
    journal: Path, header: Header, own: Path, run: Run, mode: Mode, threshold: float | None
) -> bool:
    """False if its results are to be deleted. `threshold` is the model's own, as 0.1.0 had it."""
    folder = own.parent
    difference = header and _difference(header, run, threshold)
    if journal != own:
        if header and not difference and shard_count(journal.name) == shard_count(own.name):
            return True  # another shard of this run
        hold(journal).release()
    if mode == "overwrite" or header is None:
        return False
    if (mode == "new" or difference) and not _has_rows(journal):
        return False
    if mode == "new":
        raise TrtSkinError(
            f"{folder} already has results: add --resume to go on with them, "
            "--overwrite to replace them, or choose another folder"
        )
    if difference:
        refusal = f"{folder} {difference}, start again with --overwrite, or choose another folder"
        if run.model != header.model == migration.SHIPPED_DIGEST:
            refusal += f". {migration.how_to_get_the_bundle()}"
        raise TrtSkinError(refusal)
    return True


def check_lists(folder: Path, names: list[str], sources: list[str], mode: Mode) -> None:
    """Refuse to write lists that no run has written here, over files of the same names."""
    for path in (folder / name for name in names):
        if not path.exists(follow_symlinks=False):
            continue
        # A clinic's own table may well be called lesions.csv.
        theirs = path.name == layout.LESIONS or not path.is_file()
        if theirs or any(path.samefile(source) for source in sources):
            raise TrtSkinError(
                f"{path} is in the way, and trt-skin did not write it: "
                "move it elsewhere, or choose another folder with -o"
            )
        if mode != "overwrite":
            raise TrtSkinError(
                f"{folder} already has {path.relative_to(folder)}, with no journal to resume "
                "from: choose another folder, or add --overwrite to replace that file"
            )


def _has_rows(journal: Path) -> bool:
    with journal.open("rb") as file:
        return any(b',"row":[' in line for line in file)


def _difference(theirs: Run | OldHeader, ours: Run, threshold: float | None) -> str | None:
    if theirs.model != ours.model:
        return "holds another model's results: give that model with --model"
    if theirs.options != ours.options:
        return f"was begun with {' '.join(theirs.options) or 'no output options'}: give the same"
    if isinstance(theirs, OldHeader):
        settings = msgspec.structs.replace(ours.settings, threshold=threshold, pixel_size=None)
    elif theirs.columns != ours.columns:
        return "has the columns of another version of trt-skin: use that version"
    else:
        settings = theirs.settings
    for name in Settings.__struct_fields__:
        if (value := getattr(settings, name)) != getattr(ours.settings, name):
            option = f"--{name.replace('_', '-')}"
            if value is None or value is False:
                return f"was begun without {option}: leave it out"
            return f"was begun with {option}{f' {value}' * (value is not True)}: give the same"
    return None
