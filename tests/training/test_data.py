import shutil
from collections import Counter

import numpy as np
import openpyxl
import pytest
from PIL import Image

from tests.tiny import draw, trt_skin
from trt_skin.errors import TrtSkinError
from trt_skin.sources.manifests import Glossary
from trt_skin_training.data.dataset import load_dataset, load_for_training
from trt_skin_training.data.frames import Frames, read_mask
from trt_skin_training.data.labels import label_for, malignancy_of, malignant_among

SHAPE = np.zeros((6, 8), bool)
SHAPE[1:4, 2:7] = True


def lay_out(folder, files):
    """Write text files from a dict, and a picture for each name that has no text."""
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            Image.fromarray(SHAPE.astype(np.uint8) * 255).save(path)
        else:
            path.write_bytes(text.encode())
    return folder


def pictures(*names):
    return dict.fromkeys(names)


def found(folder):
    samples = load_dataset(folder).samples
    return {s.image.name: (s.mask and s.mask.name, s.label) for s in samples}


def test_a_map_takes_the_code_that_a_label_is_read_as(tmp_path):
    lay_out(
        tmp_path, pictures("squamous cell carcinoma/a.png", "keratoacanthoma/b.png", "NV/c.png")
    )
    samples = load_dataset(
        tmp_path, Glossary(labels={"SCC": "AKIEC", "keratoacanthoma": ""})
    ).samples
    assert {s.image.stem: s.label for s in samples} == {"a": "AKIEC", "b": None, "c": "NV"}


def palette(colours):
    image = Image.fromarray(SHAPE.astype(np.uint8))
    image.putpalette(colours)
    return image


@pytest.mark.parametrize(
    "image",
    [
        Image.fromarray(SHAPE),
        Image.fromarray(SHAPE.astype(np.uint8)),
        Image.fromarray(SHAPE.astype(np.uint8) * 255),
        Image.fromarray(SHAPE.astype(np.uint16) * 65535),
        palette([0, 0, 0, 128, 0, 0]),
        palette([68, 1, 84, 253, 231, 37]),
        Image.fromarray((SHAPE[..., None] * [0, 0, 200]).astype(np.uint8)),
        Image.fromarray((SHAPE[..., None] * [0, 0, 0, 255] + [255, 255, 255, 0]).astype(np.uint8)),
        Image.fromarray((SHAPE[..., None] * [0, 0, 0, 255]).astype(np.uint8)),
        Image.fromarray((SHAPE[..., None] * [1, 1, 1, 0] + [0, 0, 0, 255]).astype(np.uint8)),
    ],
)
def test_a_mask_reads_the_same_however_it_was_saved(image, tmp_path):
    image.save(tmp_path / "mask.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.png"), SHAPE)


def test_a_mask_of_another_size_is_refused(tmp_path):
    lay_out(tmp_path, {"a.png": None, "manifest.csv": "image,mask\na.png,m.png\n"})
    Image.fromarray(SHAPE.T).save(tmp_path / "m.png")
    with pytest.raises(TrtSkinError, match=r"is 6×8, but its upright image is 8×6"):
        Frames(load_dataset(tmp_path).samples, 8)


