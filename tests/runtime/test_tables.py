import pytest

from trt_skin.sources.tables import TableError, read_paths, read_table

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


def test_rows_know_their_lines_and_columns_their_titles(written):
    table = read_table(written('Title\n\nImage,MEL\n"a\nb",1\n\nc,0\n'), ["image"])
    assert [row.line for row in table.rows] == [4, 7]
    assert table.columns == {"image": "Image", "mel": "MEL"}


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        (CLEAN, "utf-16", "CSV UTF-8"),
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
