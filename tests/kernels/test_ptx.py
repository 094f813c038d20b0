"""The PTX that ships: fresh, and fit for every architecture."""

import re
import shutil
import subprocess

import pytest

from tests.kernels.tools import TOOLS, require
from trt_skin_kernels.geometry import KERNELS, Kernel

compiler = pytest.importorskip("trt_skin_kernels.compile")
every_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)


@pytest.fixture
def assemble(tmp_path):
    ptxas = shutil.which("ptxas", path=TOOLS / "nvidia/cu13/bin") or shutil.which("ptxas")
    require(ptxas, "needs ptxas: run .ci/kernel-tools")
    known = subprocess.check_output([ptxas, "--help"], text=True)

    def run(ptx, architecture):
        require(architecture in known, f"needs a ptxas for {architecture}: run .ci/kernel-tools")
        command = [ptxas, "--verbose", f"--gpu-name={architecture}", "-o", tmp_path / "cubin", "-"]
        result = subprocess.run(command, input=ptx, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stderr

    return run


@pytest.fixture
def nvrtc():
    from cuda import pathfinder

    require(pathfinder.find_nvidia_header_directory("cudart"), "needs nvidia-cuda-runtime")
    try:
        pathfinder.load_nvidia_dynamic_lib("nvrtc")
    except pathfinder.DynamicLibNotFoundError:
        require(False, "needs nvidia-cuda-nvrtc")


def test_the_ptx_comes_from_the_present_source():
    stale = [k.name for k in KERNELS if not k.ptx_path.read_text().startswith(compiler.stamp(k))]
    assert not stale, "run python -m trt_skin_kernels.compile"
    assert set(KERNELS[0].ptx_path.parent.iterdir()) == {kernel.ptx_path for kernel in KERNELS}


@every_kernel
def test_the_arguments_are_in_tensorrts_order_and_the_sums_in_fp32(kernel):
    ptx = kernel.ptx_path.read_text()
    assert re.findall(r"\.entry (\w+)", ptx) == [kernel.name]
    assert re.findall(r"\.param \.u(\d+)", ptx) == ["64"] * 4 + ["32"] * 2 + ["64"]
    assert set(re.findall(r"mma\.\S+", ptx)) == {"mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"}


@pytest.mark.parametrize("architecture", ["sm_75", "sm_86", "sm_89", "sm_90", "sm_120"])
def test_it_assembles_without_spills(assemble, architecture):
    for kernel in KERNELS:
        report = assemble(kernel.ptx_path.read_text(), architecture)
        assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report


def test_the_source_compiles_with_no_gpu(nvrtc, assemble):
    for kernel in KERNELS:
        assert f"entry function '{kernel.name}'" in assemble(compiler.compile_ptx(kernel), "sm_75")


def test_a_geometry_that_the_source_cannot_serve_does_not_compile(nvrtc):
    with pytest.raises(RuntimeError, match="one warp for each strip"):
        compiler.compile_ptx(Kernel("float16", side=32, threads=128, maps_per_block=1))
