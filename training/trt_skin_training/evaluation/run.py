"""One run of `evaluate`."""

import csv
import json
import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

import trt_skin
from trt_skin.errors import TrtSkinError
from trt_skin.files import atomic_text, write_atomically
from trt_skin.outputs.rows import as_text, printable
from trt_skin.sources.tables import column_key
from trt_skin_training.data.challenges import with_side_tables
from trt_skin_training.data.dataset import Dataset, load_dataset
from trt_skin_training.data.samples import Sample
from trt_skin_training.data.seen import seen_in
from trt_skin_training.evaluation import terminal
from trt_skin_training.evaluation.answers import answer, truth
from trt_skin_training.evaluation.report import Scored, findings, image_rows

MOST_VALUES = 100  # in a column that the figures are broken down by


def evaluate(
    data: Path,
    split: str,
    output: Path | None,
    overwrite: bool,
    by: Sequence[str],
    model: str | None,
    against: str | None,
    **options: Any,
) -> None:
    if output and (output / "evaluation.json").exists() and not overwrite:
        raise TrtSkinError(
            f"{output} holds an evaluation: pass --overwrite, or choose a new folder"
        )
    dataset, by = load_dataset(data), [column_key(column) for column in by]
    with ExitStack() as stack:
        models = [
            stack.enter_context(trt_skin.load(None if name == "shipped" else name, **options))
            for name in [model, *filter(None, [against])]
        ]
        chosen = _chosen(dataset, split)
        unseen = _unseen(chosen, dataset, models)
        if not (samples := chosen if split in ("train", "val") else unseen):
            raise TrtSkinError(
                "the model learnt from all of these ISIC images: score it on others, or give "
                "--split train or val to score them all the same"
            )
        samples = _with_columns(samples, by, data if data.is_dir() else data.parent)
        for sample in samples:  # before any slow work
            truth(sample, models[-1].bundle.metadata)
        scored, *others = (Scored(each, answer(each, samples)) for each in models)
        rival = others[0] if others else None
        report = {"data": dataset.name, "split": split, "listed": len(dataset.samples)}
        report |= {
            "learnt_from": len(chosen) - len(samples),
            "learnt_from_but_scored": len(samples) - len(unseen),
            **findings(samples, scored, by, rival),
        }
        if output:
            from trt_skin_training.evaluation.page import page

            _write_csv(output / "evaluation.csv", image_rows(samples, scored, by, rival))
            write_atomically(output / "evaluation.html", page(report, samples, scored))
            write_atomically(output / "evaluation.json", json.dumps(report, indent=1).encode())
    for line in terminal.lines(report):
        click.echo("\n".join(map(printable, line.split("\n"))))


def _chosen(dataset: Dataset, split: str) -> list[Sample]:
    known = [sample for sample in dataset.samples if sample.mask or sample.label]
    if not known:
        raise TrtSkinError(f"{dataset.name} has no masks and no labels to score against: add some")
    if not (samples := [sample for sample in known if split in (sample.split, "all")]):
        splits = ", ".join(sorted({sample.split for sample in known}))
        raise TrtSkinError(f"{dataset.name} has no {split} split: give --split {splits} or all")
    return samples


def _unseen(samples: list[Sample], dataset: Dataset, models: list[trt_skin.Model]) -> list[Sample]:
    numbers = set().union(*(seen_in(model.bundle.metadata.training) for model in models))
    learnt = {sample.group for sample in dataset.samples if sample.isic_number in numbers}
    return [sample for sample in samples if sample.group not in learnt]


def _with_columns(samples: list[Sample], wanted: Sequence[str], folder: Path) -> list[Sample]:
    if any(column not in samples[0].columns for column in wanted):
        samples = with_side_tables(samples, folder)
    columns = {column for sample in samples for column in sample.columns}
    for column in wanted:
        if column not in columns:
            raise TrtSkinError(
                f"there is no column '{column}': choose from {', '.join(sorted(columns))}"
            )
        if len({sample.columns.get(column) for sample in samples}) > MOST_VALUES:
            raise TrtSkinError(
                f"the column '{column}' has over {MOST_VALUES} values: put them into ranges"
            )
    return samples


def _write_csv(path: Path, rows: Iterable[list[Any]]) -> None:
    def cell(value: Any) -> str | None:
        if isinstance(value, str):
            return as_text(value)
        return "" if math.isnan(value) else f"{value:.6f}"

    with atomic_text(path) as file:
        csv.writer(file).writerows(map(cell, row) for row in rows)
