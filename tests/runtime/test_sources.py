import io
import os
import random
import subprocess
import tarfile
import unicodedata
import zipfile
from pathlib import Path

import pytest

from tests.runtime.pictures import encoded, lesion, read_rows, red_of, save
from trt_skin.outputs.naming import Naming
from trt_skin.sources.inputs import Input
from trt_skin.sources.listing import Listing

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs links, pipes or odd names")


def found(*sources):
    return [Path(given.source).as_posix() for given in Listing(sources).inputs()]


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_folder_gives_its_images_under_any_name_and_passes_over_the_rest(infer):
    images = ["A.JPG", "b [1] (copy).png", "dir.jpg/病变 é.jpeg", "no extension", "wrong.dat"]
    for red, name in enumerate(images):
        save(Path("in", name), red)
    for name in ("._A.JPG", ".DS_Store", "Thumbs.db", "__MACOSX/x.jpg", "notes.txt", "c.jpg.part"):
        save(Path("in", name), b"\0\5\26\7 litter")
    result = infer("in", "-o", "out")
    rows = read_rows(Path("out"))
    assert [(Path(row["source"]).as_posix(), red_of(row)) for row in rows] == [
        (f"in/{name}", red) for red, name in enumerate(images)
    ]
    assert rows[2]["mask"] == "masks/dir.jpg/病变 é_segmentation.png"
    assert "not images: 1" in result.stderr
    assert found("in/Thumbs.db", "in/._A.JPG") == []


@posix_only
def test_links_are_followed_and_loops_are_not():
    save(Path("in/sub/a.jpg"))
    save(Path("elsewhere/b.jpg"))
    for link, target in {
        "sub/up": "..",
        "top": "..",
        "away": "../elsewhere",
        "self.jpg": "self.jpg",
    }.items():
        Path("in", link).symlink_to(target)
    Path("elsewhere/back").symlink_to("../in")
    assert found("in") == ["in/away/b.jpg", "in/self.jpg", "in/sub/a.jpg"]
    assert found("in/**/a.jpg") == ["in/sub/a.jpg"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("in [x]/*.jpg", ["A.JPG", "b[1].jpg"]),
        ("in [x]/**/*.jpg", ["A.JPG", "b[1].jpg", "d/d/f.jpg", "d/e.jpg"]),
        ("in [x]/**/d/*.jpg", ["d/d/f.jpg", "d/e.jpg"]),
        ("in [x]/?", ["d/d/f.jpg", "d/e.jpg"]),
        ("in [x]/b[1].jpg", ["b[1].jpg"]),
        ("in*/[bc].png", ["c.png"]),
    ],
)
def test_patterns(pattern, expected):
    for name in ("A.JPG", "b[1].jpg", "c.png", "d/e.jpg", "d/d/f.jpg"):
        save(Path("in [x]", name))
    assert found(pattern) == [f"in [x]/{name}" for name in expected]


@pytest.mark.parametrize("output", ["in/out", "in"])
def test_an_output_folder_inside_the_input_is_not_read_back(infer, output):
    save(Path("in/a.png"))
    save(Path("in/photos/masks/mine.png"))
    infer("in", "-o", output, "--overlays")
    infer("in", "-o", output, "--overlays", "--resume")
    expected = ["in/a.png", "in/photos/masks/mine.png"]
    sources = [Path(row["source"]).as_posix() for row in read_rows(Path(output))]
    assert sources == found("in/**/*.*g") == expected


def test_inputs_with_one_name_never_share_a_mask(infer):
    names = ["one/a.jpg", "one/a.png", "one/sub/a.jpg", "two/a.jpg"]
    for red, name in enumerate(names):
        save(Path(name), red)
    infer("one", "two", "two/a.jpg", "-o", "out")
    stems = ["one/a", "one/a.png", "one/sub/a", "two/a", "two/a.jpg"]
    assert [row["mask"] for row in read_rows(Path("out"))] == [
        f"masks/{stem}_segmentation.png" for stem in stems
    ]


