import gc
import os
import sys
from fractions import Fraction

import av
import numpy as np
import pytest

from tests.runtime.pictures import DISPLAY_P3, encoded, in_space, lesion, photo, save
from trt_skin import ImageError
from trt_skin.decode import read_frame, read_picture
from trt_skin.sources.video import video_stills

PIXELS = lesion()
_QUIET = {"x265-params": "log-level=none:pools=none:keyint=10:open-gop=0"}
_OPTIONS = {"libx264": {"x264-params": "scenecut=0"}, "libx265": _QUIET}


def write(path, stills, codec="libx264", matrix="ITU601", prepare=None, **settings):
    settings = {"pix_fmt": "yuv420p", "gop_size": 10, "bit_rate": 2_000_000, **settings}
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, _OPTIONS.get(codec, {}))
        encoder = stream.codec_context
        encoder.height, encoder.width = stills[0].shape[:2]
        for name, value in settings.items():
            setattr(encoder, name, value)
        if prepare:
            prepare(stream)
        for pixels in stills:
            frame = av.VideoFrame.from_ndarray(
                pixels, "rgb24" if pixels.itemsize == 1 else "rgb48le"
            ).reformat(
                format=encoder.pix_fmt, dst_colorspace=matrix, dst_color_range=encoder.color_range
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def assert_shows(path, expected=PIXELS):
    picture = read_picture(next(video_stills(str(path))).load())
    assert picture.pixels.shape == expected.shape == (picture.height, picture.width, 3)
    assert np.median(np.abs(picture.pixels.astype(int) - expected).max(axis=2)) <= 3
    assert np.abs(picture.pixels.astype(int) - expected).mean() < 3


def hlg():
    def curve(light):
        scene = (light * 0.203) ** (1 / 1.2)
        upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)

    return in_space(PIXELS, BT2020, curve)


def pq():
    def curve(light):
        power = (light * 0.0203) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375

    return in_space(PIXELS, BT2020, curve, 65535)


BT2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
HDR = {"matrix": "BT2020", "colorspace": 9, "color_primaries": 9, "pix_fmt": "yuv420p10le"}
COLOURS = {
    "unstated": (lambda: PIXELS, {}),
    "BT.709": (lambda: PIXELS, {"matrix": "ITU709", "colorspace": 1, "color_trc": 1}),
    "full range": (lambda: PIXELS, {"color_range": 2}),
    "Display P3": (lambda: in_space(PIXELS, *DISPLAY_P3), {"color_primaries": 12, "color_trc": 13}),
    "HLG": (hlg, {**HDR, "color_trc": 18}),
    "PQ": (pq, {**HDR, "color_trc": 16}),
}


@pytest.mark.parametrize("way", COLOURS)
def test_a_videos_colours_are_converted(tmp_path, way):
    make, settings = COLOURS[way]
    assert_shows(write(tmp_path / "a.mp4", [make()], **settings))


def test_the_containers_colours_count_where_the_codec_states_none(tmp_path):
    settings = {**HDR, "color_trc": 18, "pix_fmt": "yuv422p10le"}
    assert_shows(write(tmp_path / "a.mov", [hlg()], "prores_ks", **settings))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_video_is_shown_as_its_display_matrix_says(tmp_path, turns, mirrored):
    def turn(stream):
        stream.set_display_rotation(90 * turns, hflip=mirrored)

    stored = np.rot90(PIXELS[:, ::-1] if mirrored else PIXELS, -turns)
    assert_shows(write(tmp_path / "a.mp4", [np.ascontiguousarray(stored)], prepare=turn))


def test_oblong_pixels_are_made_square(tmp_path):
    assert_shows(write(tmp_path / "a.mp4", [PIXELS[:, ::2].copy()], sample_aspect_ratio=2))


def frames(path):
    return [
        None if isinstance(still.content, ImageError) else read_frame(still.content, 16).frame
        for still in video_stills(str(path))
    ]


