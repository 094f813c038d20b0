import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.runtime.fake import METADATA, write_bundle
from tests.runtime.pictures import SKIN, encoded, iou, lesion, read_rows, red_of, save, true_mask
from tests.tiny import trt_skin


@pytest.fixture
def mixed(tmp_path):
    """A lesion stored on its side, a damaged file, bare skin and an unfamiliar image."""
    exif = Image.Exif()
    exif[0x0112] = 6
    save(tmp_path / "in/a.png", encoded(np.rot90(lesion(200)), exif=exif))
    save(tmp_path / "in/b.jpg", encoded(lesion(), "JPEG")[:900])
    save(tmp_path / "in/c.png", encoded(np.full((30, 40, 3), SKIN, np.uint8)))
    save(tmp_path / "in/d.png", encoded(lesion(10, blue=250)))


def test_the_csv_and_the_masks(infer, mixed):
    result = infer("in", "-o", "out", status=1)
    assert result.stdout == "" and "Using fake on cpu" in result.stderr
    good, damaged, bare, odd = rows = read_rows(Path("out"))
    leading = ["source", "frame", "status", "error", "width", "height", "mask", "label"]
    first_release = [*leading, *METADATA.classes, "malignant", "familiarity", "box_x", "box_y"]
    first_release += ["box_width", "box_height", "area", "area_fraction", "diameter", "asymmetry"]
    first_release += ["border_irregularity", "regions", "area_mm2", "diameter_mm"]
    assert list(good)[: len(first_release)] == first_release
    assert (good["touches_edge"], good["suspicious"]) == ("false", "")  # there is no threshold
    assert [row["status"] for row in rows] == ["ok", "error", "no_lesion", "unfamiliar"]
    mask = np.asarray(Image.open(Path("out", good["mask"])))
    assert (good["width"], good["height"], good["label"], red_of(good)) == (
        "160",
        "120",
        "MEL",
        200,
    )
    assert iou(mask == 255, true_mask(lesion())) > 0.95 and int(good["area"]) == (mask > 0).sum()
    box = tuple(int(good[f"box_{part}"]) for part in ("x", "y", "width", "height"))
    assert box == cv2.boundingRect(mask)
    assert {name for name, cell in damaged.items() if cell} == {"source", "status", "error"}
    assert bare["label"] == bare["MEL"] == "" and not np.any(Image.open(Path("out", bare["mask"])))
    assert odd["label"] and odd["mask"]


def test_a_threshold_and_a_pixel_size_reach_the_csv(infer, mixed):
    save(Path("in/e.png"), encoded(lesion()[:, 40:]))
    infer("in", "-o", "out", "--threshold", 0.8, "--pixel-size", 0.1, status=1)
    rows = read_rows(Path("out"))
    assert [row["suspicious"] for row in rows] == ["true", "", "", "false", "false"]
    assert [row["touches_edge"] for row in rows] == ["false", "", "", "false", "true"]
    assert float(rows[0]["diameter_mm"]) == pytest.approx(8, abs=0.3)


def test_an_overlay_that_cannot_be_made_is_an_error(infer):
    save(Path("a.png"), encoded(np.zeros((2, 66_000, 3), np.uint8)))
    infer("a.png", "-o", "out", "--overlays", status=1)
    assert "too long" in read_rows(Path("out"))[0]["error"]


def test_json_lines_and_features_line_up_with_the_csv(infer, mixed):
    infer("in", "-o", "out", "--jsonl", "--features", "--no-masks", status=1)
    lines = list(map(json.loads, Path("out/results.jsonl").read_text().splitlines()))
    as_text = [
        {
            k: "" if v is None else v if isinstance(v, str) else json.dumps(v)
            for k, v in line.items()
        }
        for line in lines
    ]
    assert as_text == read_rows(Path("out")) and not Path("out/masks").exists()
    expected = [[200, 50, 40], [np.nan] * 3, [np.nan] * 3, [10, 50, 250]]
    np.testing.assert_array_equal(np.load("out/features.npy"), expected)
    printed = list(map(json.loads, infer("in", "--features", status=1).stdout.splitlines()))
    assert [line.pop("features") for line in printed] == [expected[0], None, None, expected[3]]
    assert printed == lines


def test_a_terminal_gets_a_table_and_a_progress_bar(start, mixed, tmp_path):
    pty, termios = (pytest.importorskip(name, exc_type=ImportError) for name in ("pty", "termios"))
    save(tmp_path / "in/e\x1b[2J.png")

    def on_terminal(*arguments):
        screen, terminal = pty.openpty()
        termios.tcsetwinsize(terminal, (24, 120))
        start(*arguments, stdout=terminal, stderr=terminal).wait(60)
        text = os.read(screen, 1 << 16).decode()
        os.close(terminal), os.close(screen)
        return text

    table = on_terminal("in")
    assert re.search(r"ok +- +0\.877 +(Melanoma \()?MEL\)? +0\.784 +\d+\.\d% +in/a\.png", table)
    assert "\x1b[2J" not in table
    assert "0/5" in on_terminal("in", "-o", "out")


