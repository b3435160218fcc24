"""Redraws the docs' layouts, timeline and pages: python -m benchmarks.pictures"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser, Page, sync_playwright

import npusim

IMAGES = Path(__file__).parent.parent / "docs" / "images"
LAYOUTS = {"FRACTAL_NZ": (40, 56), "NC1HWC0": (1, 40, 6, 6), "FRACTAL_Z": (24, 20, 1, 3)}


def main() -> None:
    shapes = (32, 256, 14, 14), (32, 256, 14, 14), (256, 256, 3, 3)
    specs = [npusim.TensorSpec(shape, "float16") for shape in shapes]
    result = npusim.run(npusim.ops.ConvolutionBackward(padding=1), *specs)
    result.plot_timeline(IMAGES / "timeline.png")
    for format, shape in LAYOUTS.items():
        npusim.TensorSpec(shape, "float16", format).plot(IMAGES / f"{format.lower()}.png")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        report(browser, Path(folder, "report.html"))
        schedule(browser, Path(folder, "schedule.html"))
        study(browser, Path(folder, "study.html"))
        player(browser, Path(folder, "core.html"))


def opened(browser: Browser, path: Path, height: int) -> Page:
    page = browser.new_page(viewport={"width": 1280, "height": height})
    page.goto(path.as_uri())
    page.wait_for_selector("body[data-ready]")
    return page


def report(browser: Browser, path: Path) -> None:
    npusim.run(npusim.load_network("resnet50", batch=32, step=True)).save_report(path)
    page = opened(browser, path, 1500)
    page.locator("#kernels tbody tr").first.click()
    page.click("#reset")
    page.screenshot(path=IMAGES / "report.png")


def schedule(browser: Browser, path: Path) -> None:
    parallel = {"tp": 8, "pp": 8, "dp": 16, "zero": 1, "sequence_parallel": True}
    sizes = {"seq": 4096, "dtype": "bfloat16", "accumulate": 32, "parallel": parallel}
    network = npusim.load_network("llama2_70b", step=True, optimizer="adamw", **sizes)
    npusim.run(network).save_report(path)
    opened(browser, path, 800).locator("#schedule").screenshot(path=IMAGES / "schedule.png")


def study(browser: Browser, path: Path) -> None:
    values = {"cube.cores": [8, 24, 48], "l2.size": ["16MiB", "192MiB"]}
    values["hbm.bandwidth"] = ["400GB/s", "1.6TB/s"]
    npusim.sweep(npusim.load_network("resnet18", 32), values).save_report(path)
    opened(browser, path, 1150).screenshot(path=IMAGES / "study.png")


def player(browser: Browser, path: Path) -> None:
    """At a load3d, whose padding shows as white."""
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(s).astype("float16") for s in ((1, 48, 7, 7), (32, 48, 3, 3)))
    op = npusim.ops.Convolution(padding=1)
    npusim.debug(op, x, w, kernel="Conv2D", tiling={"k": 96, "cores": 1}).save(path)
    page = opened(browser, path, 706)
    for _ in range(5):
        page.keyboard.press("ArrowRight")
    page.screenshot(path=IMAGES / "core.png")


if __name__ == "__main__":
    main()
