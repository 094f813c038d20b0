"""What can be checked without a cluster."""

import os
import pickle
import shutil
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.runtime import fake
from tests.runtime.conftest import fake_bundle, infer  # noqa: F401
from tests.runtime.pictures import save, write_video
from trt_skin.cluster import connection
from trt_skin.cluster.actor import Actor, ModelSpec
from trt_skin.cluster.plan import Actors, chunks, plan_actors
from trt_skin.errors import TrtSkinError
from trt_skin.sources.inputs import Input, Task
from trt_skin.sources.listing import Listing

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
    made = list(chunks((Task(Input(name, name)) for name in names), actors))
    paths = [task.input.content for chunk in made for task in chunk]
    assert paths == [str(Path.cwd() / name) for name in names]
    assert len(made[0]) < max(map(len, made)) == actors.chunk_size


@pytest.mark.parametrize(("folder", "cause"), [("elsewhere", "cannot see"), (".", "another model")])
def test_an_actor_that_is_set_up_otherwise_says_so(
    fake_bundle, tmp_path, monkeypatch, folder, cause
):
    monkeypatch.setattr("trt_skin.model.open_backend", fake.open_backend)
    monkeypatch.setenv("TRT_SKIN_THREADS", "1")
    monkeypatch.setattr("trt_skin.decode.budget.join", lambda token: None)
    spec = ModelSpec({"model": fake_bundle.folder}, "other", 1, str(tmp_path), tmp_path / folder)
    with pytest.raises(TrtSkinError, match=cause):
        spec.load()


def facts(work):
    return os.getpid(), work.result.suspicious, work.result.spacing


@pytest.mark.parametrize("restarted", [False, True])
def test_an_actor_takes_the_options_and_once_restarted_keeps_inputs_out_of_its_process(
    fake_bundle, tmp_path, monkeypatch, restarted
):
    monkeypatch.setattr("trt_skin.model.open_backend", fake.open_backend)
    monkeypatch.setenv("TRT_SKIN_THREADS", "1")
    monkeypatch.setattr("trt_skin.decode.budget.join", lambda token: None)
    monkeypatch.setattr("trt_skin.cluster.actor.was_restarted", lambda: restarted)
    options = {"model": fake_bundle.folder, "threshold": 0.99, "pixel_size": 0.5}
    spec = ModelSpec(options, fake_bundle.digest, 1, str(tmp_path), tmp_path)
    clip = Input("a", str(write_video(tmp_path / "a.mp4", [1, 2])), "video")
    chunks = [[Task(Input("b", str(save(tmp_path / "b.png"))))], [Task(clip)]]
    for kind in ("zip", "tar"):  # their members travel twice: to the actor, and on to its worker
        archive = shutil.make_archive(str(tmp_path / "set"), kind, tmp_path, "b.png")
        chunks.append([Task(member) for member in Listing([archive]).inputs()])
    with closing(Actor(spec, facts, False)) as actor:
        replies = actor({"chunk": list(map(pickle.dumps, chunks))})["reply"]
    assert [pickle.loads(reply).error for reply in replies] == [None] * 4
    values = [value for reply in map(pickle.loads, replies) for value in reply.values]
    ((process, *rest),) = set(values)
    assert len(values) == 5 and rest == [False, (0.5, 0.5)]
    assert (process != os.getpid()) == restarted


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
    assert cause in line and not list(Path().glob("out/*"))


def test_a_cluster_that_does_not_start_here_is_one_line(infer, monkeypatch):
    ray = SimpleNamespace(shutdown=lambda: None)
    monkeypatch.setattr(connection, "_import_ray", lambda on_loopback: ray)
    monkeypatch.setattr(connection, "_start", Mock(side_effect=Exception("timed out\nat length")))
    message = infer(save(Path("a.png")), "-o", "out", "--ray", "local", status=2).stderr
    assert message.startswith("Error: Ray could not start (timed out): try again")


def test_an_address_that_nothing_answers_is_one_line(tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        words = ["infer", save(tmp_path / "a.png"), "-o", tmp_path / "out"]
        words.append(f"--ray=127.0.0.1:{silent.getsockname()[1]}")
        done = subprocess.run([sys.executable, "-m", "trt_skin", *words], capture_output=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and b"cannot reach the Ray cluster" in line