def test_a_manifest_from_excel_reads_as_the_clean_one(tmp_path):
    clean = "image,mask,label,split\nx/a.png,m.png,MEL,train\nx/b.png,,MEL,val\n"
    excel = (
        "\ufeffOur clinic;;;\r\nImage;Mask;Label;Split\r\n"
        "x\\a.png;m.png;mel;Training\r\n;;;\r\nx/b.png;; MEL ;VALIDATION\r\n"
    )
    lay_out(tmp_path, {**pictures("x/a.png", "x/b.png", "m.png"), "a.csv": clean, "b.csv": excel})
    for name in ("a.csv", "b.csv"):
        assert found(tmp_path / name) == {"a.png": ("m.png", "MEL"), "b.png": (None, "MEL")}
        assert [s.split for s in load_dataset(tmp_path / name).samples] == ["train", "val"]


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        ("image,group,split\na.png,g,train\nb.png,g,test", "group 'g' is in both train and test"),
        ("image,group,split\na.png,g,train\n./a.png,h,val", "a.png is in both train and val"),
        ("image,split\na.png,train\nb.png,", "line 3: the split is ''"),
        ("image\nmissing.png", "line 2 names no file that exists.*'missing.png'"),
        ("image,MEL,NV\na.png,1,1", "line 2: the class columns must hold one 1"),
        ("image,MEL,NV\na.png,10,0", "line 2: the class columns must hold one 1"),
        ("label\nMEL", "none is named image: give --column image=NAME with one of label"),
        ("image,label", "lists no images"),
        ("image\na.png\nc.png\nd.png", r"line 3 .*'c.png'\). So it is with 2 of its 3 rows$"),
        ("image,label\na.png,MEL\n./a.png,NV", "gives a.png the labels MEL and NV"),
        ("image,mask\na.png,a", "line 2: the mask 'a' is not a file"),
    ],
)
def test_a_wrong_manifest_is_refused_with_its_cause(manifest, cause, tmp_path):
    lay_out(tmp_path, {**pictures("a.png", "b.png"), "manifest.csv": manifest})
    with pytest.raises(TrtSkinError, match=cause):
        load_dataset(tmp_path)


def test_a_repeated_row_counts_once_unless_it_brings_another_mask(tmp_path):
    rows = "image,mask,label\na.png,,\na.png,NA,NV\na.png,,nevus\nb.png,m.png,NV\nb.png,n.png,NV"
    lay_out(tmp_path, pictures("a.png", "b.png", "m.png", "n.png") | {"manifest.csv": rows})
    dataset = load_dataset(tmp_path)
    kept = [(s.image.stem, s.mask and s.mask.stem, s.label) for s in dataset.samples]
    assert kept == [("a", None, "NV"), ("b", "m", "NV"), ("b", "n", "NV")]
    assert dataset.ignored["rows that repeat an image"] == 2


def test_a_table_from_another_computer_finds_its_images_and_masks(tmp_path):
    table = "image;mask;label;split\r\nC:\\Derm\\Fotos\\1.png;C:\\Derm\\Masks\\1.png;1.0;Lernen\r\n"
    lay_out(tmp_path, pictures("Fotos/1.png", "masks/1.png") | {"t.csv": table})
    for data in (tmp_path, tmp_path / "t.csv"):
        (s,) = load_dataset(data, Glossary(labels={"1": "MEL", "lernen": "Train"})).samples
        assert (s.image.parent.name, s.mask.parent.name) == ("Fotos", "masks")
        assert (s.label, s.split) == ("MEL", "train")


def test_a_table_whose_files_are_all_missing_is_blamed_and_not_its_label_column(tmp_path):
    lay_out(tmp_path, pictures("images/a.png", "masks/a.png") | {"t.csv": "image,label\nb,NV"})
    with pytest.raises(TrtSkinError, match=r"t.csv, line 2 names no file .*'b'"):
        load_dataset(tmp_path)


def test_a_group_holds_its_patient_however_typed_and_the_rows_that_name_only_the_lesion(tmp_path):
    cells = ["P1,L1", "p1,L2", ",l2", "NA,L3", "NA,NA", "P2,1", "P3,1", ",1"]
    table = "image,patient,lesion\n" + "".join(f"{i}.png,{c}\n" for i, c in enumerate(cells))
    lay_out(tmp_path, {f"{i}.png": "" for i in range(len(cells))} | {"manifest.csv": table})
    groups = [sample.group for sample in load_dataset(tmp_path).samples]
    assert groups == ["P1", "P1", "P1", "L3", "4.png", "P2", "P3", "1"]


def test_without_a_split_column_whole_groups_are_split_in_each_class_in_any_order(tmp_path):
    rows = [f"{i}.png,{'rare' if i < 20 else 'common'},g{i // 2}" for i in range(100)]
    lay_out(tmp_path, {f"{i}.png": "" for i in range(100)})
    splits = []
    for order in (rows, rows[::-1]):
        (tmp_path / "manifest.csv").write_text("\n".join(["image,label,group", *order]))
        samples = load_dataset(tmp_path).samples
        splits.append({(s.group, s.split) for s in samples})
    assert splits[0] == splits[1] and len(splits[0]) == 50
    assert Counter(s.split for s in samples if s.label == "rare") == {
        "train": 14,
        "val": 2,
        "test": 4,
    }


