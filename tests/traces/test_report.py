"""What the HTML report shows, in a real browser."""

import json
import re
from collections import Counter
from dataclasses import replace

import pytest

import npusim
from npusim import TensorSpec, ops
from npusim.machine.placing import in_sequence
from npusim.traces import report
from npusim.traces.colours import MEMORY_COLOURS, kernel_colours
from tests.cli.test_files import command
from tests.traces.pages import (
    HOSTILE,
    IN_VIEW,
    MARKED,
    amount,
    column,
    figures,
    half,
    ink,
    matmul,
    numbers,
    point_on,
    reloaded,
    resnet,
)


def test_each_figure_is_that_of_result_json(visit, tmp_path):
    command(f"run alexnet --batch 2 --step --out {tmp_path}")
    saved, page = (
        json.loads((tmp_path / "result.json").read_text()),
        visit(tmp_path / "report.html"),
    )
    kernels, time_us = saved["kernels"], saved["time_us"]
    assert {label: amount(text) for label, text in figures(page).items()} == {
        "time": pytest.approx(time_us, 1e-3),
        "samples/s": pytest.approx(saved["samples_per_s"], abs=0.5),
        "MFU": pytest.approx(saved["mfu"], abs=5e-4),
        "HBM's bandwidth": pytest.approx(
            sum(k["hbm_bytes"] for k in kernels) / time_us * 1e6 / resnet().chip.hbm.bandwidth,
            abs=5e-3,
        ),
        "peak memory": pytest.approx(saved["peak_hbm_bytes"], 1e-3),
        "energy": pytest.approx(saved["energy_j"], 1e-3),
        "kernels": len(kernels),
        "checked on the 910B": pytest.approx(
            1 - sum(saved["unchecked"].values()) / time_us, abs=5e-3
        ),
    }
    held = sum((Counter({own["kind"]: own["bytes"]}) for own in saved["memory"]), Counter())
    for stack, expected in (("breakdown", saved["breakdown"]), ("memory", held)):
        parts = (
            text.split(" ", 1) for text in page.locator(f".{stack} p > span").all_inner_texts()
        )
        assert {name: amount(text) for name, text in parts} == pytest.approx(expected, 1e-3)
    assert column(page, "tensor", "#tensors") == [own["name"] for own in saved["memory"]][:100]
    sizes = list(map(amount, column(page, "size", "#tensors")))
    assert sizes == pytest.approx([own["bytes"] for own in saved["memory"]][:100], 1e-3)
    for panel, key in {
        "phase": "phase",
        "work": "name",
        "bound": "bound",
        "layer": "layer",
    }.items():
        shares = sum((Counter({k[key]: k["time_us"] / time_us}) for k in kernels), Counter())
        bars = (text.split("\n") for text in page.locator(f"#by-{panel} .bar").all_inner_texts())
        assert {name: amount(text) for name, text in bars} == pytest.approx(shares, abs=5e-3)
    rows = [kernels[int(place) - 1] for place in column(page, "#")]
    for name, key in (
        ("kernel", "name"),
        ("layer", "layer"),
        ("bound", "bound"),
        ("route", "route"),
    ):
        assert column(page, name) == [kernel[key] or "" for kernel in rows]
    for name, of, close in (
        ("µs", lambda k: k["time_us"], {"abs": 0.0051}),
        ("cores", lambda k: k["cores"], {}),
        ("energy", lambda k: k["energy_j"], {"rel": 1e-3}),
        ("L2 hits", lambda k: k["l2_hit_rate"], {"abs": 0.0051}),
        ("padding", lambda k: k["padding_share"], {"abs": 0.0051}),
        *((p, lambda k, p=p: k["busy"][p] / k["cycles"], {"abs": 0.0051}) for p in rows[0]["busy"]),
    ):
        assert list(map(amount, column(page, name))) == pytest.approx(list(map(of, rows)), **close)


