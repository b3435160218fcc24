"""The HTML report, in a real browser."""

import re
from dataclasses import replace
from functools import cache
from itertools import combinations
from math import dist

import pytest

import npusim
from npusim import TensorSpec, ops
from npusim.machine.placing import in_sequence
from npusim.traces import report
from npusim.traces.colours import kernel_colours

HOSTILE = "</script><b>/*DATA*/<!--"
# For each pipe's row of the first timeline, its mean opacity over the selected kernel.
INK = """() => {
    const [line] = timelines, pen = line.canvas.getContext("2d"), {start, cycles} = state.selected;
    line.shown = null;
    line.draw();
    const [left, width] = line.place(start, cycles);
    return Object.fromEntries(line.rows.filter(row => row.pipe).map(row => {
        const {data} = pen.getImageData(line.gutter + left, row.y + 2, width, 1);
        return [row.label, data.reduce((all, n, i) => all + (i % 4 == 3) * n, 0) / 255 / width];
    }));
}"""
ROW_Y = "label => timelines[0].rows.find(row => row.label == label).y + 6"
IN_VIEW = """element => {
    const {top, bottom} = element.getBoundingClientRect();
    return top >= 0 && bottom <= innerHeight && bottom > top;
}"""
MARKED = "#kernels tr[aria-selected=true]"


@pytest.fixture
def show(visit, tmp_path):
    def open_report(result, width=1280, **options):
        result.save_report(tmp_path / "report.html", **options)
        return visit(tmp_path / "report.html", width)

    return open_report


def half(*shapes):
    return [TensorSpec(shape, "float16") for shape in shapes]


def matmul(chip="ascend910b2"):
    network = npusim.Network([(HOSTILE, ops.MatMul(), half((1024, 1024), (1024, 1024)))])
    return npusim.run(network, chip=chip)


@cache
def resnet(chip="ascend910b2"):
    return npusim.run(npusim.load_network("resnet18", 2, forward=True), chip=chip)


def column(page, name, table="#kernels"):
    place = page.locator(f"{table} th").all_inner_texts().index(name) + 1
    return page.locator(f"{table} td:nth-child({place})").all_inner_texts()


def point_on(page, label, share):
    """On a row of the first timeline."""
    canvas = page.locator("canvas").first
    canvas.evaluate("canvas => scrollBy(0, canvas.getBoundingClientRect().top - 20)")
    box = canvas.bounding_box()
    return box["x"] + share * box["width"], box["y"] + page.evaluate(ROW_Y, label)


def test_the_first_screen_says_what_ran_and_leads_to_the_kernels(show):
    result = resnet(npusim.load_chip("ascend910b2").replace({"l1.size": "1MiB"}))
    page, top = show(result), result.by("kernel")[0]
    summary = page.inner_text("#summaries")
    for words in ("resnet18, batch 2, float16", "with l1.size=1MiB", "energy", "peak memory"):
        assert words in summary
    bar = page.locator("#by-work .bar").first
    assert bar.evaluate(IN_VIEW) and bar.inner_text().split() == [
        top["kernel"],
        f"{top['share']:.0%}",
    ]
    bar.click()
    assert set(column(page, "kernel")) == {top["kernel"]}
    assert page.inner_text("#matched").startswith(f"{top['kernels']} in")
    page.click("#by-module .bar:has-text('layer3')")
    page.click("#by-module .bar:has-text('layer3.1')")
    page.click("#by-phase .bar:has-text('forward')")
    assert set(column(page, "layer")) == {"layer3.1.conv1", "layer3.1.conv2"}
    assert set(column(page, "phase")) == {"forward"}


def test_the_table_sorts_searches_and_has_every_pipe(show):
    page = show(resnet())
    times = sorted(kernel.time_us for kernel in resnet().kernels)
    assert column(page, "µs")[0] == f"{times[-1]:.2f}"
    page.click("#kernels th >> text=µs")
    assert column(page, "µs")[0] == f"{times[0]:.2f}"
    page.locator("#search").press_sequentially("MAXPOOL")
    assert set(column(page, "layer")) == {"maxpool"}
    page.click("#peak")
    assert page.inner_text(f"{MARKED} td:last-child") in page.inner_text("#summaries")
    assert all(any(column(page, pipe)) for pipe in ("scalar", "mte3"))
    assert len(column(page, "mte1")) and "gm>ub" in page.inner_text("#terms")


