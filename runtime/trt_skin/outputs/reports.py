"""The files that cover a whole run, each rewritten from the journals."""

import base64
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_skin.bundle import Metadata
from trt_skin.files import atomic_path, atomic_text
from trt_skin.outputs import isic, layout
from trt_skin.outputs.gallery import write_gallery
from trt_skin.outputs.journal import InOrder, Record
from trt_skin.outputs.options import OutputOptions
from trt_skin.outputs.rows import Columns, csv_header, csv_line, json_line


def write_derived(
    folder: Path, records: InOrder, metadata: Metadata, settings: OutputOptions
) -> None:
    columns = Columns(metadata.classes)
    with atomic_text(folder / layout.RESULTS) as file:
        file.write(csv_header(columns))
        file.writelines(csv_line(record["row"]) for record in records)
    if settings.jsonl:
        with atomic_text(folder / layout.JSON_LINES) as file:
            file.writelines(json_line(columns.row(record["row"])) for record in records)
    if settings.features:
        _write_features(folder / layout.FEATURES, records, metadata.feature_size)
    if settings.gallery:
        with atomic_text(folder / layout.GALLERY) as file:
            write_gallery(file, columns, records)
    if settings.isic:
        with atomic_text(folder / isic.TABLE) as file:
            isic.write_table(file, records)


def _write_features(path: Path, records: InOrder, size: int) -> None:
    """Row by row, so that the array need not fit in memory."""
    header: Any = {"descr": "<f4", "fortran_order": False, "shape": (len(records), size)}
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for record in records:
            file.write(_features(record, size).tobytes())


def _features(record: Record, size: int) -> NDArray[np.float32]:
    if "features" not in record:
        return np.full(size, np.nan, "<f4")
    return np.frombuffer(base64.b64decode(record["features"]), "<f4")
