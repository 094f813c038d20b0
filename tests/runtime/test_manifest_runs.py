"""`infer` on a clinic's table: its own column names, kept columns, and `lesions.csv`."""

import csv
import json
import os
from pathlib import Path

import pytest

from tests.runtime.pictures import encoded, lesion, read_rows, red_of, save

TABLE = """Foto,Patient,Stelle,label,Notiz
a.png,Quixote,1,melanoma,=1+1
b.png,Quixote,1,melanoma,"x, y"
c.png,Panza,1,nevus,
gone.png,Panza,2,nevus,lost
blue.png,Quixote,1,melanoma,
blue.png,Panza,3,nevus,
a.png,Panza,,nevus,
"""
ROLES = ("--column", "image=Foto", "--column", "lesion=Stelle")


@pytest.fixture
def table(infer):
    for name, red in ("a", 250), ("b", 100), ("c", 0):
        save(Path(f"d/{name}.png"), red)
    save(Path("d/blue.png"), encoded(lesion(7, blue=255)))
    return save(Path("d/visits.csv"), TABLE.encode())


def lesions():
    with Path("out/lesions.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_each_lesion_gets_one_answer_and_no_patient_is_named(infer, table):
    printed = infer(table, "-o", "out", *ROLES, "--threshold", 0.6, "--jsonl", status=1).stderr
    assert "image=Foto" in printed and "6 images" in printed
    keys = ("lesion", "images", "images_used", "status", "label", "suspicious")
    assert [tuple(row[key] for key in keys) for row in lesions()] == [
        ("1", "3", "2", "ok", "MEL", "true"),
        ("1", "1", "1", "ok", "NV", "false"),
        ("2", "1", "0", "error", "", ""),
        ("3", "1", "1", "unfamiliar", "NV", "false"),
    ]
    melanoma, others = (250 * 100) ** 0.5, (5 * 155) ** 0.5
    assert float(lesions()[0]["MEL"]) == pytest.approx(melanoma / (melanoma + others), abs=1e-4)
    for name in ("results.csv", "results.jsonl", "lesions.csv"):
        assert b"Quixote" not in Path("out", name).read_bytes()
    assert b"Quixote" not in Path("out/journal.jsonl").read_bytes()


def test_kept_columns_are_text_under_names_of_their_own(infer, table):
    keep = ("--keep", "notiz", "--keep", "label")
    infer(table, "-o", "out", *ROLES, *keep, "--jsonl", status=1)
    rows = read_rows(Path("out"))
    assert [row["manifest_notiz"] for row in rows[:4]] == ["'=1+1", "x, y", "", "lost"]
    assert (rows[0]["label"], rows[0]["manifest_label"]) == ("MEL", "melanoma")
    printed = infer(table, *ROLES, *keep, "--map", "melanoma=M", status=1).stdout
    for text, label in (Path("out/results.jsonl").read_text(), "melanoma"), (printed, "M"):
        first = json.loads(text.splitlines()[0])
        assert (first["manifest_notiz"], first["manifest_label"]) == ("=1+1", label)


def test_a_resume_follows_the_table_as_it_is_today(infer, table):
    infer(table, "-o", "out", *ROLES, status=1)
    save(Path("d/gone.png"), 9)
    save(table, TABLE.replace("c.png,Panza,1", "c.png,Panza,2").encode())
    printed = infer(table, "-o", "out", *ROLES, "--keep", "Notiz", "--resume").stderr
    assert "1 ok, 6 done before" in printed and red_of(read_rows(Path("out"))[3]) == 9
    infer(table, "-o", "fresh", *ROLES, "--keep", "Notiz")
    for name in ("results.csv", "lesions.csv"):
        assert Path("out", name).read_bytes() == Path("fresh", name).read_bytes()


def test_a_patient_or_a_group_makes_no_lesions(infer, table):
    infer(table, "-o", "out", "--column", "image=Foto", "--column", "group=Stelle", status=1)
    assert not Path("out/lesions.csv").exists()


@pytest.mark.parametrize("name", ["lesions.csv", "results.csv"])
def test_the_clinics_own_table_is_never_replaced_by_a_list(infer, table, name):
    table = table.rename(Path("d", name))
    assert name in infer(table, "-o", "d", *ROLES, "--overwrite", status=2).stderr
    assert table.read_text() == TABLE


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["d/visits.csv", *ROLES, "--keep", "age"], "Notiz"),
        (["d/visits.csv"], "--column image=NAME"),
        (["d", "--keep", "Notiz"], "--keep is for a manifest"),
        (["d", "--workers", "2", "--ray"], "--workers"),
    ],
)
def test_a_wrong_call_says_why_and_writes_nothing(infer, table, arguments, cause):
    assert cause in infer("-o", "out", *arguments, status=2).stderr
    assert not Path("out").exists()


@pytest.mark.parametrize(("maker", "cause"), [("mkdir", "a folder"), ("mkfifo", "a pipe")])
def test_a_row_that_names_something_other_than_a_file_says_what(infer, table, maker, cause):
    if not hasattr(os, maker):
        pytest.skip("needs pipes")
    getattr(os, maker)("d/odd.png")
    infer(save(table, b"image\na.png\nodd.png\ngone.png\n"), "-o", "out", status=1)
    found, odd, gone = (row["error"] for row in read_rows(Path("out")))
    assert not found and f"line 3 names {cause}" in odd and "line 4 names no file" in gone
