"""What a run is asked to write, beside `results.csv`."""

from dataclasses import dataclass
from typing import Literal

Mode = Literal["new", "resume", "overwrite"]  # what becomes of the results in the folder


@dataclass(frozen=True)
class OutputOptions:
    """Each field is named after its option."""

    masks: bool = True
    features: bool = False
    jsonl: bool = False
    overlays: bool = False
    video: bool = False
    gallery: bool = False
    dicom_seg: bool = False
    isic: bool = False
    keep: tuple[str, ...] = ()

    @property
    def reads_again(self) -> bool:
        """Whether an image is needed once more after the model has seen it."""
        return self.overlays or self.video or self.dicom_seg

    def flags(self) -> list[str]:
        """As typed on the command line. Runs that share a folder must agree on these."""
        chosen = [name for name, on in vars(self).items() if on is True and name != "masks"]
        return ["--no-masks"] * (not self.masks) + [f"--{n.replace('_', '-')}" for n in chosen]
