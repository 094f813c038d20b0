"""The shipped model's answers, pinned, so that a change to decoding or resizing shows."""

import pytest
from PIL import Image

import trt_skin
from trt_skin.synthetic import draw

# The picture's seed, size and format; then the mask's area, and three classes' probabilities.
PINNED = [
    (0, (600, 450), "jpg", 35_436, [0.04148, 0.8409, 0.03995]),
    (1, (600, 450), "png", 78_933, [0.04057, 0.8526, 0.03977]),
    (2, (3000, 2000), "jpg", 775_666, [0.004422, 0.9604, 0.01332]),
    (3, (1500, 2000), "tif", 615_284, [0.01701, 0.9389, 0.0152]),
    (4, (224, 224), "png", 9_377, [0.01628, 0.9497, 0.008822]),
    (5, (160, 120), "bmp", 2_648, [0.01475, 0.9443, 0.009913]),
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
