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
    result = npusim.run(npusim.ops.ConvolutionBackward(padding=1), *specs)
    result.plot_timeline(IMAGES / "timeline.png")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        report = Path(folder, "report.html")
        npusim.run(npusim.load_network("resnet50", batch=32, step=True)).save_report(report)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 1130})
        page.goto(report.as_uri())
        page.wait_for_selector("body[data-ready]")
        page.locator("#kernels tbody tr").first.click()
        page.click("#reset")
        page.screenshot(path=IMAGES / "report.png")


if __name__ == "__main__":
    main()
