"""Redraws the timeline and the report that the docs show: python -m benchmarks.pictures"""

import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import npusim

IMAGES = Path(__file__).parent.parent / "docs" / "images"


def main() -> None:
    shapes = (32, 256, 14, 14), (32, 256, 14, 14), (256, 256, 3, 3)
    specs = [npusim.TensorSpec(shape, "float16") for shape in shapes]
    npusim.run(npusim.ops.ConvolutionBackward(padding=1), *specs).plot_timeline(
        IMAGES / "timeline.png"
    )
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        report = Path(folder, "report.html")
        npusim.run(npusim.load_network("resnet50", batch=32)).save_report(report)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 1150})
        page.goto(report.as_uri())
        page.locator("tbody tr", has_text="Conv2DBackpropFilter").first.click()
        page.locator("canvas").hover(position={"x": 700, "y": 98})
        page.screenshot(path=IMAGES / "report.png")


if __name__ == "__main__":
    main()
