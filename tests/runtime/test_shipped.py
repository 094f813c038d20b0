"""The shipped model's answers, pinned, so that a change to decoding or resizing shows."""

import pytest
from PIL import Image

import trt_skin
from trt_skin.synthetic import draw

# The picture's seed, size and format; then the mask's area, and three classes' probabilities.
PINNED = [
    (0, (600, 450), "jpg", 35_926, [0.06517, 0.8292, 0.05373]),
    (1, (600, 450), "png", 78_814, [0.01382, 0.962, 0.006806]),
    (2, (3000, 2000), "jpg", 776_449, [0.009057, 0.9605, 0.01094]),
    (3, (1500, 2000), "tif", 614_126, [0.003245, 0.9746, 0.009404]),
    (4, (224, 224), "png", 9_427, [0.009374, 0.9721, 0.005485]),
    (5, (160, 120), "bmp", 2_646, [0.02265, 0.9304, 0.01545]),
]


@pytest.fixture(scope="module")
def shipped():
    with trt_skin.load(backend="onnxruntime", device="cpu") as model:
        yield model


@pytest.mark.parametrize(("seed", "size", "kind", "area", "probabilities"), PINNED)
def test_a_generated_image_keeps_its_answer(
    shipped, tmp_path, seed, size, kind, area, probabilities
):
    path = tmp_path / f"lesion.{kind}"
    Image.fromarray(draw(seed, *size)[0]).save(path)
    result = shipped.predict(path)
    assert result.measures.area == pytest.approx(area, rel=0.001)
    found = [result.probabilities[name] for name in ("MEL", "NV", "BKL")]
    assert found == pytest.approx(probabilities, rel=0.02)


def test_the_shipped_bundle_credits_its_data_and_labels_by_probability_alone(shipped):
    metadata = shipped.bundle.metadata
    assert set(metadata.label_weights) == {1}
    for name in ("HAM10000", "MILK10k", "ISIC Archive", "ISIC 2017", "Derm7pt"):
        assert name in metadata.training["terms"]
