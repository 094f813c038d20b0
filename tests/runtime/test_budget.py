import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from tests.runtime.pictures import dicom, dicom_bytes, encoded, lesion, photo
from tests.runtime.test_dicom import deflated
from trt_skin import ImageError
from trt_skin.decode import budget, photos, read_frame, read_picture
from trt_skin.decode.read import must_queue
from trt_skin.sources.inputs import Input
from trt_skin.sources.stills import dicom_stills

MIB = 1 << 20


@pytest.fixture
def memory(monkeypatch):
    def limit(size):
        monkeypatch.setattr(budget, "memory_limit", lambda: size)
        budget._part_size.cache_clear()

    yield limit
    budget._part_size.cache_clear()


@pytest.mark.parametrize(("size", "together"), [(30 * MIB, 2), (100 * MIB, 1), (MIB, 4)])
def test_threads_hold_no_more_than_a_quarter_of_the_memory(memory, size, together):
    memory(256 * MIB)
    inside, counts, company = set(), [], threading.Barrier(together, timeout=30)

    def work(number):
        with budget.reserve(size), budget.reserve(size):
            inside.add(number)
            company.wait()
            time.sleep(0.02)
            counts.append(len(inside))
            inside.remove(number)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert max(counts) == together


def test_a_worker_holds_its_share_until_it_is_killed():
    script = (
        "import sys; from trt_skin.decode import budget; budget.join(sys.argv[1])\n"
        "with budget.reserve(1 << 30): print(flush=True); input()"
    )

    def reserve():
        with budget.reserve(100 * MIB):
            return True

    with budget.shared() as token, ThreadPoolExecutor(1) as pool:
        command = [sys.executable, "-c", script, token]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
            worker.stdout.readline()
            waiting = pool.submit(reserve)
            with pytest.raises(TimeoutError):
                waiting.result(0.2)
            assert read_frame(encoded(lesion()), 8).width == 160
            worker.kill()
        assert waiting.result(30)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP", "DICOM"])
def test_a_picture_that_memory_cannot_hold_is_refused(memory, kind):
    data = dicom_bytes(dicom(lesion())) if kind == "DICOM" else encoded(lesion(), kind)
    assert not must_queue(data, 64) and not must_queue(data[:30], 64)
    memory(50_000)
    assert must_queue(data, 64)
    with pytest.raises(ImageError, match="not enough memory"):
        read_frame(data, 64)


def test_deflated_dicom_is_charged_before_it_is_inflated(memory, monkeypatch):
    data = dicom_bytes(deflated())
    (still,) = dicom_stills(Input("a.dcm", data, "dicom"))
    assert still.content is data
    monkeypatch.delattr("pydicom.dcmread")
    memory(100_000)
    assert must_queue(data, 64)
    with pytest.raises(ImageError, match="not enough memory"):
        read_frame(data, 64)


def test_a_large_picture_is_the_same_in_bands(monkeypatch):
    alpha = np.broadcast_to(
        np.arange(120, dtype=np.uint8)[:, None, None] // 60 * 255, (120, 160, 1)
    )
    data = encoded(np.dstack([photo(), alpha]))
    whole = read_picture(data).pixels
    monkeypatch.setattr(photos, "FEW_PIXELS", 100)
    monkeypatch.setattr(photos, "_BAND_PIXELS", 160 * 7)
    assert np.array_equal(read_picture(data).pixels, whole)
    exact = cv2.resize(whole, (32, 32), interpolation=cv2.INTER_AREA)
    assert np.abs(read_frame(data, 32).frame.astype(int) - exact).max() <= 1


@pytest.mark.parametrize("shape", [(3, 60_000, 3), (60_000, 3, 3)])
def test_a_thin_strip_takes_little_memory(shape):
    tracemalloc.start()
    frame = read_frame(np.full(shape, 99, np.uint8), 224).frame
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * MIB and (frame == 99).all()
