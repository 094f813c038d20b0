"""What a listed image's cells say of it: its label, malignancy, group and split."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from trt_skin.sources.manifests import Glossary
from trt_skin.sources.tables import TableError, column_key, is_blank, some, spelt_alike
from trt_skin_training.data import labels
from trt_skin_training.data.listings import Listed, Listing, cell_for, class_columns, is_dermoscopy
from trt_skin_training.data.samples import Sample
from trt_skin_training.data.splits import SPLIT_NAMES

_CODES = {code.lower(): code for code in [*labels.HAM10000_CLASSES, "AK", "SCC", "UNK"]}
_ISIC_2017 = {"melanoma": "MEL", "seborrheic_keratosis": "BKL"}  # neither means a nevus
_BROAD = "diagnosis_2"  # isic-cli's: "Benign epidermal proliferations" is no diagnosis


def samples_of(
    listing: Listing, glossary: Glossary, classes: Sequence[str], name: str
) -> list[Sample]:
    """The dermoscopy in a data set called `name`, labelled as a bundle with `classes` would."""
    one_hot = class_columns(listing.columns, glossary)
    written_as: dict[str, str] = dict(_CODES)  # "Benign" and "benign" are one class
    spellings: dict[str, str] = {}

    @cache
    def label_for(written: str) -> str | None:
        new = glossary.mapped(written)
        if new is None and (code := labels.diagnosis_of(written)):
            new = glossary.mapped(code)  # which is what the summary calls it
        kept = new and column_key(new) == column_key(written)  # OLD=OLD shields it from our names
        label = new if kept else labels.label_for(written if new is None else new, classes)
        return spellings.setdefault(column_key(label), label) if label else None

    items = [item for item in listing.images if is_dermoscopy(item.cells, glossary)]
    listing.ignored["images that are not dermoscopy, by their type"] += len(listing.images) - len(
        items
    )
    samples = []
    for item, group in zip(items, _groups(items, glossary), strict=True):
        written = _written_label(item, glossary, one_hot, listing.columns)
        written = written_as.setdefault(written.lower(), written)
        sample = Sample(
            image=item.image,
            mask=item.mask,
            label=label_for(written),
            group=group,
            split=_split(item, glossary),
            dataset=name,
            columns=item.cells,
            written_label=written or None,
            malignant=_malignant(item, glossary, listing.ignored),
        )
        samples.append(sample)
    if any(sample.label for sample in samples):
        return samples
    binary = {None: None, False: label_for(labels.BENIGN), True: label_for(labels.MALIGNANT)}
    return [
        replace(s, label=binary[s.malignant], written_label=binary[s.malignant]) for s in samples
    ]


def _groups(items: list[Listed], glossary: Glossary) -> list[str]:
    """A row that names only its lesion takes the group that the lesion's other rows agree on."""
    groups, patients, lesions = (
        spelt_alike([cell_for(role, item.cells, glossary) for item in items])
        for role in ("group", "patient", "lesion")
    )
    stated = [group or patient for group, patient in zip(groups, patients, strict=True)]
    owners = defaultdict(set)
    for lesion, owner in zip(lesions, stated, strict=True):
        if lesion and owner:
            owners[lesion].add(owner)
    agreed = {lesion: found.pop() for lesion, found in owners.items() if len(found) == 1}
    return [
        owner or agreed.get(lesion, lesion) or item.group
        for item, owner, lesion in zip(items, stated, lesions, strict=True)
    ]


def _written_label(
    item: Listed, glossary: Glossary, one_hot: list[str], titles: dict[str, str]
) -> str:
    cells = item.cells
    for key in glossary.names("label"):
        if cells.get(key) and (
            key != _BROAD or "label" in glossary.columns or labels.diagnosis_of(cells[key])
        ):
            return cells[key]
    values = {key: re.sub(r"[.,]0*$", "", cells[key]).lower() for key in one_hot if key in cells}
    marked = [key for key, value in values.items() if value not in ("", "0", "false")]
    if len(marked) > 1 or any(values[key] not in ("1", "true") for key in marked):
        raise TableError(f"{item.where}: the class columns must hold one 1 and otherwise 0")
    if values.keys() == _ISIC_2017.keys() and any(values.values()):
        return _ISIC_2017[marked[0]] if marked else "NV"
    return titles[marked[0]] if marked else item.label


def _malignant(item: Listed, glossary: Glossary, ignored: Counter[str]) -> bool | None:
    cell = cell_for("malignant", item.cells, glossary)
    stated = labels.stated_malignancy(cell)
    if stated is None and not is_blank(cell):
        stated = labels.stated_malignancy(glossary.mapped(cell) or "")
        ignored["cells that say neither benign nor malignant"] += stated is None
    return stated


def _split(item: Listed, glossary: Glossary) -> str:
    if not (cell := cell_for("split", item.cells, glossary)):
        return item.split
    mapped = glossary.mapped(cell) or ""
    if split := SPLIT_NAMES.get(cell.lower(), SPLIT_NAMES.get(mapped.lower())):
        return split
    raise TableError(
        f"{item.where}: the split is '{some([cell])}': write train, val or test, or give --map"
    )


def without_repeats(samples: list[Sample], where: Path) -> list[Sample]:
    """An image that is listed twice counts once, unless each row gives it another mask."""
    said: dict[tuple[Path, str], object] = {}
    for sample in samples:
        for what, value in (("labels", sample.label), ("malignancies", sample.malignant)):
            if value is not None and said.setdefault((sample.image, what), value) != value:
                raise TableError(
                    f"{where} gives {sample.image.name} the {what} {said[sample.image, what]} "
                    f"and {value}: keep one of its rows"
                )
    kept: dict[tuple[Path, Path | None], Sample] = {}
    for sample in samples:
        if not kept.setdefault(key := (sample.image, sample.mask), sample).label and sample.label:
            kept[key] = sample
    return list(kept.values())


def refuse_lost_labels(
    listing: Listing, samples: list[Sample], glossary: Glossary, path: Path
) -> None:
    """Masks alone are enough to go on, so labels that were not understood would pass unnoticed."""
    if any(sample.label for sample in samples) or not glossary.names("label"):
        return
    if listing.unread:
        raise TableError(listing.unread[0])
    columns = some(listing.columns.values(), 30)
    for key, title in listing.columns.items():
        cells = [cell for sample in samples[:1000] if (cell := sample.columns.get(key))]
        diagnoses = sum(bool(labels.diagnosis_of(glossary.mapped(c) or c)) for c in cells)
        if cells and 2 * diagnoses >= len(cells):
            raise TableError(
                f"{path} has no column named label, but '{title}' holds diagnoses: give "
                f"--column label=NAME with one of {columns}, or --column label= for none"
            )
