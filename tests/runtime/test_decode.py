import io
import re
import struct
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.runtime.pictures import encoded, lesion, srgb_profile, swapped_profile
from trt_skin import ImageError
from trt_skin.decode import photos, read_frame, read_picture
from trt_skin.decode.read import plain_jpeg
from trt_skin.synthetic import draw

PIXELS = lesion()
IMAGE = Image.fromarray(PIXELS)
GREY = IMAGE.convert("L")
# How a camera stores an upright picture under each EXIF orientation.
STORED = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.transpose(1, 0, 2),
    6: np.rot90(PIXELS, 1),
    7: PIXELS.transpose(1, 0, 2)[::-1, ::-1],
    8: np.rot90(PIXELS, -1),
}


def assert_same_picture(source, expected=PIXELS, tolerance=0.0, **options):
    decoded, clean = read_frame(source, 64, **options), read_frame(expected, 64)
    assert (decoded.width, decoded.height) == (clean.width, clean.height)
    assert decoded.frame.dtype == np.uint8
    assert np.abs(decoded.frame.astype(int) - clean.frame).mean() <= tolerance


def turned(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(STORED[orientation], kind, exif=exif)


def by_opencv(ending, pixels):
    return cv2.imencode(ending, pixels)[1].tobytes()


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_every_orientation_comes_out_upright(kind, orientation):
    data = turned(orientation, kind)
    assert_same_picture(data, tolerance=2)
    assert_same_picture(Image.open(io.BytesIO(data)), tolerance=2)
    assert np.abs(read_picture(data).pixels.astype(int) - PIXELS).mean() < 2


SAVED = {
    "progressive": (lambda: encoded(IMAGE, "JPEG", progressive=True), 2),
    "cmyk": (lambda: encoded(IMAGE.convert("CMYK"), "JPEG"), 2),
    "jpeg kept in rgb": (lambda: encoded(IMAGE, "JPEG", keep_rgb=True), 2),
    "multi-picture": (lambda: encoded(IMAGE, "MPO", save_all=True, append_images=[GREY]), 2),
    "jpeg with a trailer": (lambda: encoded(IMAGE, "JPEG") + b"motion photo" * 99, 2),
    "jpeg with stray bytes": (
        lambda: encoded(IMAGE, "JPEG").replace(b"\xff\xda", b"\0\0\xff\xda"),
        2,
    ),
    "damaged exif": (lambda: encoded(IMAGE, "JPEG", exif=b"Exif\0\0nonsense"), 2),
    "png 16": (lambda: by_opencv(".png", PIXELS[..., ::-1] * np.uint16(257)), 0),
    "tiff 16": (lambda: by_opencv(".tif", PIXELS[..., ::-1] * np.uint16(257)), 0),
    "tiff lzw": (lambda: encoded(IMAGE, "TIFF", compression="tiff_lzw"), 0),
    "tiff cmyk": (lambda: encoded(IMAGE.convert("CMYK"), "TIFF"), 0),
    "png palette": (lambda: encoded(IMAGE.quantize()), 0),
    "tiff palette": (lambda: encoded(IMAGE.quantize(), "TIFF"), 0),
    "png alpha": (lambda: encoded(IMAGE.convert("RGBA")), 0),
    "tiff alpha": (lambda: encoded(IMAGE.convert("RGBA"), "TIFF"), 0),
    "bmp": (lambda: encoded(IMAGE, "BMP"), 0),
    "gif": (lambda: encoded(IMAGE, "GIF"), 0),
    "ppm": (lambda: encoded(IMAGE, "PPM"), 0),
    "jpeg 2000": (lambda: encoded(IMAGE, "JPEG2000"), 0),
    "webp": (lambda: encoded(IMAGE, "WEBP", lossless=True), 0),
    "srgb profile": (lambda: encoded(IMAGE, icc_profile=srgb_profile()), 0),
    "damaged profile": (lambda: encoded(IMAGE, icc_profile=b"nonsense"), 0),
}


@pytest.mark.parametrize("way", SAVED)
def test_the_same_picture_however_it_was_saved(way):
    make, tolerance = SAVED[way]
    assert_same_picture(make(), tolerance=tolerance)


@pytest.mark.parametrize("ending", [".png", ".tif", ".pgm"])
def test_sixteen_bit_grey_is_scaled_and_not_clipped(ending):
    assert_same_picture(by_opencv(ending, np.asarray(GREY) * np.uint16(257)), GREY)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "JPEG"])
