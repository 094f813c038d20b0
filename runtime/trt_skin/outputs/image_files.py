"""The files of one image, and its record for the journal. This runs on the stream's threads."""

import base64
import logging
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from trt_skin.bundle import Bundle
from trt_skin.errors import ImageError
from trt_skin.files import write_atomically
from trt_skin.masks.png import encode_mask
from trt_skin.model import Work
from trt_skin.outputs import drawing, isic, layout
from trt_skin.outputs.journal import Record
from trt_skin.outputs.options import OutputOptions
from trt_skin.outputs.rows import Columns, printable

log = logging.getLogger(__name__)

_File = tuple[str, bytes] | None  # a path in the output folder, and its content


class ImageFiles:
    def __init__(self, folder: Path, bundle: Bundle, settings: OutputOptions) -> None:
        self._folder, self._bundle, self._settings = str(folder), bundle, settings
        self._columns = Columns(bundle.metadata.classes)
        # Each may give a file, and may add to the record what a derived file will need.
        makers: list[tuple[bool, Callable[[Work, Record], _File]]] = [
            (settings.masks, self._mask),
            (settings.features, self._features),
            (settings.gallery, self._thumbnail),
            (settings.overlays or settings.video, self._overlay),
            (settings.isic, self._isic),
            (settings.dicom_seg, self._dicom_seg),
        ]
        self._makers = [make for wanted, make in makers if wanted]
        if settings.isic:
            isic.check_classes(bundle.metadata.classes)
        if settings.dicom_seg:
            import_module("trt_skin.outputs.dicom_seg")  # says now if the extra is missing

    def write(self, work: Work) -> Record:
        item, result = work.item, work.result
        record: Record = {"index": item.index, "key": item.key, "name": item.name}
        files = []
        for make in self._makers if result.error is None else ():
            try:
                if file := make(work, record):
                    self._save(*file, item.index)
                    files.append(file[0])
            except ImageError as error:
                log.warning("%s", printable(f"{item.source}: {error}"))
        mask = files[0] if files and self._settings.masks else None
        return {**record, "row": self._columns.values(result, mask), "files": files}

    def _mask(self, work: Work, record: Record) -> _File:
        assert work.result.runs is not None
        return f"{layout.MASKS}/{work.item.stem}_segmentation.png", encode_mask(work.result.runs)

    def _features(self, work: Work, record: Record) -> None:
        if (features := work.result.features) is not None:
            record["features"] = base64.b64encode(features.astype("<f4").tobytes()).decode()

    def _thumbnail(self, work: Work, record: Record) -> None:
        record["thumbnail"] = base64.b64encode(drawing.thumbnail(work.frame, work.result)).decode()

    def _overlay(self, work: Work, record: Record) -> _File:
        item = work.item
        filmed = self._settings.video and item.fps is not None
        if not (filmed or self._settings.overlays):
            return None
        path = f"{layout.OVERLAYS}/{item.stem}_overlay.jpg"
        content = drawing.overlay(item.load(), work.result)
        if filmed:
            record["film"] = {"still": path, "fps": item.fps}
        return path, content

    def _isic(self, work: Work, record: Record) -> _File:
        if work.item.frame is not None:
            return None
        image = isic.image_id(work.item.source)
        record["isic"] = [image, *isic.scores(work.result, self._bundle.metadata)]
        return isic.mask_path(image), isic.encode_one_region(work.result)

    def _dicom_seg(self, work: Work, record: Record) -> _File:
        from trt_skin.outputs.dicom_seg import encode_segmentation

        content = encode_segmentation(work.item, work.result, self._bundle)
        return (f"{layout.DICOM_SEG}/{work.item.stem}_seg.dcm", content) if content else None

    def _save(self, relative: str, content: bytes, index: int) -> None:
        """A temporary file that a kill leaves is taken up when the image is done again."""
        # An ISIC name is the only one that two inputs can share, until the run refuses them.
        owner = f".{index}" if relative.startswith(f"{layout.ISIC}/") else ""
        temporary = f".{relative.rpartition('/')[2]}{owner}.part"
        write_atomically(f"{self._folder}/{relative}", content, temporary)
