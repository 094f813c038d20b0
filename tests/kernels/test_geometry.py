import pytest

from tests.kernels.tools import run_python
from trt_skin_kernels.geometry import choose_kernel


@pytest.mark.parametrize(
    ("size", "side"), [(1, 8), (7, 8), (8, 8), (9, 16), (16, 16), (17, 32), (33, 48), (64, 64)]
)
def test_the_smallest_instance_that_fits_is_chosen(size, side):
    assert choose_kernel((-1, 3, size, size), "float32").name == f"farm_attention_float32_{side}"


@pytest.mark.parametrize(
    ("shape", "dtype", "message"),
    [
        ((1, 3, 65, 65), "float16", "to 64×64, not 65×65"),
        ((1, 3, -1, -1), "float16", "of a fixed size"),
        ((1, 3, 7, 8), "float16", r"\[N, C, H, H\] tensors, not \[1, 3, 7, 8\]"),
        ((3, 7, 7), "float16", r"not \[3, 7, 7\]"),
        ((1, 3, 7, 7), "float64", "float16 or float32, not float64"),
    ],
)
def test_what_the_kernel_cannot_serve_is_refused(shape, dtype, message):
    with pytest.raises(ValueError, match=message):
        choose_kernel(shape, dtype)


def test_the_grid_is_the_shortest_that_covers_the_maps():
    kernel = choose_kernel((1, 1, 7, 7), "float16")
    per_block = kernel.maps_per_block
    assert [kernel.blocks(maps) for maps in (1, per_block, per_block + 1)] == [1, 1, 2]


def test_the_package_and_the_plugin_import_nothing_heavy():
    script = (
        "import sys, trt_skin_kernels.plugin;"
        "print([name for name in ('torch', 'tensorrt', 'cuda.bindings') if name in sys.modules])"
    )
    assert run_python("-c", script).stdout == "[]\n"
