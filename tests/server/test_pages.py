import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.runtime.pictures import encoded, lesion

FLAGS = "gpu quic background-networking component-update sync"
DROP = """([name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  document.getElementById("drop")
    .dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    flags = ["--no-first-run", *(f"--disable-{name}" for name in FLAGS.split())]
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def page(browser, server):
    """A page that fails its test if it raises, or asks for anything from elsewhere."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.route(
        lambda url: not url.removeprefix("blob:").startswith(f"{server.url}/"),
        lambda route: (faults.append(route.request.url), route.abort()),
    )
    yield page
    page.close()
    assert not faults


def test_a_dropped_image_gets_its_outline_and_probabilities(page, server):
    page.goto(server.url)
    page.evaluate(DROP, ["<b>mole</b>.png", list(encoded(lesion(204)))])
    expect(page.locator("#label")).to_have_text("MEL")
    expect(page.locator("#message")).to_have_text("<b>mole</b>.png")
    expect(page.locator("#probabilities tr")).to_have_count(7)
    expect(page.locator("#probabilities tr").first).to_have_text("MEL80.0%")
    expect(page.locator("#photo")).to_be_visible()
    box = page.evaluate("(b => [b.x, b.y, b.width, b.height])(outline.getBBox())")
    assert box == pytest.approx([27, 18, 80, 60], abs=2)

    bad = {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"some words"}
    page.set_input_files("#file", bad)
    expect(page.locator("#message")).to_contain_text("notes.txt: the file is not an image")
    expect(page.locator("#result")).to_be_hidden()


def test_the_openapi_page_shows_every_route(page, server):
    page.goto(f"{server.url}/docs")
    routes = ["/predict", "/health", "/ready", "/metrics"]
    expect(page.locator(".opblock-summary-path")).to_have_text(routes)
