"""Output folders as trt-skin 0.1.0 wrote them: its own code is taken from git, and run."""

import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.runtime.conftest import REPOSITORY
from tests.runtime.pictures import (
    dicom,
    dicom_bytes,
    encoded,
    lesion,
    read_rows,
    red_of,
    save,
    tree,
    write_video,
)
from trt_skin import system
from trt_skin.bundle import Bundle
from trt_skin.outputs import migration
from trt_skin.outputs.migration import COMMIT

EVERYTHING = ["--jsonl", "--features", "--gallery", "--video", "--overlays"]
SOURCES = ["in", "set.zip", "in/1.png"]
OLD_RUNS = """
import json, os, sys
from pathlib import Path
import trt_skin.model
from tests.runtime import fake
from trt_skin.bundle import Thresholds
from trt_skin.cli import main

assert Path(trt_skin.model.__file__).is_relative_to(sys.argv[1])
trt_skin.model.open_backend = fake.open_backend
bundle = fake.write_bundle(Path("bundle").absolute(), thresholds=Thresholds(0.002, 0.2, 0.5))
for folder, words in json.loads(sys.argv[2]):
    os.chdir(folder)
    try:
        main(["infer", "--model", str(bundle.folder), *words])
    except SystemExit as end:
        assert end.code in (0, 1)
"""
PROJECTS = {
    "whole": [[*SOURCES, "-o", "out", *EVERYTHING]],
    "shards": [["in", "-o", "out", "--shard", f"{shard}/2"] for shard in range(2)],
    "resumed": [["in/2.png", "-o", "out"], ["in", "-o", "out", "--resume"]],
    **{name: [["in", "-o", "out"]] for name in ("changed", "moved", "copied", "other", "cut")},
    **{name: [["in", "-o", "out"]] for name in ("damaged", "shipped")},
    "inside": [["in", "-o", "in", "--overlays"]],
    "absolute": [["{}/in", "-o", "out"]],
    "p": [["in/1.png", "-o", "../shared"]],
}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """A folder of projects, each for one test, and the bundle that they were run with."""
    base = tmp_path_factory.mktemp("projects")
    code = base / "0.1.0"
    words = ["git", "archive", "--format=zip", COMMIT, "runtime", "tests/runtime/fake.py"]
    try:
        archive = subprocess.run(words, cwd=REPOSITORY, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a clone that has commit {COMMIT}")
    zipfile.ZipFile(io.BytesIO(archive)).extractall(code)
    for package in ("tests", "tests/runtime"):
        (code / package / "__init__.py").touch()
    runs = []
    for name, calls in PROJECTS.items():
        for red in (1, 2, 200):
            save(base / name / f"in/{red}.png", red)
        runs += [(str(base / name), [w.format(base / name) for w in call]) for call in calls]
    save(base / "whole/in/damaged.jpg", b"")
    save(base / "whole/in/stills.dcm", dicom_bytes(dicom(np.stack([lesion(3), lesion(4)]))))
    write_video(base / "whole/in/clip.mp4", range(0, 40, 10))
    with zipfile.ZipFile(base / "whole/set.zip", "w") as members:
        members.writestr("a/5.png", encoded(lesion(5)))
    path = os.pathsep.join(map(str, [code, code / "runtime"]))
    words = [sys.executable, "-c", OLD_RUNS, code, json.dumps(runs)]
    subprocess.run(words, cwd=base, env={**os.environ, "PYTHONPATH": path}, check=True)
    return base


@pytest.fixture
def run(old, infer, monkeypatch):
    def in_project(name, *arguments, status=0):
        monkeypatch.chdir(old / name)
        return infer("--model", old / "bundle", *arguments, status=status).stderr

    return in_project


def copy_with_times(source, target):
    def copy(one, other):
        shutil.copyfile(one, other)
        shutil.copystat(one, other)

    shutil.copytree(source, target, copy_function=copy)


def reds(folder="out"):
    return [red_of(row) for row in read_rows(Path(folder))]


def test_a_folder_with_every_output_resumes_to_a_fresh_runs_files(run):
    printed = run("whole", *SOURCES, "-o", "out", *EVERYTHING, "--resume", status=1)
    assert "4 ok, 1 error, 7 done before" in printed  # a video is done again, to be steadied
    run("whole", *SOURCES, "-o", "fresh", *EVERYTHING, status=1)
    ours, fresh = tree(Path("out")), tree(Path("fresh"))
    assert ours.keys() == fresh.keys()
    assert all(name.endswith((".jpg", ".html")) for name in fresh if ours[name] != fresh[name])
    assert {row["suspicious"] for row in read_rows(Path("out"))} == {"true", "false", ""}


@pytest.mark.parametrize("name", ["shards", "resumed"])
def test_shards_and_moved_rows_keep_their_order(run, name):
    assert "3 done before" in run(name, "in", "-o", "out", "--resume")
    assert reds() == [1, 2, 200]
    run(name, "in/2.png", "-o", "out", "--overwrite")
    assert [path.name for path in Path("out/masks").iterdir()] == ["2_segmentation.png"]


def test_an_input_that_is_newer_than_its_mask_is_done_again(old, run):
    save(old / "changed/in/2.png", 9)
    assert "1 ok, 2 done before" in run("changed", "in", "-o", "out", "--resume")
    assert reds() == [1, 9, 200]


@pytest.mark.parametrize(
    ("name", "carry"),
    [("moved", shutil.move), ("copied", copy_with_times), ("absolute", shutil.move)],
)
def test_a_project_that_has_moved_keeps_its_rows(old, run, name, carry):
    carry(old / name, old / f"{name} again")
    assert "3 done before" in run(f"{name} again", "in", "-o", "out", "--resume")
    assert reds() == [1, 2, 200]


def test_the_same_path_from_another_working_folder_is_another_input(old, run):
    os.utime(save(old / "q/in/1.png", 9), (0, 0))
    run("q", "in/1.png", "-o", "../shared", "--resume")
    assert reds("../shared") == [1, 9]


def test_its_files_are_left_out_of_a_listing(old, run, model):
    assert len(list(model.stream(old / "inside/in"))) == 3
    assert "3 done before" in run("inside", "in", "-o", "in", "--overlays", "--resume")
    assert reds("in") == [1, 2, 200]


def test_a_line_that_a_crash_cut_short_is_passed_over(old, run):
    journal = old / "cut/out/journal.jsonl"
    *lines, last = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join(lines) + last[:50])
    (journal.parent / json.loads(last)["files"][0]).unlink()
    assert "1 ok, 2 done before" in run("cut", "in", "-o", "out", "--resume")


