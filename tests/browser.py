"""Chromium, for the tests of pages."""

import shutil
from contextlib import contextmanager

import pytest

FLAGS = "gpu quic background-networking component-update sync"
PHONE = {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    from playwright.sync_api import expect, sync_playwright

    flags = ["--no-first-run", *(f"--disable-{name}" for name in FLAGS.split())]
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


def expect(locator):
    from playwright.sync_api import expect

    return expect(locator)


@contextmanager
def watched_page(browser, home):
    """A page that fails its test if it raises, or asks for anything from outside `home`."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.route(
        lambda url: not url.removeprefix("blob:").startswith(f"{home}/"),
        lambda route: (faults.append(route.request.url), route.abort()),
    )
    yield page
    page.close()
    assert not faults


def fits_its_width(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")
