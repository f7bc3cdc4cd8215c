import shutil

import pytest

from tests.report.browsing import Tab


@pytest.fixture(scope="module")
def browser_page():
    """One browser page per module, because opening a page takes longer than most tests."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        options = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield driver.chromium.launch(executable_path=chromium, args=options).new_page()


@pytest.fixture
def tab(browser_page, tmp_path):
    """Any error in the page's scripts fails the test."""
    errors = []

    def record_error(error):
        errors.append(error)

    browser_page.set_viewport_size({"width": 1280, "height": 800})
    browser_page.on("pageerror", record_error)
    yield Tab(browser_page, tmp_path)
    browser_page.remove_listener("pageerror", record_error)
    assert errors == []
