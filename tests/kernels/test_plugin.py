"""The plugin on TensorRT 11's real bindings, which need no GPU to register and call it."""

import json
from importlib.util import find_spec

import pytest

from tests.kernels.tools import TOOLS, require, run_python
from trt_skin_kernels import plugin
from trt_skin_kernels.geometry import choose_kernel


def run_with_tensorrt(*arguments):
    if (TOOLS / "tensorrt").exists():
        return run_python(*arguments, PYTHONPATH=str(TOOLS))
    require(find_spec("tensorrt"), "needs TensorRT 11's bindings: run .ci/kernel-tools")
    return run_python(*arguments)


@pytest.mark.parametrize(
    ("dtype", "type_name", "size", "blocks", "threads"),
    [
        ("float16", "HALF", 7, 32, 128),
        ("float32", "FLOAT", 14, 127, 128),
        ("float16", "HALF", 40, 505, 96),
    ],
)
def test_the_plugin_asks_for_the_right_launch(dtype, type_name, size, blocks, threads):
    shape = [5, 101, size, size]
    result = run_with_tensorrt("-m", "tests.kernels.plugin_probe", dtype, *shape)
    assert result.returncode == 0, result.stderr
    kernel = choose_kernel(shape, dtype)
    flat = dict.fromkeys(["grid_y", "grid_z", "block_y", "block_z"], 1)
    assert json.loads(result.stdout.splitlines()[-1]) == {
        "output_types": [type_name],
        "output_shape": shape,
        "formats": ["LINEAR"] * 5,
        "kernel": kernel.name,
        "ptx": kernel.ptx_path.read_text(),
        "launch": {"grid_x": blocks, "block_x": threads, "shared_mem": 0, **flat},
        "extras": [["INT32", 505], ["INT32", size]],
    }


def test_the_plugin_refuses_a_map_past_the_limit():
    result = run_with_tensorrt("-m", "tests.kernels.plugin_probe", "float16", 1, 3, 65, 65)
    assert result.returncode == 1
    assert "not 65×65" in result.stderr


def test_only_plugin_layers_are_labelled():
    script = """
import tensorrt as trt
from types import SimpleNamespace as Object
from trt_skin_kernels.plugin import label_layers
kinds = trt.LayerType.CONVOLUTION, trt.LayerType.PLUGIN_V3
layers = [Object(name="old", type=kind) for kind in kinds]
count = label_layers(Object(num_layers=2, get_layer=layers.__getitem__))
print(count, *(layer.name for layer in layers))
"""
    result = run_with_tensorrt("-c", script)
    assert result.stdout.splitlines()[-1] == f"1 old {plugin.LAYER_LABEL}.0", result.stderr


@pytest.mark.parametrize("detailed", [False, True])
def test_an_engines_plugin_layers_are_counted_by_label(detailed):
    names = [
        f"Reformatting CopyNode for Input Tensor 0 to {plugin.LAYER_LABEL}.2",
        f"{plugin.LAYER_LABEL}.0_myl0_2",
        f"{plugin.LAYER_LABEL}.1",
        f"{plugin.LAYER_LABEL}.1 [profile 1]",
        "node_FarmAttention_MatMul_myl0_3",
    ]
    layers = [{"Name": name} for name in names] if detailed else names
    assert plugin.count_in(json.dumps({"Layers": layers})) == 2