def test_an_overlay_is_the_upright_image_with_the_outline(infer, mixed):
    infer("in", "-o", "out", "--overlays", status=1)
    overlay = np.asarray(Image.open("out/overlays/a_overlay.jpg"), int)
    changed = np.abs(overlay - lesion(200)).max(axis=2)[24:] > 60  # below the caption
    border = cv2.morphologyEx(
        true_mask(lesion()).view(np.uint8), cv2.MORPH_GRADIENT, np.ones((7, 7))
    )
    assert changed.sum() > 150 and border[24:][changed].all()


def test_names_stay_text_in_a_spreadsheet(infer, tmp_path):
    quoted = "a,b.png" if sys.platform == "win32" else 'a,"b".png'
    names = ["=1+1.png", "+a.png", "@a.png", "0012", quoted]
    bundle = write_bundle(
        tmp_path / "m",
        classes=["=A1", "malignant", "status"],
        malignant=["malignant"],
        label_weights=[1] * 3,
    )
    infer(*(save(Path(name), 250) for name in names), "-o", "out", "--model", bundle.folder)
    header, *rows = csv.reader(Path("out/results.csv").read_text().splitlines())
    assert header[8:12] == ["'=A1", "probability_malignant", "probability_status", "malignant"]
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row)
    assert [row[0] for row in rows] == [*(f"./{name}" for name in names[:4]), names[4]]


def test_an_isic_submission(infer, tmp_path):
    ring = cv2.circle(lesion(200), (50, 48), 9, SKIN, -1)
    save(Path("in/sub/ISIC_0000001.jpg"), encoded(cv2.circle(ring, (140, 100), 9, (0, 0, 0), -1)))
    save(Path("in/ISIC_0000002.jpg"), encoded(np.full((30, 40, 3), SKIN, np.uint8)))
    save(Path("in/other.jpg"))
    order = dict(classes=METADATA.classes[::-1], label_weights=[1, 99, 1, 1, 1, 1, 1])
    model = write_bundle(tmp_path / "m", **order).folder
    result = infer("in", "-o", "out", "--isic", "--overlays", "--model", model)
    assert (
        "other.jpg: left out" in result.stderr and Path("out/overlays/other_overlay.jpg").exists()
    )
    masks = sorted(Path("out/isic/segmentation").iterdir())
    assert [mask.name for mask in masks] == [f"ISIC_000000{n}_segmentation.png" for n in (1, 2)]
    mask = np.asarray(Image.open(masks[0]))
    assert len(cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]) == 1
    assert iou(mask == 255, true_mask(lesion())) > 0.95
    header, *rows = csv.reader(Path("out/isic/classification.csv").read_text().splitlines())
    assert header == ["image", "MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC"]
    scores = np.array([row[1:] for row in rows], float)
    assert scores.sum(axis=1) == pytest.approx([1, 1])
    assert header[1 + scores[1].argmax()] == read_rows(Path("out"))[-1]["label"] == "DF"


def test_an_isic_submission_refuses_a_doubled_image_and_other_classes(infer, tmp_path):
    save(Path("in/a/ISIC_1.jpg")), save(Path("in/b/ISIC_1.jpg"))
    assert "twice" in infer("in", "-o", "out", "--isic", status=2).stderr
    model = write_bundle(tmp_path / "m", classes=list("abcdefg"), malignant=[]).folder
    assert "--isic needs" in infer("in", "-o", "new", "--isic", "--model", model, status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent"], "no such file or folder"),
        (["*.gif"], "no image matches"),
        (["empty", "-o", "out"], "found no images"),
        (["a.png", "--resume"], "add -o DIR"),
        (["a.png", "--gallery"], "add -o DIR"),
        (["a.png", "-o", "out", "--resume", "--overwrite"], "only one"),
        (["a.png", "--shard", "2/2"], "from 0 to N-1"),
        (["a.png", "--watch"], "only folders"),
        (["a.png", "--backend", "abacus"], "onnxruntime"),
        (["a.png", "--model", "empty"], "not a bundle"),
        (["a.png", "-o", "a.png"], "is a file"),
        (["list.csv", "-o", "out"], "none is named image"),
        ([], "Missing argument"),
    ],
)
def test_a_wrong_call_is_one_line_and_writes_nothing(infer, arguments, cause):
    save(Path("a.png")), save(Path("list.csv"), b"a,b\n"), Path("empty").mkdir()
    (line,) = infer(*arguments, status=2).stderr.splitlines()
    assert cause in line and not Path("out").exists()


def test_help_lists_the_commands_without_importing_them():
    command = [sys.executable, "-X", "importtime", "-m", "trt_skin", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert re.search(r"infer +Outline.*train +Train.*Example", done.stdout, re.DOTALL)
    assert "numpy" not in done.stderr
    assert "Example" in trt_skin("infer", "--help") and "Example" in trt_skin("samples", "--help")


def test_samples_are_named_synthetic_and_overwrite_nothing_else(tmp_path):
    trt_skin("samples", tmp_path, "--count", 1)
    trt_skin("samples", tmp_path, "--count", 1)
    (path,) = tmp_path.iterdir()
    assert "synthetic" in path.name and Image.open(path).size == (600, 450)
    path.write_bytes(b"mine")
    assert "exists" in trt_skin("samples", tmp_path, status=2) and path.read_bytes() == b"mine"