def test_isic_2016(tmp_path):
    part = "ISBI2016_ISIC_Part1"
    files = pictures(
        f"{part}_Training_Data/ISIC_0000001.jpg",
        f"{part}_Training_GroundTruth/ISIC_0000001_Segmentation.png",
        f"{part}_Test_Data/ISIC_0000002.jpg",
        f"{part}_Test_GroundTruth/ISIC_0000002_Segmentation.png",
    )
    files["ISBI2016_ISIC_Part3_Training_GroundTruth.csv"] = "ISIC_0000001,benign\r\n"
    files["ISBI2016_ISIC_Part3_Test_GroundTruth.csv"] = "ISIC_0000002,1.0\n"
    assert found(lay_out(tmp_path, files)) == {
        "ISIC_0000001.jpg": ("ISIC_0000001_Segmentation.png", "benign"),
        "ISIC_0000002.jpg": ("ISIC_0000002_Segmentation.png", "malignant"),
    }
    assert [s.split for s in load_dataset(tmp_path).samples] == ["test", "train"]


def test_isic_2017(tmp_path):
    files = pictures(
        "ISIC-2017_Training_Data/ISIC_1.jpg",
        "ISIC-2017_Training_Data/ISIC_1_superpixels.png",
        "ISIC-2017_Training_Part1_GroundTruth/ISIC_1_segmentation.png",
        "ISIC-2017_Validation_Data/ISIC_2.jpg",
        "ISIC-2017_Test_v2_Data/ISIC_3.jpg",
    ) | {
        "__MACOSX/ISIC-2017_Training_Data/._ISIC_1.jpg": "",
        "ISIC-2017_Training_Data/metadata.csv": "image_id,age_approximate,sex\nISIC_1,55,female\n",
        "Part3_GroundTruth.csv": "image_id,melanoma,seborrheic_keratosis\n"
        "ISIC_1,0.0,0.0\nISIC_2,1.0,0.0\nISIC_3,0.0,1.0\n",
    }
    assert found(lay_out(tmp_path, files)) == {
        "ISIC_1.jpg": ("ISIC_1_segmentation.png", "NV"),
        "ISIC_2.jpg": (None, "MEL"),
        "ISIC_3.jpg": (None, "BKL"),
    }
    samples = load_dataset(tmp_path).samples
    assert [s.split for s in samples] == ["test", "train", "val"]
    assert samples[1].columns["sex"] == "female"


@pytest.mark.parametrize(
    "tables",
    [
        {
            "GroundTruth.csv": "image,MEL,NV,BCC\nISIC_1,0.0,0.0,1.0\nISIC_2,0.0,0.0,1.0\n",
            "LesionGroupings.csv": "image,lesion_id\nISIC_1,HAM_7\nISIC_2,HAM_7\n",
        },
        {"HAM10000_metadata": "lesion_id,image_id,dx\nHAM_7,ISIC_1,bcc\nHAM_7,ISIC_2,bcc\n"},
    ],
)
def test_isic_2018_and_ham10000(tables, tmp_path):
    files = pictures(
        "part_1/ISIC_1.jpg",
        "copy/ISIC_1.jpg",
        "part_2/ISIC_2.jpg",
        "t2/ISIC_1_attribute_streaks.png",
    ) | {"part_1/LICENSE.txt": "CC BY-NC", "hmnist_8_8_L.csv": "pixel0000,label\n1,2\n"}
    samples = load_dataset(lay_out(tmp_path, files | tables)).samples
    assert [(s.label, s.group) for s in samples] == [("BCC", "HAM_7")] * 2


def test_ph2(tmp_path):
    case = "PH2 Dataset images/IMD058/IMD058"
    files = pictures(
        f"{case}_Dermoscopic_Image/IMD058.bmp",
        f"{case}_lesion/IMD058_lesion.bmp",
        f"{case}_roi/IMD058_R1_Label4.bmp",
    )
    files["PH2_dataset.txt"] = (
        "||   Name || Histological Diagnosis || Clinical Diagnosis || Asymmetry |\n"
        "|| IMD058 ||        Lentigo Maligna ||                  2 ||         0 |\n"
    )
    assert found(lay_out(tmp_path, files)) == {"IMD058.bmp": ("IMD058_lesion.bmp", "MEL")}


