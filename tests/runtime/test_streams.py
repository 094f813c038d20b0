import struct
import sys
import threading
import time
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.runtime import rtsp
from tests.runtime.conftest import interrupt
from tests.runtime.pictures import (
    encoded,
    iou,
    lesion,
    read_rows,
    red_of,
    save,
    tree,
    true_mask,
    wait_until,
    write_video,
)
from trt_skin import TrtSkinError
from trt_skin.sources import watch
from trt_skin.sources.inputs import describe

REDS = list(range(0, 240, 12))
COLON = "12.30.mp4" if sys.platform == "win32" else "12:30.mp4"  # to FFmpeg, a protocol


@pytest.mark.parametrize(("name", "codec"), [(COLON, "mp4v"), ("a.AVI", "MJPG"), ("a.mkv", "mp4v")])
def test_every_frame_of_a_video_gets_its_own_row(infer, tmp_path, monkeypatch, name, codec):
    monkeypatch.setenv("FAKE_DELAY", "0.005")
    path = write_video(tmp_path / name, REDS, codec)
    infer(path.rename("no extension") if name == "a.mkv" else name, "-o", "out")
    rows = read_rows(tmp_path / "out")
    assert [int(row["frame"]) for row in rows] == list(range(len(REDS)))
    assert [red_of(row) for row in rows] == pytest.approx(REDS, abs=5.9)
    assert len({row["mask"] for row in rows}) == len(REDS)


def test_a_videos_rotation_is_honoured(model, tmp_path):
    path = write_video(tmp_path / "a.mp4", [100] * 3)
    data = bytearray(path.read_bytes())
    matrix = data.index(b"tkhd") + 44
    data[matrix : matrix + 20] = struct.pack(">5i", 0, 1 << 16, 0, -(1 << 16), 0)  # a right turn
    path.write_bytes(data)
    result = next(model.stream(path))
    assert (result.width, result.height) == (120, 160)
    assert iou(result.mask, np.rot90(true_mask(lesion()), -1)) > 0.9


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "mp4v"), ("a.avi", "MJPG"), ("a.mkv", "MJPG")]
)
def test_a_truncated_video_ends_in_an_error(model, tmp_path, name, codec):
    path = write_video(tmp_path / name, REDS * 2, codec)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert "truncated" in list(model.stream(path))[-1].error


def test_a_damaged_frame_does_not_end_the_video(model, tmp_path):
    path = write_video(tmp_path / "a.avi", REDS, "MJPG")
    frames = path.read_bytes().split(b"\xff\xd8")
    frames[6] = bytes(len(frames[6]) - 12) + frames[6][-12:]
    path.write_bytes(b"\xff\xd8".join(frames))
    results = list(model.stream(path))
    assert [result.frame for result in results if result.error] == [5]
    assert results[-1].frame == len(REDS) - 1


def test_the_annotated_video_has_every_frame_with_its_outline(infer, tmp_path):
    write_video(tmp_path / "a.mp4", REDS)
    infer("a.mp4", "-o", "out", "--video")
    capture = cv2.VideoCapture(str(tmp_path / "out/videos/a.mp4_annotated.mp4"))
    frames = [capture.read()[1].astype(int) for _ in REDS]
    assert not capture.read()[0] and capture.get(cv2.CAP_PROP_FPS) == 10
    assert [frame[48, 67, 2] for frame in frames] == pytest.approx(REDS, abs=12)
    assert all((frame[..., 1] - frame[..., 2] > 40).sum() > 50 for frame in frames)


def test_a_slow_run_takes_a_cameras_newest_frame_and_counts_the_rest(start, tmp_path):
    with rtsp.camera(b"nurse:hunter2", frames=100) as port:
        address = f"rtsp://nurse:hunter2@127.0.0.1:{port}/live?token=hunter2"
        _, printed = start(address, "-o", "out", "--video", delay=0.15).communicate(timeout=60)
    *rows, end = read_rows(tmp_path / "out")
    frames = [int(row["frame"]) for row in rows]
    assert frames == sorted(set(frames)) and 2 < len(frames) < 50
    assert red_of(rows[-1]) == pytest.approx(2 * 99, abs=4)
    assert f"dropped to keep up: {frames[-1] + 1 - len(frames)}" in printed
    assert (end["source"], end["status"]) == (f"rtsp://127.0.0.1:{port}/live", "error")
    files = tree(tmp_path / "out")
    assert any(name.endswith("annotated.mp4") for name in files)
    journal = (tmp_path / "out/journal.jsonl").read_text()
    assert "hunter2" not in printed + journal + str(files)


