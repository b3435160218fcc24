"""Runs to show, and ways to read a page."""

from dataclasses import replace
from functools import cache

import npusim
from npusim import TensorSpec, ops
from npusim.traces.kernel import recording_once

HOSTILE = "</script><b>/*DATA*/<!--&a=#%"
MARKED = "#kernels tr[aria-selected=true]"
IN_VIEW = """element => {
    const {left, top, bottom} = element.getBoundingClientRect();
    const isSeen = y => element.contains(document.elementFromPoint(Math.max(left, 20) + 4, y));
    return isSeen(top + 2) && isSeen(bottom - 2);
}"""


def half(*shapes):
    return [TensorSpec(shape, "float16") for shape in shapes]


def matmul(chip="ascend910b2"):
    network = npusim.Network([(HOSTILE, ops.MatMul(), half((1024, 2048), (2048, 1024)))])
    return npusim.run(network, chip=chip)


@cache
def resnet(chip="ascend910b2"):
    """Its kernels' instructions are recorded once for all tests."""
    result = npusim.run(npusim.load_network("resnet18", 2, step=True), chip=chip)
    return replace(result, _schedule=result._schedule.with_kernels(recording_once()))


def column(page, name, table="#kernels"):
    place = page.locator(f"{table} th").all_inner_texts().index(name) + 1
    return page.locator(f"{table} td:nth-child({place})").all_inner_texts()


def numbers(page, name, table="#kernels"):
    return [float(text.replace(",", "")) for text in column(page, name, table)]


def figures(page):
    """The headline's values, by the first words of their labels."""
    pairs = (text.split("\n") for text in page.locator(".figures div").all_inner_texts())
    return {label.split(",")[0]: value for value, label in pairs}


def amount(text):
    """In microseconds, bytes or joules, or as a share."""
    units = {"µs": 1, "ms": 1e3, "s": 1e6, "nJ": 1e-9, "µJ": 1e-6, "mJ": 1e-3, "J": 1, "%": 0.01}
    units |= {unit: 1024**n for n, unit in enumerate(("B", "KiB", "MiB", "GiB"))}
    value, *unit = text.replace(",", "").replace("%", " %").split()
    return float(value) * (units[unit[0]] if unit else 1)


def point_on(page, label, share, lanes="timelines[0]"):
    """On the first row with that label, at a share of the time that is shown."""
    return page.evaluate(
        f"""([label, share]) => {{
            const lanes = {lanes}, row = lanes.rows.find(row => row.label.trim() == label);
            scrollBy(0, lanes.canvas.getBoundingClientRect().top + row.y - 200);
            const {{left, top}} = lanes.canvas.getBoundingClientRect();
            return [left + lanes.gutter + share * lanes.width, top + row.y + 6];
        }}""",
        [label, share],
    )


def shown_range(page):
    """The first run's, in microseconds."""
    start, _, end = page.inner_text("#range").removeprefix("A: ").replace(",", "").split()[:3]
    return float(start), float(end)


def ink(page, label, lanes="timelines[0]"):
    """A row's mean opacity."""
    return page.evaluate(
        f"""label => {{
            const lanes = {lanes}, row = lanes.rows.find(row => row.label.trim() == label);
            const {{data}} = lanes.pen.getImageData(lanes.gutter, row.y + 3, lanes.width, 1);
            return data.reduce((all, n, i) => all + (i % 4 == 3) * n, 0) / 255 / lanes.width;
        }}""",
        label,
    )


def reloaded(page):
    page.reload()
    page.wait_for_selector("body[data-ready]")
