import os
import unicodedata
from contextlib import suppress
from pathlib import Path

import click
import openpyxl
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.runtime.test_fuzz import COUNT
from trt_skin.cli.options import data_options
from trt_skin.sources.manifests import Glossary, read_manifest
from trt_skin.sources.tables import TableError, read_table

CLEAN = 'image,label,Lesion ID\na.jpg,NV,1\n"b, é.jpg",MEL,\n'
CELLS = [
    {"image": "a.jpg", "label": "NV", "lesion_id": "1"},
    {"image": "b, é.jpg", "label": "MEL", "lesion_id": ""},
]
SAVED = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "semicolons": "image;label;lesion_id\na.jpg;NV;1\nb, é.jpg;MEL;\n",
    "separator line": "sep=;\nimage;label;lesion_id\na.jpg;NV;1\nb, é.jpg;MEL;\n",
    "tabs": "image\tlabel\tlesion-id\na.jpg\tNV\t1\nb, é.jpg\tMEL\n",
    "case and spaces": ' IMAGE , Label,LESION_ID\na.jpg , NV,1\n "b, é.jpg", MEL, \n',
    "blank rows": CLEAN.replace("\n", "\n\n,,\n"),
    "title": "Clinic export, March;,,\nImage,,\n\n" + CLEAN,
    "empty columns": ',image,label,lesion_id,,\n,a.jpg,NV,1,,\n,"b, é.jpg",MEL,,,\n',
    "two files joined": CLEAN.replace('"b', 'image,label,Lesion ID\n"b'),
}


def read_paths(path):
    return [(entry.line, entry.written) for entry in read_manifest(path).entries]


@pytest.fixture
def written(tmp_path):
    def write(text, name="list.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


@pytest.mark.parametrize("way", SAVED)
def test_a_manifest_reads_as_the_clean_one(written, way):
    path = written(SAVED[way])
    assert [row.cells for row in read_table(path, ["image", "label"]).rows] == CELLS
    assert [name for _, name in read_paths(path)] == ["a.jpg", "b, é.jpg"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_excels_unicode_text_is_read(written, encoding):
    path = written("\ufeff" + SAVED["tabs"].replace("\n", "\r\n"), "list.txt", encoding)
    assert [row.cells for row in read_table(path, ["image"]).rows] == CELLS


def test_rows_know_their_lines_and_columns_their_titles(written):
    table = read_table(written('Title\n\nImage,MEL\n"a\nb",1\n\nc,0\n'), ["image"])
    assert [row.line for row in table.rows] == [4, 7]
    assert table.columns == {"image": "Image", "mel": "MEL"}


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        (CLEAN, "cp1252", "CSV UTF-8"),
        ("", "utf-8", "no header row"),
        ("photo,diagnosis\na,b\n", "utf-8", "column named image"),
        ("image,Image\na,b\n", "utf-8", "two columns named image"),
        ("image,label\na,NV\nb, c,NV\n", "utf-8", "line 3 has 3 cells"),
        ('image,label\n"a,NV\nb,NV\n', "utf-8", "line 2 opens a quote"),
    ],
)
def test_what_cannot_be_read_names_the_cause(written, text, encoding, cause):
    with pytest.raises(TableError, match=cause):
        read_table(written(text, encoding=encoding), ["image"])


def test_a_plain_list_keeps_commas_and_loses_quotes(written):
    path = written('\ufeffa, b.jpg\r\n\r\n"C:\\my photos\\c.jpg"\r\n  d.jpg ', "list.txt")
    assert read_paths(path) == [(1, "a, b.jpg"), (3, "C:\\my photos\\c.jpg"), (4, "d.jpg")]


def test_one_column_with_no_header_is_a_list(written):
    assert read_paths(written('"a, b.jpg"\nc.jpg\n')) == [(1, "a, b.jpg"), (2, "c.jpg")]