def test_a_wrong_password_is_one_line_without_it(start):
    with rtsp.camera(b"nurse:right", frames=1) as port:
        process = start(f"rtsp://nurse:hunter2@127.0.0.1:{port}/live")
        _, printed = process.communicate(timeout=60)
    assert process.returncode == 2 and "hunter2" not in printed
    assert len(printed.splitlines()) == 2 and "gives no picture" in printed


def test_leaving_a_cameras_stream_ends_its_thread(model):
    with rtsp.camera(b"a:b", frames=5000) as port:
        for result in model.stream(f"rtsp://a:b@127.0.0.1:{port}/"):
            assert result.status == "ok"
            break
        wait_until(lambda: "trt-skin camera" not in [t.name for t in threading.enumerate()], 10)


def test_a_local_camera_is_opened_by_its_number(model, tmp_path, monkeypatch):
    path, real, asked = write_video(tmp_path / "a.avi", REDS, "MJPG"), cv2.VideoCapture, []
    monkeypatch.setattr(cv2, "VideoCapture", lambda number: asked.append(number) or real(str(path)))
    last = list(model.stream("camera:3"))[-2]
    assert (asked, last.source, last.frame) == ([3], "camera:3", len(REDS) - 1)
    with pytest.raises(TrtSkinError, match="only source"):
        model.stream(["camera:3", path])


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("rtsp://me:se@cr/et@cam:554/a/b", "rtsp://cam:554/a/b"),
        ("rtsp://cam/user=me&password=secret&channel=1", "rtsp://cam"),
        ("rtsp://cam/live?password=se@cret", "rtsp://stream"),
        ("https://me:secret@host/a.jpg", "https://host/a.jpg"),
    ],
)
def test_an_address_is_shown_without_credentials(address, shown):
    assert describe(address) == shown


def test_a_watched_file_is_read_only_once_it_is_complete(model, tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "POLL", 0.01)
    monkeypatch.setattr(watch, "SETTLED", 0.05)
    slow = encoded(lesion(2), "JPEG", quality=100)
    save(tmp_path / "a-stalled.jpg", slow[: len(slow) // 2])
    save(tmp_path / "b-whole.png", 1)
    results = model.stream(tmp_path, watch=True)

    def following():
        result = next(results)
        return Path(result.source).name, result.error or round(result.features[0], -1)

    assert following() == ("b-whole.png", 0)
    time.sleep(0.2)
    save(tmp_path / "a-stalled.jpg", slow)
    assert following() == ("a-stalled.jpg", 0)
    save(tmp_path / "b-whole.png", 90)
    assert following() == ("b-whole.png", 90)
    monkeypatch.setattr(watch, "GIVEN_UP", 0.2)
    save(tmp_path / "new/c.jpg", slow[:900])
    assert "truncated" in following()[1]
    results.close()


def test_a_watched_file_is_read_once_though_it_is_named_twice_or_its_share_drops_out(
    model, tmp_path, monkeypatch
):
    monkeypatch.setattr(watch, "POLL", 0.01)
    monkeypatch.setattr(watch, "SETTLED", 0.0)
    monkeypatch.chdir(tmp_path)
    Path("local").mkdir(), save(Path("share/in/a.png"), 1)
    results = model.stream(["share", "./share/in", "local"], watch=True)
    assert next(results).features[0] == 1
    Path("share/in/a.png").rename("away.png")
    save(Path("local/b.png"), 2)
    assert next(results).features[0] == 2
    Path("away.png").rename("share/in/a.png")
    save(Path("local/c.png"), 3)
    assert next(results).features[0] == 3
    results.close()


def test_a_watch_keeps_the_csv_current_and_can_resume(start, tmp_path):
    def rows():
        return read_rows(tmp_path / "out") if (tmp_path / "out/results.csv").exists() else []

    for count, name in enumerate(["a.png", "a.jpg"], 1):
        save(tmp_path / "in" / name, count)
        process = start("in", "-o", "out", "--watch", "--resume")
        wait_until(lambda count=count: len(rows()) == count)
        interrupt(process) if count == 1 or sys.platform == "win32" else process.terminate()
        assert process.wait(20) == 130
    assert {row["mask"]: red_of(row) for row in rows()} == {
        "masks/a_segmentation.png": 1,
        "masks/a.jpg_segmentation.png": 2,
    }
