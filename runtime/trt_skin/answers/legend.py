"""What a model's scores mean, and the words in which people are told."""

from collections.abc import Sequence
from dataclasses import dataclass

from trt_skin.bundle import Bundle

DISCLAIMER = "For research only. This is not a medical device, and it gives no diagnosis."


@dataclass(frozen=True, slots=True)
class Legend:
    """The few facts of a bundle that each result needs, small enough to travel with it."""

    classes: tuple[str, ...] = ()
    full_names: tuple[str, ...] = ()
    malignant: tuple[str, ...] = ()
    label_weights: tuple[float, ...] = ()
    threshold: float | None = None

    @classmethod
    def of(cls, bundle: Bundle) -> "Legend":
        metadata = bundle.metadata
        return cls(
            tuple(metadata.classes),
            tuple(map(metadata.full_name, metadata.classes)),
            tuple(metadata.malignant),
            tuple(metadata.label_weights),
            bundle.threshold if metadata.malignant else None,
        )

    @property
    def names(self) -> dict[str, str]:
        """Each class's full name."""
        return dict(zip(self.classes, self.full_names, strict=True))

    def weighted(self, probabilities: Sequence[float]) -> list[float]:
        """The label is the class with the largest of these."""
        return [p * weight for p, weight in zip(probabilities, self.label_weights, strict=True)]

    def title(self, label: str) -> str:
        """As in "Melanoma (MEL)"."""
        name = self.names.get(label, label)
        return label if name == label else f"{name} ({label})"

    def verdict(self, malignant: float | None, suspicious: bool | None) -> str:
        """As in "Suspicious: malignant 0.412, threshold 0.139". Empty without a score."""
        if malignant is None:
            return ""
        if suspicious is None:
            return f"Malignant {malignant:.3f}"
        side = "Suspicious" if suspicious else "Below threshold"
        return f"{side}: malignant {malignant:.3f}, threshold {self.threshold:.3f}"