def test_the_real_label_files_agree_with_the_manifest(real_data, tmp_path):
    truth = {s.image.stem: s.label for s in load_dataset(real_data / "ham10000").samples}
    tables = {f.name: f.read_text() for f in (real_data / "label-files").glob("ISIC2018*")}
    names = [line.split(",")[0] for line in next(iter(tables.values())).splitlines()[1:]]
    samples = load_dataset(lay_out(tmp_path, tables | {f"{n}.jpg": "" for n in names})).samples
    assert [s.label for s in samples] == [truth[s.image.stem] for s in samples]
    assert all(s.group.startswith("HAM_") for s in samples)


def test_a_mask_with_several_kinds_of_region_is_refused(tmp_path):
    Image.fromarray(np.array([[0, 1, 2]], np.uint8)).save(tmp_path / "mask.png")
    with pytest.raises(TrtSkinError, match=r"levels \[0, 1, 2\]"):
        read_mask(tmp_path / "mask.png")


def test_patients_stay_whole_and_their_rare_class_reaches_every_split(tmp_path):
    rows = [f"{i}.png,{'melanoma' if i % 15 == 0 else 'nevus'},p{i // 3}" for i in range(120)]
    files = {f"{i}.png": "" for i in range(120)}
    files["manifest.csv"] = "\n".join(["Image,Diagnosis,Patient ID", *rows])
    samples = load_dataset(lay_out(tmp_path, files)).samples
    assert len({(s.group, s.split) for s in samples}) == 40
    assert Counter(s.split for s in samples if s.label == "MEL") == {
        "train": 5,
        "val": 1,
        "test": 2,
    }


def test_a_folder_keeps_its_tables_split_and_its_own_name_and_follows_links(tmp_path):
    table = "image,label,split\na.png,Nevus,test\nb.png,nevus,test\n"
    lay_out(tmp_path, pictures("far/a.png", "far/b.png") | {"set/labels.csv": table})
    (tmp_path / "set/images").symlink_to(tmp_path / "far")
    (tmp_path / "set/loop").symlink_to(tmp_path / "set")
    assert [(s.label, s.split) for s in load_dataset(tmp_path / "set").samples] == [
        ("NV", "test")
    ] * 2
    official = (tmp_path / "far").rename(tmp_path / "ISIC-2017_Test_v2_Data")
    assert {s.split for s in load_dataset(official).samples} == {"test"}


def test_training_gets_a_val_split_and_never_another_sets_test_image(tmp_path):
    rows = [f"x/ISIC_{i}.jpg,NV,train" for i in range(11)]
    files = {f"x/ISIC_{i}.jpg": "" for i in range(11)} | {"y/ISIC_03.jpg": ""}
    files["a.csv"] = "\n".join(["image,label,split", *rows])
    files["b.csv"] = "image,label,split\ny/ISIC_03.jpg,NV,test"
    lay_out(tmp_path, files)
    first, second = load_for_training([tmp_path / "a.csv", tmp_path / "b.csv"])
    assert 3 not in {s.isic_number for s in first.samples} and len(second.samples) == 1
    assert Counter(s.split for s in first.samples) == {"train": 9, "val": 1}


def labels_in(path, **options):
    return {s.image.stem: (s.label, s.malignant) for s in load_dataset(path, **options).samples}