@pytest.mark.parametrize("most", [report.MOST_INSTRUCTIONS, 300])
def test_the_ink_is_each_pipes_busy_share(show, monkeypatch, most):
    monkeypatch.setattr(report, "MOST_INSTRUCTIONS", most)
    op = ops.ConvolutionBackward(2, 3, output_mask=(True, False, False))
    result = npusim.run(op, *half((24, 64, 112, 112), (24, 3, 224, 224), (64, 3, 7, 7)))
    page, kernel = show(result), max(result.kernels, key=lambda kernel: kernel.macs)
    page.click(f"#kernels td:has-text('{kernel.name}')")
    for zoomed in (True, False):
        ink = page.evaluate(INK)
        for pipe in ("scalar", "mte2", "mte1", "cube", "fixpipe"):
            share = kernel.busy[pipe] / kernel.cycles
            assert ink[f"cube: {pipe}"] == pytest.approx(share, abs=0.04), (zoomed, pipe)
        page.click("#reset")
    assert ink["cube: mte1"] > 0.5
    assert "stride=" in page.inner_text("h1") and "24×64×112×112 float16" in page.inner_text(
        "header"
    )


def test_one_selection_is_shared_and_its_explanation_is_in_view(show):
    page = show(resnet())
    centres = page.locator("circle").evaluate_all(
        "c => c.map(e => [e.cx.baseVal.value, e.cy.baseVal.value])"
    )
    assert min(dist(a, b) for a, b in combinations(centres, 2)) >= 16
    seen = set()
    for _ in range(2):  # a shared dot gives its kernels in turn
        page.locator(".dot:has(text)").first.click()
        layer, name = page.inner_text("#inspector h2").split(": ")
        assert layer in page.inner_text(MARKED) and name in page.inner_text(MARKED)
        seen.add(page.inner_text(MARKED))
    assert len(seen) == 2 and page.locator(".dot[aria-pressed=true]").count() == 1
    assert page.locator("#inspector h2").evaluate(IN_VIEW)
    assert "waited for" in page.inner_text("#inspector")
    page.click("#reset")
    page.mouse.click(*point_on(page, "kernel", 0.99))
    assert page.inner_text("#inspector h2").startswith("conv1") and "conv1" in page.inner_text(
        MARKED
    )


def test_a_tooltip_names_the_core_and_the_pipe_and_agrees_with_the_axis(show):
    result = npusim.run(
        npusim.Network([(n, ops.MatMul(), half((64, 999), (999, 64))) for n in "ab"])
    )
    page = show(result)
    page.select_option("#cores", label="4")
    x, y = point_on(page, "cube 0: mte2", 0.88)
    page.mouse.move(x, y)
    cycles, start = re.search(
        r"cube core 0, mte2: ([\d,]+) cycles from ([\d.]+) µs\nnd2nz", page.inner_text("#tooltip")
    ).groups()
    at = page.evaluate("x => timelines[0].cycleAt(x - timelines[0].gutter - 16)", x)
    assert -10 <= at - float(start) * 1800 <= int(cycles.replace(",", "")) + 10


def test_an_unused_core_says_so_and_the_wheel_scrolls_past_all_cores(show):
    sizes = {"small": 16, "large": 1024}
    layers = [(name, ops.MatMul(), half((n, n), (n, n))) for name, n in sizes.items()]
    page = show(npusim.run(npusim.Network(layers)))
    whole = page.inner_text("#range")
    page.select_option("#cores", label="all")
    page.mouse.move(*point_on(page, "cube 3: cube", 0.13))
    assert "does not use cube core 3" in page.inner_text("#tooltip")
    before = page.evaluate("scrollY")
    page.mouse.wheel(0, 300)
    page.wait_for_function("before => scrollY > before", arg=before)
    assert page.inner_text("#range") == whole
    page.keyboard.down("Control")
    page.mouse.wheel(0, -600)
    page.wait_for_function("whole => byId('range').textContent != whole", arg=whole)
    zoomed = page.inner_text("#range")
    page.mouse.down()
    page.mouse.move(60, 300)
    page.mouse.up()
    assert page.inner_text("#range") not in (whole, zoomed)


