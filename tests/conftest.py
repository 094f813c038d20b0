import os
from pathlib import Path

import pytest

from tests.tiny import TINY_CLASSIFIER, TINY_SEGMENTER, trt_skin, write_dataset
from trt_skin.bundle import Bundle
from trt_skin.gpu.presence import gpu_count

# On a busy machine, OpenMP threads that spin for each other slow tiny networks a hundredfold.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRT_SKIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("TRT_SKIN_DATA"):
        pytest.skip("set TRT_SKIN_DATA to a folder with the real data sets")
    return Path(os.environ["TRT_SKIN_DATA"])


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_runs(tiny_data, tmp_path_factory):
    """A folder with `segmenter` and `classifier`, trained for seconds on generated images."""
    runs = tmp_path_factory.mktemp("runs")
    trt_skin("train", "segmenter", tiny_data, "-o", runs / "segmenter", *TINY_SEGMENTER)
    trt_skin("train", "classifier", tiny_data, "-o", runs / "classifier", *TINY_CLASSIFIER)
    return runs


@pytest.fixture(scope="session")
def tiny_bundle(tiny_data, tiny_runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    runs = ("--segmenter", tiny_runs / "segmenter", "--classifier", tiny_runs / "classifier")
    trt_skin("export", tiny_data, *runs, "-o", folder)
    return Bundle.open(folder)
