"""The fixed shapes that engines are built for and the executor runs."""

import numpy as np

from trt_skin.backends.base import INPUT, input_shape, output_names
from trt_skin.bundle import Bundle

BATCH_SIZES = (1, 8, 32)  # a batch is padded to the next of these

Layouts = dict[str, tuple[tuple[int, ...], type]]


def row_layouts(bundle: Bundle) -> Layouts:
    """The shape and type of one frame's row, in a graph's input and then in each output."""
    metadata = bundle.metadata
    shapes = {
        "mask_logits": (metadata.mask_size, metadata.mask_size),
        "probabilities": (len(metadata.classes),),
        "box": (4,),
        "familiarity": (),
        "features": (metadata.feature_size,),
    }
    outputs: Layouts = {name: (shapes[name], np.float32) for name in output_names(bundle)}
    return {INPUT: (input_shape(bundle), np.uint8), **outputs}
