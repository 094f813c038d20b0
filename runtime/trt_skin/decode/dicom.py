"""DICOM images. Only the tags that describe pixels are looked at, never the patient's."""

import math
import threading
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from trt_skin.decode.arrays import from_array
from trt_skin.decode.picture import Picture, Spacing, check_size
from trt_skin.errors import ImageError, needs_extra

with needs_extra("dicom"):
    import pydicom
    from pydicom import pixels, uid


class DicomImage:
    """A parsed file, whose frames are decoded one at a time."""

    def __init__(self, file: IO[bytes]) -> None:
        self.dataset = dataset = pydicom.dcmread(file, force=True)
        dataset.buffer = None  # or it keeps the file's bytes beside its own copy
        self.lock = threading.Lock()  # a dataset parses its elements in place, at first use
        if "PixelData" not in dataset:
            raise ImageError(
                "the DICOM file has no pixels: it is truncated, or a report and not an image"
            )
        check_size(dataset.Columns, dataset.Rows)
        self.frames = int(dataset.get("NumberOfFrames") or 1)
        if "TransferSyntaxUID" not in dataset.file_meta:
            dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
        syntax = dataset.file_meta.TransferSyntaxUID
        try:
            decodable = pixels.get_decoder(syntax).is_available
        except NotImplementedError:
            decodable = False
        if not decodable:
            raise ImageError(
                f"no installed decoder reads DICOM in {syntax.name}: "
                "export it uncompressed or as baseline JPEG, or install python-gdcm"
            )

    def only_picture(self) -> Picture:
        if self.frames > 1:
            raise ImageError(
                f"the DICOM file has {self.frames} frames: name it *.dcm, "
                "and give its path to stream() or `trt-skin infer`"
            )
        return self.picture(0)

    def picture(self, frame: int) -> Picture:
        with self.lock:
            values = self._eight_bits(pixels.pixel_array(self.dataset, index=frame))
            profile, spacing = self.dataset.get("ICCProfile"), self._spacing(frame)
        rgb = from_array(values).pixels
        if profile:
            from trt_skin.decode.profiles import pixels_to_srgb

            rgb = pixels_to_srgb(rgb, profile)
        return Picture(rgb, rgb.shape[1], rgb.shape[0], spacing)

    def _eight_bits(self, values: NDArray[Any]) -> NDArray[Any]:
        colours, bits = self.dataset.PhotometricInterpretation, self.dataset.BitsStored
        if colours == "PALETTE COLOR":
            return pixels.apply_color_lut(values, self.dataset)
        if values.dtype != np.uint8 or bits != 8:
            lowest = -(2 ** (bits - 1)) if values.dtype.kind == "i" else 0
            scaled = (values.astype(np.float32) - lowest) * (255 / (2**bits - 1))
            values = np.rint(scaled.clip(0, 255)).astype(np.uint8)
        return 255 - values if colours == "MONOCHROME1" else values

    def _spacing(self, frame: int) -> Spacing | None:
        groups = [
            *self.dataset.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1],
            *self.dataset.get("SharedFunctionalGroupsSequence", []),
        ]
        holders = [item for group in groups for item in group.get("PixelMeasuresSequence", [])]
        for holder in [*holders, self.dataset]:
            try:
                down, across = map(float, holder.PixelSpacing)
            except (AttributeError, TypeError, ValueError):
                continue
            if 0 < across < math.inf and 0 < down < math.inf:
                return across, down
        return None