def test_the_first_screen_has_the_rates_the_memory_and_the_rankings(show):
    page = show(resnet(npusim.load_chip("ascend910b2").replace({"l1.size": "1MiB"})))
    assert "with l1.size=1MiB" in page.inner_text("h1")
    for part in (".figures", ".breakdown", ".memory", "#tensors tbody tr", "#by-layer .bar"):
        assert page.locator(part).first.evaluate(IN_VIEW), part


def test_bars_rank_layers_and_lead_to_their_kernels(show):
    page, top = show(resnet()), resnet().by("layer")
    names = page.locator("#by-layer .bar span:first-child").all_inner_texts()
    assert names[:5] == [row["layer"] for row in top[:5]]
    page.locator("#by-layer .bar").first.click()
    assert column(page, "layer") == [names[0]] * top[0]["kernels"]
    page.click("#filters button")
    for bar in ("module .bar:has-text('layer3')", "module .bar:has-text('layer3.1')"):
        page.click(f"#by-{bar}")
    page.click("#by-work .bar:has-text('Conv2DBackpropInput')")
    assert set(column(page, "layer")) == {"layer3.1.conv1", "layer3.1.conv2"}
    assert page.inner_text("#matched").startswith("2 kernels in")


@pytest.mark.parametrize("key", ["layer", "phase"])
def test_hovering_a_layer_or_a_phase_gives_its_own_time(show, key):
    page = show(resnet())
    page.mouse.move(*point_on(page, key, 0.5))
    names, time = page.inner_text("#tooltip").split("\n")
    own = [k for k in resnet().kernels if {k.phase, getattr(k, key)} == set(names.split(", "))]
    assert amount(time) == pytest.approx(sum(k.time_us for k in own), 1e-3)
    assert time.endswith(f"in {len(own)} kernels")


def test_the_peak_names_its_tensors_and_the_curve_is_stacked_by_kind(show):
    page, held = show(resnet()), resnet().memory()
    page.click("#peak")
    listed = page.inner_text("#at-peak")
    assert all(f"{own['kind']}: {own['name']}" in listed for own in held[:10])
    assert page.inner_text(f"{MARKED} td:last-child") == figures(page)["peak memory"]
    page.keyboard.press("Escape")  # as the kernel's outline covers some of the curve
    pixels = page.evaluate("""() => {
        const [{rows, pen, gutter, width}] = timelines, {y, height} = rows.at(-1);
        return [...pen.getImageData(gutter + width / 2, y, 1, height).data];
    }""")
    found = Counter("#" + bytes(pixels[at : at + 3]).hex() for at in range(0, len(pixels), 4))
    for kind in ("weight", "gradient", "optimizer", "activation"):
        share = sum(own["bytes"] for own in held if own["kind"] == kind) / resnet().peak_hbm_bytes
        assert found[MEMORY_COLOURS[kind]] == pytest.approx(52 * share, abs=2), kind


def test_a_search_finds_kernels_with_all_its_words(show):
    page = show(resnet())
    page.fill("#search", "layer4 TRANSDATA")
    found = [k for k in resnet().kernels if "layer4" in k.layer and k.name == "TransData"]
    assert column(page, "kernel") == ["TransData"] * len(found) != []
    page.fill("#search", "conv1: Conv2D")
    assert all(layer.endswith("conv1") for layer in column(page, "layer"))
    assert {name[:6] for name in column(page, "kernel")} == {"Conv2D"}


