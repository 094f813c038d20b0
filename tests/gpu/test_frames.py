"""Frames made on the GPU: from other libraries' arrays, and from JPEG files."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import trt_skin
from tests.gpu import ptx
from tests.gpu.helpers import upload
from trt_skin.backends.cuda import device_frames
from trt_skin.backends.cuda.device import Device
from trt_skin.backends.cuda.device_frames import PTX, FrameMaker, GpuFrame
from trt_skin.decode import read_frame
from trt_skin.errors import ImageError
from trt_skin.synthetic import draw
from trt_skin_kernels.compile import run_nvrtc

SIZE = 50  # no multiple of the kernel's block


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def jpeg(width=200, height=150, mode="RGB", **options):
    file = io.BytesIO()
    Image.fromarray(draw(1, width, height)[0]).convert(mode).save(file, "JPEG", **options)
    return file.getvalue()


@pytest.fixture
def device(keep):
    return keep(Device(0))


@pytest.fixture
def maker(keep, device):
    return keep(FrameMaker(device, SIZE, decode=False))


def assert_like_the_cpu(made, pixels, on_gpu):
    frame, *size = made
    wanted = read_frame(pixels, SIZE)
    assert isinstance(frame, GpuFrame) == on_gpu
    assert size == [wanted.width, wanted.height]
    assert (
        np.abs((frame.to_host() if on_gpu else frame).astype(int) - wanted.frame).max()
        <= 2 * on_gpu
    )


def test_the_shipped_ptx_is_of_this_source_and_the_source_compiles():
    assert PTX.read_text().startswith(ptx.stamp()), "run python -m tests.gpu.ptx"
    for architecture in (75, 86, 89, 90, 120):
        assert run_nvrtc(ptx.SOURCE, f"sm_{architecture}").startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "shape", [(50, 50), (1, 1), (31, 17), (60, 74), (75, 50), (100, 200), (451, 603)]
)
def test_the_kernel_resizes_as_the_cpu_does(machine, device, maker, shape):
    pixels = noise(*shape, 3)
    assert_like_the_cpu(maker.from_array(upload(device, pixels)), pixels, on_gpu=True)


@pytest.mark.parametrize(
    ("base", "view", "on_gpu"),
    [
        (noise(3, 90, 120), lambda x: x, True),
        (noise(3, 90, 120), lambda x: x.transpose(1, 2, 0), True),
        (noise(200, 200, 4), lambda x: x[150:20:-1, 5::2, 2::-1], True),
        (noise(90, 120, 4), lambda x: x[::-1, 10:], False),
        (noise(90, 120), lambda x: x, False),
        (noise(20, 200, 3), lambda x: x, True),
        (noise(1, 3, 60, 70) / np.float32(255), lambda x: x, False),
    ],
)
def test_any_layout_gives_what_the_same_host_array_gives(
    machine, device, maker, base, view, on_gpu
):
    assert_like_the_cpu(maker.from_array(upload(device, base, view(base))), view(base), on_gpu)


@pytest.mark.parametrize("interface", [{}, {"version": 2, "stream": None}, {"stream": 2}])
def test_it_waits_for_the_arrays_own_stream(machine, device, maker, interface):
    pixels = noise(90, 120, 3)
    array = upload(device, pixels, wait=False, **interface)
    assert_like_the_cpu(maker.from_array(array), pixels, on_gpu=True)
    assert not machine or machine.driver.calls["cuCtxSynchronize"] == bool(interface)


@pytest.mark.parametrize(
    ("owner", "on_gpu"), [("its own context", False), ("another GPU", False), ("a pool", True)]
)
def test_memory_from_elsewhere_is_read_after_the_default_stream(fake, maker, owner, on_gpu):
    driver, pixels = fake.driver, noise(90, 120, 3)
    context = {"its own context": driver.new_context(0), "another GPU": 101, "a pool": 100}[owner]
    address = driver.allocate(pixels.size, context, pooled=owner != "its own context")
    driver.enqueue(
        1, lambda: np.copyto(driver.memory(address, pixels.size), pixels.ravel()), context
    )
    interface = {"version": 3, "shape": pixels.shape, "typestr": "|u1", "data": (address, False)}
    array = SimpleNamespace(__cuda_array_interface__=interface | {"stream": None})
    assert_like_the_cpu(maker.from_array(array), pixels, on_gpu)


@pytest.mark.parametrize(
    ("interface", "message"),
    [
        ({"shape": (0, 4, 3)}, "empty or too large"),
        ({"shape": (2, 2, 4, 3)}, "not one image"),
        ({"mask": object()}, "masked"),
        ({"typestr": "nonsense"}, "cannot be read"),
        ({"data": (4096, False)}, "does not point at GPU memory"),
    ],
)
def test_a_wrong_array_is_an_image_error(machine, device, maker, interface, message):
    with pytest.raises(ImageError, match=message):
        maker.from_array(upload(device, noise(4, 4, 3), **interface))


def test_a_frames_memory_is_reused_only_once_it_is_dropped(fake, device, maker):
    dark, light = (upload(device, np.full((9, 9, 3), value, np.uint8)) for value in (10, 200))
    kept = maker.from_array(dark)[0]
    fake.driver.calls.clear()
    for _ in range(5):
        maker.from_array(light)
    assert fake.driver.calls["cuMemAlloc"] == 1
    assert (kept.to_host() == 10).all()


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_an_array_still_being_written_on_a_side_stream(maker, library):
    module, pixels = pytest.importorskip(library), noise(90, 120, 3)
    stream = module.cuda.Stream()
    with module.cuda.stream(stream) if library == "torch" else stream:
        place = {"device": "cuda"} if library == "torch" else {}
        source, ballast = module.asarray(pixels, **place), module.ones((4096, 4096), **place)
        array = module.zeros_like(source)
        for _ in range(10):
            ballast @ ballast
        array += source
        assert_like_the_cpu(maker.from_array(array), pixels, on_gpu=True)


@pytest.fixture
def codec(machine):
    machine.add_codec() if machine else pytest.importorskip("nvidia.nvimgcodec")


@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 0}, {"progressive": True}, {"width": 640, "height": 480}]
)
def test_a_jpeg_decodes_close_to_the_cpus(codec, keep, device, options):
    maker, data = keep(FrameMaker(device, SIZE, decode=True)), jpeg(quality=92, **options)
    wanted = read_frame(data, SIZE)
    first, unreadable, last = maker.from_jpegs([data, b"\xff\xd8\xff\xd9", data])
    for frame, *size in (first, last):
        assert size == [wanted.width, wanted.height]
        assert np.abs(frame.to_host().astype(int) - wanted.frame).mean() < 1.5
    assert unreadable is None


def test_a_list_is_one_call_and_one_wait_unless_its_pixels_are_too_many(
    fake, keep, device, monkeypatch
):
    fake.add_codec()
    maker, widths = keep(FrameMaker(device, SIZE, decode=True)), range(100, 112)
    files, calls = [jpeg(width, 100) for width in widths], fake.driver.calls
    assert [made[1] for made in maker.from_jpegs(files)] == list(widths)
    assert (calls["decode"], calls["cuEventSynchronize"]) == (1, 1)
    monkeypatch.setattr(device_frames, "_MOST_LIST_PIXELS", 45_000)
    assert [made[1] for made in maker.from_jpegs(files)] == list(widths)
    assert calls["decode"] == 1 + 3


def test_turned_odd_and_damaged_files_fare_as_with_the_cpu_decoder(
    backend_name, codec, tiny_bundle
):
    turned = Image.Exif()
    turned[0x0112] = 6
    files = [jpeg(), jpeg(exif=turned), jpeg(mode="L"), jpeg(mode="CMYK"), jpeg()[:2000], b"no"]
    outcomes = []
    for decode in (False, True):
        options = {"backend": backend_name, "precision": "fp32", "device_decode": decode}
        with trt_skin.load(tiny_bundle.folder, **options) as model:
            outcomes.append([(r.error, r.width, r.height, r.label) for r in model.stream(files)])
            assert (model.backend.decode_jpegs(files[:1])[0] is not None) == decode
    assert outcomes[0] == outcomes[1]
    assert [bool(each[0]) for each in outcomes[1]] == [False] * 4 + [True] * 2


@pytest.mark.gpu
def test_the_gpus_decoder_refuses_a_file_that_has_lost_its_middle(keep, device):
    pytest.importorskip("nvidia.nvimgcodec")
    whole = jpeg(640, 480)
    damaged = whole[: len(whole) // 2] + whole[-2:]
    with pytest.raises(ImageError, match="damaged"):
        read_frame(damaged, SIZE)
    assert keep(FrameMaker(device, SIZE, decode=True)).from_jpegs([damaged]) == [None]
