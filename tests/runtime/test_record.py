"""The record: no user's file is lost, and no stale answer is kept."""

import json
import os
import random
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
from xxhash import xxh3_64_hexdigest

from tests.runtime import fake
from tests.runtime.conftest import copy_folder, interrupt
from tests.runtime.pictures import (
    dicom,
    dicom_bytes,
    encoded,
    lesion,
    read_rows,
    red_of,
    save,
    tree,
    wait_until,
    write_video,
)
from trt_skin.errors import BackendError

posix_only = pytest.mark.skipif(
    os.name != "posix", reason="needs links, pipes, long paths or times of change"
)
OUT = Path("out")


def reds(folder=OUT):
    return [red_of(row) for row in read_rows(Path(folder))]


def photos(folder, *numbers):
    return [save(Path(folder, f"{number}.png"), number) for number in numbers]


@pytest.mark.parametrize("options", [[], ["--resume"], ["--overwrite"]])
def test_a_clinics_own_masks_stop_the_run_before_anything_is_written(infer, options):
    photos("data/images", 1, 2, 3)
    for number in (2, 3):
        save(Path(f"data/masks/{number}_segmentation.png"), b"the clinic's")
    before = tree(Path("data"))
    message = infer("data/images", "-o", "data", *options, status=2).stderr
    assert "2_segmentation.png (and 1 more)" in message and "move it elsewhere" in message
    assert tree(Path("data")) | {".lock": b""} == before | {".lock": b""}