@pytest.mark.parametrize("seed", range(20))
def test_any_listing_gets_distinct_names_that_stay_inside(seed):
    chance = random.Random(seed)
    pieces = [
        "a",
        "A",
        "é",
        "e\u0301",
        ".jpg",
        ".png",
        "/",
        "/",
        "..",
        "\\",
        "~2",
        ":",
        "\udcff",
        "x" * 150,
    ]
    members = ["".join(chance.choices(pieces, k=chance.randint(1, 5))) for _ in range(150)]

    def names():
        naming = Naming(os.getcwd())
        return [naming.give(Input(f"a.zip/{m}", None, member=m), "a.zip") for m in members]

    assert names() == names()
    assert len({unicodedata.normalize("NFC", name).casefold() for name in names()}) == len(members)
    for name in names():
        parts = name.split("/")
        assert parts[0].startswith("a") and not {"", ".", ".."} & set(parts[:-1])
        assert "\\" not in name and max(len(part.encode()) for part in parts) < 230


@posix_only
def test_odd_file_names_get_masks(infer):
    for name in ("x" * 250 + ".png", os.fsdecode(b"latin\xe9.png"), "line\nbreak.png"):
        save(Path("in", name))
    infer("in", "-o", "out", "--gallery", "--jsonl")
    rows = read_rows(Path("out"))
    assert len(rows) == 3 and all(Path("out", row["mask"]).is_file() for row in rows)


def pack(path, members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
            for name, content in members.items():
                info = tarfile.TarInfo(name)
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    return path


ARCHIVES = ["a.zip", "a.tar", "a.tar.gz"]


@pytest.mark.parametrize("name", ARCHIVES)
def test_an_archive_as_isic_ships_it(infer, name):
    members = {
        "Input/ATTRIBUTION.txt": b"text",
        "Input/ISIC_0000001.jpg": encoded(lesion(1)),
        "Input/ISIC_0000001_superpixels.png": encoded(lesion(9)),
        "Input/ISIC_0000002.jpg": b"",
        "Input/ISIC_0000003.jpg": encoded(lesion(3)),
        "__MACOSX/Input/._ISIC_0000001.jpg": b"fork",
    }
    infer(pack(Path(name), members), "-o", "out", status=1)
    first, empty, last = read_rows(Path("out"))
    assert (red_of(first), red_of(last)) == (1, 3) and "empty" in empty["error"]
    assert first["source"] == f"{name}/Input/ISIC_0000001.jpg"
    assert first["mask"] == f"masks/{name}/Input/ISIC_0000001_segmentation.png"


@pytest.mark.parametrize("name", ARCHIVES)
def test_no_members_name_leads_outside_the_output_folder(infer, tmp_path, name):
    names = ["../../../up.png", f"{tmp_path}/absolute.png", "..\\..\\..\\windows.png", "up.png"]
    infer(pack(Path(name), dict.fromkeys(names, encoded(lesion()))), "-o", "deep/er/out")
    masks = list(tmp_path.rglob("*.png"))
    assert len(masks) == 4
    assert all(mask.is_relative_to(tmp_path / "deep/er/out/masks" / name) for mask in masks)


@pytest.mark.parametrize("name", ARCHIVES)
@pytest.mark.parametrize("kept", [0, 300, 1024, 1100, 1700])
def test_a_truncated_archive_ends_in_an_error(model, name, kept):
    members = {f"{n}.jpg": random.Random(n).randbytes(500) for n in range(8)}
    path = pack(Path(name), members)
    path.write_bytes(path.read_bytes()[:kept])
    last = list(model.stream(path))[-1]
    assert last.source == name and "truncated" in last.error


def test_a_manifest_names_files_beside_itself(infer):
    save(Path("data/images/b.png"), 1)
    save(Path("data/images/a.png"), 2)
    text = "\ufeffVisits;\r\nID;Image\r\n1;images\\b.png\r\n;\r\n2;gone.png\r\n3;images/a.png\r\n"
    save(Path("data/list.CSV"), text.encode())
    infer("data/list.CSV", "-o", "out", status=1)
    first, gone, last = read_rows(Path("out"))
    assert (red_of(first), red_of(last), last["mask"]) == (1, 2, "masks/a_segmentation.png")
    assert "line 5" in gone["error"]


def test_paths_on_standard_input_are_answered_as_they_come(start):
    paths = [save(Path(f"photo {red}.png"), red) for red in (1, 2)]
    process = start("-", stdin=subprocess.PIPE)
    print(f"{paths[0]}\r\n", file=process.stdin, flush=True)
    assert '"source": "photo 1.png"' in process.stdout.readline()
    rest, _ = process.communicate(f"absent.png\0{paths[1]}")
    assert ['"status": "ok"' in line for line in rest.splitlines()] == [False, True]
    assert process.returncode == 1