@pytest.mark.parametrize(
    ("written", "label", "malignant"),
    [
        *((name, "MEL", True) for name in ["Melanoma", "Melanoma, NOS", "melanoma (in situ)"]),
        *((f"melanoma ({size})", "MEL", True) for size in ["0.76 to 1.5 mm", "more than 1.5 mm"]),
        *((name, "NV", False) for name in ["naevus", "Melanocytic_Nevi", "reed or spitz nevus"]),
        *((name, "BKL", False) for name in ["Seborrhoeic keratoses", "SEK", "Solar lentigo"]),
        *((name, "AKIEC", True) for name in ["Solar or actinic keratosis", "Bowen's disease"]),
        *((name, "VASC", False) for name in ["vascular lesions", "Haemangioma"]),
        ("Squamous cell carcinoma in situ", "AKIEC", True),
        ("Squamous cell carcinoma, Invasive", "SCC", True),
        ("lentigo maligna", "MEL", True),
        ("Basal Cell Carcinoma (BCC)", "BCC", True),
        ("nevus (MEL)", "nevus (MEL)", None),
        ("lentigo", "lentigo", False),
        ("MAL_OTH", "MAL_OTH", True),
        ("unknown", None, None),
        *(
            (doubt, doubt, None)
            for doubt in ["non-melanoma", "melanoma?", "nevus or melanoma", "melanoma (excluded)"]
        ),
    ],
)
def test_ordinary_spellings_need_no_map_and_doubts_are_not_guessed(written, label, malignant):
    assert label_for(written, ()) == label
    assert malignancy_of(label) is malignant


def test_a_bundles_own_classes_come_first():
    classes = ["melanoma", "blue nevus", "other"]
    written = ["MEL", "Melanoma in situ", "Blue Nevus", "clark nevus"]
    assert [label_for(w, classes) for w in written] == ["melanoma", "melanoma", "blue nevus", "NV"]
    assert malignant_among(["MEL", "NV"], ["Melanoma"]) == ["MEL"]


@pytest.mark.parametrize(
    "place",
    [
        "{c}/{n}",
        "images/{c}/{n}",
        "{c}_images/{n}",
        "1. {c}/{n}",
        "export/{c}/photos/{n}",
        "{k}/{c}/{n}",
        "case {n}/{c}/{n}",
    ],
)
def test_a_folder_for_each_class(place, tmp_path):
    cases = [("melanoma", "malignant", n) for n in "ab"] + [("Naevi", "benign", n) for n in "cd"]
    lay_out(tmp_path, {place.format(c=c, k=k, n=n) + ".png": None for c, k, n in cases})
    assert [label for _, label in sorted(found(tmp_path).values())] == ["MEL", "MEL", "NV", "NV"]


def test_class_folders_under_splits_may_repeat_their_files_names(tmp_path):
    splits = {"train": "train", "valid": "val", "test": "test"}
    lay_out(tmp_path, {f"{s}/{c}/1.jpg": s + c for s in splits for c in ("Fleck", "Mal")})
    samples = load_dataset(tmp_path, Glossary(labels={"mal": "nevus"})).samples
    assert {(s.image.parts[-3], s.split) for s in samples} == set(splits.items())
    assert Counter(s.label for s in samples) == {"Fleck": 3, "NV": 3}


def test_patients_folders_and_roboflows_copies_are_groups(tmp_path):
    cases = {
        f"a/{c}/p{i}/{n}.jpg": f"{c}{i}" for c in ("mel", "nv") for i in range(5) for n in "xy"
    }
    copies = {f"b/{c}/{c}_jpg.rf.{i}f.jpg": "" for c in ("mel", "nv") for i in range(3)}
    lay_out(tmp_path, cases | copies)
    assert [len({s.group for s in load_dataset(tmp_path / f).samples}) for f in "ab"] == [10, 2]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("images/{}.png", "masks/{}_mask.png"),
        ("{}.jpg", "{}_mask.png"),
        ("skin segmentation/train_images/{}.jpg", "skin segmentation/train_masks/{}.png"),
    ],
)
def test_images_and_masks(image, mask, tmp_path):
    names = ("a", "back_lesion")
    lay_out(tmp_path, pictures(*(form.format(n) for form in (image, mask) for n in names)))
    samples = load_dataset(tmp_path).samples
    assert [(s.image, s.mask, s.label) for s in samples] == [
        (tmp_path / image.format(n), tmp_path / mask.format(n), None) for n in names
    ]


def test_masks_of_one_name_go_to_the_image_in_their_own_split(tmp_path):
    lay_out(tmp_path, {f"{s}/{k}/1.png": s for s in ("train", "test") for k in ("images", "masks")})
    assert [s.mask.parts[-3] for s in load_dataset(tmp_path).samples] == ["test", "train"]


