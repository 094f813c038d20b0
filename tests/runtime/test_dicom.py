import io
import re
import shutil
import subprocess
import sys
from pathlib import Path

import highdicom
import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset, dcmread, encaps, uid
from pydicom.pixels import convert_color_space

from tests.runtime.pictures import (
    ADOBE_RGB,
    PATIENT,
    dicom,
    dicom_bytes,
    encoded,
    half_lost,
    in_space,
    lesion,
    photo,
    read_rows,
    red_of,
    save,
    srgb_profile,
    swapped_profile,
    tree,
)
from tests.runtime.test_misread import jp2, zeroed
from trt_skin import ImageError
from trt_skin.decode import read_picture

PIXELS = lesion()
TWELVE_BITS = np.rint(PIXELS / 255 * 4095).astype(np.uint16)
ADOBE_YCBCR = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\1"


def planar():
    dataset = dicom(PIXELS, PlanarConfiguration=1)
    dataset.PixelData = PIXELS.transpose(2, 0, 1).tobytes()
    return dataset


def palette():
    colours, indices = np.unique(PIXELS.reshape(-1, 3), axis=0, return_inverse=True)
    dataset = dicom(indices.reshape(120, 160).astype(np.uint8), "PALETTE COLOR")
    for name, table in zip(("Red", "Green", "Blue"), colours.T, strict=True):
        dataset.add_new(f"{name}PaletteColorLookupTableDescriptor", "US", [len(table), 0, 16])
        dataset.add_new(
            f"{name}PaletteColorLookupTableData", "OW", (table * np.uint16(257)).tobytes()
        )
    return dataset


def wrapped(*frames, syntax=uid.JPEGBaseline8Bit, colours="YBR_FULL_422", pieces=1, **tags):
    dataset = dicom(PIXELS, PhotometricInterpretation=colours, **tags)
    dataset.PixelData = encaps.encapsulate(list(frames), pieces, has_bot=False)
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def jpeg(pixels=PIXELS, subsampling=0, **options):
    return encoded(pixels, "JPEG", quality=98, subsampling=subsampling, **options)


def jpeg_inside():
    return wrapped(jpeg(subsampling=1))


def unmarked_rgb_jpeg(marker=b""):
    """Red, green and blue where a plain JPEG has YCbCr, with only the tags to say so."""
    data = jpeg(Image.frombytes("YCbCr", (160, 120), PIXELS.tobytes()))
    return wrapped(data[:2] + marker + data[20:], colours="RGB")


def big_endian_palette():
    dataset = palette()
    for element in dataset:
        if element.VR == "OW":
            table = np.frombuffer(element.value, "<u2") & 0xFF00  # or both bytes are the same
            element.value = table.astype(">u2").tobytes()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
    return dataset


def deflated(pixels=PIXELS):
    dataset = dicom(pixels)
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    return dataset


def jpeg_ls():
    pytest.importorskip("jpeg_ls")
    dataset = dicom(PIXELS)
    dataset.compress(uid.JPEGLSLossless)
    return dataset


def run_length():
    dataset = dicom(PIXELS)
    dataset.compress(uid.RLELossless)
    return dataset


def retagged(dataset, **tags):
    dataset.update(tags)
    return dataset


