"""Real Ray clusters on loopback, with the shipped model."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import psutil
import pytest

from tests.runtime.pictures import (
    dicom,
    dicom_bytes,
    encoded,
    lesion,
    read_rows,
    save,
    tree,
    wait_until,
    write_video,
)
from tests.tiny import trt_skin
from trt_skin import synthetic

SOURCES = ("in", "set.zip", "set.tar", "absent.jpg")
OPTIONS = ("--backend=onnxruntime", "--device=cpu", "--features", "--overlays")
OPTIONS += ("--threshold=0.0001", "--pixel-size=0.02")
CLUSTER = """
from trt_skin.cluster.connection import connected
with connected("local"):
    import ray
    print(ray.get_runtime_context().gcs_address, flush=True)
    input()
"""
FEW_RETRIES = """
from trt_skin.cli.main import main
from trt_skin.cluster import plan
plan.RETRIES = 1
main()
"""
FATAL = """
import os, sys
def crash(event, arguments):
    if event == "open" and os.path.basename(str(arguments[0])).startswith("fatal."):
        os._exit(11)
if "infer" not in sys.orig_argv:
    sys.addaudithook(crash)
"""
PATIENCE = 240


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A working folder with inputs of every kind, and a local run's results in `whole`."""
    folder = tmp_path_factory.mktemp("ray")
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as short:
        patch.chdir(folder)
        patch.setenv("HOME", str(folder))  # Ray keeps a token there
        patch.setenv("RAY_TMPDIR", short)  # it holds sockets, whose paths have a limit
        patch.setenv("TRT_SKIN_THREADS", "2")
        patch.delenv("RAY_ADDRESS", raising=False)
        drawn = [cv2.resize(synthetic.draw(seed, 200, 150)[0], (160, 120)) for seed in range(5)]
        for number in range(90):
            name = f"in/{number % 3}/{number // 6}.{'png' if number % 2 else 'jpg'}"
            save(Path(name), encoded(np.roll(drawn[number % 5], number // 5, axis=1)))
        save(Path("in/1/damaged.jpg"), b"")
        save(Path("in/1/frames.dcm"), dicom_bytes(dicom(np.stack([lesion(1), lesion(2)]))))
        write_video(Path("in/0/clip.mp4"), range(0, 40, 10))
        with zipfile.ZipFile("set.zip", "w") as zipped, tarfile.open("set.tar", "w") as tarred:
            for path in sorted(Path("in/2").iterdir())[:3]:
                zipped.write(path), tarred.add(path)
        trt_skin("infer", *SOURCES, *OPTIONS, "-o", "whole", status=1)
        yield folder


@pytest.fixture
def start(place):
    processes = []

    def run(*words):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        processes.append(psutil.Popen([sys.executable, *words], text=True, **pipes))
        return processes[-1]

    yield run
    for process in reversed(processes):
        with process, suppress(psutil.NoSuchProcess):
            for each in (*process.children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    each.kill()


def infer(start, output, *more):
    return start("-m", "trt_skin", "infer", *SOURCES, *OPTIONS, "-o", output, *more)


def records(folder):
    journal = Path(folder, "journal.jsonl")
    return journal.read_bytes().count(b'"is":"answer"') if journal.exists() else 0


def under_way(process, folder):
    wait_until(lambda: records(folder) >= 8 or process.poll() is not None, PATIENCE)
    assert process.poll() is None, process.stderr.read()


def facts(processes, ask):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            yield process, ask(process)


def test_a_private_cluster_loses_nothing_with_a_worker_and_leaves_nothing_behind(start):
    run = infer(start, "killed", "--ray")
    under_way(run, "killed")
    family = run.children(recursive=True)
    titles = dict(facts(family, lambda process: " ".join(process.cmdline())))
    actors = [process for process, title in titles.items() if title.startswith("ray::MapWorker")]
    assert len(actors) == 2
    actors[0].kill()
    assert records("killed") < records("whole")

    assert not any("dashboard.py" in title for title in titles.values())
    sockets = [
        s for _, found in facts([run, *family], psutil.Process.net_connections) for s in found
    ]
    hosts = {end.ip.removeprefix("::ffff:") for s in sockets for end in (s.laddr, s.raddr) if end}
    assert hosts and hosts <= {"127.0.0.1", "::1"}
    raylet = next(process for process in family if "raylet" in titles.get(process, "")[:200])
    assert raylet.environ()["RAY_USAGE_STATS_ENABLED"] == "0"

    printed = run.communicate(timeout=PATIENCE)[1]
    assert run.returncode == 1 and "damaged.jpg: the file is empty" in printed, printed
    assert "Traceback" not in printed and "Warning" not in printed
    assert tree(Path("killed")) == tree(Path("whole"))
    wait_until(lambda: all(s == "zombie" for _, s in facts(family, psutil.Process.status)), 30)


def test_a_stopped_run_on_a_running_cluster_resumes_to_the_same_files(start, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    cluster = start("-c", CLUSTER)
    address = cluster.stdout.readline().strip()
    assert address.startswith("127.0.0.1:")

    run = infer(start, "stopped", "--ray", address)
    under_way(run, "stopped")
    run.send_signal(signal.SIGTERM)
    printed = run.communicate(timeout=PATIENCE)[1]
    assert run.returncode == 130, printed
    assert "--resume" in printed and "Traceback" not in printed
    assert len(read_rows(Path("stopped"))) == records("stopped") < records("whole")

    # Leave a few images to do, and one frame of a video.
    shutil.copytree("whole", "most")
    for mask in ("0/clip.mp4/000002", "2/3", "set.zip/in/2/0"):
        os.remove(next(Path("most/masks").glob(f"**/{mask}_segmentation.png")))
    run = infer(start, "most", "--resume", "--ray", address)
    printed = run.communicate(timeout=PATIENCE)[1]
    assert f"{records('whole') - 5} done before" in printed  # the two errors are tried again
    assert tree(Path("most")) == tree(Path("whole"))
    cluster.communicate("\n", timeout=PATIENCE)

    trt_skin("infer", *SOURCES, *OPTIONS, "-o", "stopped", "--resume", status=1)
    assert tree(Path("stopped")) == tree(Path("whole"))


def test_an_input_that_crashes_every_worker_gets_an_error_row(start, monkeypatch):
    save(Path("hook/sitecustomize.py"), FATAL.encode())
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("hook"), os.pathsep)
    for name in ("a.png", "fatal.png", "z.png"):
        save(Path("risky", name))
    write_video(Path("risky/fatal.mp4"), range(3))
    run = start("-m", "trt_skin", "infer", "risky", *OPTIONS, "-o", "survived", "--ray")
    printed = run.communicate(timeout=PATIENCE)[1]
    assert run.returncode == 1 and "Traceback" not in printed, printed
    errors = [row["error"][:20] for row in read_rows(Path("survived"))]
    assert errors == ["", "it crashed 3 workers", "it crashed 3 workers", ""]


def test_a_cluster_that_kills_every_actor_ends_the_run_with_its_cause(start):
    run = start("-c", FEW_RETRIES, "infer", "in/0/clip.mp4", *OPTIONS, "-o", "given-up", "--ray")

    def kill_whoever_works():
        with suppress(psutil.NoSuchProcess):
            for process, title in facts(run.children(recursive=True), psutil.Process.cmdline):
                if re.match(r"ray::MapWorker.*\.submit|ray::MapBatches", " ".join(title)):
                    process.kill()
        return run.poll() is not None

    wait_until(kill_whoever_works, PATIENCE)
    (last,) = [line for line in run.stderr.read().splitlines() if "Error" in line]
    assert run.returncode == 2 and "Ray gave up" in last and "--resume" in last
