"""Manifests: tables with the columns that apply of image, mask, label, group and split."""

import os
from pathlib import Path

from trt_skin.sources.manifests import COLUMNS
from trt_skin.sources.tables import Row, TableError, read_table
from trt_skin_training.data.labels import group_of, label_of
from trt_skin_training.data.samples import Sample
from trt_skin_training.data.splits import SPLIT_NAMES

PATH_COLUMNS = COLUMNS["image"]


def read_manifest(path: Path) -> list[Sample]:
    table = read_table(path, (*PATH_COLUMNS, "mask", "label", "group", "split"))
    column = next((name for name in PATH_COLUMNS if name in table.columns), None)
    if column is None or not table.rows:
        raise TableError(f"{path} lists no images: it needs an 'image' column with paths in it")
    return [_sample(row, column, path) for row in table.rows]


def _sample(row: Row, column: str, manifest: Path) -> Sample:
    where = f"{manifest}, line {row.line}"

    def file(name: str) -> Path:
        path = Path(os.path.normpath(manifest.parent / row.cells[name].replace("\\", "/")))
        if not path.is_file():
            raise TableError(
                f"{where}: the {name} '{row.cells[name]}' is not a file: "
                "give its path from the manifest's folder"
            )
        return path

    image, split = file(column), row.cells.get("split")
    if split is not None and split.lower() not in SPLIT_NAMES:
        raise TableError(f"{where}: the split is '{split}': write train, val or test")
    return Sample(
        image=image,
        mask=file("mask") if row.cells.get("mask") else None,
        label=label_of(row, manifest),
        group=group_of(row.cells) or Path(os.path.relpath(image, manifest.parent)).as_posix(),
        split=SPLIT_NAMES[split.lower()] if split else "",
        columns=row.cells,
    )
