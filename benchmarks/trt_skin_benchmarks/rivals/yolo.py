"""YOLO26n-seg at 224, through Ultralytics on OpenVINO.

Ultralytics is under the AGPL, so no extra installs it. This runs only where the user has.
"""

import os
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from trt_skin.backends.openvino import ov
from trt_skin.system import cache_folder
from trt_skin_benchmarks.rivals.networks import CLASSES
from trt_skin_benchmarks.rivals.script import opencv_threads, write_mask, write_rows

SIZE = 224


def is_installed() -> bool:
    return find_spec("ultralytics") is not None


class Yolo:
    """`predict` on the files, with a model for each thread. It finds one lesion in each image."""

    def __init__(self, workers: int) -> None:
        ultralytics = _import_offline()
        folder = _exported(ultralytics)
        self._models = [ultralytics.YOLO(folder, task="segment") for _ in range(workers)]

    def __call__(self, folder: Path, output: Path) -> None:
        def rows(index: int) -> list[list[object]]:
            # Given a list, it would decode every file with Pillow first. A text file is streamed.
            listed = output / f"files{index}.txt"
            listed.write_text("\n".join(map(str, files[index :: len(models)])), "utf-8")
            options = {"imgsz": SIZE, "max_det": 1, "retina_masks": True, "device": "cpu"}
            found = []
            for result in models[index].predict(listed, stream=True, verbose=False, **options):
                write_mask(output, Path(result.path), result.masks.data[0].byte().numpy() * 255)
                found.append([result.path, int(result.boxes.cls), float(result.boxes.conf)])
            return found

        files = sorted(folder.absolute().iterdir())
        models = self._models[: len(files)]
        with opencv_threads(0), ThreadPoolExecutor(len(models)) as pool:  # 0 is what it sets
            write_rows(output, chain.from_iterable(pool.map(rows, range(len(models)))))


def _import_offline() -> Any:
    """With no telemetry, no download and no self-install, and clear of the user's settings."""
    settings = cache_folder() / "rivals"
    settings.mkdir(parents=True, exist_ok=True)
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0")
    os.environ.update(YOLO_CONFIG_DIR=str(settings))
    with opencv_threads(0):  # which undoes what the import does to the other contenders
        import ultralytics
    ultralytics.settings.update(sync=False)
    return ultralytics


def _exported(ultralytics: Any) -> Path:
    """By way of ONNX, since its own export to OpenVINO fails on torch 2.16. Kept in the cache."""
    import onnx
    from ultralytics.utils import YAML

    folder = cache_folder() / "rivals" / f"yolo26n-seg-{ultralytics.__version__}_openvino_model"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            model, made = _untrained(ultralytics), Path(scratch, "made")
            model.model.pt_path = str(Path(scratch, "yolo26n-seg.pt"))  # it exports beside this
            with warnings.catch_warnings(action="ignore"):
                graph = model.export(format="onnx", imgsz=SIZE, simplify=False, device="cpu")
            ov.save_model(ov.Core().read_model(graph), made / "model.xml", compress_to_fp16=False)
            metadata = {entry.key: entry.value for entry in onnx.load(graph).metadata_props}
            YAML.save(made / "metadata.yaml", metadata)
            made.rename(folder)
    return folder


@torch.no_grad()
def _untrained(ultralytics: Any) -> Any:
    """Built from its yaml, then set to find a lesion: with none, it would skip the mask's work."""
    from ultralytics.nn.tasks import SegmentationModel

    model = ultralytics.YOLO("yolo26n-seg.yaml")
    network = SegmentationModel("yolo26n-seg.yaml", nc=CLASSES, verbose=False)
    network.args, network.task = model.model.args, model.task
    model.model, head = network, network.model[-1]
    for branch in (head.one2many, head.one2one):
        branch["cls_head"][-1][-1].bias[0] = 2  # the coarsest level sees the first class
        branch["mask_head"][-1][-1].bias[:] = 1
    head.proto.cv3.bn.bias[:] = 1  # so the mask fills the box
    return model
