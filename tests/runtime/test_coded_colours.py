"""AVIF and HEIC files whose colour space stands only in the codec's own header, or on a tile."""

import io
import struct

import av
import numpy as np
import pytest

from tests.runtime.pictures import DISPLAY_P3, in_space, lesion
from trt_skin import ImageError
from trt_skin.decode import read_picture
from trt_skin.decode.bitstreams import av1_colours, hevc_colours

PIXELS = lesion()
P3 = in_space(PIXELS, *DISPLAY_P3)
CODECS = {"libx265": (b"heic", b"hvc1", b"hvcC"), "libsvtav1": (b"avif", b"av01", b"av1C")}


def coded(pixels, codec, codes, settings="", layout="yuv420p"):
    """One picture's configuration box and its data."""
    options = {
        "libx265": {"x265-params": f"log-level=none:pools=none:crf=5:{settings}"},
        "libsvtav1": {"svtav1-params": f"lp=1:crf=5:{settings}".rstrip(":")},
    }
    with av.open(file := io.BytesIO(), "w", "mp4") as video:
        encoder = (stream := video.add_stream(codec, 25, options[codec])).codec_context
        encoder.height, encoder.width, encoder.pix_fmt = *pixels.shape[:2], layout
        encoder.color_primaries, encoder.color_trc = codes
        encoder.colorspace, encoder.color_range = 6, 2
        frame = av.VideoFrame.from_ndarray(pixels).reformat(format=layout, dst_color_range=2)
        video.mux([*stream.encode(frame), *stream.encode()])
    with av.open(io.BytesIO(file.getvalue()), "r") as video:
        return video.streams[0].codec_context.extradata, bytes(next(video.demux()))


def box(kind, *parts):
    return struct.pack(">I4s", 8 + sum(map(len, parts)), kind) + b"".join(parts)


def heif(pixels, codec, codes, nclx=None, grid=False):
    """Item 1 is the picture, with `nclx` if given. Item 2 is a grid of that one tile."""
    (brand, kind, name), (height, width) = CODECS[codec], pixels.shape[:2]
    configuration, data = coded(pixels, codec, codes)
    items = [(kind, data), (b"grid", struct.pack(">4xHH", width, height))][: 1 + grid]
    properties = [box(b"ispe", struct.pack(">4xII", width, height)), box(name, configuration)]
    properties += [box(b"colr", struct.pack(">4s3HB", b"nclx", *nclx, 6, 128))] if nclx else []
    owned = bytes([0, 1, len(properties), *range(1, len(properties) + 1)]) + b"\0\2\1\1" * grid

    def head(start):
        places = [
            struct.pack(">H2xHII", 1 + at, 1, start + at * len(data), len(content))
            for at, (_, content) in enumerate(items)
        ]
        types = [
            box(b"infe", struct.pack(">B3xH2x4sx", 2, 1 + at, t)) for at, (t, _) in enumerate(items)
        ]
        return box(b"ftyp", brand, bytes(4), brand, b"mif1") + box(
            b"meta",
            bytes(4),
            box(b"hdlr", bytes(8), b"pict", bytes(13)),
            box(b"pitm", struct.pack(">4xH", len(items))),
            box(b"iloc", struct.pack(">4xBxH", 0x44, len(items)), *places),
            box(b"iinf", struct.pack(">4xH", len(items)), *types),
            box(b"iref", bytes(4), box(b"dimg", struct.pack(">3H", 2, 1, 1))) * grid,
            box(
                b"iprp",
                box(b"ipco", *properties),
                box(b"ipma", struct.pack(">4xI", len(items)), owned),
            ),
        )

    return head(len(head(0)) + 8) + box(b"mdat", *(content for _, content in items))


@pytest.mark.parametrize("grid", [False, True])
@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(
    ("codes", "nclx"), [((12, 13), None), ((12, 13), (2, 2)), ((1, 13), (12, 13))], ids=str
)
def test_display_p3_is_converted_wherever_it_is_stated(codec, codes, nclx, grid):
    as_stored = read_picture(heif(P3, codec, (2, 2), grid=grid)).pixels.astype(int)
    found = read_picture(heif(P3, codec, codes, nclx, grid)).pixels.astype(int)
    assert np.abs(found - PIXELS).mean() < 1.5 < np.abs(as_stored - PIXELS).mean()


@pytest.mark.parametrize("codec", CODECS)
def test_hdr_is_refused_by_name(codec):
    with pytest.raises(ImageError, match=r"HDR \(PQ\)"):
        read_picture(heif(PIXELS, codec, (9, 16)))


@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        ("sar=7\\:5:overscan=show", "yuv444p"),
        ("scaling-list=default:temporal-layers=3", "yuv420p10le"),
        ("keyint=1", "gray"),
    ],
)
def test_hevcs_optional_fields_are_passed_over(settings, layout):
    assert hevc_colours(coded(PIXELS[:118], "libx265", (9, 18), settings, layout)[0]) == (9, 18)


@pytest.mark.parametrize(("settings", "layout"), [("avif=1", "yuv420p"), ("scm=1", "yuv420p10le")])
def test_av1s_optional_fields_are_passed_over(settings, layout):
    assert av1_colours(coded(PIXELS, "libsvtav1", (9, 18), settings, layout)[1]) == (9, 18)


def test_a_header_that_is_cut_short_states_nothing_false():
    configuration, data = (
        coded(PIXELS, "libx265", (9, 18))[0],
        coded(PIXELS, "libsvtav1", (9, 18))[1],
    )
    for read, whole in ((hevc_colours, configuration), (av1_colours, data)):
        assert {read(whole[:end]) for end in range(200)} == {None, (9, 18)}
