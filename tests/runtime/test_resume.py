import errno
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.runtime.conftest import copy_folder, interrupt
from tests.runtime.fake import write_bundle
from tests.runtime.pictures import (
    dicom,
    dicom_bytes,
    lesion,
    read_rows,
    red_of,
    save,
    tree,
    wait_until,
    write_video,
)

EVERYTHING = ("--jsonl", "--features", "--gallery", "--video")


@pytest.fixture
def unbroken(infer):
    """The files of a whole run over images, clashing names, a damaged file, frames and a repeat."""
    for red in range(24):
        save(Path(f"in/{red % 3}/{red // 6}.{'png' if red % 2 else 'jpg'}"), red)
    save(Path("in/1/damaged.jpg"), b"")
    save(Path("in/1/frames.dcm"), dicom_bytes(dicom(np.stack([lesion(1), lesion(2)]))))
    write_video(Path("in/1/clip.mp4"), range(0, 80, 10))
    infer("in", "in/0/0.jpg", "-o", "whole", *EVERYTHING, status=1)
    return tree(Path("whole"))


def finish(infer, *more):
    infer("in", "in/0/0.jpg", "-o", "out", "--resume", *EVERYTHING, *more, status=1)
    return tree(Path("out"))


def records(folder="out"):
    journal = Path(folder, "journal.jsonl")
    return journal.read_bytes().count(b'{"is":"answer"') if journal.exists() else 0


@pytest.mark.parametrize("stopper", [subprocess.Popen.kill, interrupt])
def test_a_stopped_run_resumes_to_the_same_files(infer, start, unbroken, stopper):
    process = start("in", "in/0/0.jpg", "-o", "out", *EVERYTHING, delay=0.1)
    wait_until(lambda: records() >= 5)
    stopper(process)
    _, printed = process.communicate(timeout=20)
    if stopper is interrupt:
        assert process.returncode == 130 and "--resume" in printed and "Traceback" not in printed
        assert len(read_rows(Path("out"))) == records()
    assert records() < records("whole")
    assert finish(infer) == unbroken


@pytest.mark.parametrize("seed", range(5))
def test_any_remains_of_a_crash_resume_to_the_same_files(infer, unbroken, seed):
    chance = random.Random(seed)
    copy_folder("whole", "out")
    lines = Path("out/journal.jsonl").read_bytes().splitlines(keepends=True)
    first = next(n for n, line in enumerate(lines) if b'"is":"answer"' in line)
    answers = [line for line in lines if b'"is":"answer"' in line]
    chance.shuffle(answers)
    body = b"".join(answers)
    remains = b"".join(lines[:first]) + body[: chance.randrange(len(body))]
    Path("out/journal.jsonl").write_bytes(remains)
    for mask in chance.sample(sorted(Path("out/masks").rglob("*.png")), 3):
        mask.rename(mask.with_name(f".{mask.name}.part"))
    save(Path("out/.0123456789abcdef.tmp"), b"half a table")
    assert finish(infer) == unbroken


@pytest.mark.parametrize("room", [0, 7, 30])
def test_a_disk_that_fills_during_a_mask(infer, unbroken, monkeypatch, room):
    writes, write = iter(range(room)), os.write

    def filling(descriptor, content):
        if next(writes, None) is None:
            write(descriptor, content[:20])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, content)

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", filling)
        result = infer("in", "in/0/0.jpg", "-o", "out", *EVERYTHING, status=2)
    assert "No space left" in result.stderr and "--resume" in result.stderr
    masks = {name: content for name, content in tree(Path("out")).items() if name.endswith(".png")}
    assert masks.items() <= unbroken.items()
    assert finish(infer) == unbroken


def test_a_disk_that_fills_during_a_journal_line(infer, start, unbroken):
    resource = pytest.importorskip("resource")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    process = start("in", "in/0/0.jpg", "-o", "out", *EVERYTHING, preexec_fn=limit)
    _, printed = process.communicate(timeout=60)
    assert process.returncode == 2 and "--resume" in printed and "Traceback" not in printed
    assert Path("out/journal.jsonl").stat().st_size == 30_000
    assert finish(infer) == unbroken


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows guards an open file")
def test_a_table_that_another_program_holds_is_named_and_no_work_is_lost(infer):
    save(Path("in/1.png"), 1)
    infer("in", "-o", "out")
    save(Path("in/2.png"), 2)
    with Path("out/results.csv").open("rb"):
        refusal = infer("in", "-o", "out", "--resume", status=2).stderr
    assert "results.csv: " in refusal and "has it open" in refusal
    assert "2 done before" in infer("in", "-o", "out", "--resume").stderr
    assert len(read_rows(Path("out"))) == 2