AS_TWELVE = {"BitsAllocated": 16, "BitsStored": 12, "HighBit": 11}
WAYS = {
    "twelve high bits": lambda: dicom(TWELVE_BITS << 4, bits=16, BitsStored=12),
    "jpeg_ls called twelve bits": lambda: retagged(jpeg_ls(), **AS_TWELVE),
    "jpeg 2000 called twelve bits": lambda: wrapped(
        encoded(PIXELS, "JPEG2000"), syntax=uid.JPEG2000, colours="RGB", **AS_TWELVE
    ),
    "rgb": lambda: dicom(PIXELS),
    "ybr": lambda: dicom(convert_color_space(PIXELS, "RGB", "YBR_FULL"), "YBR_FULL"),
    "twelve bits": lambda: dicom(TWELVE_BITS, bits=12),
    "profile": lambda: dicom(PIXELS[..., [1, 0, 2]].copy(), ICCProfile=swapped_profile()),
    "twelve bits in sixteen": lambda: dicom(
        TWELVE_BITS, bits=16, LargestImagePixelValue=4095, PixelRepresentation=0
    ),
    "named space": lambda: dicom(in_space(PIXELS, *ADOBE_RGB), ColorSpace="ADOBERGB"),
    "profile in the jpeg": lambda: wrapped(
        jpeg(PIXELS[..., [1, 0, 2]], icc_profile=swapped_profile())
    ),
    "srgb's profile in the jpeg": lambda: wrapped(
        jpeg(icc_profile=srgb_profile()), ColorSpace="ADOBERGB"
    ),
    "jpeg_ls called jpeg": lambda: wrapped(
        *encaps.generate_frames(jpeg_ls().PixelData), colours="RGB"
    ),
    "adobe marker": lambda: wrapped(jpeg()[:2] + ADOBE_YCBCR + jpeg()[2:]),
    "short adobe marker": lambda: unmarked_rgb_jpeg(b"\xff\xee\0\x0cAdobe\0\0\0\0\0"),
    "ycbcr jpeg called rgb": lambda: wrapped(jpeg(), colours="RGB"),
    "rgb jpeg called ybr": lambda: wrapped(jpeg(keep_rgb=True), colours="YBR_FULL"),
    "jpeg in pieces": lambda: wrapped(jpeg(), pieces=3),
    "jpeg called planar": lambda: wrapped(jpeg(), PlanarConfiguration=1),
    "jpeg 2000 called jpeg": lambda: wrapped(encoded(PIXELS, "JPEG2000"), colours="RGB"),
    "jpeg 2000 transformed": lambda: wrapped(
        encoded(PIXELS, "JPEG2000", mct=1, no_jp2=True), syntax=uid.HTJ2K, colours="YBR_FULL"
    ),
    **{make.__name__: make for make in (unmarked_rgb_jpeg, big_endian_palette, deflated, jpeg_ls)},
    **{make.__name__: make for make in (planar, palette, jpeg_inside, run_length)},
}


@pytest.mark.parametrize("way", WAYS)
def test_the_same_picture_however_it_was_stored(way):
    picture = read_picture(dicom_bytes(WAYS[way]()))
    assert np.abs(picture.pixels.astype(int) - PIXELS).mean() < 1


REFUSED = {
    "rows and columns swapped": (lambda: wrapped(jpeg(), Rows=160, Columns=120), "Rows and Col"),
    "jpeg 2000 of another size": (lambda: wrapped(encoded(PIXELS[:99], "JPEG2000")), "Rows and"),
    "too few columns": (lambda: dicom(PIXELS, Columns=159), "disagree"),
    "colour called grey": (lambda: dicom(PIXELS, SamplesPerPixel=1), "disagree"),
    "run length of more columns": (lambda: retagged(run_length(), Columns=159), "Rows and Col"),
    "jpeg_ls called grey": (lambda: retagged(jpeg_ls(), SamplesPerPixel=1), "Samples per"),
    "sixteen bits called twelve": (
        lambda: dicom(TWELVE_BITS << 4, bits=16, **AS_TWELVE),
        "Bits Stored",
    ),
    "half the scan": (lambda: wrapped(half_lost(jpeg(photo()))), "JPEG data is .* damaged"),
    "hole in jpeg 2000 of ybr": (
        lambda: wrapped(
            zeroed(encoded(photo(), "JPEG2000"), 0.5, 0.7), syntax=uid.JPEG2000, colours="YBR_FULL"
        ),
        "damaged",
    ),
    "deep ybr": (lambda: dicom(TWELVE_BITS, "YBR_FULL", 12), "YBR of over 8 bits"),
    "twelve bits in jpeg 2000's sixteen": (
        lambda: wrapped(jp2(TWELVE_BITS), syntax=uid.JPEG2000, colours="RGB", **AS_TWELVE),
        "no installed decoder.*pylibjpeg-openjpeg",
    ),
    "two billion frames": (lambda: wrapped(jpeg(), NumberOfFrames=2 * 10**9), "2,000,000,000"),
    "a frame too few": (lambda: wrapped(jpeg(), NumberOfFrames=2), "number of frames"),
    "a frame too many": (lambda: wrapped(jpeg(), jpeg()), "number of frames"),
    "plain frames too few": (lambda: dicom(PIXELS, NumberOfFrames=9999), "number of frames"),
    "unstated twelve bits": (lambda: dicom(TWELVE_BITS, bits=16), "10, 12 or 14 bits"),
    "unknown space": (lambda: dicom(PIXELS, ColorSpace="OTHER"), "colour space"),
    "video": (lambda: wrapped(b"\0" * 64, syntax=uid.MPEG4HP41), "video inside DICOM"),
    "twelve-bit jpeg": (
        lambda: wrapped(
            jpeg().replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"),
            syntax=uid.JPEGExtended12Bit,
        ),
        "no installed decoder.*pylibjpeg-libjpeg",
    ),
}


