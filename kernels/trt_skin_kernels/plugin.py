"""The kernel as an ahead-of-time plugin of TensorRT 11. An engine embeds it and needs no Python.

An engine builder calls `register()`, parses the graph, calls `label_layers(network)`, builds, and
compares that count with `count_in(...)` of the engine. TensorRT for RTX has no plugins.
"""

import functools
import json
import re
from typing import Any

import numpy as np

from trt_skin_kernels import DOMAIN, OP_TYPE
from trt_skin_kernels.geometry import choose_kernel

PLUGIN_ID = f"{DOMAIN}::{OP_TYPE}"
LAYER_LABEL = f"{DOMAIN}.{OP_TYPE}.plugin"


@functools.cache
def register() -> None:
    """Makes the plugin known to TensorRT's ONNX parser. Calling it again does nothing."""
    import tensorrt as trt
    import tensorrt.plugin as trtp

    # TensorRT checks the names and annotations of both functions' parameters.
    @trtp.register(PLUGIN_ID)
    def describe(
        q: trtp.TensorDesc, k: trtp.TensorDesc, v: trtp.TensorDesc, a: trtp.TensorDesc
    ) -> trtp.TensorDesc:
        return q.like()

    @trtp.aot_impl(PLUGIN_ID)
    def implement(
        q: trtp.TensorDesc,
        k: trtp.TensorDesc,
        v: trtp.TensorDesc,
        a: trtp.TensorDesc,
        outputs: tuple[trtp.TensorDesc],
        tactic: int,
    ) -> tuple[str, str, trtp.KernelLaunchParams, trtp.SymIntExprs]:
        kinds = [(_fixed_lengths(x.shape), x.dtype) for x in (q, k, v, a)]
        if len(set(kinds)) != 1:
            raise ValueError(f"FARM attention needs inputs alike, not {kinds}")
        shape, dtype = kinds[0]
        kernel = choose_kernel(shape, np.dtype(trt.nptype(dtype)).name)
        maps = q.shape_expr[0] * q.shape_expr[1]
        launch = trtp.KernelLaunchParams(grid_x=kernel.blocks(maps), block_x=kernel.threads)
        extras = trtp.SymIntExprs.from_tuple((trtp.SymInt32(maps), trtp.SymInt32(shape[3])))
        return kernel.name, kernel.ptx_path.read_text("utf-8"), launch, extras


def _fixed_lengths(shape: Any) -> tuple[int, ...]:
    """The shape with -1 for the batch, and for any other axis that the profile lets vary.

    TensorRT may call an axis dynamic only because it was computed from the shape of a batch.
    """
    lengths = [-1, *list(shape)[1:]]
    for axis in range(1, len(lengths)):
        if lengths[axis] == -1 and shape.min[axis] == shape.max[axis]:
            lengths[axis] = shape.max[axis]
    return tuple(lengths)


def label_layers(network: Any) -> int:
    """Names the plugin's layers in a parsed network so that `count_in` knows them, and counts them.

    Zero means that the parser took the node's function body.
    """
    import tensorrt as trt

    layers = (network.get_layer(index) for index in range(network.num_layers))
    plugins = [layer for layer in layers if layer.type == trt.LayerType.PLUGIN_V3]
    for index, layer in enumerate(plugins):
        layer.name = f"{LAYER_LABEL}.{index}"
    return len(plugins)


def count_in(layer_information: str) -> int:
    """How many of an engine's layers are the plugin, by its inspector's JSON at any verbosity.

    The inspector gives an ahead-of-time plugin no type of its own, so this goes by the names from
    `label_layers`. TensorRT appends to them, and quotes them in the names of neighbouring copies.
    A layer that is listed for several optimisation profiles counts once.
    """
    layers = json.loads(layer_information)["Layers"]
    names = (layer if isinstance(layer, str) else layer["Name"] for layer in layers)
    labels = (re.match(rf"{re.escape(LAYER_LABEL)}\.\d+", name) for name in names)
    return len({label[0] for label in labels if label})
