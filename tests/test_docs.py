"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
import zipfile
from pathlib import Path

import click
import openpyxl
import pytest

from tests.tiny import trt_skin, write_dataset
from trt_skin.cli.main import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These need a GPU, a camera or the real data, or go on for minutes. Tests of their own run such
# commands; here their options are checked.
ONLY_PARSED = re.compile(r"serve|bench|--watch|--engine|--ray|CAMERA|\$DATA")
SUBCOMMANDS = ["train segmenter", "train classifier"]
SUBCOMMANDS += ["reproduce afcf", "reproduce khan", "reproduce leakage"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def check_options(words):
    command = main
    while isinstance(command, click.Group):
        command = command.get_command(click.Context(command), words.pop(0))
    command.make_parser(click.Context(command)).parse_args(words)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the examples name."""
    folder = tmp_path_factory.mktemp("docs")
    trt_skin("samples", folder / "photos", "--count=3")
    image = shutil.copy(folder / "photos/synthetic_00.jpg", folder / "lesion.jpg")
    shutil.copytree(folder / "photos", folder / "archive")
    with zipfile.ZipFile(folder / "ISIC2018_Task3_Test_Input.zip", "w") as archive:
        archive.write(image, "ISIC_0000001.jpg")
    write_dataset(folder / "clinic", count=30)
    book = openpyxl.Workbook()
    book.active.append(["Foto", "Befund", "Läsion", "Ort"])
    for i in range(30):
        book.active.append(
            [f"clinic/images/{i}.png", ["Melanom", "Nävus", "VASC"][i % 3], i, "Fuß"]
        )
    book.save(folder / "cases.xlsx")
    return folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    for block in blocks(page, "sh"):
        for line in block.replace("\\\n", "").replace("$SLURM_ARRAY_TASK_ID", "0").splitlines():
            program, *words = shlex.split(line, comments=True) or [""]
            if program == "trt-skin":
                check_options(words) if ONLY_PARSED.search(line) else trt_skin(*words)
    for block in blocks(page, "python"):
        if not Path("samples").exists():
            shutil.copytree("photos", "samples")
        code = compile(block, page.name, "exec")
        if not re.search("cuda|engine", block):
            exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (name or page)
        assert target.is_file(), name
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8") if anchor else "", re.M)
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert anchor in ["", *anchors], f"{name}#{anchor}"


@pytest.mark.parametrize("command", [*main.list_commands(click.Context(main)), *SUBCOMMANDS])
def test_every_help_shows_an_example(command):
    assert re.search(
        rf"Examples?:\s+(.*\s+)*?.*trt-skin {command}", trt_skin(*command.split(), "--help")
    )