@pytest.mark.parametrize("width", [1280, 375])
def test_long_names_are_never_cut_and_nothing_sticks_out(show, width):
    names = [f"encoder.layers.encoder_layer_{n}.self_attention.out_projection" for n in range(3)]
    network = npusim.Network([(name, ops.Relu(), half((64, 64))) for name in names])
    page = show(npusim.run(network), width)
    cut = "all => all.filter(own => own.scrollWidth > own.clientWidth + 1).length"
    assert sorted(column(page, "layer")) == names
    assert not page.locator("#kernels td, .bar, .bar span").evaluate_all(cut)
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_roofline_has_every_kernel_at_its_place_and_lists_those_of_a_dot(show):
    page, kernels = show(resnet()), resnet().kernels
    assert page.locator("circle").count() == page.evaluate("runs[0].kinds.length")
    page.fill("#search", "Conv2D")
    chart = page.locator("#cube-roofline")
    ticks = chart.locator("text[text-anchor=end]").evaluate_all(
        "all => Object.fromEntries(all.map(t => [t.textContent, t.getAttribute('y') - 4]))"
    )
    heights = chart.locator("circle").evaluate_all("all => all.map(c => c.cy.baseVal.value)")
    rates = [10 ** (1 + (y - ticks["10"]) / (ticks["100"] - ticks["10"])) for y in heights]
    for kernel in (k for k in kernels if k.name.startswith("Conv2D")):
        assert pytest.approx(kernel.macs / kernel.time_us / 1e6, 1e-3) in rates
    page.fill("#search", "")
    page.locator("#bytes-roofline circle").nth(5).click(force=True)
    assert len(column(page, "kernel", "#bytes-roofline")) > 1 and page.is_hidden("#tooltip")
    page.locator("#bytes-roofline tbody tr").nth(1).click()
    layer, name = page.inner_text("#inspector h2").split(": ")
    assert layer in page.inner_text(MARKED) and name in page.inner_text(MARKED)
    page.locator("#bytes-roofline svg").press("ArrowRight")
    assert page.inner_text("#inspector h2") != f"{layer}: {name}"


def test_figures_have_one_style_and_all_that_the_terminal_has(show):
    op = ops.ConvolutionBackward(1, 1, output_mask=(True, False, False))
    result = npusim.run(op, *half((1, 16, 8, 8), (1, 16, 8, 8), (16, 16, 3, 3)))
    page, kernel = show(result), max(result.kernels, key=lambda kernel: kernel.macs)
    page.fill("#search", kernel.name)
    page.click("#kernels tbody tr")
    assert page.inner_text("#matched").startswith("1 kernel in") and column(page, "mte3") == ["0%"]
    text = page.inner_text("#inspector")
    assert f"{kernel.cycles:,} cycles, {kernel.macs:,} MACs" in text
    assert f"route: {kernel.route}" in text and "µJ" in text
    assert not re.search(r"\d u[Js]\b|(?<![\d,.])1 (kernel|core|cycle)s", page.inner_text("body"))


@pytest.mark.parametrize("most", [report.MOST_INSTRUCTIONS, 300])
def test_the_ink_is_each_pipes_busy_share(show, monkeypatch, most):
    monkeypatch.setattr(report, "MOST_INSTRUCTIONS", most)
    op = ops.ConvolutionBackward(2, 3, output_mask=(True, False, False))
    result = npusim.run(op, *half((24, 64, 112, 112), (24, 3, 224, 224), (64, 3, 7, 7)))
    page, kernel = show(result), max(result.kernels, key=lambda kernel: kernel.macs)
    for address, cycles in (
        ("", result.cycles),
        (f"from={kernel.start_us}&span={kernel.time_us}", kernel.cycles),
    ):
        page.goto(f"{page.url.split('#')[0]}#{address}")
        reloaded(page)
        for pipe in ("scalar", "mte2", "mte1", "cube", "fixpipe"):
            assert ink(page, f"cube: {pipe}") == pytest.approx(kernel.busy[pipe] / cycles, abs=0.04)
    assert "stride=" in page.inner_text("h1") and "24×64×112×112" in page.inner_text("header")


def test_a_tooltip_names_the_core_and_the_pipe_and_agrees_with_the_axis(show):
    layers = [(name, ops.MatMul(), half((64, 999), (999, 64))) for name in "ab"]
    result = npusim.run(npusim.Network(layers))
    page = show(result)
    page.select_option("#cores", label="4")
    page.mouse.move(*point_on(page, "cube 0: mte2", 0.87))
    cycles, start = re.search(
        r"cube core 0, mte2: ([\d,]+) cycles from ([\d.]+) µs\nnd2nz", page.inner_text("#tooltip")
    ).groups()
    assert -20 <= 0.87 * result.cycles - float(start) * 1800 <= amount(cycles) + 20


