"""Worker processes: with a back end each, as on a CPU, and sharing one, as on a GPU."""

import errno
import io
import itertools
import logging
import os
import subprocess
import sys
import tarfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from tests.runtime.conftest import interrupt
from tests.runtime.fake import FakeBackend
from tests.runtime.pictures import (
    dicom,
    dicom_bytes,
    encoded,
    lesion,
    save,
    tree,
    wait_until,
    write_video,
)
from tests.tiny import trt_skin as run_command
from trt_skin import TrtSkinError, system
from trt_skin.backends.cuda import library
from trt_skin.bundle import SHIPPED
from trt_skin.model import Model, load
from trt_skin.sources.inputs import Input, LazyContent, Task
from trt_skin.sources.listing import Listing
from trt_skin.workers import pool
from trt_skin.workers.child import Notes
from trt_skin.workers.chunks import CHUNK_BYTES, Chunker


@pytest.fixture(params=["own", "shared"])
def model(request, fake_bundle):
    if request.param == "own":
        made = Model(fake_bundle, FakeBackend(), reopen=FakeBackend)
    else:
        made = Model(fake_bundle, FakeBackend(batch_size=8))
    with made:
        yield made
    assert not workers()


def workers(parent=None):
    found = []
    for child in (parent or psutil.Process()).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * ("trt_skin.workers" in child.cmdline())
    return found


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def tasks(count):
    return [Task(Input(str(red), encoded(lesion(red)))) for red in range(count)]


def answers(model, tasks, finish, count=2):
    return itertools.chain.from_iterable(model.answer(tasks, finish, Listing(()), workers=count))


def red_or_error(work):
    return work.result.error or work.result.features[0]


def test_workers_answer_every_kind_of_input_as_threads_do(model, tmp_path):
    paths = [save(tmp_path / "in" / f"{red:02}.png", red) for red in range(40)]
    save(tmp_path / "in/07-empty.jpg", b"")
    save(tmp_path / "in/09.dcm", dicom_bytes(dicom(np.stack([lesion(1), lesion(2)]))))
    write_video(tmp_path / "in/20.mp4", range(0, 50, 10))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped:
        zipped.write(paths[3], "a.png")
    with tarfile.open(tmp_path / "a.tar", "w") as tarred:
        tarred.add(paths[4], "a.png")

    def facts(count):
        held = [lesion(5)[::-1], encoded(lesion(6)), io.BytesIO(encoded(lesion(7))), 8]
        named = [tmp_path / name for name in ("in", "a.zip", "a.tar", "absent.jpg")]
        sources = [*named, *held, Image.fromarray(lesion(9))]
        return [
            (result.to_dict(), result.error or (result.mask.tobytes(), result.features.tobytes()))
            for result in model.stream(sources, bgr=True, workers=count)
        ]

    assert facts(2) == facts(0) and len(facts(0)) == 56


def test_a_list_fills_the_shared_batches_and_no_frame_is_run_twice(fake_bundle):
    model = Model(fake_bundle, FakeBackend(batch_size=8))
    assert list(answers(model, tasks(100), red_or_error)) == list(range(100))
    assert sorted(model.backend.batches) == [4] + [8] * 12


def test_a_generator_is_answered_at_once_and_read_only_a_little_ahead(model):
    answered, counter = threading.Semaphore(0), itertools.count()

    def conversation():
        for red in range(10):
            yield lesion(red)
            assert answered.acquire(timeout=60)
        yield from (lesion() for _ in counter)

    results = model.stream(conversation(), workers=1)
    for red in range(10):
        assert next(results).features[0] == red
        answered.release()
    time.sleep(0.3)
    assert next(counter) < 300 * (system.core_count() + 2)
    results.close()
    assert not workers()


def test_closing_the_model_ends_its_workers_and_their_stream(model):
    results = model.stream(itertools.repeat(lesion()), workers=1)
    next(results)
    assert workers()
    model.close()
    assert not workers()
    with pytest.raises(TrtSkinError, match="closed"):
        next(results)


def crashing(marks, work):
    """Input 13 kills its worker every time, and input 30 only twice."""
    source = work.input.source
    if not work.result.error and source in ("13", "30"):
        with open(marks / source, "ab") as file:
            if source == "13" or file.tell() < 2:
                file.write(b".")
                file.flush()
                os._exit(9)
    return red_or_error(work)


