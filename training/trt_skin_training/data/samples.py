"""One labelled image, wherever it was listed."""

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