@pytest.mark.parametrize("way", REFUSED)
def test_what_cannot_be_read_rightly_is_one_error_with_its_cause(model, tmp_path, way):
    make, cause = REFUSED[way]
    (result,) = model.stream(save(tmp_path / "a.dcm", dicom_bytes(make())))
    assert re.search(cause, result.error)


@pytest.mark.parametrize("start", [b"DICM", b"\2\0\0\0UL", b"\2\0\x10\0UI"])
def test_a_file_may_start_anywhere_in_its_meta_group(start):
    data = dicom_bytes(dicom(PIXELS))
    assert np.array_equal(read_picture(data[data.index(start) :]).pixels, PIXELS)


def test_a_deflated_file_is_not_inflated_past_the_limit(monkeypatch):
    monkeypatch.setattr("trt_skin.decode.dicom._LARGEST_INFLATED", PIXELS.size - 1)
    with pytest.raises(ImageError, match="too large"):
        read_picture(dicom_bytes(deflated()))


def test_an_overlay_in_greys_unused_bits_is_left_out():
    dataset = dicom(TWELVE_BITS[..., 1] | 0x8000, "MONOCHROME2", 16, **AS_TWELVE)
    assert np.array_equal(read_picture(dicom_bytes(dataset)).pixels[..., 0], PIXELS[..., 1])


def test_inverted_grey_is_turned_back():
    grey = PIXELS[..., 1].copy()
    picture = read_picture(dicom_bytes(dicom(255 - grey, "MONOCHROME1")))
    assert np.array_equal(picture.pixels[..., 0], grey)


def test_a_file_without_preamble_is_read():
    dataset, file = dicom(PIXELS), io.BytesIO()
    del dataset.file_meta
    dataset.save_as(file, implicit_vr=True)
    assert np.array_equal(read_picture(file.getvalue()).pixels, PIXELS)


@pytest.mark.parametrize("make", [WAYS["rgb"], jpeg_inside])
@pytest.mark.parametrize("share", [0.2, 0.9])
@pytest.mark.filterwarnings("ignore:End of file")
def test_a_truncated_file_is_refused(make, share):
    data = dicom_bytes(make())
    with pytest.raises(ImageError, match="truncated"):
        read_picture(data[: int(len(data) * share)])


def test_without_the_extra_the_row_says_what_to_install(model, tmp_path, monkeypatch):
    path = save(tmp_path / "a.dcm", dicom_bytes(dicom(PIXELS)))
    monkeypatch.setitem(sys.modules, "pydicom", None)
    monkeypatch.delitem(sys.modules, "trt_skin.decode.dicom", raising=False)
    assert "'dicom' extra" in next(model.stream(path)).error


def test_each_frame_of_a_file_with_no_extension_gets_a_row(infer, tmp_path):
    frames = np.stack([lesion(red) for red in (10, 20, 30)])
    save(tmp_path / "in/IM0001", dicom_bytes(dicom(frames)))
    save(tmp_path / "in/1.2.840.5", dicom_bytes(dicom(lesion(40))))
    infer("in", "-o", "out")
    rows = read_rows(tmp_path / "out")
    assert [(row["frame"], red_of(row)) for row in rows] == [
        ("", 40),
        ("0", 10),
        ("1", 20),
        ("2", 30),
    ]
    assert rows[0]["mask"] == "masks/1.2.840.5_segmentation.png"
    assert len({row["mask"] for row in rows}) == 4


def test_predict_does_not_pick_one_of_several_frames(model):
    with pytest.raises(ImageError, match="2 frames"):
        model.predict(dicom_bytes(dicom(np.stack([PIXELS] * 2))))


