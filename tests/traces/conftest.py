import os
import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path and not os.environ.get("NPUSIM_REQUIRE_BROWSER"):
        pytest.skip("no chromium on PATH; install it to test the pages")
    assert path, "chromium is required here"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    pages, complaints = [], []

    def open_page(path, width=1280):
        page = browser.new_page(viewport={"width": width, "height": 800}, has_touch=width < 500)
        pages.append(page)
        page.on("console", lambda said: said.type == "error" and complaints.append(said.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("request", lambda r: r.url.startswith("http") and complaints.append(r.url))
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]", timeout=10_000)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not complaints


@pytest.fixture
def show(visit, tmp_path):
    """Opens the page of a result, a sweep or a plan."""

    def open_report(result, width=1280, **options):
        result.save_report(tmp_path / "report.html", **options)
        return visit(tmp_path / "report.html", width)

    return open_report
