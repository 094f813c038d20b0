"""Starting or resuming a training run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from trt_skin.bundle import Bundle
from trt_skin.errors import TrtSkinError
from trt_skin.outputs.rows import printable
from trt_skin.sources.manifests import NO_GLOSSARY, Glossary
from trt_skin_training.checkpoint import BEST, LAST, Checkpoint
from trt_skin_training.configs import ClassifierConfig, Config, Schedule
from trt_skin_training.data import seen
from trt_skin_training.data.dataset import load_for_training
from trt_skin_training.devices import choose_device, keep_freed_memory
from trt_skin_training.networks.backbone import make_backbone
from trt_skin_training.networks.pipeline import load_pipeline, make_segmenter
from trt_skin_training.networks.portable import try_export
from trt_skin_training.networks.pretrained import freeze_start, lighten_fine_tuning
from trt_skin_training.networks.saliency import SaliencyNet
from trt_skin_training.train.classifier import ClassifierTask
from trt_skin_training.train.distillation import DistillationTask
from trt_skin_training.train.loop import Task, Trainer, log
from trt_skin_training.train.saliency import SaliencyTask
from trt_skin_training.train.segmenter import PaperSegmenterTask, SegmenterTask
from trt_skin_training.train.teachers import Outliner, Teachers


def resumed_config(preset: Config, output: Path) -> Config:
    """A run keeps the shape that it began with, though a later release may change its preset."""
    if not (output / LAST).exists():
        return preset
    saved = Checkpoint.read(output / LAST, preset.kind).config
    return saved if type(saved) is type(preset) else preset


def train(
    config: Config,
    data: Sequence[Path],
    output: Path,
    *,
    glossary: Glossary = NO_GLOSSARY,
    device: str | None = None,
    resume: bool = False,
    new_length: bool = False,
    init: str | None = None,
    pretrained: bool = True,
    consistency: float = 0,
    paper_recipe: bool = False,
    outliner: str | None = None,
    freeze: float = 0,
    teacher: Sequence[Path] = (),
    same_views: float = 1,
    **settings: Any,
) -> None:
    """Train the network that `config` describes, on the `Schedule` in `settings`."""
    started = (output / LAST).exists()
    if started and not resume:
        raise TrtSkinError(f"{output} already holds a run: pass --resume, or choose a new folder")
    if not started and (output / BEST).exists():
        raise TrtSkinError(
            f"{output} holds {BEST}, and no {LAST} to resume from: "
            "move that file, or choose a new folder"
        )
    schedule, where = Schedule(**settings), choose_device(device)
    bundle = Bundle.open(init) if init else None
    classes = bundle.metadata.classes if bundle else []
    if started:
        classes = Checkpoint.read(output / LAST, config.kind).recipe.get("classes", classes)
    elif not bundle:
        try_export(config)
    datasets = load_for_training(data, glossary, classes)
    for dataset in datasets:
        log.info("\n".join(map(printable, dataset.describe())))
    output.mkdir(parents=True, exist_ok=True)
    seen.write(output, [], [bundle] if bundle else [])
    keep_freed_memory()
    torch.manual_seed(schedule.seed)

    start = load_pipeline(bundle).requires_grad_() if bundle else None
    download = pretrained and not started
    outlining = Bundle.open(outliner) if outliner else None
    outlines = Outliner(outlining, where) if outlining else None
    task: Task
    if isinstance(config, ClassifierConfig):
        backbone = start.backbone if start else make_backbone(config, download)
        if teacher:
            teachers = Teachers(teacher, where)
            task = DistillationTask(backbone, datasets, teachers, same_views, outlines)
        else:
            task = ClassifierTask(backbone, datasets, consistency, outlines)
    else:
        network = start.segmenter if start else make_segmenter(config, download)
        if isinstance(network, SaliencyNet):
            task = SaliencyTask(network, datasets)
        else:
            kind = PaperSegmenterTask if paper_recipe else SegmenterTask
            task = kind(network, datasets, outlines)
    if bundle or pretrained:
        freeze_start(task.model, freeze)
        if where.type == "cpu":
            lighten_fine_tuning(task.model)
    task.recipe["start"] = bundle.metadata.training if bundle else {"pretrained": pretrained}
    given = {"freeze": freeze, "outliner": outlining and outlining.digest}
    task.recipe |= {name: value for name, value in given.items() if value}

    trainer = Trainer(task, schedule, output, where)
    if started:
        trainer.resume(new_length)
    trainer.run()