def test_spacing_gives_millimetres(model):
    # An ellipse with half-axes of 40 × 0.05 and 30 × 0.1 mm: the vertical spacing comes first.
    measures = Dataset()
    measures.PixelSpacing = [0.1, 0.05]
    group = Dataset()
    group.PixelMeasuresSequence = [measures]
    for tags in ({"PixelSpacing": [0.1, 0.05]}, {"SharedFunctionalGroupsSequence": [group]}):
        found = model.predict(dicom_bytes(dicom(PIXELS, **tags))).measures
        assert found.area_mm2 == pytest.approx(np.pi * 2 * 3, rel=0.04)
        assert found.diameter_mm == pytest.approx(6, rel=0.04)
    assert model.predict(dicom_bytes(dicom(PIXELS, PixelSpacing=[0, 0]))).measures.area_mm2 is None


def test_an_aspect_ratio_shapes_the_measures_as_a_spacing_does(model, infer):
    def measures(**tags):
        return model.predict(dicom_bytes(dicom(PIXELS, **tags))).measures

    tall, spaced = measures(PixelAspectRatio=[2, 1]), measures(PixelSpacing=[0.1, 0.05])
    assert tall == spaced._replace(area_mm2=None, diameter_mm=None) != measures()
    for nonsense in ([0, 0], [1, 0], [1000, 1], 2, None):
        assert measures(PixelAspectRatio=nonsense) == measures()
    save(Path("a.dcm"), dicom_bytes(dicom(PIXELS, PixelAspectRatio=[2, 1])))
    infer("a.dcm", "-o", "out", "--pixel-size", 0.05)
    assert float(read_rows(Path("out"))[0]["area_mm2"]) == spaced.area_mm2


def test_no_identifier_reaches_a_log_or_an_output(start, tmp_path):
    data = dicom_bytes(dicom(PIXELS))
    save(tmp_path / "in/good.dcm", data)
    save(tmp_path / "in/cut.dcm", data[:-100])
    mislabelled = dicom(PIXELS)
    mislabelled.add_new("NumberOfFrames", "LO", PATIENT)  # pydicom would quote this value
    save(tmp_path / "in/odd.dcm", dicom_bytes(mislabelled))
    process = start("in", "-o", "out", "--jsonl", "--gallery", "--overlays")
    printed = "".join(process.communicate()).encode()
    assert [row["status"] for row in read_rows(tmp_path / "out")] == ["error", "ok", "error"]
    journal = (tmp_path / "out/journal.jsonl").read_bytes()
    for content in (printed, journal, *tree(tmp_path / "out").values()):
        assert b"Quixote" not in content and b"77123" not in content


@pytest.mark.parametrize(
    "tags", [{}, {"PixelSpacing": [0.02, 0.03]}, {"FrameOfReferenceUID": uid.generate_uid()}]
)
@pytest.mark.parametrize("name", ["a.dcm", "a.jpg"])
def test_seg_holds_the_mask_and_refers_to_its_image(infer, tmp_path, tags, name):
    source = dicom(PIXELS, **tags)
    save(tmp_path / "in" / name, dicom_bytes(source))
    save(tmp_path / "in/photo.png")
    infer("in", "-o", "out", "--dicom-seg")
    (path,) = (tmp_path / "out/dicom-seg").iterdir()
    seg = highdicom.seg.segread(path)
    mask = np.asarray(Image.open(tmp_path / "out/masks/a_segmentation.png")) > 0
    assert np.array_equal(
        seg.get_pixels_by_source_instance([source.SOPInstanceUID])[0, ..., 0], mask
    )
    assert (seg.StudyInstanceUID, seg.PatientName) == (source.StudyInstanceUID, PATIENT)
    if "PixelSpacing" in tags:
        shared = seg.SharedFunctionalGroupsSequence[0]
        assert shared.PixelMeasuresSequence[0].PixelSpacing == [0.02, 0.03]