def test_columns_with_no_known_name_are_not_taken_for_paths(written):
    with pytest.raises(TableError, match="none is named image"):
        read_paths(written("photo;diagnosis\na.jpg;NV\n"))


@pytest.mark.parametrize(
    ("text", "image"),
    [
        ("image,origin,kind\na.jpg,file,image\n", "a.jpg"),
        ("image,origin,kind\nISIC_1,file,mask\n", "ISIC_1"),
        (",image,origin\n0,ISIC_1,file\n", "ISIC_1"),
        ("Source,Ward 3\nimage,label\na.jpg,NV\n", "a.jpg"),
        ("Source,Ward 3\nimage,age,sex\na.jpg,40,f\n", "a.jpg"),
    ],
)
def test_neither_data_nor_a_title_is_taken_for_the_header(written, text, image):
    assert [name for _, name in read_paths(written(text))] == [image]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_a_workbook_reads_as_it_shows(tmp_path):
    rows = [["March"], [], [None, "Image", "Lesion"], [None, 17, 2.5], [None, " b ", None, "note"]]
    book = workbook(path := tmp_path / "a.xlsx", notes=[["Ask the ward"]], cases=rows)
    book["cases"].merge_cells("C4:C5")
    book.save(path)
    entries = read_manifest(path).entries
    assert [(e.line, e.written, e.lesion) for e in entries] == [(4, "17", "2.5"), (5, "b", "2.5")]


def test_the_sheet_with_the_images_is_read_though_another_names_more_roles(tmp_path):
    patients = [["patient_id", "diagnosis", "group"], [1, "x", "y"]]
    workbook(path := tmp_path / "a.xlsx", patients=patients, images=[["image", "dx"], ["a", "nv"]])
    assert read_paths(path) == [(2, "a")]


def test_a_workbook_that_is_ambiguous_vast_or_damaged_names_the_cause(tmp_path):
    path, rows = tmp_path / "a.xlsx", [["image"], ["a"]]
    book = workbook(path, train=rows, test=rows)
    with pytest.raises(TableError, match="sheets train, test"):
        read_manifest(path)
    book["test"].sheet_state = "hidden"
    book.save(path)
    assert read_paths(path) == [(2, "a")]
    book["train"]["XFD1048576"] = "stray"
    book.save(path)
    with pytest.raises(TableError, match="cells"):
        read_manifest(path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(TableError, match="cannot be read as a workbook"):
        read_manifest(path)


def files_for(folder, cells, files, header="image"):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name, encoding="utf-8")
    (folder / "t.csv").write_text("\n".join([header, *cells]), encoding="utf-8")
    entries = read_manifest(folder / "t.csv").entries
    return [files.index(Path(e.path).read_text("utf-8")) if e.path else e.error for e in entries]


def test_a_file_is_found_by_its_name_in_any_spelling_but_never_among_masks(tmp_path):
    files = ["x/A.jpg", unicodedata.normalize("NFD", "x/é.jpg"), "y/z/c.1.png", "y/d.png"]
    cells = ["a", "É.JPG", "Z\\c.1", "d.jpg"]
    assert files_for(tmp_path, cells, [*files, "masks/a.png", "x/a.json"]) == [0, 1, 2, 3]


def test_a_name_that_could_be_another_picture_is_not_guessed(tmp_path):
    found = files_for(tmp_path, ["a.jpg", "b.jpg"], ["a.jpg", "old/b.jpg"])
    assert found[0] == 0 and "names no file" in found[1]
    assert "could be" in files_for(tmp_path, ["c"], ["x/c.jpg", "y/c.jpg"])[0]


def test_a_number_finds_its_file_whatever_excel_or_pandas_made_of_its_zeros(tmp_path):
    files = ["x/0017.jpg", "x/8.jpg", "x/08.jpg", "x/9.jpg", "x/170.jpg"]
    assert files_for(tmp_path, ["17", "8", "08", "9.0", "170.0"], files) == [0, 1, 2, 3, 4]
    assert "could be" in files_for(tmp_path, ["008"], files)[0]