def test_a_dead_worker_costs_no_row_and_only_a_fatal_input_gets_an_error(model, tmp_path):
    found = list(answers(model, tasks(40), partial(crashing, tmp_path)))
    assert "crashed 3 workers in a row (exit status 9)" in found.pop(13)
    assert found == [*range(13), *range(14, 40)] and (tmp_path / "30").read_bytes() == b".."


def failing(work):
    if work.input.source == "20":
        logging.getLogger("trt_skin.outputs").warning("%d%% full", 100)
        raise OSError(errno.ENOSPC, "no space")
    return red_or_error(work)


def test_a_workers_log_and_exception_reach_the_caller_after_the_earlier_results(model, caplog):
    seen = []
    with pytest.raises(OSError, match="no space") as raised:
        seen.extend(answers(model, tasks(40), failing, 1))
    assert seen == list(range(20)) and raised.value.errno == errno.ENOSPC
    assert caplog.messages == ["100% full"]


def test_a_note_goes_with_its_own_reply_though_another_is_sent_first():
    def other_lane():
        with notes.reply() as reply:
            return reply

    with closing(Notes(logging.INFO)) as notes, ThreadPoolExecutor() as lanes, notes.reply() as own:
        logging.getLogger("trt_skin").warning("mine")
        other = lanes.submit(other_lane).result()
    assert (own.notes, other.notes) == ([(logging.WARNING, "mine")], [])