def test_grey_fills_all_three_channels(kind):
    assert_same_picture(encoded(GREY, kind), np.dstack([GREY] * 3), tolerance=1)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_a_colour_profile_is_applied(kind):
    data = encoded(PIXELS[..., [1, 0, 2]], kind, icc_profile=swapped_profile())
    assert_same_picture(data, tolerance=2.5)


def test_what_is_transparent_is_white():
    alpha = np.full(PIXELS.shape[:2], 255, np.uint8)
    alpha[:20] = 0
    expected = PIXELS.copy()
    expected[:20] = 255
    assert_same_picture(encoded(np.dstack([PIXELS, alpha])), expected)


def test_heic_is_turned_once():
    # `lesion()` stored on its side, with the turn both in the container and in EXIF, as phones do.
    assert_same_picture(Path(__file__).with_name("synthetic_turned.heic"), tolerance=2)


def test_heic_without_its_extra_says_what_to_install(monkeypatch):
    photos._register.cache_clear()
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(ImageError, match="'heic' extra"):
        read_frame(Path(__file__).with_name("synthetic_turned.heic"), 64)


@pytest.mark.parametrize("size", [(600, 450), (1024, 1024), (2001, 1333), (300, 1500)])
def test_the_frame_is_close_to_a_full_decode_and_area_averaging(size):
    data = encoded(cv2.resize(draw(0, 600, 450)[0], size), "JPEG", quality=95)
    full = np.asarray(Image.open(io.BytesIO(data)))
    exact = cv2.resize(full, (224, 224), interpolation=cv2.INTER_AREA)
    decoded = read_frame(data, 224)
    assert (decoded.width, decoded.height) == size
    assert np.abs(decoded.frame.astype(int) - exact).mean() < 0.6


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "BMP", "WEBP", "AVIF"])
@pytest.mark.parametrize("share", [0.02, 0.5, 0.9])
def test_a_truncated_file_is_refused(kind, share):
    data = encoded(draw(0, 160, 120)[0], kind)
    with pytest.raises(ImageError, match="truncated or damaged"):
        read_frame(data[: max(40, int(len(data) * share))], 64)


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_jpeg_that_was_cut_and_closed_again_is_refused(mode):
    data = encoded(Image.fromarray(draw(0, 160, 120)[0]).convert(mode), "JPEG", quality=95)
    with pytest.raises(ImageError, match="truncated"):
        read_frame(data[: len(data) // 2] + b"\xff\xd9", 64)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        ("absent.jpg", "No such file"),
        ("nul\0.jpg", "cannot be opened"),
        (None, "NoneType is not an image"),
    ],
)
def test_the_cause_is_named(source, cause):
    with pytest.raises(ImageError, match=cause):
        read_frame(source, 64)


def test_a_huge_image_is_refused_from_its_header():
    png, jpeg = bytearray(encoded(IMAGE)), bytearray(encoded(IMAGE, "JPEG"))
    png[16:24] = struct.pack(">II", 20_000, 10_001)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    start = jpeg.index(b"\xff\xc0") + 5
    jpeg[start : start + 4] = struct.pack(">HH", 10_001, 20_000)
    for data in (png, jpeg):
        with pytest.raises(ImageError, match=r"too large.*200 megapixels"):
            read_frame(data, 64)


