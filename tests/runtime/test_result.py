import base64
import io
import pickle
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.runtime.fake import FakeBackend
from tests.runtime.pictures import SKIN, dicom, dicom_bytes, encoded, lesion, save, write_video
from trt_skin import ImageError
from trt_skin.answers.columns import Columns
from trt_skin.answers.drawing import caption
from trt_skin.model import Model


@pytest.fixture
def model(fake_bundle):
    with Model(fake_bundle.at(threshold=0.6), FakeBackend()) as model:
        yield model


def test_dicts_make_the_table_that_infer_writes(model, infer, tmp_path):
    pandas = pytest.importorskip("pandas")
    save(Path("in/a.png"), 250), save(Path("in/b.png"), 10), save(Path("in/c.png"), b"")
    save(Path("in/d.png"), encoded(np.full((30, 40, 3), SKIN, np.uint8)))
    write_video(tmp_path / "in/e.mp4", [200, 201, 30])
    infer("in", "-o", "out", "--no-masks", "--threshold", 0.6, status=1)
    table = pandas.DataFrame(result.to_dict() for result in model.stream("in"))
    assert table["suspicious"].tolist() == [True, False, None, None, True, True, False]
    ours = pandas.read_csv(io.StringIO(table.to_csv(index=False)))
    pandas.testing.assert_frame_equal(ours, pandas.read_csv("out/results.csv"))


def test_a_score_at_the_threshold_is_suspicious(model, fake_bundle):
    score = model.predict(lesion()).malignant
    for threshold, expected in [(score, True), (np.nextafter(score, 1), False), (None, None)]:
        with Model(fake_bundle.at(threshold=threshold), FakeBackend()) as other:
            assert other.predict(lesion()).suspicious is expected


def test_a_row_of_the_first_release_gains_the_new_columns(model):
    columns = Columns(model.bundle.metadata.classes)
    for result in model.stream([lesion(250), lesion(10)[:, 40:], b"", np.full_like(lesion(), 200)]):
        values = columns.values(result)
        assert columns.upgraded(values[: columns.place["touches_edge"]], 0.6) == values


def test_the_outline_encloses_the_mask(model):
    result = model.predict(lesion())
    assert np.array_equal(
        cv2.fillPoly(np.zeros((120, 160), np.uint8), result.outline, 1), result.mask
    )
    bare, damaged = model.stream([np.full_like(lesion(), 200), b""])
    assert (bare.outline, damaged.outline) == ([], None)


def test_an_overlay_reads_its_file_again_or_takes_the_image(model, tmp_path):
    pixels = lesion(200)
    of_file = model.predict(save(tmp_path / "a.png", 200)).overlay()
    result = model.predict(pixels)
    assert result.overlay(pixels) == of_file == result.overlay(pixels[..., ::-1], bgr=True)
    assert np.array_equal(pixels, lesion(200))
    assert of_file.getpixel(tuple(max(result.outline[0].tolist()))) == pytest.approx(
        (0, 255, 120), abs=30
    )
    with pytest.raises(ImageError, match=r"give overlay\(\) the image"):
        result.overlay()
    with pytest.raises(ImageError, match="160×100 pixels"):
        result.overlay(pixels[:100])
    with pytest.raises(ImageError, match="empty"):
        next(model.stream([b""])).overlay()


def test_the_overlay_of_a_still_shows_that_still(model, tmp_path):
    reds = [40, 140, 240]
    frames = dicom_bytes(dicom(np.stack([lesion(red) for red in reds])))
    for path in (write_video(tmp_path / "a.mp4", reds), save(tmp_path / "a.dcm", frames)):
        shown = [result.overlay().getpixel((67, 48))[0] for result in model.stream(path)]
        assert shown == pytest.approx(reds, abs=12)


def test_the_caption_warns_first_and_names_the_class(model):
    lines = caption(model.predict(lesion()).legend, "unfamiliar", "MEL", 0.75, True, True)
    assert [line.text for line in lines] == [
        "Unfamiliar image: do not trust these scores",
        "Suspicious: malignant 0.750, threshold 0.600",
        "Melanoma (MEL)",
        "Touches the image's edge",
    ]


def test_a_notebook_shows_a_picture_and_the_answer(model, tmp_path):
    def picture(page):
        return Image.open(io.BytesIO(base64.b64decode(re.search(r'base64,([^"]+)', page)[1])))

    page = model.predict(save(tmp_path / "a&b.png", 204))._repr_html_()
    assert "a&amp;b.png" in page and "Suspicious" in page and "Melanoma (MEL)" in page
    assert picture(page).getpixel((250, 180))[0] == pytest.approx(204, abs=5)
    assert picture(model.predict(lesion())._repr_html_()).size == (600, 450)
    assert "empty" in next(model.stream([b""]))._repr_html_()


def test_a_result_is_short_to_read_and_keeps_no_pixels(model, tmp_path):
    assert repr(model.predict(lesion(204))) == (
        "<Result <ndarray>: ok, MEL 0.800, malignant 0.886, suspicious>"
    )
    result = model.predict(save(tmp_path / "a.png", encoded(lesion(204, 1600, 1200))))
    result.overlay(), result._repr_html_(), result.to_dict(), result.outline
    assert len(pickle.dumps(result)) < 50_000
