"""What can be checked without a cluster."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runtime import fake
from tests.runtime.conftest import fake_bundle, infer  # noqa: F401
from tests.runtime.pictures import read_rows, save, tree
from trt_skin.cluster.plan import Actors, chunks, plan_actors
from trt_skin.cluster.worker import Chunk, Job, Worker
from trt_skin.errors import TrtSkinError
from trt_skin.outputs.folder import OutputFolder
from trt_skin.outputs.options import OutputOptions
from trt_skin.sources import Item

# ruff: noqa: F811

MIXED = [{"CPU": 8}, {"CPU": 16, "GPU": 4}, {"CPU": 6, "GPU": 1}, {}]


@pytest.mark.parametrize(
    ("nodes", "device", "cores", "expected"),
    [
        (MIXED, (), None, Actors(5, 4, 1)),
        (MIXED, ("cuda",), 8, Actors(2, 8, 1)),
        (MIXED, ("cpu",), None, Actors(30, 1, 0)),
        ([{"CPU": 6}] * 2, (), 4, Actors(2, 4, 0)),
        (MIXED, ("cuda:1",), None, "CUDA_VISIBLE_DEVICES"),
        ([{"CPU": 2}], ("cuda",), None, "has no GPU"),
        ([{"CPU": 2}] * 2, (), 3, "lower --actor-cores"),
    ],
)
def test_an_actor_for_each_gpu_or_share_of_cores(nodes, device, cores, expected):
    options = {"device": device, "backend": "auto"}
    if isinstance(expected, str):
        with pytest.raises(TrtSkinError, match=expected):
            plan_actors(nodes, options, cores)
    else:
        assert plan_actors(nodes, options, cores) == expected


def test_chunks_hold_every_input_once_and_grow_to_a_limit():
    actors, names = Actors(2, 1, 0), [f"{number}.jpg" for number in range(2000)]
    made = list(chunks(((Item(name, name), set()) for name in names), actors))
    assert [item.content for c in made for item in c.inputs] == [str(Path.cwd() / n) for n in names]
    assert len(made[0].inputs) < max(len(chunk.inputs) for chunk in made) == actors.chunk_size


@pytest.mark.parametrize(("folder", "cause"), [("elsewhere", "cannot see"), (".", "another model")])
def test_a_worker_that_is_set_up_otherwise_says_so(
    fake_bundle, tmp_path, monkeypatch, folder, cause
):
    monkeypatch.setattr("trt_skin.model.open_backend", fake.open_backend)
    monkeypatch.setenv("TRT_SKIN_THREADS", "1")
    worker = Worker(
        Job({"model": fake_bundle.folder}, "other", OutputOptions(), tmp_path / folder, 1)
    )
    with worker._for_life:
        assert cause in str(worker._report(Chunk()).error)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--ray", "in", "-o", "out"], "put --ray last"),
        (["in", "--ray"], "add -o DIR"),
        (["in", "-o", "out", "--actor-cores=2"], "add --ray"),
        (["in", "-o", "out", "--watch", "--ray"], "fixed list"),
        (["in", "-o", "out", "--ray"], "'ray' extra"),
    ],
)
def test_a_wrong_call_is_one_line(infer, monkeypatch, arguments, cause):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.setattr("os.environ", {})
    save(Path("in/a.png"))
    (line,) = infer(*arguments, status=2).stderr.splitlines()
    assert cause in line and not Path("out").exists()


def test_an_address_that_nothing_answers_is_one_line(tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        words = ["infer", save(tmp_path / "a.png"), "-o", tmp_path / "out"]
        words.append(f"--ray=127.0.0.1:{silent.getsockname()[1]}")
        done = subprocess.run([sys.executable, "-m", "trt_skin", *words], capture_output=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and b"cannot reach the Ray cluster" in line


def test_a_long_run_that_is_stopped_writes_its_table_without_reading_the_journals(
    infer, monkeypatch
):
    for red, name in enumerate(["=1.png", "a,b.png", "c\nd.png", "e.png", "é.png", "z.png"]):
        save(Path("in", name), red)
    options = ("--features", "--gallery")
    infer("in", "-o", "whole", *options)
    infer("in", "-o", "out", "--shard=1/2", *options)
    calls = []

    def interrupted(*_):
        calls.append(1)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("trt_skin.cli.run._FEW_ROWS", 5)
        patch.setattr(OutputFolder, "publish", interrupted)
        assert "6 rows" in infer("in", "-o", "out", "--shard=0/2", *options, status=130).stderr
    assert len(calls) == 1 and not Path("out/features.npy").exists()
    assert len(read_rows(Path("out"))) == 6
    assert Path("out/results.csv").read_bytes() == Path("whole/results.csv").read_bytes()
    infer("in", "-o", "out", "--shard=0/2", "--resume", *options)
    assert tree(Path("out")) == tree(Path("whole"))
