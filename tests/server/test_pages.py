import io

import numpy as np
import pytest
from PIL import Image

from tests.browser import PHONE, browser, expect, fits_its_width, watched_page  # noqa: F401
from tests.runtime.pictures import SKIN, dicom, dicom_bytes, encoded, iou, lesion, save, true_mask

TURNED_BY_XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><r tiff:Orientation="3"/></x:xmpmeta>'


@pytest.fixture(scope="module")
def server(serve):
    return serve("--threshold=0.6", "--pixel-size=0.1", "--queue=2")


@pytest.fixture
def page(browser, server):  # noqa: F811
    with watched_page(browser, server.url) as page:
        page.goto(server.url)
        yield page


def drop(page, *paths):
    """As from a file manager: only the browser's own drop can carry a folder."""
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 150, "y": 200, "data": data})


def choose(page, content, name="a.png"):
    page.set_input_files("#files", {"name": name, "mimeType": "", "buffer": content})


def test_a_lesion_gets_its_side_of_the_threshold_and_named_classes(page):
    choose(page, encoded(lesion(204)), "<b>mole</b>.png")
    expect(page.locator("h3")).to_have_text("Suspicious")
    expect(page.locator("h2")).to_have_text("<b>mole</b>.png")
    expect(page.locator(".answer")).to_contain_text("88.6%, and the threshold is 60.0%")
    expect(page.locator(".answer")).to_contain_text("mm across")
    expect(page.locator("tr")).to_have_count(7)
    expect(page.locator("tr").first).to_have_text("Melanoma (MEL)80.0%")
    bar, fill = (page.locator(f"tr {part}").first.bounding_box() for part in (".bar", ".fill"))
    assert bar["width"] > 60 and fill["width"] == pytest.approx(0.8 * bar["width"], abs=1)

    choose(page, encoded(lesion(10)))
    expect(page.locator("h3")).to_have_text("Below threshold")


def test_an_unfamiliar_picture_gets_a_warning_in_place_of_its_scores(page):
    choose(page, encoded(lesion(204, blue=250)))
    expect(page.locator("h3:visible")).to_have_text("Unfamiliar image")
    expect(page.locator("table")).to_be_hidden()
    page.locator("summary").press("Enter")
    expect(page.locator("table")).to_be_visible()


@pytest.mark.parametrize("kind", ["DICOM", "TIFF", "WEBP", "JPEG"])
def test_the_outline_lies_on_the_lesion_whatever_a_browser_makes_of_the_file(page, kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    files = {
        "DICOM": lambda: dicom_bytes(dicom(lesion())),
        "TIFF": lambda: encoded(lesion(), "TIFF"),
        "WEBP": lambda: encoded(np.rot90(lesion()), "WEBP", exif=exif, lossless=True),
        "JPEG": lambda: encoded(np.rot90(lesion(), 2), "JPEG", xmp=TURNED_BY_XMP),
    }
    choose(page, files[kind]())
    box = page.locator("path").evaluate("p => (b => [b.x, b.y, b.width, b.height])(p.getBBox())")
    assert box == pytest.approx([27, 18, 80, 60], abs=2)
    shot = Image.open(io.BytesIO(page.locator("svg").screenshot())).convert("RGB")
    assert iou(true_mask(np.asarray(shot.resize((160, 120)))), true_mask(lesion())) > 0.9


def test_every_file_of_a_drop_and_of_its_folders_gets_an_answer(page, tmp_path):
    for number in range(105):  # a browser lists a folder by the hundred
        save(tmp_path / f"visit/back/{number}.png", 250)
    save(tmp_path / "visit/.DS_Store", b"hidden")
    save(tmp_path / "visit/notes.txt", b"some words")
    bare = save(tmp_path / "bare.png", encoded(np.full((40, 40, 3), SKIN, np.uint8)))
    drop(page, tmp_path / "visit", bare, save(tmp_path / "a.png", 10))
    counts = "105 suspicious, 1 below threshold, 1 with no lesion, 1 with no answer"
    expect(page.locator("#message")).to_have_text(f"Examined 108 files: {counts}.", timeout=90_000)
    assert page.locator("h2").all_inner_texts()[:3] == ["a.png", "bare.png", "visit/back/0.png"]
    expect(page.locator("article").last).to_contain_text("The file is not an image")

    (tmp_path / "empty").mkdir()
    drop(page, tmp_path / "empty")
    expect(page.locator("#message")).to_have_text("Found no files.")


def test_it_works_on_a_phone_and_by_keyboard_and_always_says_what_it_is_not(page, tmp_path):
    page.set_viewport_size(PHONE)
    with page.expect_file_chooser() as chooser:
        for key in ("Tab", "Tab", "Enter"):
            page.keyboard.press(key)
    chooser.value.set_files([save(tmp_path / f"{'long' * 30}{n}.png") for n in range(2)])
    expect(page.locator("table")).to_have_count(2)
    page.locator("table").last.scroll_into_view_if_needed()
    expect(page.get_by_text("not a medical device")).to_be_in_viewport()
    assert fits_its_width(page)


def test_the_openapi_page_shows_every_route(page, server):
    page.goto(f"{server.url}/docs")
    routes = ["/predict", "/health", "/ready", "/metrics"]
    expect(page.locator(".opblock-summary-path")).to_have_text(routes)
