"""Files that a plain decoder turns into another picture, or refuses for a false cause."""

import io
import os
import pickle
import struct
import tarfile
import zipfile
import zlib
from itertools import batched
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.runtime.pictures import (
    ADOBE_RGB,
    DISPLAY_P3,
    encoded,
    half_lost,
    in_space,
    lesion,
    photo,
    save,
    swapped_profile,
)
from trt_skin import ImageError
from trt_skin.decode import plain_jpeg, read_frame, read_picture
from trt_skin.sources import Listing

PIXELS, PHOTO = lesion(), photo()
ADOBE, P3 = in_space(PIXELS, *ADOBE_RGB), in_space(PIXELS, *DISPLAY_P3)
LINEAR = in_space(PIXELS, np.eye(3), lambda light: light)
TWELVE_BITS = np.rint(PIXELS / 255 * 4095).astype(np.uint16)
HEIC = Path(__file__).with_name("synthetic_turned.heic")
JPEG = encoded(PHOTO, "JPEG", quality=95)
PROGRESSIVE = encoded(PHOTO, "JPEG", quality=95, progressive=True)
RESTARTING = encoded(PHOTO, "JPEG", quality=95, restart_marker_rows=1)


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(pixels, **chunks):
    data = cv2.imencode(".png", pixels[..., ::-1])[1].tobytes()
    added = b"".join(chunk(kind.encode(), body) for kind, body in chunks.items())
    return data[:33] + added + data[33:]


def jp2(pixels):
    lossless = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000]
    return cv2.imencode(".jp2", pixels[..., ::-1], lossless)[1].tobytes()


def numbers(*values):
    return struct.pack(f">{len(values)}I", *(round(value * 100_000) for value in values))


def exif_space(space, index=None):
    exif = Image.Exif()
    exif[0x8769] = {0xA001: space, **({0xA005: {1: index}} if index else {})}
    return exif.tobytes()


def avif(pixels, primaries, transfer):
    data = encoded(pixels, "AVIF", quality=95, subsampling="4:4:4")
    at = data.index(b"nclx") + 4
    return data[:at] + struct.pack(">HH", primaries, transfer) + data[at + 4 :]


def tiff(*pages, **options):
    """Each page is an array, or an array and its own options."""
    file = io.BytesIO()
    with tifffile.TiffWriter(file, **options) as writer:
        for page in pages:
            pixels, tags = page if isinstance(page, tuple) else (page, {})
            writer.write(pixels, **tags)
    return file.getvalue()


def bmp_with_profile():
    data, profile = encoded(PIXELS[..., [1, 0, 2]], "BMP"), swapped_profile()
    rest = bytes(16) + b"DEBM" + bytes(52) + struct.pack("<III", len(data) + 70, len(profile), 0)
    return data[:10] + struct.pack("<II", 138, 124) + data[18:54] + rest + data[54:] + profile


def calibrated_bmp():
    data, points = encoded(ADOBE, "BMP"), (0.64, 0.33, 0.03, 0.21, 0.71, 0.08, 0.15, 0.06, 0.79)
    colours = struct.pack("<9i3I", *(round(x * 2**30) for x in points), *[round(2.2 * 65536)] * 3)
    return data[:10] + struct.pack("<II", 122, 108) + data[18:54] + bytes(20) + colours + data[54:]


def gif_with_profile():
    data = encoded(PIXELS[..., [1, 0, 2]], "GIF")
    pieces = b"".join(bytes([len(piece), *piece]) for piece in batched(swapped_profile(), 255))
    at = 13 + (6 << (data[10] & 7))  # after the palette
    return data[:at] + b"!\xff\x0bICCRGBG1012" + pieces + b"\0" + data[at:]


def jpeg_in_tiff(data, shape=PIXELS.shape, photometric=6):
    """With tags that may be false."""
    layout = {"shape": shape, "dtype": "u1", "rowsperstrip": shape[0]}
    plain = tiff((iter([data]), {**layout, "photometric": "rgb", "compression": "zlib"}))
    for tag, old, new in [(259, 8, 7), (262, 2, photometric)]:
        plain = plain.replace(*(struct.pack("<HHIH", tag, 3, 1, value) for value in (old, new)))
    return plain


def full_jpeg(pixels=PIXELS, **options):
    return encoded(pixels, "JPEG", quality=98, subsampling=0, **options)


def jp2_with_profile():
    data, body = encoded(PIXELS[..., [1, 0, 2]], "JPEG2000"), b"colr\2\0\0" + swapped_profile()
    header, at = data.index(b"jp2h") - 4, data.index(b"colr") - 4
    inside = data[header + 4 : at] + struct.pack(">I", len(body) + 4) + body
    return data[:header] + struct.pack(">I", len(inside) + 4) + inside + data[at + 15 :]