PUBLIC_SETS = {
    "isic-cli": (
        {
            "metadata.csv": "isic_id,diagnosis_1,diagnosis_2,diagnosis_3,image_type,lesion_id\n"
            'a,Malignant,,"Melanoma, NOS",dermoscopic,L\nb,Benign,Benign - Other,,dermoscopic,\n'
            "c,Malignant,,Melanoma Invasive,clinical: close-up,L\n"
        },
        {"a": ("MEL", True), "b": (None, False)},
    ),
    "ISIC 2019": (
        {
            "truth.csv": "image,MEL,NV,BCC,AK,BKL,DF,VASC,SCC,UNK\na,0,0,0,1.0,0,0,0,0,0\n"
            "b,0,0,0,0,0,0,0,1.0,0\nc,0,0,0,0,0,0,0,0,1.0\n",
            "metadata.csv": "image,age_approx,lesion_id\na,55,L\nb,60,\nc,60,\n",
        },
        {"a": ("AKIEC", None), "b": ("SCC", None), "c": (None, None)},
    ),
    "ISIC 2020": (
        {
            "truth.csv": "image_name,patient_id,diagnosis,benign_malignant,target\n"
            "a,L,melanoma,malignant,1\nb,P,unknown,benign,0\n"
        },
        {"a": ("MEL", True), "b": (None, False)},
    ),
    "ISIC 2024": (
        {
            "truth.csv": "isic_id,malignant\na,1.0\nb,0.0\n",
            "metadata.csv": "isic_id,patient_id,image_type\na,L,TBP tile: close-up\nb,P,\n",
        },
        {"a": ("malignant", True), "b": ("benign", False)},
    ),
    "MILK10k": (
        {
            "metadata.csv": "lesion_id,image_type,isic_id\nL,dermoscopic,a\nM,dermoscopic,b\n"
            "L,clinical: close-up,c\n",
            "truth.csv": "lesion_id,AKIEC,BEN_OTH,MEL,SCCKA\nL,0,0,0,1.0\nM,0,1.0,0,0\n",
        },
        {"a": ("SCC", None), "b": ("BEN_OTH", None)},
    ),
    "PAD-UFES-20": (
        {"metadata.csv": "patient_id,lesion_id,diagnostic,img_id\nL,1,ACK,a.jpg\nP,1,NEV,b.jpg\n"},
        {"a": ("AKIEC", None), "b": ("NV", None)},
    ),
    "Derm7pt": (
        {
            "meta/meta.csv": "case_num,diagnosis,clinic,derm\nL,blue nevus,NEL/c.jpg,Nel/A.JPG\n"
            "M,melanoma (less than 0.76 mm),NEL/c.jpg,NEL/b.jpg\n"
        },
        {"a": ("NV", None), "b": ("MEL", None)},
    ),
    "Hugging Face": (
        {"images/metadata.csv": "file_name,label,group\nNEL/a.jpg,mel,L\nNEL/b.jpg,df,M\n"},
        {"a": ("MEL", None), "b": ("DF", None)},
    ),
}


@pytest.mark.parametrize("name", PUBLIC_SETS)
def test_a_public_set_reads_by_its_folder_or_by_its_table(name, tmp_path):
    tables, expected = PUBLIC_SETS[name]
    lay_out(tmp_path, tables | {f"images/NEL/{n}.jpg": n for n in "abc"})
    for data in (tmp_path, tmp_path / next(iter(tables))):
        assert labels_in(data) == expected
        assert load_dataset(data).samples[0].group == "L"


def test_a_workbook_with_foreign_names_reads_with_a_glossary_and_says_how(tmp_path):
    book = openpyxl.Workbook()
    for row in [["Bild", "Befund", "Bösartig", "Ort"], [1, "Melanom", "ja", "x"], [2, "?", "nein"]]:
        book.active.append(row)
    book.save(tmp_path / "Liste.xlsx")
    lay_out(tmp_path, pictures("Fotos/1.jpg", "Fotos/2.jpg", "Fotos/3.jpg"))
    glossary = Glossary(
        {"image": "bild", "label": "Befund", "malignant": "BÖSARTIG"},
        {"melanom": "melanoma", "ja": "yes", "nein": "no"},
    )
    for data in (tmp_path / "Liste.xlsx", tmp_path):
        with pytest.raises(TrtSkinError, match=r"Bild, Befund, Bösartig, Ort"):
            load_dataset(data)
        assert labels_in(data, glossary=glossary) == {"1": ("MEL", True), "2": (None, False)}
    said = " ".join(" ".join(load_dataset(tmp_path, glossary).describe()).split())
    for words in ("2 images", "label=Befund", "others Ort", "MEL 1 from Melanom", "no table lists"):
        assert words in said