ARRAYS = {
    "uint16": PIXELS * np.uint16(257),
    "big-endian": (PIXELS * np.uint16(257)).astype(">u2"),
    "unit floats": PIXELS / 255,
    "whole floats": PIXELS.astype(np.float32),
    "int64": PIXELS.astype(np.int64),
    "channels first": PIXELS.transpose(2, 0, 1),
    "batch of one": PIXELS[None],
    "opaque": np.dstack([PIXELS, np.full((120, 160), 255, np.uint8)]),
    "unused fourth channel": np.dstack([PIXELS, np.zeros((120, 160), np.uint8)]),
    "fortran order": np.asfortranarray(PIXELS),
}


@pytest.mark.parametrize("way", ARRAYS)
def test_an_unambiguous_array_is_converted(way):
    assert_same_picture(ARRAYS[way])


def test_an_array_is_rgb_unless_said_otherwise():
    assert_same_picture(PIXELS[..., ::-1], bgr=True)
    assert_same_picture(encoded(IMAGE), bgr=True)
    assert tuple(read_frame(PIXELS, 64).frame[0, 0]) == tuple(PIXELS[0, 0])


@pytest.mark.parametrize(
    "array",
    [
        (PIXELS - 128.0) / 60,
        PIXELS * 0.7,
        PIXELS * np.nan,
        PIXELS.astype(np.int32) * 300,
        PIXELS > 100,
        np.stack([PIXELS] * 2),
        np.zeros((9, 9, 7), np.uint8),
        PIXELS.ravel(),
    ],
)
def test_an_ambiguous_array_is_refused_with_what_was_expected(array):
    with pytest.raises(ImageError, match="expected"):
        read_frame(array, 64)


def test_the_frame_is_never_the_callers_memory():
    pixels = lesion(width=64, height=64)
    assert not np.shares_memory(read_frame(pixels, 64).frame, pixels)


def test_a_picture_comes_at_the_size_that_is_asked_for():
    for data in (turned(6, "JPEG"), turned(6, "PNG")):
        picture = read_picture(data, longest=40)
        assert (picture.pixels.shape, picture.width, picture.height) == ((30, 40, 3), 160, 120)
        assert read_picture(data, longest=999).pixels.shape == PIXELS.shape


def test_a_small_picture_can_be_kept_beside_its_frame():
    for source in (turned(6, "PNG"), PIXELS):
        decoded = read_frame(source, 64, keep_picture=True)
        assert np.array_equal(decoded.frame, read_frame(source, 64).frame)
        assert np.array_equal(decoded.picture.pixels, PIXELS)
        assert not np.shares_memory(decoded.picture.pixels, PIXELS)
    assert read_frame(encoded(IMAGE, "JPEG"), 8, keep_picture=True).picture is None


def test_only_a_plain_whole_jpeg_may_go_to_another_decoder():
    plain = encoded(IMAGE, "JPEG")
    assert plain_jpeg(plain) == plain
    profiled = encoded(IMAGE, "JPEG", icc_profile=swapped_profile())
    stray = plain.replace(b"\xff\xda", b"\0\0\xff\xda")
    for other in (
        stray,
        encoded(IMAGE, "JPEG", keep_rgb=True),
        turned(6, "JPEG"),
        profiled,
        plain[:-50],
        encoded(IMAGE),
        PIXELS,
    ):
        assert plain_jpeg(other) is None


def test_public_orientation_files_agree(real_data):
    frames = [read_frame(path, 64) for path in sorted((real_data / "formats/exif").glob("*.jpg"))]
    assert len(frames) == 8
    for decoded in frames:
        assert (decoded.width, decoded.height) == (1800, 1200)
        assert np.abs(decoded.frame.astype(int) - frames[0].frame).mean() < 3


def test_public_png_files_agree_with_opencv(real_data):
    opaque = sorted((real_data / "formats/png").glob("bas?[023]*.png"))
    assert opaque
    for path in opaque:
        expected = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        untagged = re.sub(rb"(?s)\0\0\0\x04gAMA.{8}", b"", path.read_bytes())  # OpenCV ignores it
        assert np.abs(read_picture(untagged).pixels.astype(int) - expected).max() <= 1, path