def eight_bit_colour_map():
    image = Image.fromarray(PIXELS).quantize()
    table = np.zeros((3, 256), np.uint16)
    table[:, :2] = np.reshape(image.getpalette()[:6], (2, 3)).T
    return tiff((np.asarray(image), {"colormap": table}))


def tiff_in_adobe_rgb():
    """Pillow misplaces the directory that says "R03", so both are appended."""
    data = encoded(ADOBE, "TIFF", exif=exif_space(0xFFFF))
    at = data.index(struct.pack("<HHI", 0x8769, 4, 1)) + 8
    details = struct.pack("<HHHIIHHII4x", 2, 0xA001, 3, 1, 0xFFFF, 0xA005, 4, 1, len(data) + 30)
    index = struct.pack("<HHHI4s4x", 1, 1, 2, 4, b"R03")
    return data[:at] + struct.pack("<I", len(data)) + data[at + 4 :] + details + index


def linear_tiff():
    primaries = (319, 5, 6, [part for x in (64, 33, 30, 60, 15, 6) for part in (x, 100)])
    return tiff((LINEAR, {"extratags": [primaries, (301, "H", 768, [*range(0, 65536, 257)] * 3)]}))


MAX_4095 = {"extratags": [(281, "H", 3, (4095,) * 3)]}
PLANES = PIXELS.transpose(2, 0, 1)
THUMBNAIL = (PIXELS[::4, ::4], {"subfiletype": 1})
SAME = {
    "gAMA": lambda: png(LINEAR, gAMA=numbers(1)),
    "gAMA of 16 bits": lambda: png(LINEAR * np.uint16(257), gAMA=numbers(1)),
    "gAMA that means sRGB": lambda: png(PIXELS, gAMA=numbers(0.45455)),
    "sRGB before gAMA": lambda: png(PIXELS, sRGB=b"\0", gAMA=numbers(1)),
    "cHRM": lambda: png(
        ADOBE,
        gAMA=numbers(0.45471),
        cHRM=numbers(0.3127, 0.329, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06),
    ),
    "impossible cHRM": lambda: png(PIXELS, cHRM=bytes(32), gAMA=bytes(4)),
    "cICP before gAMA": lambda: png(P3, cICP=bytes([12, 13, 0, 1]), gAMA=numbers(1)),
    "cICP's narrow range": lambda: png(
        np.rint(P3 * (219 / 255) + 16).astype(np.uint8), cICP=bytes([12, 13, 0, 0])
    ),
    "TIFF's transfer function": linear_tiff,
    "R03 in TIFF": tiff_in_adobe_rgb,
    "nclx": lambda: avif(P3, 12, 13),
    "linear nclx": lambda: avif(LINEAR, 1, 8),
    **{
        f"Adobe RGB in {kind}'s EXIF": lambda kind=kind: encoded(
            ADOBE, kind, exif=exif_space(0xFFFF, "R03"), quality=98, subsampling=0, lossless=True
        )
        for kind in ("JPEG", "PNG", "WEBP")
    },
    "Adobe RGB in TIFF's EXIF": lambda: encoded(ADOBE, "TIFF", exif=exif_space(2)),
    "Adobe RGB by number": lambda: encoded(ADOBE, exif=exif_space(2)),
    "merely uncalibrated": lambda: encoded(PIXELS, exif=exif_space(0xFFFF)),
    "primaries in BMP": calibrated_bmp,
    "BMP with its reserved bytes in use": lambda: (
        (data := encoded(PIXELS, "BMP"))[:6] + b"ABCD" + data[10:]
    ),
    "profile in GIF": gif_with_profile,
    "profile in a TIFF's JPEG": lambda: jpeg_in_tiff(
        full_jpeg(PIXELS[..., [1, 0, 2]], icc_profile=swapped_profile())
    ),
    "PNG with a long history": lambda: png(PIXELS, zTXt=b"XML\0\0" + zlib.compress(bytes(3 << 20))),
    "cICP with only a range": lambda: png(
        np.rint(PIXELS * (219 / 255) + 16).astype(np.uint8), cICP=bytes([2, 2, 0, 0])
    ),
    "profile in BMP": bmp_with_profile,
    "profile in JPEG 2000": jp2_with_profile,
    "12 bits in TIFF": lambda: tiff((TWELVE_BITS, MAX_4095)),
    "15 bits in TIFF": lambda: tiff(
        (TWELVE_BITS << 3, {"extratags": [(281, "H", 3, (32767,) * 3)]})
    ),
    "12 bits in big-endian TIFF": lambda: tiff((TWELVE_BITS, MAX_4095), byteorder=">"),
    "12 bits in deflated TIFF": lambda: tiff((TWELVE_BITS, {**MAX_4095, "compression": "zlib"})),
    "12 bits in planar TIFF": lambda: tiff(
        (TWELVE_BITS.transpose(2, 0, 1), {**MAX_4095, "photometric": "rgb"})
    ),
    "12 bits in PNG": lambda: png(TWELVE_BITS, sBIT=bytes([12] * 3)),
    "12 bits scaled in PNG": lambda: png(TWELVE_BITS << 4, sBIT=bytes([12] * 3)),
    "12 bits in PPM": lambda: b"P6 160 120 4095\n" + TWELVE_BITS.astype(">u2").tobytes(),
    "thumbnail first": lambda: tiff(THUMBNAIL, PIXELS),
    "unmarked thumbnail first": lambda: tiff(THUMBNAIL[0], PIXELS),
    "thumbnail with the old mark": lambda: tiff(
        (PIXELS[:9], {"extratags": [(255, "H", 1, 2)]}), PIXELS
    ),
    "TIFF with another picture after it": lambda: tiff(PIXELS, lesion(width=400, height=400)),
    "16 bits in JPEG 2000": lambda: jp2(PIXELS * np.uint16(257)),
    "BigTIFF": lambda: tiff(PIXELS, bigtiff=True),
    "8-bit colour map": eight_bit_colour_map,
    "JPEG in TIFF": lambda: encoded(PIXELS, "TIFF", compression="jpeg", quality=98),
}


