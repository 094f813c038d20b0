"""One labelled image, wherever it was listed."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path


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

    @property
    def isic_number(self) -> int | None:
        match = re.fullmatch(r"ISIC_(\d+)(_downsampled)?", self.image.stem, re.IGNORECASE)
        return int(match[1]) if match else None

    @property
    def identity(self) -> int | str:
        """The same for one picture in two data sets."""
        return os.path.abspath(self.image) if self.isic_number is None else self.isic_number