def test_shards_in_one_folder_add_up_to_the_whole(start, unbroken):
    arguments = ("in", "in/0/0.jpg", "-o", "out", *EVERYTHING, "--shard")
    processes = [start(*arguments, f"{shard}/2") for shard in range(2)]
    assert sorted(process.wait(60) for process in processes) == [0, 1]
    assert tree(Path("out")) == unbroken


def test_shards_in_their_own_folders_agree_on_names(infer):
    for red, name in enumerate(["a.jpg", "a.png", "a.tif", "b.jpg"]):
        save(Path("in", name), red)
    infer("in", "-o", "whole")
    for shard in range(3):
        infer("in", "-o", shard, "--shard", f"{shard}/3")
        assert read_rows(Path(str(shard))) == read_rows(Path("whole"))[shard::3]
    assert len(infer("in", "--shard", "0/3").stdout.splitlines()) == 2


def test_resuming_does_only_what_is_new_and_keeps_input_order(infer, tmp_path):
    save(Path("in/b.png"), 2), save(Path("in/d.png"), 4), save(Path("in/e.png"), b"")
    infer("in", "-o", "out", status=1)
    save(Path("in/a.png"), 0), save(Path("in/b.jpg"), 1), save(Path("in/e.png"), 5)
    assert "3 ok, 2 done before" in infer(tmp_path / "in", "-o", "out", "--resume").stderr
    rows = read_rows(Path("out"))
    assert [red_of(row) for row in rows] == [0, 1, 2, 4, 5]
    assert [row["mask"] for row in rows[1:3]] == [
        f"masks/{s}_segmentation.png" for s in ("b.jpg", "b")
    ]
    again = infer(tmp_path / "in", "-o", "out", "--resume").stderr
    assert "5 done before" in again and "Using" not in again
    assert read_rows(Path("out")) == rows


def test_earlier_results_are_left_alone_unless_told(infer, tmp_path):
    save(Path("in/a.png")), save(Path("b.png"))
    infer("in", "-o", "out", "--overlays")
    before, other = tree(Path("out")), write_bundle(tmp_path / "m", training={"seed": 2}).folder
    for arguments, cause in [
        (["--overlays"], "already has results"),
        (["--overlays", "--shard", "0/2"], "already has results"),
        (["--resume"], "begun with --overlays"),
        (["--resume", "--overlays", "--model", other], "another model's results"),
    ]:
        assert cause in infer("in", "-o", "out", *arguments, status=2).stderr
        assert tree(Path("out")) == before
    save(Path("out/masks/mine.txt"), b"keep")
    infer("b.png", "-o", "out", "--overwrite", "--model", other)
    assert set(tree(Path("out"))) - {".lock"} == {
        "results.csv",
        "masks/mine.txt",
        "masks/b_segmentation.png",
    }


@pytest.mark.parametrize("name", ["results.csv", "masks/a_segmentation.png"])
@pytest.mark.parametrize("options", [[], ["--resume"]])
def test_files_of_the_users_own_are_not_overwritten(infer, name, options):
    mine = save(Path("out", name), b"mine")
    assert mine.name in infer(save(Path("a.png")), "-o", "out", *options, status=2).stderr
    assert mine.read_bytes() == b"mine"


def test_a_second_run_keeps_out_and_ctrl_c_ends_one_that_waits_for_input(infer, start):
    process = start("-", "-o", "out", stdin=subprocess.PIPE)
    print(save(Path("a.png")), file=process.stdin, flush=True)
    wait_until(lambda: records() == 1)
    assert "another run" in infer("a.png", "-o", "out", "--overwrite", status=2).stderr
    interrupt(process)
    assert process.wait(20) == 130 and len(read_rows(Path("out"))) == 1


def test_a_closed_pipe_ends_the_run_quietly(start, tmp_path):
    process = start(*[save(tmp_path / "a.png").name] * 5000, delay=0.05)
    process.stdout.readline()
    process.stdout.close()
    assert process.wait(30) == 141
    assert len(process.stderr.read().splitlines()) == 1
