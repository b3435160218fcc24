"""The HTML report, in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import npusim
from npusim import TensorSpec, ops

HOSTILE = "</script><b>/*DATA*/<!--"
INK = """() => {
    const canvas = document.querySelector("canvas");
    const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    let cube = 0;
    for (let i = 0; i < data.length; i += 4) cube += data[i] == 0xd5 && data[i + 1] == 0x5e;
    return cube;
}"""


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path and not os.environ.get("NPUSIM_REQUIRE_BROWSER"):
        pytest.skip("no chromium on PATH; install it to test the report")
    assert path, "chromium is required here"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser, tmp_path):
    page, complaints = browser.new_page(viewport={"width": 1300, "height": 1200}), []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on(
        "request",
        lambda request: (
            request.url.startswith(("file:", "data:")) or complaints.append(request.url)
        ),
    )

    def open_report(result, **options):
        result.save_report(tmp_path / "report.html", **options)
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield open_report
    page.close()
    assert not complaints


def matmul(chip="ascend910b2"):
    return npusim.run(
        npusim.Network([(HOSTILE, ops.MatMul(), [TensorSpec((1024, 1024), "float16")] * 2)]),
        chip=chip,
    )


def test_it_draws_zooms_pans_and_shows_an_instruction(show):
    page = show(matmul())
    box, whole = page.locator("canvas").bounding_box(), page.inner_text("#range")
    assert page.evaluate(INK) > 1000 and page.locator("svg circle").count() == 1
    x, y = box["x"] + 0.7 * box["width"], box["y"] + 22 + 4.5 * 17  # on the cube's row
    tips = set()
    for dx in range(0, 120, 10):
        page.mouse.move(x + dx, y)
        tips.add(page.inner_text("#tooltip"))
    assert any("mmad dst=l0c[" in tip and HOSTILE in tip for tip in tips)
    page.mouse.wheel(0, -600)
    page.wait_for_function(
        "whole => document.getElementById('range').textContent != whole", arg=whole
    )
    zoomed = page.inner_text("#range")
    page.mouse.down()
    page.mouse.move(x + 400, y)
    page.mouse.up()
    assert page.inner_text("#range") not in (whole, zoomed)
    page.click("#reset")
    assert page.inner_text("#range") == whole
    page.select_option("#cores", label="all")
    assert page.locator("canvas").bounding_box()["height"] > 5 * box["height"]


def test_a_layers_name_stays_text(show):
    page = show(matmul())
    page.click("tbody tr")
    assert page.inner_text("tbody td") == HOSTILE and page.inner_text("pre").startswith(HOSTILE)
    assert "waited for" in page.inner_text("pre") and page.locator("td b, pre b").count() == 0


def test_two_results_stand_side_by_side(show):
    page = show(matmul(), compare=matmul("ascend950"))
    left, right = (table.bounding_box() for table in page.locator(".scroll").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    assert page.locator("canvas").count() == 2 and "B: ascend950" in page.inner_text("#summaries")


def test_a_result_without_kernels_draws(show):
    assert "0.00" in show(npusim.run(ops.Fill(0, 0, "float16"))).inner_text("#summaries")