@pytest.mark.parametrize("way", SAME)
def test_the_same_picture_comes_out(way):
    difference = read_picture(SAME[way]()).pixels.astype(int) - PIXELS
    assert np.abs(difference).mean() < 1.5


@pytest.mark.parametrize("white", [4095, 65535])
def test_deep_grey_with_white_at_zero_is_turned_back(white):
    stored = white - np.rint(PIXELS[..., 1] / 255 * white).astype(np.uint16)
    data = tiff((stored, {"photometric": "miniswhite", "extratags": [(281, "H", 1, white)]}))
    assert np.array_equal(read_picture(data).pixels[..., 0], PIXELS[..., 1])


def test_a_jpeg_in_adobe_rgb_is_not_plain():
    assert plain_jpeg(encoded(ADOBE, "JPEG", exif=exif_space(0xFFFF, "R03"))) is None


def with_stray_bytes(data):
    return data.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)


ODDITIES = {
    "stray bytes": with_stray_bytes,
    "unknown JFIF version": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\7"),
    "zeros for the scan's range": lambda data: data.replace(b"\3\x11\0\x3f\0", b"\3\x11\0\0\0"),
    "padding": lambda data: data[:-2] + bytes(300) + data[-2:],
    "text at the end": lambda data: data[:-2] + b"junk" * 50 + data[-2:],
    "bytes before a restart": lambda data: data.replace(b"\xff\xd0", b"\1" * 12 + b"\xff\xd0"),
}


@pytest.mark.parametrize("oddity", ODDITIES)
@pytest.mark.parametrize(
    "data", [JPEG, PROGRESSIVE, RESTARTING], ids=["plain", "scans", "restarts"]
)
def test_a_harmless_oddity_is_read_and_hides_no_loss(oddity, data):
    odd = ODDITIES[oddity]
    assert np.array_equal(read_frame(odd(data), 64).frame, read_frame(data, 64).frame)
    if oddity not in ("padding", "text at the end"):  # which would be decoded in the lost part
        with pytest.raises(ImageError, match="damaged"):
            read_frame(half_lost(odd(data)), 64)


def zeroed(data, start, end):
    start, end = int(len(data) * start), min(int(len(data) * end), len(data) - 2)
    return data[:start] + bytes(end - start) + data[end:]


def short_png():
    rows = b"".join(b"\0" + row.tobytes() for row in PIXELS[:60])
    return png(PIXELS)[:33] + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def cut_jpeg_in_tiff():
    data = encoded(PHOTO, "TIFF", compression="jpeg", quality=95)
    return data[:4000] + b"\xff\xd9" + data[4002:]


def grey_and_alpha(grey):
    rows = np.dstack([grey, np.full_like(grey, 65535)]).astype(">u2")
    stream = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    header = chunk(b"IHDR", struct.pack(">IIBB3x", *grey.shape[::-1], 16, 4))
    return png(PIXELS)[:8] + header + chunk(b"IDAT", stream) + chunk(b"IEND", b"")