def test_the_keyboard_reaches_the_kernels(show):
    page = show(resnet())
    page.locator("#kernels th button").last.focus()
    for key in ("Tab", "Enter", "ArrowDown"):
        page.keyboard.press(key)
    second = sorted(resnet().kernels, key=lambda kernel: -kernel.cycles)[1]
    assert page.inner_text("#inspector h2") == f"{second.layer}: {second.name}"
    number = int(page.inner_text(f"{MARKED} td"))
    page.locator("canvas").press("ArrowLeft")
    assert int(page.inner_text(f"{MARKED} td")) == number - 1
    page.keyboard.press("i")
    assert "cycles from" in page.inner_text("#inspector details[open] pre")
    page.locator("#by-module .bar").first.press("Enter")
    assert page.evaluate("document.activeElement.closest('[id]').id") == "by-module"


def test_a_phone_shows_details_on_touch_and_nothing_sticks_out(show):
    page = show(matmul(), 375, compare=matmul("ascend950"))
    page.touchscreen.tap(*point_on(page, "cube: mte2", 0.7))
    assert "mte2" in page.inner_text("#note")
    assert page.locator("#inspector h2").evaluate(IN_VIEW)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_a_comparison_is_aligned_by_layer(show):
    a, b = resnet(), resnet("ascend950")
    page = show(a, compare=b)
    changes = [abs(float(n.replace(",", ""))) for n in column(page, "B − A, µs", "#differences")]
    assert changes == sorted(changes, reverse=True) and page.locator("svg").count() == 1
    assert "cube.cores" in page.text_content("#keys")
    layer = column(page, "layer", "#differences")[0]
    assert a.compare(b).split("B / A\n")[-1].splitlines()[1].startswith(layer)
    assert "Conv2D/3DBackpropInput" in page.inner_text("#by-work")
    page.fill("#search", "layer4.0.conv1")
    page.click("#kernels tbody tr")
    assert re.search(r"TransData: [\d.]+ → 0.0", page.inner_text(".change"))
    middles = "timelines.map(t => t.visible(t.run.kernels).map(kernel => kernel.layer))"
    assert all("layer4.0.conv1" in own and "conv1" not in own for own in page.evaluate(middles))


def test_an_8_bit_kernel_is_held_to_its_own_peak(show):
    specs = [TensorSpec((2048, 2048), "float8_e4m3fn")] * 2
    result = npusim.run(ops.MatMul(), *specs, chip="ascend950")
    share = 2048**3 / (8192 * 36 * result.cycles)
    assert f"{share:.0%}\nof the cube's peak" in show(result).inner_text("#summaries")


def test_a_layers_name_stays_text(show):
    page = show(matmul())
    page.click("tbody tr")
    assert column(page, "layer") == [HOSTILE] and page.locator("td b, h2 b, .bar b").count() == 0
    assert page.inner_text("#inspector h2").startswith(HOSTILE)


def test_a_kernels_colour_depends_on_its_name_alone():
    assert kernel_colours(["Add", "Mul"])["Mul"] == kernel_colours(["Mul"])["Mul"]
    assert len(set(kernel_colours(k.name for k in resnet().kernels).values())) > 7


def test_ten_thousand_kernels_make_a_small_file_and_a_page_of_rows(show, tmp_path):
    one = resnet()
    times = 10_000 // len(one.kernels) + 1
    kernels = [replace(k, layer=f"copy{n}.{k.layer}") for n in range(times) for k in one.kernels]
    page = show(replace(one, _schedule=in_sequence(one.chip, [kernels])))
    assert (tmp_path / "report.html").stat().st_size < 10e6 and len(column(page, "µs")) == 100


def test_a_result_without_kernels_draws(show):
    assert "0.00" in show(npusim.run(ops.Fill(0, 0, "float16"))).inner_text("#summaries")