def test_a_comparison_ranks_losses_and_gains_of_layers_kinds_and_kernels(show):
    a, b = resnet(), resnet("ascend950")
    page, gap = show(a, compare=b), "B − A, µs"
    assert "cube.cores" in page.text_content("#keys")
    for by, name_of in {
        "layer": lambda k: f"{k.layer} ({k.phase})",
        "kind of kernel": lambda k: re.sub("Conv[23]D", "Conv2D/3D", k.name),
        "kernel": lambda k: f"{k.layer}: {re.sub('Conv[23]D', 'Conv2D/3D', k.name)} ({k.phase})",
    }.items():
        gaps = Counter()
        for sign, kernel in [(-1, k) for k in a.kernels] + [(1, k) for k in b.kernels]:
            gaps[name_of(kernel)] += sign * kernel.time_us
        page.click(f"#differences .toggles >> text='{by}'")
        for first, extreme in (("losses", max), ("gains", min)):
            page.click(f"text={first} first")
            top = column(page, by, "#differences")[0]
            assert numbers(page, gap, "#differences")[0] == pytest.approx(gaps[top], abs=0.01)
            assert gaps[top] == pytest.approx(extreme(gaps.values()))
    page.click("#by-phase .bar:has-text('forward')")
    assert all(name.endswith("(forward)") for name in column(page, "kernel", "#differences"))


def test_a_comparison_knows_a_kernel_by_both_its_names_and_labels_both_ranges(show):
    a, b = resnet(), resnet("ascend950")
    page = show(a, compare=b)
    page.fill("#search", "Conv2DBackpropInput")
    times = (sum(k.time_us for k in r.kernels if k.name.endswith("BackpropInput")) for r in (a, b))
    assert page.inner_text("#by-work .bar").endswith(" → ".join(f"{us:,.0f}" for us in times))
    page.locator("#kernels tr:has(td:text-is('B'))").first.click()
    kernel = b.kernels[int(page.inner_text(f"{MARKED} td:nth-child(2)")) - 1]
    twin = next(k for k in a.kernels if k.layer == kernel.layer and "BackpropInput" in k.name)
    ranges = re.findall(r"([AB]): ([\d.,]+) to ([\d.,]+) µs", page.inner_text("#range"))
    for (letter, start, end), (side, own) in zip(ranges, [("A", twin), ("B", kernel)], strict=True):
        assert letter == side and amount(start) < own.start_us < amount(end)
    assert re.search(r"TransData: [\d.]+ → 0.0", page.inner_text(".change"))


def test_an_8_bit_kernel_is_held_to_its_own_peak(show):
    specs = [TensorSpec((2048, 2048), "float8_e4m3fn")] * 2
    result = npusim.run(ops.MatMul(), *specs, chip="ascend950")
    assert figures(show(result))["MFU"] == f"{2048**3 / (8192 * 36 * result.cycles):.1%}"


def test_a_layers_name_stays_text_in_the_address_too(show):
    page = show(matmul())
    for part in ("#by-layer .bar", "#kernels tbody tr"):
        page.click(part)
    page.fill("#search", HOSTILE)
    reloaded(page)
    assert column(page, "layer") == [HOSTILE] and page.input_value("#search") == HOSTILE
    assert page.inner_text("#filters").startswith(f"layer: {HOSTILE}")
    assert page.inner_text("#inspector h2").startswith(HOSTILE) and "<" not in page.url
    assert page.locator("td b, h2 b, .bar b, #filters b").count() == 0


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
    page = show(npusim.run(ops.Fill(0, 0, "float16")))
    page.click("#peak")
    page.locator("canvas").press("ArrowRight")
    assert figures(page)["time"] == "0.00 µs"


def test_ops_without_stand_ins_are_said_to_be_left_out_of_the_time(show):
    text = show(replace(matmul(), skipped={"ReLU": 2})).inner_text("#summaries")
    assert "left out of the time: ReLU ×2" in text and "Stand-ins" not in text


def test_the_focus_ring_leaves_the_timelines_labels_whole(show):
    page = show(matmul())
    page.keyboard.press("t")
    assert page.evaluate("parseFloat(getComputedStyle(document.activeElement).outlineOffset)") >= 0