REFUSED = {
    "TIFF wider than its JPEG": (lambda: jpeg_in_tiff(full_jpeg(), (120, 200, 3)), "size"),
    "TIFF taller than its JPEG": (lambda: jpeg_in_tiff(full_jpeg(), (150, 160, 3)), "size"),
    "YCbCr that TIFF calls RGB": (lambda: jpeg_in_tiff(full_jpeg(), photometric=2), "colours"),
    "RGB that TIFF calls YCbCr": (lambda: jpeg_in_tiff(full_jpeg(keep_rgb=True)), "colours"),
    "hole in PackBits": (
        lambda: zeroed(encoded(PHOTO, "TIFF", compression="packbits"), 0.3, 0.31),
        "zeros",
    ),
    "picture past an AVIF's end": (lambda: encoded(PHOTO, "AVIF")[:-20], "past the file's end"),
    "12 bits of grey with alpha": (lambda: grey_and_alpha(TWELVE_BITS[..., 0]), "grey with alpha"),
    "PNG with too long a history": (
        lambda: png(PIXELS, zTXt=b"XML\0\0" + zlib.compress(bytes(17 << 20))),
        "metadata is too large",
    ),
    "Targa": (lambda: encoded(PIXELS, "TGA"), "of a known format"),
    "cut between scans": (
        lambda: PROGRESSIVE[: PROGRESSIVE.rindex(b"\xff\xc4")] + b"\xff\xd9",
        "scans",
    ),
    "hole in a JPEG": (lambda: zeroed(JPEG, 0.4, 0.6), "damaged"),
    "zeroed end of a JPEG": (lambda: zeroed(JPEG, 0.5, 1), "damaged"),
    "cut JPEG in TIFF": (cut_jpeg_in_tiff, "damaged"),
    "hole in a PNG": (lambda: zeroed(encoded(PHOTO, compress_level=0), 0.9, 0.902), "checksum"),
    **{
        f"hole in {kind}": (
            lambda kind=kind: zeroed(encoded(photo(400, 300), kind, quality=90), 0.5, 0.7),
            "zeros",
        )
        for kind in ("AVIF", "WEBP", "JPEG2000")
    },
    "hole in HEIC": (lambda: zeroed(HEIC.read_bytes(), 0.8, 0.9), "zeros"),
    "hole in a deflated TIFF": (
        lambda: zeroed(encoded(PHOTO, "TIFF", compression="tiff_adobe_deflate"), 0.3, 0.32),
        "damaged",
    ),
    "short PNG": (short_png, "damaged"),
    "PQ in PNG": (lambda: png(PIXELS, cICP=bytes([9, 16, 0, 1])), r"HDR \(PQ\)"),
    "HLG in AVIF": (lambda: avif(PIXELS, 9, 18), r"HDR \(HLG\)"),
    "unknown primaries": (lambda: avif(PIXELS, 10, 13), "colour space is not supported"),
    "DNG": (lambda: tiff((PIXELS, {"extratags": [(50706, "B", 4, (1, 4, 0, 0))]})), "raw"),
    "NEF": (
        lambda: tiff(
            (THUMBNAIL[0], {"subfiletype": 1, "subifds": 1}),
            (TWELVE_BITS[..., 0], {"photometric": "cfa"}),
        ),
        "raw",
    ),
    "CR2": (lambda: b"II*\0\x10\0\0\0CR\2\0" + bytes(99), "raw"),
    "CR3": (lambda: b"\0\0\0\x18ftypcrx \0\0\0\1crx isom", "raw"),
    "RAF": (lambda: b"FUJIFILMCCD-RAW " + JPEG, "raw"),
    "ImageJ's planes": (
        lambda: tiff((PLANES, {"metadata": {"axes": "CYX"}}), imagej=True),
        "planes",
    ),
    "planes as pages": (lambda: tiff(*PLANES), "planes"),
    "unstated 12 bits in TIFF": (lambda: tiff(TWELVE_BITS), "10, 12 or 14 bits"),
    "unstated 12 bits in PNG": (lambda: png(TWELVE_BITS), "10, 12 or 14 bits"),
    "unstated 12 bits in an array": (lambda: TWELVE_BITS, "10, 12 or 14 bits"),
    "unstated 12 bits in JPEG 2000": (lambda: jp2(TWELVE_BITS), "10, 12 or 14 bits"),
    "unstated 14 bits": (lambda: tiff(TWELVE_BITS << 2), "10, 12 or 14 bits"),
    "12 bits in compressed planes": (
        lambda: tiff(
            (
                TWELVE_BITS.transpose(2, 0, 1),
                {**MAX_4095, "photometric": "rgb", "compression": "zlib"},
            )
        ),
        "compressed planes",
    ),
    "picture below its thumbnail": (
        lambda: tiff((THUMBNAIL[0], {"subifds": 1}), PIXELS),
        "previews",
    ),
    "7-Zip": (lambda: b"7z\xbc\xaf\x27\x1c" + bytes(99), "an archive"),
    "float RGB TIFF": (
        lambda: tiff((PIXELS / np.float32(255), {"photometric": "rgb"})),
        "floating",
    ),
    "12-bit JPEG": (
        lambda: JPEG.replace(b"\xc0\0\x11\x08", b"\xc1\0\x11\x0c"),
        "12-bit JPEG is not",
    ),
    "JPEG XL": (lambda: b"\xff\x0a" + bytes(99), "JPEG XL is not supported"),
    "video": (lambda: b"\0\0\0\x18ftypisom" + bytes(99), "a video"),
}


