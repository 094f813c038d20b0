"""Most tests here run twice: on the fake device, and on a real GPU where there is one."""

from contextlib import ExitStack, closing

import pytest

from trt_skin.backends.cuda import library, presence
from trt_skin.backends.select import open_backend
from trt_skin.synthetic import draw

pytest.importorskip("cuda.bindings")

from tests.gpu.fake.machine import FakeMachine

REAL = pytest.param("real", marks=pytest.mark.gpu)


@pytest.fixture
def fake(monkeypatch, tmp_path):
    monkeypatch.setenv("TRT_SKIN_CACHE", str(tmp_path / "cache"))
    yield FakeMachine(monkeypatch)
    library.load_library.cache_clear()


@pytest.fixture(params=["fake", REAL])
def machine(request):
    """The fake machine, or None for the real one."""
    return request.getfixturevalue("fake") if request.param == "fake" else None


@pytest.fixture
def keep(request):
    """Closes what it is given at the end of the test, while any fakes are still in place."""
    for name in {"fake", "machine"} & set(request.fixturenames):
        request.getfixturevalue(name)
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


@pytest.fixture(params=["tensorrt", "torch"])
def backend_name(request, tiny_bundle, machine):
    if machine is not None:
        machine.add_torch() if request.param == "torch" else machine.add_tensorrt()
    elif request.param == "torch":
        if not pytest.importorskip("torch").cuda.is_available():
            pytest.skip("this PyTorch has no CUDA")
    elif not any(map(presence.installed, presence.TENSORRT_MODULES)):
        pytest.skip("needs TensorRT")
    return request.param


@pytest.fixture(scope="session")
def frames(tiny_bundle):
    size = tiny_bundle.metadata.frame_size
    return [draw(seed, size, size)[0] for seed in range(40)]


@pytest.fixture(scope="session")
def expected(tiny_bundle, frames):
    with closing(open_backend(tiny_bundle, "onnxruntime", ["cpu"])) as backend:
        return backend.run(frames)
