"""The names in an output folder, which writers use and which sources keep away from."""

import re

RESULTS, JSON_LINES, FEATURES, GALLERY = (
    "results.csv",
    "results.jsonl",
    "features.npy",
    "gallery.html",
)
MASKS, OVERLAYS, VIDEOS, DICOM_SEG, ISIC = "masks", "overlays", "videos", "dicom-seg", "isic"

FILES = (RESULTS, JSON_LINES, FEATURES, GALLERY)
FOLDERS = (MASKS, OVERLAYS, VIDEOS, DICOM_SEG, ISIC)

_JOURNAL = re.compile(r"journal(\.\d+-of-\d+)?\.jsonl")


def journal_name(shard: int, shards: int) -> str:
    return "journal.jsonl" if shards == 1 else f"journal.{shard}-of-{shards}.jsonl"


def is_journal(name: str) -> bool:
    return _JOURNAL.fullmatch(name) is not None