ODD_TAGS = {
    "none": {},
    "spacing": {"PixelSpacing": [0.02, 0.03], "PatientOrientation": ["L", "F"]},
    "one direction": {"PatientOrientation": "L", "LossyImageCompression": ""},
    "odd codes": {"PatientOrientation": ["X", "Y"], "LossyImageCompression": "YES"},
    "unknown sex": {"PatientSex": "U"},
    "dates": {"PatientBirthDate": "1970-01-31", "StudyDate": "00000000", "StudyTime": "12:30:00"},
    "age": {"PatientAge": "45", "PatientSex": "female", "PatientBirthDate": "unknown"},
    "name": {"SpecificCharacterSet": "ISO_IR 192", "PatientName": "Quixote Dulcinéa 山田"},
}


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_odd_patient_tags_still_give_a_valid_seg(start, tmp_path):
    for name, tags in ODD_TAGS.items():
        save(tmp_path / f"in/{name}.dcm", dicom_bytes(dicom(PIXELS, **tags)))
    process = start("in", "-o", "out", "--dicom-seg")
    printed = "".join(process.communicate())
    assert process.returncode == 0 and "Quixote" not in printed and "1970" not in printed
    paths = {name: tmp_path / f"out/dicom-seg/{name}_seg.dcm" for name in ODD_TAGS}
    segs = {name: dcmread(path) for name, path in paths.items()}
    assert (segs["unknown sex"].PatientSex, segs["age"].PatientSex) == ("", "F")
    assert (segs["dates"].PatientBirthDate, segs["dates"].StudyTime) == ("19700131", "123000")
    assert segs["name"].PatientName == ODD_TAGS["name"]["PatientName"]
    assert segs["spacing"].PatientOrientation == ["L", "F"]
    for name in ("none", "one direction", "odd codes"):
        assert (segs[name].PatientOrientation, segs[name].LossyImageCompression) == ("", "00")
    for path in paths.values() if shutil.which("dciodvfy") else ():
        report = subprocess.run(["dciodvfy", path], capture_output=True).stderr
        assert b"Segmentation" in report and b"Error" not in report


@pytest.mark.filterwarnings("ignore:Invalid value", "ignore:The value length")
def test_a_seg_takes_only_the_valid_ones_of_the_optional_identifiers(infer, tmp_path):
    sources = {}
    for name, number, study in ("good", "A1", "1.2.3"), ("bad", "A" * 17, "1.02.x"):
        reference = Dataset()
        reference.ReferencedSOPClassUID = "1.2.840.10008.3.1.2.3.1"
        reference.ReferencedSOPInstanceUID = study
        tags = {"AccessionNumber": number, "StudyID": number, "PatientID": 4 * number}
        sources[name] = dicom(PIXELS, ReferencedStudySequence=[reference], **tags)
        save(tmp_path / f"in/{name}.dcm", dicom_bytes(sources[name]))
    infer("in", "-o", "out", "--dicom-seg")
    good, bad = (dcmread(tmp_path / f"out/dicom-seg/{name}_seg.dcm") for name in sources)
    assert (good.AccessionNumber, good.StudyID) == ("A1", "A1")
    assert good.ReferencedStudySequence[0].ReferencedSOPInstanceUID == "1.2.3"
    assert (bad.AccessionNumber, bad.StudyID, bad.get("ReferencedStudySequence")) == ("", "", None)
    assert bad.PatientID == sources["bad"].PatientID


def test_a_seg_that_cannot_be_made_is_an_error(infer, tmp_path):
    source = dicom(PIXELS)
    del source.StudyInstanceUID
    save(tmp_path / "a.dcm", dicom_bytes(source))
    infer("a.dcm", "-o", "out", "--dicom-seg", status=1)
    (row,) = read_rows(tmp_path / "out")
    assert row["status"] == "error" and "StudyInstanceUID" in row["error"]


def test_each_frames_seg_refers_to_that_frame(infer, tmp_path):
    source = dicom(np.stack([PIXELS, PIXELS[::-1]]))
    source.SOPClassUID = uid.MultiFrameTrueColorSecondaryCaptureImageStorage
    save(tmp_path / "a.dcm", dicom_bytes(source))
    infer("a.dcm", "-o", "out", "--dicom-seg")
    for frame, row in enumerate(read_rows(tmp_path / "out")):
        seg = dcmread(tmp_path / f"out/dicom-seg/a/{frame:06}_seg.dcm")
        derivation = seg.PerFrameFunctionalGroupsSequence[0].DerivationImageSequence[0]
        assert derivation.SourceImageSequence[0].ReferencedFrameNumber == frame + 1
        assert derivation.SourceImageSequence[0].ReferencedSOPClassUID == source.SOPClassUID
        assert np.array_equal(seg.pixel_array * 255, Image.open(tmp_path / "out" / row["mask"]))


def test_public_colour_files_agree(model, real_data):
    files = [path for path in (real_data / "formats/dicom").glob("SC_*") if "jpeg" not in path.name]
    results = list(model.stream(sorted(files)))
    assert [result.error for result in results] == [None] * 5
    for path in files:
        if "2frame" not in path.name:  # colour bars, of which the first is red
            assert np.abs(read_picture(path).pixels[2, 50] - np.array([255, 0, 0])).max() < 5