def test_a_failure_of_the_device_or_the_source_is_raised_as_it_is(fake_bundle):
    class Failing(FakeBackend):
        def run(self, frames):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        list(Model(fake_bundle, Failing(batch_size=4)).stream([lesion()] * 9, workers=1))
    results = Model(fake_bundle, FakeBackend()).stream((lesion(1 // n) for n in (1, 0)), workers=1)
    assert next(results).status == "ok"
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.parametrize(
    ("reopen", "kind", "cause"),
    [
        (partial(os._exit, 7), TrtSkinError, r"could not start \(exit status 7\)"),
        (partial(int, "x"), ValueError, "invalid literal"),
    ],
)
def test_a_worker_that_cannot_start_ends_the_stream(fake_bundle, reopen, kind, cause):
    with pytest.raises(kind, match=cause):
        list(Model(fake_bundle, FakeBackend(), reopen=reopen).stream(lesion(), workers=1))
    assert not workers()


@pytest.mark.parametrize("count", [-1, 1.5, "2"])
def test_a_number_of_workers_that_is_none_is_refused(fake_bundle, count):
    with pytest.raises(TrtSkinError, match="give 0 or more"):
        Model(fake_bundle, FakeBackend()).stream(lesion(), workers=count)


SCRIPT = """
import itertools, sys
from tests.runtime.fake import FakeBackend
from tests.runtime.pictures import lesion
from trt_skin.bundle import Bundle
from trt_skin.model import Model

model = Model(Bundle.open(sys.argv[1]), FakeBackend(batch_size=4))
for number, _ in enumerate(model.stream(itertools.repeat(lesion()), workers=2)):
    if number == 20:
        print("under way", flush=True)
"""


def test_a_script_needs_no_main_guard_and_its_workers_die_with_it(fake_bundle, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    words = [sys.executable, tmp_path / "script.py", fake_bundle.folder]
    with subprocess.Popen(words, env=environment, stdout=subprocess.PIPE) as script:
        try:
            assert script.stdout.readline().strip() == b"under way"
            children = psutil.Process(script.pid).children(recursive=True)
            assert len(children) >= 2
            if sys.platform == "linux":
                maps = Path(f"/proc/{script.pid}/maps").read_text()
                assert "/dev/shm" not in maps and "(deleted)" in maps
        finally:
            script.kill()
    wait_until(lambda: all(map(is_gone, children)), 20)


def test_ctrl_c_ends_the_workers_in_silence_and_the_run_resumes(start, infer, tmp_path):
    for red in range(200):
        save(tmp_path / f"in/{red:03}.png", red)
    process = start("in", "-o", "out", "--workers=2", delay=0.05)
    wait_until(lambda: any(tmp_path.glob("out/masks/*.png")))
    children = workers(psutil.Process(process.pid))
    interrupt(process)
    printed = process.communicate(timeout=60)[1]
    assert process.returncode == 130 and "--resume" in printed and "Traceback" not in printed
    assert children and all(map(is_gone, children))
    infer("in", "-o", "out", "--resume")
    infer("in", "-o", "whole")
    assert tree(tmp_path / "out") == tree(tmp_path / "whole")


@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt"])
def test_workers_write_the_same_files_as_threads(backend, tmp_path, monkeypatch, request):
    options = [f"--backend={backend}", "--overlays", "--features", "--gallery"]
    if backend == "tensorrt":
        pytest.importorskip("cuda.bindings")
        from tests.gpu.fake.machine import FakeMachine

        monkeypatch.setenv("TRT_SKIN_CACHE", str(tmp_path / "cache"))
        FakeMachine(monkeypatch).add_tensorrt()
        request.addfinalizer(library.load_library.cache_clear)
    monkeypatch.chdir(tmp_path)
    run_command("samples", "in", "--count", 5)
    for count in (0, 2):
        run_command("infer", "in", "-o", count, "--workers", count, *options)
    assert tree(tmp_path / "2") == tree(tmp_path / "0")
    assert len(list(tmp_path.glob("2/masks/*.png"))) == 5


def test_workers_heed_the_callers_limit_on_pixels(model, monkeypatch):
    images = [encoded(lesion(1, side, side), "WEBP") for side in (32, 64)]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 32 * 32)
    small, large = model.stream(images, workers=1)
    assert small.error is None and "too large" in large.error


def test_workers_find_the_model_after_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(SHIPPED.parent)
    with load(f"./{SHIPPED.name}", backend="onnxruntime", device="cpu") as model:
        monkeypatch.chdir(tmp_path)
        (result,) = model.stream([lesion()], workers=1)
        assert result.familiarity == pytest.approx(model.predict(lesion()).familiarity, abs=1e-4)
        assert result.error is None


def test_a_chunk_holds_few_images_that_are_large():
    image = LazyContent(partial(bytes, bytes(CHUNK_BYTES // 2)))
    large = (Task(Input("a.tar/a", image)) for _ in range(6))
    chunks = Chunker(large, 2, 32, ready=True, videos=False)
    assert [len(chunk.tasks) for chunk in chunks] == [2, 2, 2]


@pytest.mark.parametrize(
    ("cores", "gigabytes", "content", "count", "pace", "expected"),
    [
        (8, 16, "a.jpg", 999, "ready", [(999, 0)]),
        (8, 16, "a.jpg", 5000, "ready", [(5000, 8)]),
        (8, 2, "a.jpg", 5000, "ready", [(5000, 3)]),
        (1, 16, "a.jpg", 5000, "ready", [(5000, 0)]),
        (128, 512, "a.jpg", 1600, "ready", [(1600, 50)]),
        (8, 16, "a.jpg", 5000, "waiting", [(1000, 0), (4000, 8)]),
        (8, 16, b"in memory", 1200, "ready", [(1000, 0), (200, 8)]),
        (8, 16, b"in memory", 5, "waiting", [(5, 0)]),
    ],
)
def test_workers_are_chosen_by_cores_memory_and_the_size_of_the_job(
    monkeypatch, cores, gigabytes, content, count, pace, expected
):
    monkeypatch.setenv("TRT_SKIN_THREADS", str(cores))
    monkeypatch.setattr(pool, "memory_limit", lambda: gigabytes << 30)
    runs = pool.shares([Task(Input("a", content))] * count, pace)
    assert [(len(list(run)), workers) for run, workers in runs] == expected


def test_a_stream_that_moves_from_threads_to_workers_keeps_its_order(model, monkeypatch):
    monkeypatch.setenv("TRT_SKIN_THREADS", "2")
    monkeypatch.setattr(pool, "WORTH_WORKERS", 5)
    results = model.stream((lesion(red) for red in range(12)), workers=None)
    assert [result.features[0] for result in itertools.islice(results, 12)] == list(range(12))
    assert workers() and not list(results)


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"cpu.max": "250000 100000", "memory.max": "4096"}),
        (
            "0::/a/b",
            {"a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}
            | {"a/b/memory.max": "4096", "a/memory.max": "max"},
        ),
        (
            "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1",
            {"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "50000"}
            | {"memory/memory.limit_in_bytes": "4096"},
        ),
    ],
)
def test_a_containers_limits_are_heeded(monkeypatch, tmp_path, groups, files):
    for name, text in {"own": groups, **files}.items():
        save(tmp_path / name, f"{text}\n".encode())
    monkeypatch.setattr(system, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(system, "_GROUPS", tmp_path)
    monkeypatch.setattr(system, "_core_quotas", system._core_quotas.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.delenv("TRT_SKIN_THREADS", raising=False)
    assert (system.core_count(), system.memory_limit.__wrapped__()) == (3, 4096)
