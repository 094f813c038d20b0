import base64
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.browser import PHONE, browser, expect, fits_its_width, watched_page  # noqa: F401
from tests.runtime.pictures import encoded, lesion, save
from trt_skin.outputs import gallery

REDS = {"a & b#1.png": 50, "b%20.png": 250, "=c.png": 150}


@pytest.fixture
def page(browser, tmp_path):  # noqa: F811
    with watched_page(browser, tmp_path.as_uri()) as page:
        yield page


@pytest.fixture
def show(infer, page, tmp_path):
    for name, red in REDS.items():
        save(Path("in", name), red)
    save(Path("in/bad.png"), b"")
    save(Path("in/odd.png"), encoded(lesion(100, blue=250)))

    def run(*options):
        infer("in", "-o", "out", "--gallery", "--threshold", 0.6, *options, status=1)
        page.goto((tmp_path / "out/gallery.html").as_uri())

    return run


def expect_cards(page, *names):
    expect(page.locator(".source")).to_have_text([f"in/{name}" for name in names])


def test_cards_come_most_suspicious_first_with_the_threshold_marked(show, page):
    show()
    expect_cards(page, "b%20.png", "=c.png", "odd.png", "a & b#1.png", "bad.png")
    expect(page.locator("#summary")).to_contain_text("5 images, 3 suspicious")
    expect(page.locator("article").first).to_contain_text("Suspicious0.989Melanoma (MEL)")
    expect(page.locator("article").nth(2).locator("p").first).to_contain_text("Unfamiliar")
    bar, tick = (page.locator(part).first.bounding_box() for part in (".bar", ".tick"))
    assert tick["x"] - bar["x"] == pytest.approx(0.6 * bar["width"], abs=2)
    page.set_viewport_size(PHONE)
    assert fits_its_width(page)


def test_names_stay_text(infer, page, tmp_path):
    names = ["<img src=x>.png", "a</script><h3>b.png", "{{results}}<!--.png"]
    for name in names:
        save(Path("in", name))
    infer("in", "-o", "out", "--gallery")
    page.goto((tmp_path / "out/gallery.html").as_uri())
    expect_cards(page, *names)
    assert not page.locator("h3, img").count()


def test_the_address_keeps_the_filters_through_back_and_reload(show, page, tmp_path):
    show()
    page.select_option("#suspicious", "true")
    page.select_option("#status", "ok")
    expect_cards(page, "b%20.png", "=c.png")
    page.goto((tmp_path / "in/odd.png").as_uri())
    page.go_back()
    expect_cards(page, "b%20.png", "=c.png")
    page.go_back()
    expect(page.locator("#status")).to_have_value("")
    expect_cards(page, "b%20.png", "=c.png", "odd.png")
    page.fill("#search", "ODD")
    page.reload()
    expect(page.locator("#suspicious")).to_have_value("true")
    expect_cards(page, "odd.png")


def test_the_export_has_the_filtered_lines_of_the_csv(show, page):
    show()
    page.select_option("#suspicious", "false")
    with page.expect_download() as download:
        page.click("#export")
    header, *lines = Path("out/results.csv").read_bytes().splitlines(keepends=True)
    (line,) = (line for line in lines if line.startswith(b"in/a & b"))
    assert download.value.path().read_bytes() == header + line


def test_the_larger_view_takes_the_best_picture_within_reach(show, page):
    def expect_picture(start):
        expect(page.locator(f'#large image[href^="{start}"]')).to_be_visible()

    show("--overlays")
    page.locator("article a").first.press("Enter")
    expect_picture("../in/b%2520.png")
    box = page.locator("#large path").bounding_box(), page.locator("#large image").bounding_box()
    assert box[0]["width"] / box[1]["width"] == pytest.approx(0.5, abs=0.03)
    page.uncheck("#outlined")
    expect(page.locator("#large path")).to_have_count(0)
    page.keyboard.press("ArrowRight")
    expect(page.locator("#name")).to_have_text("in/=c.png")
    page.go_back()
    expect(page.locator("#view")).to_be_hidden()

    page.go_forward()
    shutil.rmtree("in")
    page.reload()
    page.check("#outlined")
    expect_picture("overlays/")
    shutil.rmtree("out/overlays")
    page.reload()
    expect(page.locator("#large")).to_contain_text("thumbnail")
    expect(page.locator("#large path")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator("#view")).to_be_hidden()


def test_a_file_that_a_browser_may_turn_otherwise_is_not_shown_itself(infer, page, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3
    turned = np.rot90(lesion(), 2)
    save(Path("in/a.jpg"), encoded(turned, "JPEG", xmp=b'<r tiff:Orientation="3"/>'))
    save(Path("in/b.png"), encoded(turned, exif=exif))
    save(Path("in/c.webp"), encoded(turned, "WEBP", exif=exif))
    save(Path("in/d.jpg"), encoded(turned, "JPEG", exif=exif))
    infer("in", "-o", "out", "--gallery")
    page.goto((tmp_path / "out/gallery.html").as_uri())
    assert page.evaluate("cards.map(card => card.original)") == [None, None, None, "../in/d.jpg"]
    thumbnail = base64.b64decode(page.evaluate("cards[0].thumbnail"))
    assert Image.open(io.BytesIO(thumbnail)).size == (176, 132)


def test_a_large_run_keeps_the_most_suspicious_and_says_so(show, page, monkeypatch):
    monkeypatch.setattr(gallery, "MOST_SCORED", 2)
    show()
    expect_cards(page, "b%20.png", "=c.png", "bad.png")
    expect(page.locator("#left-out")).to_contain_text("the 2 most suspicious, and 1 with no score")
    expect(page.locator("#left-out")).to_contain_text("Suspicious images left out: 1.")
