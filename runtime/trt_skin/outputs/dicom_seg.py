"""A mask as a DICOM Segmentation, which a viewer lays over its source image."""

import copy
import io
import os
import re
from typing import Any

import trt_skin
from trt_skin.bundle import Bundle
from trt_skin.decode.read import DicomFrame, dicom_frames_in
from trt_skin.errors import ImageError, needs_extra
from trt_skin.result import Result

with needs_extra("dicom"):
    import highdicom
    from pydicom import Dataset, config
    from pydicom.multival import MultiValue
    from pydicom.sr.codedict import codes
    from pydicom.uid import VLPhotographicImageStorage, generate_uid
    from pydicom.valuerep import validate_value

_VERSION = trt_skin.__version__
# The standard wants these present but lets them be empty, and devices often leave them out.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("StudyID", "StudyDate", "StudyTime", "AccessionNumber", "ReferringPhysicianName"),
)
_IDENTITY = ("SOPClassUID", "SOPInstanceUID", "StudyInstanceUID", "SeriesInstanceUID")
_KEPT = (*_IDENTITY, "Rows", "Columns", "LossyImageCompression")
_MATCHED_BY = (*_IDENTITY, "PatientID")
_PATIENT_AND_STUDY = (0x0008, 0x0010, 0x0012, 0x0020, 0x0032, 0x0038)  # groups of tags
_RULES = {  # by a tag's name or its type
    "PatientSex": "[MFO]",
    "DA": r"[12]\d{3}(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])",
    "TM": r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?",
    "AS": r"\d{3}[DWMY]",
}
_SEXES = {"M": "M", "MALE": "M", "F": "F", "FEMALE": "F", "O": "O", "OTHER": "O"}


def encode_segmentation(content: Any, result: Result, bundle: Bundle) -> bytes | None:
    """`content` is a loaded still. None for one that is not DICOM, and `ImageError` on failure.

    The file names the patient, as the standard requires.
    """
    if isinstance(content, str | os.PathLike | bytes):  # it may be DICOM under another extension
        content = next(iter(dicom_frames_in(content) or ()), None)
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
        source.SOPClassUID = VLPhotographicImageStorage  # highdicom knows no private class
        _mend(source)
        segmentation = _segmentation(_stand_in(source), result, bundle, frame)
        segmentation.SpecificCharacterSet = source.get("SpecificCharacterSet") or "ISO_IR 100"
        segmentation.copy_patient_and_study_information(source)
        segmentation.PatientOrientation = _orientation(source)
        _refer_to(segmentation, sop_class, frame)
        file = io.BytesIO()
        segmentation.save_as(file)
    except Exception as error:
        # highdicom's message may quote the patient's details.
        raise ImageError(
            f"no DICOM SEG, since the image's tags break the standard ({type(error).__name__}): "
            "check it with a DICOM validator"
        ) from error
    return file.getvalue()


def _mend(source: Any) -> None:
    """Put right, or else empty, the values that devices write against the standard.

    Names, the patient's ID and the image's UIDs stay as they are: an archive matches by them.
    """
    for tag in [tag for tag in source.keys() if tag.group in _PATIENT_AND_STUDY]:  # noqa: SIM118
        try:
            element = source[tag]
            if element.keyword not in _MATCHED_BY:
                _check_identifiers(element)
        except Exception:  # also a number that is none, or a length that does not fit its type
            del source[tag]
            continue
        if (rule := _RULES.get(element.keyword) or _RULES.get(element.VR)) and not element.is_empty:
            text = re.sub(r"[-:/ ]" if element.VR == "TM" else r"[-./ ]", "", str(element.value))
            text = _SEXES.get(text.upper(), text)
            element.value = text if re.fullmatch(rule, text) else None
    for name in _MAY_BE_EMPTY:
        source.setdefault(name, None)
    if source.get("LossyImageCompression") not in ("00", "01"):
        source.pop("LossyImageCompression", None)


def _check_identifiers(element: Any) -> None:
    """Raise `ValueError` if it is an invalid identifier, or a sequence that holds one."""
    if element.VR == "SQ":
        for item in element.value:
            for inner in item:
                _check_identifiers(inner)
    elif element.keyword.endswith(("ID", "IDs", "AccessionNumber")):
        for value in element.value if element.VM > 1 else [element.value] * element.VM:
            validate_value(element.VR, value, config.RAISE)


def _orientation(source: Any) -> list[str] | None:
    """The patient's directions along the rows and the columns, if they are two and well formed."""
    stated = source.get("PatientOrientation")
    directions = list(map(str, stated)) if isinstance(stated, MultiValue) else []
    sound = len(directions) == 2 and all(re.fullmatch("[LRAPHF]{1,3}", one) for one in directions)
    return directions if sound else None


def _stand_in(source: Any) -> Any:
    """A nameless photograph of the same size, since highdicom logs a name that it finds odd.

    A photograph has no place in the patient's coordinates, and each frame gets its own file.
    """
    photograph = Dataset()
    photograph.file_meta = source.file_meta
    for name in _KEPT:
        if name in source:
            photograph.add(source[name])
    for name in _MAY_BE_EMPTY:
        setattr(photograph, name, None)
    photograph.Modality = "XC"
    return photograph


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
