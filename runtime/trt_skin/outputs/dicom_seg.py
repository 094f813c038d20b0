"""A mask as a DICOM Segmentation, which a viewer lays over its source image."""

import copy
import io
import os
from typing import Any

import trt_skin
from trt_skin.bundle import Bundle
from trt_skin.decode.read import DicomFrame, dicom_frames_in
from trt_skin.errors import ImageError, needs_extra
from trt_skin.result import Result

with needs_extra("dicom"):
    import highdicom
    from pydicom.sr.codedict import codes
    from pydicom.uid import VLPhotographicImageStorage, generate_uid

_VERSION = trt_skin.__version__
# The standard wants these present but lets them be empty, and devices often leave them out.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("StudyID", "StudyDate", "StudyTime", "AccessionNumber", "ReferringPhysicianName"),
)
_IDENTITY = ("SOPClassUID", "SOPInstanceUID", "StudyInstanceUID", "SeriesInstanceUID")


def encode_segmentation(content: Any, result: Result, bundle: Bundle) -> bytes | None:
    """`content` is a loaded still. None for one that is not DICOM, and `ImageError` on failure.

    The file names the patient, as the standard requires.
    """
    content = content.load() if hasattr(content, "stem") and hasattr(content, "load") else content
    if isinstance(content, str | os.PathLike | bytes):  # it may be DICOM under another extension
        content = (dicom_frames_in(content) or [None])[0]
    if not isinstance(content, DicomFrame) or result.mask is None:
        return None
    image = content.image
    frame = content.number if image.frames > 1 else None
    with image.lock:
        source = copy.deepcopy(image.dataset)
    if missing := [name for name in _IDENTITY if not source.get(name)]:
        raise ImageError(f"no DICOM SEG, since the image has no {missing[0]}: export it again")
    try:
        sop_class = source.SOPClassUID
        segmentation = _segmentation(_as_one_photograph(source), result, bundle, frame)
        _refer_to(segmentation, sop_class, frame)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        # highdicom's message may quote the patient's details.
        raise ImageError(
            f"no DICOM SEG, since the image's tags break the standard ({type(error).__name__}): "
            "check it with a DICOM validator"
        ) from error
    file = io.BytesIO()
    segmentation.save_as(file)
    return file.getvalue()


def _as_one_photograph(source: Any) -> Any:
    """A photograph has no place in the patient's coordinates, and each frame gets its own file."""
    for name in ("FrameOfReferenceUID", "NumberOfFrames", "PixelSpacing"):
        source.pop(name, None)
    for name in _MAY_BE_EMPTY:
        source.setdefault(name, None)
    source.SOPClassUID = VLPhotographicImageStorage
    return source


def _refer_to(segmentation: Any, sop_class: str, frame: int | None) -> None:
    """Point the references at the real image, and not at the photograph that stood in for it."""
    for element in segmentation.iterall():
        if element.keyword == "ReferencedSOPClassUID":
            element.value = sop_class
    if frame is not None:
        derivation = segmentation.PerFrameFunctionalGroupsSequence[0].DerivationImageSequence[0]
        derivation.SourceImageSequence[0].ReferencedFrameNumber = frame + 1


def _segmentation(source: Any, result: Result, bundle: Bundle, frame: int | None) -> Any:
    def uid(role: str) -> highdicom.UID:
        """The same in a resumed run, and different for another model."""
        seed = [source.SOPInstanceUID, str(frame), bundle.digest, role]
        return highdicom.UID(generate_uid(entropy_srcs=seed))

    lesion = highdicom.seg.SegmentDescription(
        segment_number=1,
        segment_label="Skin lesion",
        segmented_property_category=codes.SCT.MorphologicallyAbnormalStructure,
        segmented_property_type=codes.SCT.Lesion,
        algorithm_type=highdicom.seg.SegmentAlgorithmTypeValues.AUTOMATIC,
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            "trt-skin", codes.cid7162.ArtificialIntelligence, _VERSION
        ),
    )
    assert result.mask is not None
    segmentation = highdicom.seg.Segmentation(
        source_images=[source],
        pixel_array=result.mask[None],
        segmentation_type=highdicom.seg.SegmentationTypeValues.BINARY,
        segment_descriptions=[lesion],
        series_instance_uid=uid("series"),
        series_number=900,
        sop_instance_uid=uid("instance"),
        instance_number=1 + (frame or 0),
        manufacturer="trt-skin",
        manufacturer_model_name="trt-skin",
        software_versions=_VERSION,
        device_serial_number=bundle.digest[:16],
        omit_empty_frames=False,
    )
    if result.spacing:
        # highdicom neither writes nor reads a spacing without a thickness, so it is nominal.
        measures = highdicom.PixelMeasuresSequence(result.spacing[::-1], slice_thickness=1.0)
        segmentation.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence = measures
    return segmentation
