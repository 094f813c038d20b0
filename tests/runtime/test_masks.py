import io
import math
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from trt_skin.masks.measures import measure
from trt_skin.masks.png import encode_mask
from trt_skin.masks.runs import Runs, full_mask
from trt_skin.synthetic import draw

SIZES = [(600, 450), (1, 1), (3, 200), (31, 17), (257, 5), (258, 3), (259, 2), (5000, 300)]


def random_logits(seed, size=56):
    random = np.random.default_rng(seed)
    cells = random.integers(2, size)
    return cv2.resize(random.standard_normal((cells, cells), np.float32), (size, size))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("seed", range(4))
def test_the_mask_is_the_bilinear_enlargement_above_zero(seed, size):
    logits = random_logits(seed, 56 if seed % 2 else 112)
    enlarged = cv2.resize(logits, size, interpolation=cv2.INTER_LINEAR)
    differs = full_mask(logits, *size) != (enlarged > 0)
    assert np.abs(enlarged[differs]).max(initial=0) < 1e-4


def test_logits_of_exactly_zero_are_background():
    logits = np.random.default_rng(0).integers(-1, 2, (56, 56)).astype(np.float32)
    assert np.array_equal(full_mask(logits, 56, 56), logits > 0)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("shift", [-99, -1, 0, 1, 99])
def test_the_png_reads_back_exactly(size, shift):
    runs = Runs.from_logits(random_logits(shift + 99) + shift, *size)
    data, expected = encode_mask(runs), runs.to_array() * np.uint8(255)
    image = Image.open(io.BytesIO(data))
    assert image.mode == "L" and np.array_equal(image, expected)
    assert np.array_equal(
        cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED), expected
    )


def test_every_length_of_run_passes_zlibs_checks():
    lengths = np.arange(1, 800)
    runs = Runs(lengths - 1, np.zeros_like(lengths), lengths, 800, len(lengths))
    rows = zlib.decompress(encode_mask(runs)[41:-16])
    assert rows == np.pad(runs.to_array() * np.uint8(255), ((0, 0), (1, 0))).tobytes()


def measured(depth, width=600, height=450):
    """Measure the shape where `depth(x, y)` is positive, with the origin at the image's centre."""
    y, x = (np.indices((112, 112)) + 0.5) / 112 - 0.5
    logits = depth(x * width, y * height).astype(np.float32)
    return measure(logits, Runs.from_logits(logits, width, height), None)


def turn(x, y, degrees):
    turned = (x + 1j * y) * np.exp(1j * math.radians(degrees))
    return turned.real, turned.imag


@pytest.mark.parametrize(("width", "height", "radius"), [(600, 450, 150), (4000, 1500, 200)])
def test_a_circle_is_round_whatever_the_images_proportions(width, height, radius):
    found = measured(lambda x, y: radius - np.hypot(x, y), width, height)
    box = (width / 2 - radius, height / 2 - radius, 2 * radius, 2 * radius)
    assert found[:4] == pytest.approx(box, abs=2)
    assert found.area == pytest.approx(math.pi * radius**2, rel=0.01)
    assert found.area_fraction == pytest.approx(found.area / width / height, abs=1e-5)
    assert found.diameter == pytest.approx(2 * radius, rel=0.01)
    assert found.border_irregularity == pytest.approx(1, abs=0.03)
    assert found.asymmetry < 0.02
    assert (found.regions, found.area_mm2, found.diameter_mm) == (1, None, None)


@pytest.mark.parametrize("degrees", [0, 20, 45])
def test_a_rectangle_at_any_angle(degrees):
    def depth(x, y):
        x, y = turn(x, y, degrees)
        return np.minimum(150 - abs(x), 75 - abs(y))

    found = measured(depth)
    assert found.area == pytest.approx(300 * 150, rel=0.01)
    assert found.diameter == pytest.approx(math.hypot(300, 150), rel=0.025)
    assert found.border_irregularity == pytest.approx(900**2 / (4 * math.pi * 45_000), rel=0.03)
    assert found.asymmetry < 0.025


@pytest.mark.parametrize("degrees", [0, 33])
def test_a_triangle_folds_one_way_and_not_the_other(degrees):
    def depth(x, y):
        x, y = turn(x, y, degrees)
        return np.minimum(x + 150, (200 - x) * 0.3 - abs(y))

    # Folded across its axis at the centroid, a triangle keeps two thirds of its area.
    assert measured(depth).asymmetry == pytest.approx((0 + 1 / 3) / 2, abs=0.02)


def test_a_wavy_border_has_its_known_length():
    angle = np.linspace(0, 2 * np.pi, 4000)
    border = (140 + 25 * np.cos(8 * angle)) * np.exp(1j * angle)
    expected = np.abs(np.diff(border)).sum() ** 2 / (4 * np.pi * np.pi * (140**2 + 25**2 / 2))
    found = measured(lambda x, y: 140 + 25 * np.cos(8 * np.arctan2(y, x)) - np.hypot(x, y))
    assert found.border_irregularity == pytest.approx(expected, rel=0.04)


def test_a_stray_spot_counts_in_the_area_and_not_in_the_shape():
    found = measured(lambda x, y: np.maximum(100 - np.hypot(x, y), 20 - np.hypot(x - 220, y)))
    assert found.regions == 2
    assert found.area == pytest.approx(math.pi * (100**2 + 20**2), rel=0.01)
    assert found.diameter == pytest.approx(200, rel=0.02)


def test_a_mask_that_fills_the_image_and_one_that_is_empty():
    full = measured(lambda x, y: 1 + 0 * x)
    assert (*full[:4], full.area_fraction) == (0, 0, 600, 450, 1)
    assert full.diameter == pytest.approx(750, rel=0.02)
    assert measured(lambda x, y: -1 + 0 * x) is None


@pytest.mark.parametrize("seed", range(30))
def test_any_mask_has_finite_measures(seed):
    logits, size = random_logits(seed) - seed / 12, SIZES[seed % len(SIZES)]
    runs = Runs.from_logits(logits, *size)
    found = measure(logits, runs, (0.1, 0.2))
    assert (found.area if found else 0) == runs.to_array().sum()
    assert found is None or (np.isfinite(found).all() and 0 <= found.asymmetry <= 1)


@pytest.mark.parametrize("size", [(160, 120), (1300, 90)])
def test_a_sample_is_seeded_and_dark_where_its_mask_is(size):
    pixels, mask = draw(3, *size)
    assert pixels.shape == (*size[::-1], 3) and np.array_equal(pixels, draw(3, *size)[0])
    assert not np.array_equal(mask, draw(4, *size)[1])
    assert pixels[mask].mean() < 0.7 * pixels[~mask].mean()


@pytest.mark.parametrize(("across", "down"), [(0, 0), (-250, 0), (250, 0), (0, -170), (0, 170)])
def test_a_mask_that_an_edge_cuts_says_so(across, down):
    measures = measured(lambda x, y: 100 - np.hypot(x - across, y - down))
    assert measures.touches_edge is bool(across or down)


@pytest.mark.parametrize("seed", range(12))
def test_the_largest_region_is_whole_and_alone(seed):
    runs = Runs.from_logits(random_logits(seed) - 0.3, 300, 200)
    mask, kept = runs.to_array().view(np.uint8), runs.largest_region().to_array()
    borders = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    largest = sorted(borders, key=cv2.contourArea)[-1:]
    assert np.array_equal(kept, cv2.drawContours(np.zeros_like(mask), largest, -1, 1, cv2.FILLED))