def panning(count):
    scene = photo(200, 120)
    noise = np.random.default_rng(0).integers(0, 9, (count, 120, 160, 1), "u1")
    return [scene[:, at : at + 160] + noise[at] for at in range(count)]


def packets_of(path):
    with av.open(path) as container:
        return [(packet.pos, packet.size) for packet in container.demux() if packet.size]


@pytest.mark.parametrize("codec", ["libx264", "mpeg4", "libvpx-vp9"])
def test_threads_miss_no_damage_in_the_last_packets(tmp_path, monkeypatch, codec):
    path = write(tmp_path / "a.mp4", panning(14), codec)
    data, noticed = path.read_bytes(), 0
    for start, size in packets_of(path)[-4:]:
        for at in (start, start + size // 2):
            save(path, data[:at] + np.random.default_rng(0).bytes(40) + data[at + 40 :])
            lost = []
            for threads in ("1", "4"):
                monkeypatch.setenv("TRT_SKIN_THREADS", threads)
                lost.append([frame is None for frame in frames(path)])
            assert lost[0] == lost[1]
            noticed += any(lost[0])
    assert noticed


@pytest.mark.parametrize(
    ("codec", "ending"), [("libvpx-vp9", "webm"), ("wmv2", "wmv"), ("msmpeg4", "avi")]
)
def test_a_packet_that_ends_in_zeros_is_not_scored(tmp_path, codec, ending):
    path = write(tmp_path / f"a.{ending}", panning(3), codec)
    data = path.read_bytes()
    with av.open(path) as container:
        end = data.index(bytes(next(container.demux()))[-16:]) + 16
    assert all(frame is not None for frame in frames(path))
    found = frames(save(path, data[: end - 512] + bytes(512) + data[end:]))
    assert found and all(frame is None for frame in found)


@pytest.mark.parametrize(
    ("codec", "ending"), [("libvpx-vp9", "webm"), ("libx264", "mkv"), ("wmv2", "wmv")]
)
def test_a_file_whose_last_stills_are_zeros_ends_with_an_error(tmp_path, codec, ending):
    path = write(tmp_path / f"a.{ending}", panning(20), codec)
    data, sound = path.read_bytes(), frames(path)
    assert all(frame is not None for frame in sound)
    for start, _ in packets_of(path)[-5:-1]:
        found = frames(save(path, data[:start].ljust(len(data), b"\0")))
        assert np.array_equal(found[:10], sound[:10]) and found[-1] is None


@pytest.mark.parametrize("ending", ["ts", "m2ts"])
def test_a_cut_transport_stream_scores_no_part_of_a_still(tmp_path, ending):
    path = write(tmp_path / f"a.{ending}", panning(14), "libx265")
    sound, (start, size) = frames(path), packets_of(path)[10]
    found = frames(save(path, path.read_bytes()[: start + size // 2 | 1]))
    assert np.array_equal(found[:10], sound[:10])
    assert found[10:] and all(frame is None for frame in found[10:])


@pytest.mark.parametrize("where", ["inside", "across"])
@pytest.mark.parametrize(
    ("codec", "ending"),
    [
        *[("libx264", ending) for ending in ("mp4", "mkv", "m2ts", "avi")],
        *[("libx265", "mp4"), ("mpeg4", "avi"), ("mjpeg", "mov")],
    ],
)
def test_a_hole_gives_errors_and_every_other_still_is_sound(
    tmp_path, monkeypatch, codec, ending, where
):
    monkeypatch.setenv("TRT_SKIN_THREADS", "4")
    layout = {"pix_fmt": "yuvj420p", "color_range": 2} if codec == "mjpeg" else {}
    path = write(tmp_path / f"a.{ending}", panning(30), codec, **layout)
    sound, data, packets = frames(path), bytearray(path.read_bytes()), packets_of(path)
    start = packets[11][0] + packets[11][1] // 2
    end = start + 400 if where == "inside" else packets[14][0] + packets[14][1] // 2
    data[start:end] = bytes(end - start)
    found = frames(save(path, bytes(data)))
    lost = [number for number, frame in enumerate(found) if frame is None]
    assert len(sound) == 30 and all(frame is not None for frame in sound)
    assert lost and lost[0] >= 10 and lost[-1] < 20
    assert np.array_equal(found[:10], sound[:10]) and np.array_equal(found[-10:], sound[-10:])
    for frame in found:
        assert frame is None or any(np.array_equal(frame, other) for other in sound)
    assert len(found) == 30 or ending == "m2ts"


@pytest.mark.parametrize("ending", ["mp4", "mkv", "ts", "avi"])
def test_pauses_and_a_longer_sound_track_are_not_holes(tmp_path, ending):
    with av.open(path := tmp_path / f"a.{ending}", "w") as container:
        video, sound = container.add_stream("libx264", 25), container.add_stream("mp2", 48000)
        video.codec_context.width, video.codec_context.height = 160, 120
        for time in (0, 1, 2, 20, 21, 40, 41, 42):
            frame = av.VideoFrame.from_ndarray(photo())
            frame.pts, frame.time_base = time, Fraction(1, 25)
            container.mux(video.encode(frame))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 2 * 4 * 48000), np.int16))
        silence.pts, silence.sample_rate = 0, 48000
        container.mux([*sound.encode(silence), *sound.encode(), *video.encode()])
    assert [frame is not None for frame in frames(path)] == [True] * 8


def test_a_still_is_freed_without_the_garbage_collector(tmp_path):
    path = write(
        tmp_path / "a.mp4", [PIXELS] * 20, prepare=lambda one: one.set_display_rotation(90)
    )
    gc.collect()
    gc.disable()
    try:
        assert len(frames(path)) == 20
        assert sum(type(one) is av.VideoFrame for one in gc.get_objects()) < 5
    finally:
        gc.enable()


def test_a_video_that_is_too_large_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("trt_skin.decode.video.MOST_PIXELS", 1000)
    for ending in ("mp4", "ts"):
        (still,) = video_stills(str(write(tmp_path / f"a.{ending}", [photo()] * 3)))
        assert "too large" in str(still.content)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_and_a_title_need_not_be_utf_8(tmp_path):
    data = write(tmp_path / "a.mp4", [PIXELS]).read_bytes().replace(b"Lavf", b"L\xe4vf")
    assert_shows(save(tmp_path / os.fsdecode(b"l\xe4sion.mp4"), data))


@pytest.mark.parametrize(
    ("codec", "ending"),
    [
        *[("libx264", ending) for ending in ("ts", "m2ts", "h264")],
        *[("libx265", "hevc"), ("libvpx", "ogv"), ("libvpx", "ivf")],
        *[("mpeg2video", "mxf"), ("mpeg2video", "m2v")],
    ],
)
def test_a_video_is_known_by_its_content(model, tmp_path, codec, ending):
    path = write(tmp_path / f"a.{ending}", [photo()] * 13, codec).rename(tmp_path / "clip")
    assert [result.error for result in model.stream(path)] == [None] * 13


def test_an_image_under_a_videos_name_is_an_image(model, tmp_path):
    (result,) = model.stream(save(tmp_path / "a.mp4", encoded(PIXELS)))
    assert (result.error, result.frame) == (None, None)


def test_a_playlist_under_a_videos_name_leads_nowhere(model, tmp_path):
    write(tmp_path / "other.mp4", [PIXELS])
    (result,) = model.stream(save(tmp_path / "a.mp4", b"ffconcat version 1.0\nfile other.mp4\n"))
    assert "video" in result.error


def test_without_pyav_a_video_says_what_to_install(model, tmp_path, monkeypatch):
    path = write(tmp_path / "a.mp4", [PIXELS])
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "trt_skin.decode.video", raising=False)
    assert "pip install av" in next(model.stream(path)).error
