"""LCcHIV and the saliency contour."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from trt_skin.backends.host_steps import HostSteps
from trt_skin.backends.host_steps.contour import contour, filled, outline, salient
from trt_skin.backends.host_steps.lcchiv import enhance
from trt_skin.errors import BackendError
from trt_skin.synthetic import draw
from trt_skin_training.evaluation.overlap import iou


def disc(radius, centre=(56, 56)):
    return cv2.circle(np.zeros((112, 112), np.uint8), centre, radius, 1, -1) > 0


def picture(mask):
    frame = np.where(mask[..., None], (90, 60, 50), (220, 180, 170)).astype(np.uint8)
    return cv2.resize(frame, (224, 224))


@pytest.mark.parametrize("seed", range(4))
def test_lcchiv_pulls_a_faint_lesion_and_its_skin_apart_and_keeps_the_hue(seed):
    frame, lesion = draw(seed, 224, 224)
    faint = (0.5 * frame + 0.3 * frame.mean((0, 1))).astype(np.uint8)
    enhanced = enhance(faint)
    before, after = (each[~lesion].mean() - each[lesion].mean() for each in (faint, enhanced))
    assert after > 1.5 * before
    unclipped = (enhanced.max(2) < 255) & (enhanced.min(2) > 40)
    shares = [each[unclipped] / each[unclipped].sum(1)[:, None] for each in (faint, enhanced)]
    assert np.abs(shares[0] - shares[1]).max() < 0.01


def test_lcchiv_keeps_the_order_of_grey_levels():
    rng = np.random.default_rng(0)
    for _ in range(50):
        grey = rng.normal(rng.uniform(0, 255), rng.uniform(0, 90), 1024).clip(0, 255)
        frame = np.sort(grey).astype(np.uint8).reshape(32, 32, 1).repeat(3, 2)
        assert np.diff(enhance(frame)[..., 0].ravel().astype(int)).min() >= 0


@pytest.mark.parametrize("level", [0, 1, 128, 255])
def test_lcchiv_leaves_a_blank_frame_blank(level):
    assert (enhance(np.full((64, 64, 3), level, np.uint8)) == level).all()
    noisy = np.random.default_rng(0).normal(level, 2, (64, 64, 3)).clip(0, 255).astype(np.uint8)
    assert np.abs(enhance(noisy).astype(int) - noisy).max() <= 3


def test_superpixels_clear_the_speckle_that_a_threshold_alone_would_keep():
    noisy = (disc(35) + np.random.default_rng(0).normal(0, 0.35, (112, 112))).astype(np.float32)
    assert iou(noisy > noisy.mean(), disc(35)) < 0.75
    assert iou(salient(noisy), disc(35)) > 0.85


def test_holes_are_filled_and_a_larger_vignette_is_dropped():
    assert (filled((disc(20) & ~disc(8)) | ~disc(58)) == disc(20)).all()


@pytest.mark.parametrize("start", [27, 33])
def test_the_contour_moves_to_the_lesions_edge(start):
    assert iou(contour(disc(start), picture(disc(30))), disc(30)) > 0.93


def test_an_outline_does_not_depend_on_other_threads():
    rng = np.random.default_rng(0)
    frames = [draw(seed, 224, 224)[0] for seed in range(12)]
    maps = [(disc(30) + rng.normal(0, 0.3, (112, 112))).astype(np.float32) for _ in frames]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(outline, maps, frames))
    assert np.array_equal(together[::-1], list(map(outline, maps[::-1], frames[::-1])))


def test_a_flat_map_has_no_lesion_and_a_broken_one_is_refused():
    frame = picture(disc(0))
    assert not outline(np.zeros((112, 112), np.float32), frame).any()
    with pytest.raises(BackendError, match="not a number"):
        outline(np.full((112, 112), np.nan, np.float32), frame)


def test_the_segmenter_sees_the_enhanced_frame_and_the_classifier_the_original():
    frame, seen = picture(disc(30)), []

    def segment(frames):
        seen.extend(frames)
        return disc(30)[None].astype(np.float32)

    (fed,) = HostSteps(["lcchiv", "saliency_contour"])([frame], segment)
    assert np.array_equal(seen, [enhance(frame)]) and not np.array_equal(seen, [frame])
    assert np.array_equal(fed[..., :3], frame)
    assert iou(fed[::2, ::2, 3] > 127, disc(30)) > 0.93
