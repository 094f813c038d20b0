import json
from itertools import pairwise
from pathlib import Path

import av
import numpy as np
import pytest

from tests.browser import browser  # noqa: F401
from tests.runtime.fake import FakeBackend
from tests.runtime.pictures import SKIN, lesion, read_rows, save
from trt_skin.answers.columns import Columns
from trt_skin.answers.steady import Steadier, scene_of
from trt_skin.decode import read_frame
from trt_skin.model import Model

THRESHOLD = 0.556
BORDERLINE = 57  # the red at which the fake back end's label turns, and its score meets THRESHOLD
BARE = np.full_like(lesion(), SKIN)


@pytest.fixture
def steadied(fake_bundle):
    """The results of some pictures, as the stills of one video."""
    bundle = fake_bundle.at(threshold=THRESHOLD)

    def run(pictures):
        steadier, columns, from_rows = (
            Steadier(bundle),
            Columns(bundle.metadata.classes),
            Steadier(bundle),
        )
        with Model(bundle, FakeBackend()) as model:
            results = list(model.stream(pictures))
        for number, (result, picture) in enumerate(zip(results, pictures, strict=True)):
            result.source, result.frame = "clip", number
            if not result.error:
                result.scene = scene_of(read_frame(picture, 112).frame, result)
            stored = json.loads(json.dumps(columns.values(result)))
            steadier.apply(result)
            assert from_rows.fill(stored, result.scene) == columns.values(result)
        return results

    return run


def noisy(pixels, count, seed=0):
    noise = np.random.default_rng(seed).normal(0, 4, (count, *pixels.shape))
    return list((pixels + noise).round().clip(0, 255).astype(np.uint8))


def changes(results, name):
    return sum(getattr(a, name) != getattr(b, name) for a, b in pairwise(results))


def is_its_own(result):
    own = (result.label, round(result.malignant, 6), result.suspicious)
    return (result.steady_label, result.steady_malignant, result.steady_suspicious) == own


def write_clip(path, pictures):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", 10, pix_fmt="bgr0")
        stream.cctx.height, stream.cctx.width = pictures[0].shape[:2]
        for picture in [*(av.VideoFrame.from_ndarray(p, "rgb24") for p in pictures), None]:
            container.mux(stream.encode(picture))


@pytest.mark.parametrize("seed", range(4))
def test_a_borderline_lesion_under_noise_changes_once_at_most(steadied, seed):
    results = steadied(noisy(lesion(BORDERLINE), 90, seed))
    assert changes(results, "label") > 20 and changes(results, "suspicious") > 20
    assert changes(results, "steady_label") <= 1 and changes(results, "steady_suspicious") <= 1
    assert all(r.steady_suspicious == (r.steady_malignant >= THRESHOLD) for r in results)


def test_each_lesion_of_a_slide_show_has_its_own_answer_from_its_first_still(steadied):
    results = steadied([still for red in (200, 20, 75, 40) for still in noisy(lesion(red), 10)])
    assert all(map(is_its_own, results[::10])) and not any(map(is_its_own, results[5::10]))
    assert [result.steady_label for result in results] == (["MEL"] * 10 + ["NV"] * 10) * 2


def test_a_lost_lesion_starts_afresh_and_a_damaged_still_does_not(steadied):
    results = steadied([lesion(58), BARE, lesion(55), b"", lesion(58)])
    assert [result.steady_label for result in results] == ["MEL", None, "NV", None, "NV"]
    assert results[1].steady_suspicious is results[3].steady_malignant is None


def test_a_moving_camera_keeps_its_scene(steadied):
    pictures = [np.roll(lesion(58 if step else 55), step, axis=1) for step in range(0, 16, 3)]
    assert {result.steady_label for result in steadied(pictures)} == {"NV"}


def test_a_lesion_that_fills_the_picture_has_a_scene(steadied):
    results = steadied([np.full_like(BARE, (red, 50, 40)) for red in (55, 58)])
    assert [result.steady_label for result in results] == ["NV", "NV"]


def test_an_answer_that_drifts_for_good_is_followed(steadied):
    results = steadied([lesion(80 - step // 4) for step in range(240)])
    assert changes(results, "steady_label") == changes(results, "steady_suspicious") == 1
    assert not any(map(is_its_own, results[20:]))


def test_the_columns_are_the_same_with_workers_and_after_a_resume(infer, tmp_path):
    write_clip(tmp_path / "a.mkv", noisy(lesion(BORDERLINE), 30))
    sources = [save(Path("b.png")), "a.mkv", "--threshold", THRESHOLD]
    infer(*sources, "-o", "out", "--workers", 0)
    photograph, *stills = rows = read_rows(Path("out"))
    assert photograph["steady_label"] == "" and len({row["label"] for row in stills}) == 2
    assert {row["steady_label"] for row in stills} == {stills[0]["label"]}
    for row in stills[7:12]:
        Path("out", row["mask"]).unlink()
    infer(*sources, "-o", "out", "--resume", "--workers", 2)
    assert read_rows(Path("out")) == rows


def test_the_video_shows_the_steady_answer(infer, tmp_path):
    write_clip(tmp_path / "a.mkv", [lesion(red, 641, 481) for red in (55, 58, 55, 58, 200)])
    infer("a.mkv", "-o", "out", "--video", "--threshold", 0.9)
    assert [row["label"] for row in read_rows(Path("out"))] == ["NV", "MEL", "NV", "MEL", "MEL"]
    with av.open("out/videos/a.mkv_annotated.mp4") as container:
        stills = [still.to_ndarray(format="rgb24").astype(int) for still in container.decode()]
    labels = [still[28:48, :150] for still in stills]  # the caption's second line
    assert [np.abs(label - labels[0]).mean() < 5 for label in labels] == [True] * 4 + [False]
    assert stills[0][400, 600] == pytest.approx(SKIN, abs=4)


def test_a_browser_plays_the_video(infer, tmp_path, browser):  # noqa: F811
    write_clip(tmp_path / "a.mkv", [lesion(200, 161, 121)] * 5)
    infer("a.mkv", "-o", "out", "--video")
    tag = b'<video muted autoplay src="out/videos/a.mkv_annotated.mp4"></video>'
    page = browser.new_page()
    page.goto(save(tmp_path / "player.html", tag).as_uri())
    page.wait_for_function("(v => v.ended || v.error)(document.querySelector('video'))")
    facts = page.locator("video").evaluate("v => [v.error, v.videoWidth, v.duration]")
    assert facts == [None, 162, 0.5]
