"""A generated data set, and networks small enough to learn it in seconds."""

from unittest import mock

import cv2
import numpy as np
from click.testing import CliRunner

from trt_skin.cli.main import main

COLOURS = {"MEL": (40, 40, 110), "NV": (120, 70, 30), "VASC": (170, 20, 90)}
_COMMON = ["--frame-size=64", "--batch-size=8", "--learning-rate=0.01", "--device=cpu"]
TINY_SEGMENTER = [*_COMMON, "--preset=paper", "--size=32", "--widths=8,8,16", "--epochs=10"]
TINY_CLASSIFIER = [
    *_COMMON,
    "--backbone=test_resnet",
    "--crop-size=48",
    "--no-pretrained",
    "--epochs=10",
]
KHAN_SEGMENTER = [*_COMMON, "--preset=khan", "--size=64", "--widths=8,8,16", "--epochs=2"]
KHAN_CLASSIFIER = [
    *_COMMON,
    "--preset=khan",
    "--backbone=test_resnet,test_efficientnet",
    "--crop-size=48",
    "--no-pretrained",
    "--epochs=6",
]


def trt_skin(*arguments, status=0):
    """Run the command in this process, and return all that it printed."""
    result = CliRunner().invoke(main, [str(a) for a in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def short_search(iterations=2):
    return mock.patch("trt_skin_training.head.moths.ITERATIONS", iterations)


def draw(rng, label):
    """An ellipse of the label's colour on skin, as RGB, and its mask."""
    mask = np.zeros((72, 96), np.uint8)
    centre, axes = rng.integers((36, 28), (60, 44)).tolist(), rng.integers(12, 26, 2).tolist()
    cv2.ellipse(mask, centre, axes, rng.uniform(0, 180), 0, 360, 255, -1)
    image = np.where(mask[..., None], COLOURS[label], (220, 175, 160))
    return (image + rng.normal(0, 6, image.shape)).clip(0, 255).astype(np.uint8), mask


def write_dataset(folder, count=90):
    """Write images, masks and a manifest with a 3:1:1 split, and return the manifest."""
    rng = np.random.default_rng(0)
    lines = ["image,mask,label,group,split,site"]
    (folder / "images").mkdir(parents=True)
    (folder / "masks").mkdir()
    for index in range(count):
        label, split = (
            list(COLOURS)[index % 3],
            ["train", "train", "train", "val", "test"][index % 5],
        )
        image, mask = draw(rng, label)
        cv2.imwrite(folder / f"images/{index}.png", image[..., ::-1])
        cv2.imwrite(folder / f"masks/{index}.png", mask)
        site = ["arm", "back"][index % 2]
        lines.append(f"images/{index}.png,masks/{index}.png,{label},g{index},{split},{site}")
    (folder / "manifest.csv").write_text("\n".join(lines) + "\n")
    return folder / "manifest.csv"