def test_a_damaged_row_is_done_again(old, run):
    journal = old / "damaged/out/journal.jsonl"
    journal.write_bytes(journal.read_bytes().replace(b'"ok"', b'"oc"', 1))
    assert "1 ok, 2 done before" in run("damaged", "in", "-o", "out", "--resume")


def test_another_model_or_threshold_is_refused(old, run, infer, monkeypatch):
    monkeypatch.chdir(old / "other")
    journal = Path("out/journal.jsonl").read_bytes()
    message = infer("in", "-o", "out", "--resume", status=2).stderr
    assert "another model's" in message and "--overwrite" in message
    assert COMMIT not in message  # the user's own model is not to be found there
    message = run("other", "in", "-o", "out", "--resume", "--threshold", "0.1", status=2)
    assert "--threshold 0.5" in message
    assert Path("out/journal.jsonl").read_bytes() == journal
    infer("in/2.png", "-o", "out", "--overwrite")
    assert set(tree(Path("out"))) - {".lock"} == {"results.csv", "masks/2_segmentation.png"}


def test_a_folder_of_the_model_that_was_shipped_is_refused_with_the_way_to_it(
    old, run, infer, monkeypatch
):
    assert Bundle.open(old / "0.1.0/runtime/trt_skin/shipped").digest == migration.SHIPPED_DIGEST
    monkeypatch.setattr(migration, "SHIPPED_DIGEST", Bundle.open(old / "bundle").digest)
    monkeypatch.chdir(old / "shipped")
    for _ in ("as 0.1.0 wrote it", "once it is converted"):
        message = infer("in", "-o", "out", "--resume", status=2).stderr
        assert f"checkout {COMMIT}" in message and "runtime/trt_skin/shipped" in message
        assert "3 done before" in run("shipped", "in", "-o", "out", "--resume")
    assert COMMIT not in run("shipped", "in", "-o", "out", "--resume", "--jsonl", status=2)


def test_the_way_to_the_old_model_begins_where_trt_skin_was_installed_from(tmp_path, monkeypatch):
    def advice(**noted):
        installed = SimpleNamespace(read_text=lambda _: json.dumps(noted) if noted else None)
        monkeypatch.setattr(system, "distribution", lambda _: installed)
        return migration.how_to_get_the_bundle()

    remote, clone = "https://example.org/trt-skin.git", tmp_path / "a clone"
    assert f"git clone {remote} " in advice(url=remote, vcs_info={"vcs": "git"})
    assert "git clone REPOSITORY " in advice()
    assert "git clone REPOSITORY " in advice(url=f"{remote}/a.whl", archive_info={})
    assert "git clone REPOSITORY " in advice(url=clone.as_uri(), dir_info={})
    (clone / ".git").mkdir(parents=True)
    assert f"git clone {clone.as_uri()} " in advice(url=clone.as_uri(), dir_info={})
