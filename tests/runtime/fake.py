"""A back end whose answers follow plainly from the pixels. Run as a module, it is the command."""

import json
import os
import time
from dataclasses import asdict, replace

import cv2
import numpy as np

from trt_skin.backends.base import Backend, Outputs
from trt_skin.bundle import FORMAT_VERSION, Bundle, Metadata, Thresholds

METADATA = Metadata(
    classes=["MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC"],
    malignant=["MEL", "BCC", "AKIEC"],
    label_weights=[1.0] * 7,
    frame_size=112,
    mask_size=56,
    feature_size=3,
    thresholds=Thresholds(lesion_area=0.002, familiarity=0.2, malignant=None),
    network={"classifier": {"frame_size": 112}},
    training={},
)


class FakeBackend(Backend):
    """The lesion is where green is low. The features are the colour at the frame's centre.

    The first class's probability is that colour's red, and familiarity falls as its blue rises.
    """

    name, device, precision = "fake", "cpu", "fp32"

    def __init__(self, classes=7, concurrency=2, batch_size=1, delay=0.0):
        self.classes, self.concurrency, self.batch_size, self.delay = (
            classes,
            concurrency,
            batch_size,
            delay,
        )
        self.batches = []

    def run(self, frames):
        self.batches.append(len(frames))
        time.sleep(self.delay)
        logits = np.stack(
            [cv2.resize(110 - f[..., 1].astype(np.float32), (56, 56)) for f in frames]
        )
        colour = np.stack([frame[56, 56] for frame in frames]).astype(np.float32)
        first = colour[:, :1] / 255
        others = np.arange(self.classes - 1, 0, -1, dtype=np.float32)
        probabilities = np.hstack([first, (1 - first) * others / others.sum()])
        box = np.zeros((len(frames), 4), np.float32)
        return Outputs(logits, probabilities, box, 1 - colour[:, 2] / 255, colour)


def write_bundle(folder, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    fields = {"format_version": FORMAT_VERSION, **asdict(replace(METADATA, **changes))}
    (folder / "model.json").write_text(json.dumps(fields))
    return Bundle.open(folder)


def open_backend(bundle, *_):
    return FakeBackend(len(bundle.metadata.classes), delay=float(os.environ.get("FAKE_DELAY", 0)))


if __name__ == "__main__":
    import trt_skin.model
    from tests.runtime import fake  # by a name that worker processes can import
    from trt_skin.cli.main import main

    trt_skin.model.open_backend = fake.open_backend
    main(prog_name="trt-skin")
