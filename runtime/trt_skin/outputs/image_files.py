"""All that is made of one image for an output folder. This runs in the stream's workers."""

import os
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import numpy as np

from trt_skin.answers.columns import Columns
from trt_skin.answers.drawing import LONGEST_JPEG, encode_jpeg
from trt_skin.bundle import Bundle
from trt_skin.decode import Picture, budget, read_picture
from trt_skin.errors import ImageError
from trt_skin.masks.png import encode_mask
from trt_skin.outputs import gallery, isic, layout
from trt_skin.outputs.options import OutputOptions
from trt_skin.result import Result
from trt_skin.workers.worker import Work

_OVERLAY_BYTES = 12  # of memory for each pixel, from decoding it to encoding it


@dataclass(slots=True)
class Made:
    """An image's row, its files, and its share of the lists that cover the whole run."""

    values: list[Any] = field(default_factory=list)
    files: list[tuple[str, bytes]] = field(default_factory=list)  # by path in the output folder
    features: bytes | None = None  # little-endian float32
    thumbnail: bytes | None = None
    isic: list[Any] | None = None  # its row of the submission
    scene: str | None = None  # for `Steadier.fill`
    still: str | None = None  # its overlay's path, if that goes into a video
    fps: float | None = None
    warnings: list[str] = field(default_factory=list)


class ImageOutputs:
    """Makes the contents alone: writing them is the folder's job."""

    def __init__(self, bundle: Bundle, options: OutputOptions) -> None:
        self._bundle, self._options = bundle, options
        self._columns = Columns(bundle.metadata.classes)
        if options.isic:
            isic.check_classes(bundle.metadata.classes)
        if options.dicom_seg:
            import_module("trt_skin.outputs.dicom_seg")  # says now if the extra is missing

    def make(self, work: Work) -> Made:
        """If a file that was asked for cannot be made, the image's result becomes an error."""
        if work.result.error is not None:
            return Made(self._columns.values(work.result))
        try:
            return self._make(work)
        except ImageError as error:
            return self.fail(work, str(error))

    def fail(self, work: Work, cause: str) -> Made:
        """Replace the image's result by an error."""
        lost = work.result
        work.result = Result(lost.source, lost.frame, error=cause, legend=lost.legend)
        return self.make(work)

    def _make(self, work: Work) -> Made:
        options, result = self._options, work.result
        made, mask = Made(scene=result.scene, fps=work.still.fps), None
        if options.masks and (runs := result.runs):
            mask = layout.path_of(layout.MASKS, work.stem)
            made.files.append((mask, encode_mask(runs)))
        if options.features and result.features is not None:
            made.features = result.features.astype("<f4").tobytes()
        if options.gallery:
            path = work.input.content if work.input.kind == "image" else None
            made.thumbnail = gallery.thumbnail(work.frame, result, path)
        if options.isic and result.frame is None:
            self._add_isic(result, made)
        if options.dicom_seg:
            self._add_dicom_seg(work, made)
        filmed = options.video and work.still.fps is not None
        if options.overlays or filmed:
            overlay = layout.path_of(layout.OVERLAYS, work.stem)
            made.files.append((overlay, _overlay(work)))
            made.still = overlay if filmed else None
        made.values = self._columns.values(result, mask)
        return made

    def _add_isic(self, result: Result, made: Made) -> None:
        try:
            image = isic.image_id(result.source)
        except ImageError as error:
            made.warnings.append(str(error))
        else:
            made.isic = [image, *isic.scores(result)]
            made.files.append((isic.mask_path(image), isic.encode_one_region(result)))

    def _add_dicom_seg(self, work: Work, made: Made) -> None:
        from trt_skin.outputs.dicom_seg import encode_segmentation

        if content := encode_segmentation(work.still.load(), work.result, self._bundle):
            made.files.append((layout.path_of(layout.DICOM_SEG, work.stem), content))


def _overlay(work: Work) -> bytes:
    """A JPEG of the upright image at full size, with the outline and the answer."""
    result = work.result
    assert result.width and result.height
    if max(result.width, result.height) > LONGEST_JPEG:
        raise ImageError("the image is too long for a JPEG overlay: crop it")
    with budget.reserve(_OVERLAY_BYTES * result.width * result.height):
        picture = work.picture or _read_again(work.still.load())
        pixels = np.require(picture.pixels, requirements=["C_CONTIGUOUS", "WRITEABLE"])
        return encode_jpeg(result.annotated(pixels), 90)


def _read_again(content: Any) -> Picture:
    if isinstance(content, str) and not os.path.isfile(content):  # a pipe would wait for ever
        raise ImageError("the image cannot be read again for its overlay: save it as a file first")
    return read_picture(content)
