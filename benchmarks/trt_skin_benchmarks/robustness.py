"""How a bundle copes with other clinics' images, with copies, and with what is no lesion at all."""

import io
import json
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import av
import click
import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

import trt_skin
from trt_skin import Model, Result
from trt_skin.decode import read_picture
from trt_skin_training.data.dataset import load_dataset
from trt_skin_training.data.frames import read_mask
from trt_skin_training.data.samples import Sample
from trt_skin_training.evaluation.overlap import iou

Pair = tuple[NDArray, NDArray]  # an image and its mask


# These changes are written apart from the training's augmentation, so as not to test it on itself.
def vignetted(rng: Generator, image: NDArray, mask: NDArray) -> Pair:
    y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in mask.shape), indexing="ij")
    light = 1 / (1 + (np.hypot(x, y) / rng.uniform(1.05, 1.25)) ** 24)
    return (image * light[..., None]).astype(np.uint8), mask


def tinted(rng: Generator, image: NDArray, mask: NDArray) -> Pair:
    return (image * rng.uniform(0.8, 1.15, 3)).clip(0, 255).astype(np.uint8), mask


def zoomed(rng: Generator, image: NDArray, mask: NDArray) -> Pair:
    """Cut away 40 to 90% of the skin on each side, so that the lesion nearly fills the frame."""
    window: list[slice] = []
    for inside in (np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))):
        closer = rng.uniform(0.4, 0.9)
        end = mask.shape[len(window)] - 1
        window.append(slice(int(closer * inside[0]), end + 1 - int(closer * (end - inside[-1]))))
    return image[*window], mask[*window]


def all_three(rng: Generator, image: NDArray, mask: NDArray) -> Pair:
    return vignetted(rng, *tinted(rng, *zoomed(rng, image, mask)))


def other_clinic(model: Model, samples: list[Sample]) -> dict[str, Any]:
    changes: dict[str, Callable[..., Pair]] = {"unchanged": lambda _, *pair: pair}
    changes |= {change.__name__: change for change in (vignetted, tinted, zoomed, all_three)}
    found = {}
    for name, change in changes.items():
        rng, ious, flagged = np.random.default_rng(0), [], []
        for sample in samples:
            assert sample.mask
            image, mask = change(rng, read_picture(sample.image).pixels, read_mask(sample.mask))
            result = model.predict(image)
            ious.append(iou(np.asarray(result.mask), mask))
            flagged.append(result.status != "ok")
        found[name] = {"iou": round(float(np.mean(ious)), 4), "flagged": sum(flagged)}
    return found


def copies(model: Model, samples: list[Sample]) -> dict[str, int]:
    """How many images keep their label when they are saved again, smaller or not."""

    def saved(image: NDArray, quality: int) -> bytes:
        options = [cv2.IMWRITE_JPEG_QUALITY, quality]
        return cv2.imencode(".jpg", image[..., ::-1], options)[1].tobytes()

    same: Counter[str] = Counter()
    for sample in samples:
        image, label = read_picture(sample.image).pixels, model.predict(sample.image).label
        made = {f"quality {quality}": saved(image, quality) for quality in (90, 75)}
        if min(image.shape[:2]) >= 448:
            for name, size in {
                "half size": np.array(image.shape[1::-1]) // 2,
                "224": (224, 224),
            }.items():
                made[name] = saved(cv2.resize(image, tuple(size), interpolation=cv2.INTER_AREA), 95)
        same.update({name: int(model.predict(copy).label == label) for name, copy in made.items()})
    return dict(same)


def through_video(image: NDArray, crf: int) -> NDArray:
    """As a still of an H.264 video. 23 is the encoder's default, and 51 its worst."""
    height, width = (side // 2 * 2 for side in image.shape[:2])
    with av.open(file := io.BytesIO(), "w", "mp4") as video:
        stream = video.add_stream("libx264", 25, {"crf": str(crf)})
        stream.cctx.width, stream.cctx.height = width, height
        still = av.VideoFrame.from_ndarray(np.ascontiguousarray(image[:height, :width]))
        video.mux([*stream.encode(still), *stream.encode()])
    with av.open(io.BytesIO(file.getvalue()), "r") as video:
        return next(video.decode(video=0)).to_ndarray(format="rgb24")


def compressed(model: Model, samples: list[Sample]) -> dict[str, dict[str, int]]:
    """What becomes of the answers for the melanomas, as a video loses more and more of them."""
    images = [read_picture(sample.image).pixels for sample in samples if sample.label == "MEL"]
    found = {}
    for crf in (0, 23, 32, 40):
        results = list(model.stream(through_video(image, crf) for image in images))
        passed = [result for result in results if result.status == "ok"]
        found[f"CRF {crf}"] = {
            "flagged": len(results) - len(passed),
            "ok and not suspicious": sum(not result.suspicious for result in passed),
            **Counter(str(result.label) for result in passed),
        }
    return found


def blanks_and_noise() -> Iterator[NDArray]:
    rng, shape = np.random.default_rng(0), (450, 600, 3)
    for colour in [(0, 0, 0), (255, 255, 255), (225, 180, 160), *rng.integers(256, size=(17, 3))]:
        yield np.full(shape, colour, np.uint8)
    for coarseness in (1, 2, 4, 8, 16) * 4:
        cells = rng.integers(256, size=(450 // coarseness, 600 // coarseness, 3), dtype=np.uint8)
        yield cv2.resize(cells, (600, 450))


def statuses(results: Iterator[Result]) -> dict[str, int]:
    return dict(Counter(result.status for result in results))


@click.command(epilog="Example: python -m trt_skin_benchmarks.robustness ham10000 --photos photos")
@click.argument("data", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--model", "bundle", help="A bundle's folder.")
@click.option("--photos", multiple=True, help="Pictures of other things than skin.")
def main(data: tuple[Path, ...], bundle: str | None, photos: tuple[str, ...]) -> None:
    """Check a bundle on each DATA's val split, or on all of one that has none."""
    with trt_skin.load(bundle) as model:
        report: dict[str, Any] = {"blanks and noise": statuses(model.stream(blanks_and_noise()))}
        if photos:
            report["photos"] = statuses(model.stream(photos))
        for dataset in map(load_dataset, data):
            val = [sample for sample in dataset.samples if sample.split == "val"]
            samples = val or dataset.samples
            report[dataset.name] = {"images": len(samples), "same label": copies(model, samples)}
            report[dataset.name]["melanomas on video"] = compressed(model, samples)
            if masked := [sample for sample in val if sample.mask]:
                report[dataset.name] |= other_clinic(model, masked)
    click.echo(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
