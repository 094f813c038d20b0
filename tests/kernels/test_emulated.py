"""The CUDA source on the CPU, under AddressSanitizer, launched through the real cuda-bindings."""

import textwrap

import pytest

from tests.kernels.emulator import Emulator, run_on
from trt_skin_kernels import MAX_SIZE
from trt_skin_kernels.geometry import KERNELS, choose_kernel

SOURCE = pytest.importorskip("trt_skin_kernels.compile").SOURCE.read_text("utf-8")

# name: the size that shows it, the source's text, its replacement, and the complaint
FAULTS = {
    "transposed_k": (
        14,
        "    const T* first =",
        "    if (operand == K) {"
        "        const int line = left + lane_line();"
        "        const T* at = p.right[K] + p.index(map, line, row);"
        "        return pack(load(at, p.holds(line, row)), load(at + 1, p.holds(line, row + 1)));"
        "    }"
        "    const T* first =",
        "WRONG",
    ),
    "swapped_v_and_a": (14, "{k, v, a}", "{k, a, v}", "WRONG"),
    "dropped_barrier": (32, "__syncthreads();\n", "\n", "WRONG"),
    "read_past_the_last_map": (7, "min(first + i, p.maps - 1)", "first + i", "buffer-overflow"),
    "write_past_the_last_map": (7, "if (first + i >= p.maps) return;", "", "buffer-overflow"),
    "lanes_that_skip_a_product": (
        7,
        "Strip<N> weights, mixed;",
        "Strip<N> weights, mixed; if (lane_line() >= p.size) return;",
        "lanes of a warp diverged",
    ),
    "warps_that_skip_a_barrier": (
        32,
        "__syncthreads();\n",
        "if (warp == 0) __syncthreads();\n",
        "missed a barrier",
    ),
}


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("emulator"))


@pytest.fixture(scope="module")
def driver(emulator):
    return emulator.build("driver", SOURCE, KERNELS)


def test_every_size_and_type_matches_the_reference(driver):
    result = run_on(driver, "-m", "tests.kernels.sanitize")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(" ok\n") == 2 * MAX_SIZE


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_fails(emulator, fault):
    size, text, replacement, complaint = FAULTS[fault]
    assert SOURCE.count(text) == 1
    kernel = choose_kernel((1, 1, size, size), "float16")
    driver = emulator.build(fault, SOURCE.replace(text, replacement), [kernel])
    script = f"from tests.kernels.sanitize import main; exit(main([{size}], ['float16']))"
    result = run_on(driver, "-c", script)
    assert result.returncode == 1
    assert complaint in result.stdout + result.stderr


def run_script(driver, script):
    imports = (
        "import numpy as np\n"
        "from tests.kernels.cases import *\n"
        "from tests.kernels.sanitize import launch, run_kernel\n"
    )
    result = run_on(driver, "-c", imports + textwrap.dedent(script))
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_sums_past_the_range_of_fp16_do_not_overflow(driver):
    script = """
        for size in (7, 16, 40):
            q, k, v, a = (np.full((1, 2, size, size), x, "float16") for x in (300, 300, 6e4, 0.5))
            q[0, 1] *= -1
            print(relative_error(run_kernel([q, k, v, a]), [q, k, v, a]) <= TOLERANCE)
    """
    assert run_script(driver, script) == ["True"] * 3


def test_a_nan_stays_in_its_own_map(driver):
    script = """
        inputs = make_inputs((1, 4, 7, 7), "float32")
        for operand in inputs:
            operand[0, 1] = np.nan
        print(*np.isnan(run_kernel(inputs)).any(axis=(0, 2, 3)))
    """
    assert run_script(driver, script) == ["False", "True", "False", "False"]


def test_a_thread_with_no_context_can_launch(driver):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        inputs = make_inputs((1, 3, 14, 14), "float16")
        first = run_kernel(inputs)
        print(np.array_equal(ThreadPoolExecutor().submit(run_kernel, inputs).result(), first))
    """
    assert run_script(driver, script) == ["True"]


def test_an_empty_batch_launches_nothing_and_a_driver_error_is_named(driver):
    script = """
        launch([0] * 4, 0, (0, 3, 7, 7), "float16", device=0, stream=0)
        try:
            launch([0] * 4, 0, (1, 3, 7, 7), "float16", device=5, stream=0)
        except RuntimeError as error:
            print(error)
    """
    assert (
        " ".join(run_script(driver, script)) == "cuDeviceGet failed with CUDA_ERROR_INVALID_DEVICE"
    )
