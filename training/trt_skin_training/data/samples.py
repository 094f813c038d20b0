"""One labelled image, wherever it was listed."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

_ISIC_NAME = re.compile(r"ISIC_(\d+)(?:_downsampled)?(?:_jpe?g\.rf\..+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Sample:
    image: Path
    mask: Path | None = None
    label: str | None = None
    group: str = ""  # the lesion or patient: all its images share a split
    split: str = ""
    dataset: str = ""
    columns: dict[str, str] = field(default_factory=dict)  # everything that its table says
    view: int = 0  # which of `flips.flipped`'s views of the image this is
    written_label: str | None = None  # before `--map`, and before "melanoma" became MEL
    malignant: bool | None = None  # where a column of its own says so

    @property
    def isic_number(self) -> int | None:
        match = _ISIC_NAME.fullmatch(self.image.stem)
        return int(match[1]) if match else None

    @property
    def identity(self) -> int | str:
        """The same for one picture in two data sets."""
        return os.path.abspath(self.image) if self.isic_number is None else self.isic_number
