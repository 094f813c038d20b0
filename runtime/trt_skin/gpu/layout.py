"""The fixed shapes that engines are built for and the executor runs."""

import numpy as np

from trt_skin.backends.base import INPUT
from trt_skin.bundle import Metadata

BATCH_SIZES = (1, 8, 32)  # a batch is padded to the next of these


def row_layouts(metadata: Metadata) -> dict[str, tuple[tuple[int, ...], type]]:
    """The shape and type of one frame's row, in the input and in each output."""
    return {
        INPUT: ((metadata.frame_size, metadata.frame_size, 3), np.uint8),
        "mask_logits": ((metadata.mask_size, metadata.mask_size), np.float32),
        "probabilities": ((len(metadata.classes),), np.float32),
        "box": ((4,), np.float32),
        "familiarity": ((), np.float32),
        "features": ((metadata.feature_size,), np.float32),
    }
