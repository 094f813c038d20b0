"""One run of `evaluate`."""

import csv
import json
import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import click

import trt_skin
from trt_skin.bundle import Bundle, Metadata
from trt_skin.errors import TrtSkinError
from trt_skin.files import atomic_text, refuse_to_replace, write_atomically
from trt_skin.outputs.rows import as_text, printable
from trt_skin.sources.manifests import Glossary
from trt_skin.sources.tables import column_key, some
from trt_skin_training.data import seen
from trt_skin_training.data.dataset import Dataset, load_datasets
from trt_skin_training.data.samples import Sample
from trt_skin_training.evaluation import terminal
from trt_skin_training.evaluation.answers import answer, true_class, true_malignancy
from trt_skin_training.evaluation.operating_points import DEFAULT_SENSITIVITY
from trt_skin_training.evaluation.report import FORMAT_VERSION, Evaluation, Scored, cell_of

MOST_VALUES = 100  # in a column that the figures are broken down by
JSON, CSV, HTML = FILES = "evaluation.json", "evaluation.csv", "evaluation.html"


@dataclass(frozen=True)
class Choice:
    """The images of a data set that will be scored."""

    samples: list[Sample]
    by: list[str]
    facts: dict[str, Any]  # the start of its report


def evaluate(
    data: Sequence[Path],
    split: str,
    output: Path | None,
    overwrite: bool,
    by: Sequence[str],
    glossary: Glossary,
    model: str | None,
    against: str | None,
    sensitivity: float | None,
    threshold: float | None,
    **options: Any,
) -> None:
    if output and (table := output / CSV).is_file() and any(map(table.samefile, data)):
        raise TrtSkinError(f"{table} is the data, and would be replaced: choose another folder")
    if output and not overwrite:
        refuse_to_replace(output, FILES)
    # A threshold belongs to one bundle's scores, but a sensitivity means the same for both.
    loads = [(model, sensitivity, threshold)]
    if against:
        loads.append((against, sensitivity, None))
    bundles = [Bundle.open(name).at(*point) for name, *point in loads]
    judges, by = [b.metadata for b in bundles], list(dict.fromkeys(map(column_key, by)))
    datasets = load_datasets(data, glossary, judges[0].classes, by)
    for dataset in datasets:
        _show(dataset.describe(), err=True)
    _check_columns(datasets, by)
    choices = [_choose(dataset, split, by, bundles) for dataset in datasets]
    aim = None if threshold is not None else sensitivity or DEFAULT_SENSITIVITY
    with ExitStack() as stack:
        models = [
            stack.enter_context(trt_skin.load(name, sensitivity=s, threshold=t, **options))
            for name, s, t in loads
        ]
        evaluations, reports = [], []
        for choice in choices:
            first, *others = (Scored(m, answer(m, choice.samples, judges)) for m in models)
            evaluation = Evaluation(choice.samples, first, next(iter(others), None), choice.by)
            report = choice.facts | {"intended_sensitivity": aim} | evaluation.findings()
            _show(["", *terminal.lines(report)])
            evaluations.append(evaluation)
            reports.append(report)
        if len(reports) > 1:
            _show(terminal.overview(reports))
        if output:
            _write(output, evaluations, reports, by)


def _choose(dataset: Dataset, split: str, by: list[str], bundles: list[Bundle]) -> Choice:
    known = [s for s in dataset.samples if s.mask or s.label or s.malignant is not None]
    if not known:
        raise TrtSkinError(f"{dataset.name} has no masks and no labels: {dataset.advice('label')}")
    _check_labels(dataset.name, known, [bundle.metadata for bundle in bundles])
    if not (chosen := [sample for sample in known if split in (sample.split, "all")]):
        splits = ", ".join(sorted({sample.split for sample in known}))
        raise TrtSkinError(f"{dataset.name} has no {split} split: give --split {splits} or all")
    groups = {sample.group for sample in chosen}
    related = [sample for sample in dataset.samples if sample.group in groups]
    known_to_it = seen.learnt_from(bundles, dataset, related)
    learnt = {sample.group for sample, found in zip(related, known_to_it, strict=True) if found}
    unseen = [sample for sample in chosen if sample.group not in learnt]
    if not (samples := chosen if split in ("train", "val") else unseen):
        raise TrtSkinError(
            f"the model learnt from all {len(chosen):,} of these images of {dataset.name}, or from "
            "their lesions: score it on others, or give --split train or val to score them anyway"
        )
    facts = {
        "data": dataset.name,
        "split": split,
        "own_split": not dataset.cut_by_us,
        "listed": len(dataset.samples),
        "learnt_from": len(chosen) - len(samples),
        "learnt_from_but_scored": len(samples) - len(unseen),
        "lacks_fingerprints": any(map(seen.lacks_fingerprints, bundles)),
    }
    by = [column for column in by if any(cell_of(s, column) for s in dataset.samples)]
    for column in by:
        if len({cell_of(sample, column) for sample in samples}) > MOST_VALUES:
            raise TrtSkinError(
                f"the column '{column}' has over {MOST_VALUES} values: put them into ranges"
            )
    return Choice(samples, by, facts)


def _check_labels(name: str, samples: list[Sample], judges: list[Metadata]) -> None:
    classes = judges[0].classes
    if not any(
        s.mask or true_class(s, classes) or true_malignancy(s, judges) is not None for s in samples
    ):
        raise TrtSkinError(
            f"{name} is labelled {some(sorted({str(s.label) for s in samples}))}, and the model "
            f"knows {', '.join(classes)}: give --map OLD=NEW for each, or fit yours with "
            "`trt-skin refit`"
        )


def _check_columns(datasets: list[Dataset], by: list[str]) -> None:
    columns = {"label", "split"}.union(*(s.columns for d in datasets for s in d.samples))
    for column in by:
        if column not in columns:
            raise TrtSkinError(
                f"there is no column '{column}': choose from {some(sorted(columns), 30)}"
            )


def _show(lines: Iterable[str], err: bool = False) -> None:
    for line in lines:
        click.echo(printable(line), err=err)


def _write(
    folder: Path, evaluations: list[Evaluation], reports: list[dict[str, Any]], by: list[str]
) -> None:
    from trt_skin_training.evaluation.page import page

    def cell(value: Any) -> str | None:
        if isinstance(value, str):
            return as_text(value)
        return "" if math.isnan(value) else f"{value:.6f}"

    with atomic_text(folder / CSV) as file:
        for place, (evaluation, report) in enumerate(zip(evaluations, reports, strict=True)):
            rows = islice(evaluation.rows(by, report["data"]), 1 if place else 0, None)
            csv.writer(file).writerows(map(cell, row) for row in rows)
    write_atomically(folder / HTML, page(evaluations, reports))
    whole = reports[0] if len(reports) == 1 else {"format_version": FORMAT_VERSION, "sets": reports}
    write_atomically(folder / JSON, json.dumps(whole, indent=1).encode())