@pytest.mark.parametrize("way", REFUSED)
def test_the_true_cause_is_named(way):
    make, cause = REFUSED[way]
    with pytest.raises(ImageError, match=cause):
        read_frame(make(), 64)


@pytest.mark.parametrize(
    ("kind", "lossless"), [("AVIF", False), ("WEBP", False), ("WEBP", True), ("JPEG2000", True)]
)
def test_a_wide_black_border_is_not_taken_for_a_hole(kind, lossless):
    pixels = np.zeros((1200, 1600, 3), np.uint8)
    pixels[-120:, :160] = PHOTO
    data = encoded(pixels, kind, quality=100, speed=10, lossless=lossless, method=0)
    assert read_frame(data, 64).width == 1600


def test_a_zeroed_sector_is_noticed_wherever_it_lies_in_a_jpeg():
    for at in range(700, len(JPEG) - 600, 37):
        data = JPEG[:at] + bytes(512) + JPEG[at + 512 :]
        assert plain_jpeg(data) is None
        with pytest.raises(ImageError, match="zeros"):
            read_frame(data, 64)


def test_a_plain_jpegs_own_zeros_are_no_hole():
    data = encoded(np.full((600, 800, 3), 99, np.uint8), "JPEG", optimize=True)
    assert bytes(512) in data and (read_frame(data, 64).frame == 99).all()


def test_running_out_of_memory_is_not_called_damage(monkeypatch):
    def fail(*_, **__):
        raise MemoryError

    monkeypatch.setattr("simplejpeg.decode_jpeg", fail)
    with pytest.raises(ImageError, match="not enough memory"):
        read_frame(JPEG, 64)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="Windows has no such pipes")
def test_a_pipe_is_read_unless_it_has_no_writer_or_no_end(model, tmp_path, monkeypatch):
    monkeypatch.setattr("trt_skin.decode.read._LARGEST_PIPED", 10**6)
    os.mkfifo(tmp_path / "a.zip")
    source, sink = os.pipe()
    with open(source, "rb"):
        with open(sink, "wb") as file:
            file.write(encoded(PIXELS))
        silent, endless, piped = model.stream(
            [tmp_path / "a.zip", "/dev/zero", f"/dev/fd/{source}"]
        )
    assert "gives nothing" in silent.error and "over 1 MB" in endless.error
    assert piped.width == 160


def zipped(content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.png", content)
    return bytearray(file.getvalue())


def test_deflate64_is_named(model, tmp_path):
    data = zipped(encoded(PIXELS))
    data[8] = data[data.rindex(b"PK\1\2") + 10] = 9
    (result,) = model.stream(save(tmp_path / "a.zip", bytes(data)))
    assert "Deflate64" in result.error


def tarred(content, name="a.png"):
    file, info = io.BytesIO(), tarfile.TarInfo(name)
    info.size = len(content)
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


@pytest.mark.parametrize(("name", "pack"), [("a.zip", zipped), ("a.tar", tarred)])
def test_a_large_member_goes_through_a_file_that_is_then_removed(
    model, tmp_path, monkeypatch, name, pack
):
    path = save(tmp_path / name, bytes(pack(encoded(PIXELS))))
    (small,) = Listing(path).inputs()
    monkeypatch.setattr("trt_skin.sources.archives.READ_AT_ONCE", 100)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (large,) = Listing(path).inputs()
    assert large.version == small.version
    sent = pickle.dumps(large)  # as to a worker
    del large
    file = pickle.loads(sent).load()
    assert Path(file).read_bytes() == encoded(PIXELS)
    del file
    (result,) = model.stream(path)
    assert (result.width, result.error) == (160, None)
    assert [path.name for path in tmp_path.glob("trt-skin-*")] == []