def test_labels_beside_masks_are_not_lost_in_silence(tmp_path):
    files = pictures("images/a.png", "masks/a.png") | {"t.csv": "image,Histo\na.png,nevus\n"}
    lay_out(tmp_path, files)
    with pytest.raises(TrtSkinError, match="'Histo' holds diagnoses"):
        load_dataset(tmp_path)
    assert "none found" in "".join(load_dataset(tmp_path, Glossary({"label": ""})).describe())
    (tmp_path / "t.csv").write_bytes("image,label\na.png,Nävus\n".encode("cp1252"))
    with pytest.raises(TrtSkinError, match="not UTF-8"):
        load_dataset(tmp_path)


def test_a_column_need_be_in_only_one_of_several_sets(tmp_path):
    tables = {"ours.csv": "Foto,Befund\na.png,nevus", "public.csv": "image,dx\nb.png,mel"}
    paths = [lay_out(tmp_path, tables | pictures("a.png", "b.png")) / name for name in tables]
    both = load_for_training(paths, Glossary({"image": "Foto", "label": "Befund"}))
    assert [dataset.samples[0].label for dataset in both] == ["NV", "MEL"]
    with pytest.raises(TrtSkinError, match="no column 'Teil'"):
        load_for_training(paths, Glossary({"image": "Foto", "label": "Befund", "split": "Teil"}))


def test_tables_that_disagree_are_refused(tmp_path):
    tables = {"new.csv": "image,label\na,MEL\n", "old.csv": "image,label\na,NV\n"}
    with pytest.raises(TrtSkinError, match=r"new.csv, line 2 and .*old.csv, line 2"):
        load_dataset(lay_out(tmp_path, tables | pictures("a.png")))


def test_the_models_own_answers_are_never_the_truth(tmp_path):
    (tmp_path / "images").mkdir()
    Image.fromarray(draw(np.random.default_rng(0), "NV")[0]).save(tmp_path / "images/a.png")
    (tmp_path / "t.csv").write_text("image,lesion\nimages/a.png,L")
    trt_skin("infer", tmp_path / "t.csv", "-o", tmp_path / "out", "--backend=onnxruntime")
    shutil.copy(tmp_path / "out/results.csv", tmp_path / "copy.csv")
    assert found(tmp_path) == {"a.png": (None, None)}
    assert "no masks and no labels" in trt_skin("evaluate", tmp_path, "--split=all", status=2)
    for name in ("results.csv", "lesions.csv"):
        with pytest.raises(TrtSkinError, match="a model's answers"):
            load_dataset(tmp_path / "out" / name)
    (tmp_path / "t.csv").write_text("Foto,dx\na,NV")
    ignored = load_dataset(tmp_path, Glossary({"image": "Foto"})).ignored
    assert +ignored == {"table of a model's answers (copy.csv)": 1}
    header, row = (tmp_path / "copy.csv").read_text().splitlines()
    (tmp_path / "out/checked.csv").write_text(f"{header},Histo\n{row},SCC\n")
    (sample,) = load_dataset(tmp_path / "out/checked.csv", Glossary({"label": "Histo"})).samples
    assert (sample.label, sample.mask, sample.malignant) == ("SCC", None, None)


def test_the_cut_does_not_depend_on_what_the_labels_are_read_as(tmp_path):
    names = ["melanoma", "mel", "nevus"]
    lay_out(tmp_path, {f"{names[i % 3]}/{i}.png": "" for i in range(60)})
    cuts = [
        [s.split for s in load_for_training([tmp_path], glossary, classes)[0].samples]
        for glossary, classes in [(Glossary(), ()), (Glossary(labels={"mel": "x"}), names)]
    ]
    assert cuts[0] == cuts[1]
