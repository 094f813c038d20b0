"""The names in an output folder."""

RESULTS, JSON_LINES, FEATURES = "results.csv", "results.jsonl", "features.npy"
GALLERY, LESIONS, ISIC_TABLE = "gallery.html", "lesions.csv", "isic/classification.csv"
MASKS, OVERLAYS, VIDEOS, DICOM_SEG, ISIC = "masks", "overlays", "videos", "dicom-seg", "isic"

LISTS = (RESULTS, JSON_LINES, FEATURES, GALLERY, LESIONS, ISIC_TABLE)
FOLDERS = (MASKS, OVERLAYS, VIDEOS, DICOM_SEG, ISIC)
ENDINGS = {
    MASKS: "_segmentation.png",
    OVERLAYS: "_overlay.jpg",
    VIDEOS: "_annotated.mp4",
    DICOM_SEG: "_seg.dcm",
}


def path_of(folder: str, stem: str) -> str:
    return f"{folder}/{stem}{ENDINGS[folder]}"


def partial_name(path: str) -> str:
    """What a file is called until it is whole, so that a resume finds what a kill left."""
    return f".{path.rpartition('/')[2]}.part"


def is_inside(path: str) -> bool:
    """Whether a path from a journal, which anybody may have written, stays among our folders."""
    parts = path.split("/")
    plain = "\0" not in path and "\\" not in path
    return plain and len(parts) > 1 and parts[0] in FOLDERS and ".." not in parts
