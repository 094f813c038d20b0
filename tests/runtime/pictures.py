"""Pictures and files for the tests, all generated."""

import csv
import io
import time
from contextlib import suppress

import cv2
import numpy as np
from PIL import Image, ImageCms
from pydicom import Dataset, FileMetaDataset, uid

SKIN = (220, 180, 160)
PATIENT = "Quixote^Dulcinea"
# The matrix from linear sRGB, and the curve from light to a stored value.
ADOBE_RGB = (
    [[0.7151, 0.2849, 0], [0, 1, 0], [0, 0.0412, 0.9588]],
    lambda light: light ** (256 / 563),
)
DISPLAY_P3 = (
    [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]],
    lambda light: 1.055 * light ** (1 / 2.4) - 0.055,
)


def lesion(red=120, width=160, height=120, blue=40):
    """A spot that covers the centre and is off it, so that no turn or flip leaves it the same."""
    pixels = np.full((height, width, 3), SKIN, np.uint8)
    centre, axes = (width * 42 // 100, height * 40 // 100), (width // 4, height // 4)
    return cv2.ellipse(pixels, centre, axes, 0, 0, 360, (red, 50, blue), -1)


def photo(width=160, height=120):
    """A lesion with grain, so that its compressed form is long and every part of it matters."""
    grain = np.random.default_rng(0).normal(0, 4, (height, width, 1))
    return (lesion(width=width, height=height) + grain).astype(np.uint8)


def half_lost(jpeg):
    return jpeg[: len(jpeg) // 2] + b"\xff\xd9"


def in_space(pixels, matrix, curve, white=255):
    """sRGB pixels as another colour space stores them."""
    value = pixels / 255
    light = np.where(value <= 0.04045, value / 12.92, ((value + 0.055) / 1.055) ** 2.4)
    stored = np.rint(curve(light @ np.transpose(matrix)) * white)
    return stored.astype(np.uint8 if white == 255 else np.uint16)


def true_mask(pixels):
    return pixels[..., 1] < 110


def iou(one, other):
    return (one & other).sum() / (one | other).sum()


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def save(path, content=120):
    """Write bytes, or a lossless lesion that has `content` for its red."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else encoded(lesion(content)))
    return path


def red_of(row):
    """Which picture a row of the fake back end describes."""
    return round(float(row["MEL"]) * 255)


def read_rows(folder):
    with (folder / "results.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def tree(folder):
    """The content of every file that a run wrote, apart from its journals."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in files
        if not path.name.startswith(("journal", ".journal"))
    }


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while True:
        # Windows refuses to open a file in the moment that a run replaces it.
        with suppress(PermissionError):
            if condition():
                return
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def swapped_profile():
    """sRGB with its red and green primaries exchanged."""
    return (
        srgb_profile().replace(b"rXYZ", b"....").replace(b"gXYZ", b"rXYZ").replace(b"....", b"gXYZ")
    )


def write_video(path, reds, codec="mp4v"):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 10, (160, 120))
    for red in reds:
        writer.write(lesion(red)[..., ::-1].copy())
    writer.release()
    return path


def dicom(pixels, colours="RGB", bits=8, **tags):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.SOPClassUID = uid.DermoscopicPhotographyImageStorage
    dataset.StudyInstanceUID, dataset.SeriesInstanceUID = uid.generate_uid(), uid.generate_uid()
    dataset.PatientName, dataset.PatientID, dataset.Modality = PATIENT, "MRN-77123", "DMS"
    dataset.set_pixel_data(pixels, colours, bits)
    dataset.update(tags)
    return dataset


def dicom_bytes(dataset):
    file = io.BytesIO()
    dataset.save_as(file, enforce_file_format=True)
    return file.getvalue()
