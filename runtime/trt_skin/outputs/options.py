"""What a run is asked to write, beside `results.csv`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OutputOptions:
    """Each field is named after its option. Runs that share a folder must agree on all of them."""

    masks: bool = True
    features: bool = False
    jsonl: bool = False
    overlays: bool = False
    video: bool = False
    gallery: bool = False
    dicom_seg: bool = False
    isic: bool = False

    @property
    def reads_again(self) -> bool:
        """Whether an image is needed once more after the model has seen it."""
        return self.overlays or self.video or self.dicom_seg

    def options(self) -> list[str]:
        """As typed on the command line."""
        chosen = [
            name.replace("_", "-") for name, on in vars(self).items() if on and name != "masks"
        ]
        return [f"--{name}" for name in (chosen if self.masks else ["no-masks", *chosen])]
