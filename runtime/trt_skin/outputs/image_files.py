"""The files of one image, and its record for the journal. This runs on the stream's threads."""

import base64
import os
from collections.abc import Iterator
from pathlib import Path

from trt_skin import layout
from trt_skin.bundle import Bundle
from trt_skin.errors import ImageError
from trt_skin.mask_png import encode_mask
from trt_skin.model import Work
from trt_skin.outputs import drawing, isic
from trt_skin.outputs.journal import Record
from trt_skin.outputs.rows import Columns
from trt_skin.outputs.settings import Settings

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | getattr(os, "O_BINARY", 0)


class ImageFiles:
    def __init__(self, folder: Path, bundle: Bundle, settings: Settings) -> None:
        self._folder, self._bundle, self._settings = str(folder), bundle, settings
        self._columns = Columns(bundle.metadata.classes)
        if settings.isic:
            isic.check_classes(bundle.metadata.classes)
        if settings.dicom_seg:
            from trt_skin.outputs.dicom_seg import encode_segmentation

            self._encode_segmentation = encode_segmentation

    def write(self, work: Work) -> Record:
        item, result = work.item, work.result
        record: Record = {"index": item.index, "key": item.key, "name": item.name}
        files: list[str] = []
        mask = None
        if runs := result.runs:
            if self._settings.masks:
                mask = f"{layout.MASKS}/{item.stem}_segmentation.png"
                self._save(mask, encode_mask(runs))
                files.append(mask)
            try:
                for path, content in self._extras(work, record):
                    self._save(path, content)
                    files.append(path)
            except ImageError as error:
                record["warning"] = f"{item.source}: {error}"
        return {**record, "row": self._columns.values(result, mask), "files": files}

    def _extras(self, work: Work, record: Record) -> Iterator[tuple[str, bytes]]:
        """Yield the optional files, and add to `record` what the derived files will need."""
        item, result, settings = work.item, work.result, self._settings
        if settings.features and result.features is not None:
            record["features"] = base64.b64encode(result.features.astype("<f4").tobytes()).decode()
        if settings.gallery:
            record["thumbnail"] = base64.b64encode(drawing.thumbnail(work.frame, result)).decode()
        if settings.isic and item.frame is None and (image := isic.image_id(item.source)):
            record["isic"] = [image, *isic.scores(result, self._bundle.metadata)]
            yield isic.mask_path(image), isic.encode_one_region(result)
        filmed = settings.video and item.fps is not None
        if settings.overlays or filmed:
            path = f"{layout.OVERLAYS}/{item.stem}_overlay.jpg"
            yield path, drawing.overlay(item.load(), result)
            if filmed:
                record["film"] = {"still": path, "fps": item.fps}
        if settings.dicom_seg and (seg := self._encode_segmentation(item, result, self._bundle)):
            yield f"{layout.DICOM_SEG}/{item.stem}_seg.dcm", seg

    def _save(self, relative: str, content: bytes) -> None:
        """Atomically. A temporary file that a kill leaves is taken up when the image is done again.

        This is on the path of every image, where `files.write_atomically` costs twice as much.
        """
        folder, name = os.path.split(f"{self._folder}/{relative}")
        temporary = f"{folder}/.{name}.part"
        try:
            descriptor = os.open(temporary, _CREATE, 0o666)
        except FileNotFoundError:
            os.makedirs(folder, exist_ok=True)
            descriptor = os.open(temporary, _CREATE, 0o666)
        try:
            while content:
                content = content[os.write(descriptor, content) :]
        finally:
            os.close(descriptor)
        os.replace(temporary, f"{folder}/{name}")