def test_a_file_that_appears_during_a_run_is_not_replaced(start):
    process = start("-", "-o", "out", stdin=subprocess.PIPE)
    print(photos(".", 1, 2)[0], file=process.stdin, flush=True)
    wait_until(Path("out/masks/1_segmentation.png").exists)
    mine = save(Path("out/masks/2_segmentation.png"), b"mine")
    assert mine.name in process.communicate("2.png\n", timeout=60)[1]
    assert (process.returncode, mine.read_bytes(), reds()) == (2, b"mine", [1])


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("age", [0, pytest.param(3600, marks=posix_only)])
def test_a_replaced_image_is_done_again_though_its_size_and_time_are_the_same(
    infer, monkeypatch, age
):
    monkeypatch.setattr("trt_skin.outputs.identity._COARSEST_CLOCK", 2e9 if age == 0 else 0)
    paths = [save(Path(f"in/{red}.bmp"), encoded(lesion(red), "BMP")) for red in (1, 2)]
    infer("in", "-o", "out")
    before = paths[1].stat()
    save(paths[1], encoded(lesion(9), "BMP"))
    os.utime(paths[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "1 ok, 1 done before" in infer("in", "-o", "out", "--resume").stderr
    assert reds() == [1, 9]


def test_only_the_changed_members_of_an_archive_are_done_again(infer):
    for second, counts in (2, "2 ok"), (9, "1 ok, 1 done before"):
        with zipfile.ZipFile("set.zip", "w") as archive:
            for name, red in ("a.png", 1), ("b.png", second):
                archive.writestr(name, encoded(lesion(red)))
        assert counts in infer("set.zip", "-o", "out", "--resume").stderr
    assert reds() == [1, 9]


def test_a_shortened_video_leaves_no_stills_behind(infer):
    Path("in").mkdir()
    write_video(Path("in/clip.mp4"), range(0, 80, 10))
    infer("in", "-o", "out", "--video")
    write_video(Path("in/clip.mp4"), [200, 210])
    infer("in", "-o", "out", "--video", "--resume")
    infer("in", "-o", "fresh", "--video")
    assert tree(OUT) == tree(Path("fresh"))


@pytest.mark.parametrize("carry", [shutil.move, copy_folder])
@pytest.mark.parametrize("absolute", [False, True])
def test_a_project_keeps_its_rows_when_it_is_moved_or_copied(
    infer, monkeypatch, tmp_path, carry, absolute
):
    def run(project):
        with monkeypatch.context() as patch:
            patch.chdir(project)
            source = tmp_path / project / "in" if absolute else "in"
            return infer(source, "-o", "out", "--resume").stderr

    photos("a/in", 1, 2)
    run("a")
    carry("a", "b")
    save(Path("b/in/2.png"), 9)
    assert "1 ok, 1 done before" in run("b")
    assert reds("b/out") == [1, 9]


@pytest.mark.parametrize("carry", [shutil.move, copy_folder])
@pytest.mark.parametrize("source", ["in", "set.zip"])
def test_a_project_keeps_its_rows_when_other_images_take_its_old_place(infer, carry, source):
    def fill(red):
        picture = save(Path("today/in/1.png"), red)
        with zipfile.ZipFile("today/set.zip", "w") as archive:
            archive.write(picture, picture.name)

    fill(1)
    infer(f"today/{source}", "-o", "today/out")
    carry("today", "monday")
    fill(2)
    assert "1 done before" in infer(f"monday/{source}", "-o", "monday/out", "--resume").stderr
    assert reds("monday/out") == [1]


@posix_only
def test_images_that_move_and_leave_a_link_keep_their_rows(infer):
    photos("in", 1, 2)
    infer("in", "in/1.png", "-o", "out")
    Path("in").rename("larger disk"), Path("in").symlink_to("larger disk")
    save(Path("in/2.png"), 9)
    assert "1 ok, 2 done before" in infer("in", "in/1.png", "-o", "out", "--resume").stderr
    assert reds() == [1, 9, 1]


def test_a_project_that_moves_without_its_output_keeps_the_rows_of_the_same_pictures(
    infer, monkeypatch, tmp_path
):
    def run(project):
        with monkeypatch.context() as patch:
            patch.chdir(project)
            return infer("in", "-o", tmp_path / "out", "--resume").stderr

    photos("a/in", 1, 2)
    run("a")
    Path("a").rename("b")
    save(Path("b/in/2.png"), 9)  # nothing says that this is the same input
    assert "1 ok, 1 done before" in run("b")
    assert reds() == [1, 2, 9]
    copy_folder("b", "c")  # and these are others, since the first are still there
    assert "2 ok in" in run("c")


@pytest.mark.parametrize("sources", [["q/in"], ["p/in", "q/in"]])
def test_an_output_folder_that_moves_beside_other_images_does_not_take_them_for_its_own(
    infer, sources
):
    save(Path("p/in/1.png"), 1), save(Path("q/in/1.png"), 2)
    infer("p/in", "-o", "p/out")
    shutil.move("p/out", "q/out")
    infer(*sources, "-o", "q/out", "--resume")
    assert reds("q/out") == [1, 2]
    assert "Using" not in infer("p/in", "q/in", "-o", "q/out", "--resume").stderr


def test_one_relative_path_in_two_working_folders_is_two_inputs(infer, monkeypatch, tmp_path):
    for red, folder in enumerate("pq"):
        monkeypatch.chdir(save(tmp_path / folder / "1.png", red).parent)
        infer("1.png", "-o", "../out", "--resume")
    rows = read_rows(tmp_path / "out")
    assert list(map(red_of, rows)) == [0, 1] and rows[0]["mask"] != rows[1]["mask"]


@posix_only
@pytest.mark.parametrize("way", [["in", "alias", "in"], ["in/1.png", "alias.png", "in/1.png"]])
def test_a_source_may_be_named_through_a_link(infer, way):
    photos("in", 1)
    Path("alias").symlink_to("in"), Path("alias.png").symlink_to("in/1.png")
    infer(way[0], "-o", "out")
    for source in way[1:]:
        assert "1 done before" in infer(source, "-o", "out", "--resume").stderr
        assert [row["source"].startswith(source) for row in read_rows(OUT)] == [True]


def test_a_watch_goes_on_from_a_plain_run_and_gives_a_rewritten_file_a_new_row(infer, start):
    photos("in", 1, 2)
    infer("in", "-o", "out")
    save(Path("in/1.png"), 1), save(Path("in/2.png"), 7), save(Path("in/3.png"), 3)
    process = start("in", "-o", "out", "--watch", "--resume")
    wait_until(lambda: len(reds()) == 4)
    save(Path("in/3.png"), 8)
    wait_until(lambda: len(reds()) == 5)
    interrupt(process)
    assert process.wait(30) == 130 and reds() == [1, 2, 7, 3, 8]
    assert len(list(OUT.glob("masks/*"))) == 5
    assert "Using" not in infer("in", "-o", "out", "--resume").stderr
    assert sorted(reds()) == [1, 2, 3, 7, 8]


def test_photos_among_our_folders_are_read_and_our_files_are_not(infer, model):
    photos("d", 1)
    infer("d", "-o", "d", "--overlays")
    photos("d/isic", 2), photos("d/masks", 3), photos("d/videos", 4)
    assert "not images" not in infer("d", "-o", "d", "--overlays", "--resume").stderr
    assert reds("d") == [1, 2, 3, 4]
    assert len(list(model.stream("d"))) == 4
    assert "1 done before" in infer("d/masks", "-o", "d", "--overlays", "--resume").stderr
    assert reds("d").count(3) == 1 and len(reds("d")) == 4


def test_rows_stay_when_their_masks_and_sources_have_gone(infer):
    photos("p", 1), photos("q", 2)
    infer("p", "q", "-o", "out")
    rows = read_rows(OUT)
    shutil.move("out/masks", "elsewhere")
    infer("p", "-o", "out", "--resume")
    assert read_rows(OUT) == rows and (OUT / rows[0]["mask"]).is_file()


@pytest.mark.parametrize("together", [False, True])
def test_shards_that_overwrite_leave_each_others_new_masks(infer, start, together):
    photos("in", 1, 2, 3, 4)
    for shard in ("0/2", "1/2"):
        infer("in", "-o", "out", "--shard", shard)
    photos("in", 0)
    run = start if together else infer
    runs = [run("in", "-o", "out", "--shard", shard, "--overwrite") for shard in ("0/2", "1/2")]
    assert not together or [process.wait(60) for process in runs] == [0, 0]
    infer("in", "-o", "fresh")
    assert tree(OUT) == tree(Path("fresh"))


@pytest.mark.parametrize("order", [1, -1])
def test_a_dicom_files_stills_and_a_numbered_photo_get_their_own_masks(infer, order):
    save(Path("case.dcm"), dicom_bytes(dicom(np.stack([lesion(1), lesion(2)]))))
    save(Path("case/000000.png"), 3)
    infer(*["case.dcm", "case/000000.png"][::order], "-o", "out")
    assert len({row["mask"] for row in read_rows(OUT)}) == len(list(OUT.rglob("*.png"))) == 3


def test_a_folder_that_is_named_like_a_mask_is_no_obstacle(infer):
    save(Path("in/a.png"), 1), save(Path("in/a_segmentation.png/b.png"), 2)
    infer("in", "-o", "out")
    assert all((OUT / row["mask"]).is_file() for row in read_rows(OUT))


@pytest.mark.parametrize("mode", ["--overwrite", "--resume"])
def test_nothing_is_deleted_until_the_model_has_run(infer, monkeypatch, mode):
    def refuse(self, frames):
        raise BackendError("the graph does not compile")

    photos("in", 1)
    infer("in", "-o", "out")
    before = tree(OUT)
    save(Path("in/1.png"), 2)
    monkeypatch.setattr(fake.FakeBackend, "run", refuse)
    assert "does not compile" in infer("in", "-o", "out", mode, status=2).stderr
    assert tree(OUT) == before


def test_a_corrected_mask_is_the_users(infer):
    photos("in", 1, 2)
    arguments = ("in", "-o", "out", "--overlays")
    infer(*arguments)
    save(Path("out/masks/1_segmentation.png"), b"corrected")
    expected = tree(OUT)
    save(Path("in/1.png"), 1)  # as a copy does, this changes only its time
    Path("out/overlays/1_overlay.jpg").unlink()
    save(Path("out/results.csv"), b"a list is always ours")
    infer(*arguments, "--resume")
    assert tree(OUT) == expected
    assert "1_segmentation.png" in infer(*arguments, "--overwrite", status=2).stderr
    save(Path("in/1.png"), 9)
    assert "1_segmentation.png" in infer(*arguments, "--resume", status=2).stderr
    assert tree(OUT) == expected
    infer("in/2.png", "-o", "out", "--overwrite")
    assert Path("out/masks/1_segmentation.png").read_bytes() == b"corrected"


def test_a_corrected_mask_that_outlives_its_row_is_no_input_for_any_shard(infer):
    photos("d", 1, 2), photos("d/z", 3, 4)
    for mode in ("--resume", "--overwrite", "--overwrite"):
        for shard in ("0/2", "1/2"):
            infer("d", "-o", "d", "--shard", shard, mode)
        if mode == "--resume":
            save(Path("d/masks/2_segmentation.png"), 9), Path("d/2.png").unlink()
        else:
            assert reds("d") == [1, 3, 4] and Path("d/masks/2_segmentation.png").exists()


def test_a_corrected_mask_keeps_its_row_while_its_image_is_away(infer):
    photos("in", 1, 2)
    save(Path("visits.csv"), b"image\nin/1.png\nin/2.png\n")
    infer("visits.csv", "-o", "out")
    save(Path("out/masks/1_segmentation.png"), b"corrected")
    expected = tree(OUT)
    Path("in").rename("away")
    assert "keeps its row" in infer("visits.csv", "-o", "out", "--resume", status=1).stderr
    assert [row["status"] for row in read_rows(OUT)] == ["ok", "error"]
    Path("away").rename("in")
    infer("visits.csv", "-o", "out", "--resume")
    assert tree(OUT) == expected


@pytest.mark.parametrize("name", ["results.csv", "lesions.csv"])
@pytest.mark.parametrize("mode", ["--resume", "--overwrite"])
def test_a_list_that_is_named_as_a_source_is_not_replaced(infer, name, mode):
    photos("out", 1)
    table = b"image,lesion,note\n1.png,a,mine\n"
    infer(save(OUT / "visits.csv", table), "-o", "out")
    mine = save(OUT / name, table)
    assert f"{name} is a source" in infer(mine, "-o", "out", mode, status=2).stderr
    assert mine.read_bytes() == table


@pytest.mark.parametrize("way", ["itself", "list", pytest.param("link", marks=posix_only)])
def test_overwrite_refuses_to_delete_an_overlay_that_is_a_source(infer, way):
    photos("in", 1)
    infer("in", "-o", "out", "--overlays")
    before, source = tree(OUT), OUT / "overlays/1_overlay.jpg"
    if way == "list":
        source = save(Path("list.txt"), os.fsencode(source))
    elif way == "link":
        Path("in/link.jpg").symlink_to(source.absolute())
        source = "in"
    assert "1_overlay.jpg is a source" in infer(source, "-o", "out", "--overwrite", status=2).stderr
    assert tree(OUT) == before


def test_an_isic_mask_is_not_replaced_by_that_of_another_image_of_its_name(infer):
    infer(save(Path("p/ISIC_1.png"), 1), "-o", "out", "--isic")
    before = tree(OUT)
    other = save(Path("q/ISIC_1.png"), encoded(lesion(2, 32, 32)))
    assert "twice" in infer(other, "-o", "out", "--isic", "--resume", status=2).stderr
    assert tree(OUT) == before
    assert "1 done before" in infer("p", "-o", "out", "--isic", "--resume").stderr


@pytest.mark.parametrize(
    "setting", [["--threshold", "0.3"], ["--pixel-size", "0.02"], ["--precision", "int8"]]
)
def test_a_setting_that_changes_answers_must_stay_the_same(infer, setting):
    photos("in", 1)
    infer("in", "-o", "with", *setting), infer("in", "-o", "without")
    assert f"with {' '.join(setting)}" in infer("in", "-o", "with", "--resume", status=2).stderr
    assert setting[0] in infer("in", "-o", "without", "--resume", *setting, status=2).stderr
    infer("in", "-o", "with", "--resume", *setting)


def test_a_second_run_of_a_shard_is_refused_by_name(infer, start):
    photos("in", *range(20))
    start("in", "-o", "out", "--shard", "1/2", "--resume", delay=30)
    wait_until(lambda: b"run" in b"".join(path.read_bytes() for path in OUT.glob("journal*")))
    for shard in ("1/2", "0/3"):
        refusal = infer("in", "-o", "out", "--shard", shard, "--resume", status=2).stderr
        assert "another run of shard 1/2" in refusal
    infer("in", "-o", "out", "--shard", "0/2")


def test_a_journal_does_not_grow_with_every_resume(infer):
    sizes = []
    for red in range(150):
        save(Path(f"in/z{red}.png"), encoded(lesion(red, 16, 16)))
    for first in "edcba":
        save(Path(f"in/{first}.png"))
        infer("in", "-o", "out", "--resume", "--workers", 0)
        sizes.append(Path("out/journal.jsonl").stat().st_size)
    infer("in", "-o", "fresh", "--workers", 0)
    assert tree(OUT) == tree(Path("fresh")) and max(sizes) < 1.7 * sizes[0]
    assert "155 done before" in infer("in", "-o", "out", "--resume").stderr


def test_a_fault_of_the_listing_leaves_no_row_once_it_is_mended(infer):
    photos("in", 1)
    infer("in", "in/1.png", "typo", "-o", "out", status=1)
    infer("in", "-o", "out", "--resume")
    assert reds() == [1]


@posix_only
@pytest.mark.parametrize("sources", [["in"], ["in/a.jpg", "in/b.png"]])
def test_a_link_to_a_pipe_gets_an_error_row(infer, sources):
    save(Path("in/b.png"))
    os.mkfifo("pipe")
    Path("in/a.jpg").symlink_to("../pipe")
    infer(*sources, "-o", "out", status=1)
    first, second = read_rows(OUT)
    assert "pipe" in first["error"] and second["status"] == "ok"


@posix_only
def test_a_very_deep_tree_gets_an_error_row(infer):
    folders = [os.path.join("in", *"d" * depth) for depth in range(1101)]
    for folder in folders:
        os.mkdir(folder)
    photos("in", 1), save(Path("in/z.png"), 2), photos(folders[150], 3)
    try:
        infer("in", "-o", "out", status=1)
    finally:
        for folder in reversed(folders[151:]):
            os.rmdir(folder)
    assert [row["status"] for row in read_rows(OUT)] == ["ok", "ok", "error", "ok"]
    assert "folders deep" in read_rows(OUT)[2]["error"]


@posix_only
@pytest.mark.parametrize("folders", [("x" * 150 + "/") * 30, "d/" * 1100], ids=["long", "deep"])
def test_a_member_whose_mask_can_have_no_path_gets_an_error_row(infer, folders):
    with zipfile.ZipFile("set.zip", "w") as archive:
        for name in (f"{folders}a.png", "z.png"):
            archive.writestr(name, encoded(lesion()))
    for mode in ("--resume", "--resume", "--overwrite"):
        infer("set.zip", "-o", "out", mode, status=1)
        first, second = read_rows(OUT)
        assert "too long" in first["error"] and not first["mask"] and second["status"] == "ok"


def sealed(fields):
    body = json.dumps(fields, separators=(",", ":")).encode()[:-1]
    return b'%s,"sum":"%s"}\n' % (body, xxh3_64_hexdigest(body).encode())


def journal_lines():
    lines = map(json.loads, Path("out/journal.jsonl").read_bytes().splitlines())
    return [{key: value for key, value in line.items() if key != "sum"} for line in lines]


def test_a_later_format_asks_for_an_upgrade(infer):
    save(Path("out/journal.jsonl"), sealed({"is": "start", "format": 3}))
    assert "upgrade" in infer(save(Path("a.png")), "-o", "out", "--overwrite", status=2).stderr


@pytest.mark.parametrize("name", ["../mine.txt", "masks/../../mine.txt", "notes.txt"])
def test_a_journal_reaches_no_file_outside_our_folders(infer, name):
    infer(save(Path("a.png")), "-o", "out")
    mine = save(OUT / name, b"mine")
    with Path("out/journal.jsonl").open("ab") as file:
        file.write(sealed({"is": "claim", "files": [name]}))
    infer("a.png", "-o", "out", "--overwrite")
    assert mine.read_bytes() == b"mine"


def test_a_journal_cannot_name_an_input_so_that_its_mask_lands_elsewhere(infer):
    infer(save(Path("a.png")), "-o", "out")
    lines = [line | {"name": "../../a"} if "name" in line else line for line in journal_lines()]
    save(Path("out/journal.jsonl"), b"".join(map(sealed, lines)))
    infer(save(Path("a.png"), 9), "-o", "out", "--resume")
    assert list(Path().rglob("*_segmentation.png")) == [Path("out/masks/a_segmentation.png")]
    assert reds() == [9]


@pytest.mark.parametrize("field", [{"isic": ["ISIC_1", "x"]}, {"row": []}])
def test_an_answer_of_the_wrong_shape_is_reported(infer, field):
    arguments = (save(Path("ISIC_1.png")), "-o", "out", "--isic")
    infer(*arguments)
    lines = [line | field if "row" in line else line for line in journal_lines()]
    save(Path("out/journal.jsonl"), b"".join(map(sealed, lines)))
    assert "damaged row" in infer(*arguments, "--resume", status=2).stderr
    infer(*arguments, "--overwrite")


EVERYTHING = ("--jsonl", "--features", "--gallery", "--overlays")
ODD = [
    None,
    -1,
    2**63,
    2**62,
    1.5,
    "",
    "\0",
    "\ud800",
    "..",
    "/",
    "*",
    [],
    [[]],
    {},
    {"a": 1},
    True,
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("TRT_SKIN_FUZZ", 3))))
def test_a_damaged_journal_gives_the_right_answers_or_a_message(infer, seed):
    chance = random.Random(seed)
    photos("in", 1, 2)
    save(Path("in/stills.dcm"), dicom_bytes(dicom(np.stack([lesion(3), lesion(4)]))))
    infer("in", "-o", "out", *EVERYTHING)
    copy_folder("out", "whole")
    whole, text, lines = tree(OUT), Path("out/journal.jsonl").read_bytes(), journal_lines()
    for turn in range(12):
        if turn % 2:  # as a disk damages it
            at = chance.randrange(len(text))
            noise = chance.choice([b"", b"7", b"\n", b"\0" * 512, chance.randbytes(3), b"[" * 5000])
            damaged = text[:at] + noise + text[at + chance.choice([0, 1, 300, len(text)]) :]
        else:  # as another program might write it
            changed = json.loads(json.dumps(lines))
            fields = chance.choice(changed)
            key = chance.choice(list(fields))
            if isinstance(fields[key], list) and fields[key] and chance.random() < 0.7:
                fields, key = fields[key], chance.randrange(len(fields[key]))
            fields[key] = chance.choice(ODD)
            damaged = b"".join(map(sealed, changed))
        shutil.rmtree("out")
        copy_folder("whole", "out")
        Path("out/journal.jsonl").write_bytes(damaged)
        status = infer("in", "-o", "out", "--resume", *EVERYTHING, status=None).exit_code
        assert status in (0, 2)
        if turn % 2 and status == 0:
            assert tree(OUT) == whole