@pytest.mark.parametrize("start", ["C:\\Users\\ann\\", "\\\\nas\\derm\\", "/Volumes/gone/", "D:/"])
def test_full_paths_from_another_computer_are_found_from_their_shared_folder(tmp_path, start):
    cells = [start + path for path in ("Fotos\\a\\1.jpg", "Fotos\\b\\1.JPG", "Fotos\\c\\1.jpg")]
    found = files_for(tmp_path, cells, ["Fotos/a/1.jpg", "Fotos/b/1.jpg", "old/c/1.jpg"])
    assert found[:2] == [0, 1] and "names no file" in found[2]


def test_a_lesion_is_one_however_its_name_is_typed_and_a_placeholder_is_none(written):
    rows = ["a,L-1,7,NV", "a,l-1,007,NV", "a,L-1,7.0,MEL", "a,L-1,8,", "a,NA,8,NV", "a,-,8,NV"]
    written("", "a")
    manifest = read_manifest(written("\n".join(["image,lesion,patient,label", *rows])))
    keys = [entry.lesion_key for entry in manifest.entries]
    assert keys == [("007", "L-1")] * 3 + [("8", "L-1"), ("8", ""), ("8", "")]
    first, *_, last = manifest.describe()
    assert first.endswith("6 images of 2 lesions") and last.endswith("NV 4, MEL 1, (none) 1")


def test_the_image_column_is_the_one_that_names_files(tmp_path):
    assert files_for(tmp_path, ["Vienna,a"], ["a.jpg"], "source,isic_id") == [0]


def test_paths_may_start_at_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("lists")
    Path("a.jpg").write_text("a.jpg")
    Path("lists/t.csv").write_text("image\na.jpg")
    assert read_manifest("lists/t.csv").entries[0].path == "a.jpg"


def test_a_glossary_gives_roles_and_maps_labels(written):
    path = written("Foto;Nr.;Patient;label;Befund\na;1;P;x;Melanom\nb;1;Q;y;Mal\n")
    roles = {"image": "foto", "lesion": "Nr.", "label": "Befund"}
    manifest = read_manifest(path, Glossary(roles, {"melanom": "MEL"}))
    assert [entry.cells[manifest.key("BEFUND")] for entry in manifest.entries] == ["MEL", "Mal"]
    assert len({entry.lesion_key for entry in manifest.entries}) == 2
    assert "image=Foto, label=Befund, lesion=Nr., patient=Patient" in "".join(manifest.describe())
    for role in ("image", "split"):
        with pytest.raises(TableError, match=r"no column 'Bild': choose from Foto, Nr., Patient"):
            read_manifest(path, Glossary(roles | {role: "Bild"}))


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        ([], repr(Glossary())),
        (
            ["--map", "a=b=MEL", "--column", "Label=x=y"],
            repr(Glossary({"label": "x=y"}, {"a=b": "MEL"})),
        ),
        (["--column", "photo=x"], "'photo' is no role"),
        (["--map", "MEL"], "is not OLD=NEW"),
        (["--map", "a=b", "--map", "a=c"], "given twice"),
    ],
)
def test_the_options_make_one_glossary(arguments, printed):
    command = click.command("run")(data_options(lambda glossary: click.echo(repr(glossary))))
    assert printed in CliRunner().invoke(command, arguments).output


PIECES = [*',;\t|"\r\n \0\ufeff/\\.', "image", "label", "file", "lesion", "a.jpg", "..", "é"]


@settings(derandomize=True, database=None, deadline=None, max_examples=5 * COUNT)
@given(text=st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_any_text_is_read_or_refused_with_a_cause(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any-text/t.csv"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode())
    with suppress(TableError):
        assert all(bool(e.path) != bool(e.error) for e in read_manifest(path).entries)
