import os
import signal
from pathlib import Path

import pytest

from tests.tiny import (
    KHAN_CLASSIFIER,
    KHAN_SEGMENTER,
    TINY_CLASSIFIER,
    TINY_SEGMENTER,
    short_search,
    trt_skin,
    write_dataset,
)
from trt_skin.backends.cuda.presence import gpu_count
from trt_skin.bundle import Bundle

# On a busy machine, OpenMP threads that spin for each other slow tiny networks a hundredfold.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell's background jobs ignore Ctrl-C, and so would the commands that these tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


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


@pytest.fixture(scope="session")
def khan_runs(tmp_path_factory):
    """As `tiny_runs` for the khan preset, beside `data`, whose classes are unequal."""
    for package in ("skimage", "sklearn"):  # `make gpu-check` runs on what a machine has
        pytest.importorskip(package)
    runs = tmp_path_factory.mktemp("khan")
    data = write_dataset(runs / "data")
    rows = data.read_text().splitlines(keepends=True)
    data.write_text("".join(r for i, r in enumerate(rows) if not ("VASC" in r and i > 45)))
    unmasked = runs / "data/unmasked.csv"
    unmasked.write_text(data.read_text().replace("image,mask", "image,ignored"))
    trt_skin("train", "segmenter", unmasked, "-o", runs / "segmenter", *KHAN_SEGMENTER)
    trt_skin("train", "classifier", data, "-o", runs / "classifier", *KHAN_CLASSIFIER)
    return runs


@pytest.fixture(scope="session")
def khan_bundle(khan_runs):
    runs = ("--segmenter", khan_runs / "segmenter", "--classifier", khan_runs / "classifier")
    with short_search():
        trt_skin("export", khan_runs / "data", *runs, "-o", khan_runs / "bundle")
    return Bundle.open(khan_runs / "bundle")
