"""Finding one's way in the HTML report: by its address, by keys and by touch."""

import pytest

import npusim
from npusim import ops
from tests.traces.pages import (
    IN_VIEW,
    MARKED,
    column,
    half,
    matmul,
    numbers,
    point_on,
    reloaded,
    resnet,
    shown_range,
)


def chosen(page):
    return resnet().kernels[int(page.inner_text(f"{MARKED} td")) - 1]


def view(page):
    parts = ("#filters", "#kernels", "#inspector", "#range")
    return page.input_value("#search"), *map(page.inner_text, parts)


def test_the_view_survives_a_reload_and_back_and_forward_retrace_it(show):
    page = show(resnet())
    seen = [view(page)]
    for act in (
        lambda: page.click("#by-phase .bar:has-text('backward')"),
        lambda: page.locator("#search").press_sequentially("conv"),
        lambda: page.click("#kernels th >> text=layer"),
        lambda: page.locator("#kernels tbody tr").nth(3).click(),
        lambda: page.click("#zoom-out"),
    ):
        act()
        seen.append(view(page))
    assert len(set(seen)) == 6
    reloaded(page)
    assert view(page) == seen[-1]
    for expected in seen[-2::-1]:
        page.go_back()
        assert view(page) == expected
    for expected in seen[1:]:
        page.go_forward()
        assert view(page) == expected


def test_an_address_that_makes_no_sense_gives_the_first_view(show):
    page = show(resnet())
    first = view(page)
    keys = (
        "kernel",
        "span",
        "from",
        "cores",
        "kernels.sort",
        "kernels.page",
        "pass",
        "dot",
        "rank",
    )
    for value in ("__proto__", "B-7", "%"):
        page.goto(page.url.split("#")[0] + "#" + "&".join(f"{key}={value}" for key in keys))
        reloaded(page)
        assert view(page) == first


def test_filters_stay_under_the_timelines_arrows_and_a_modules_own_bar(show):
    layers = [(name, ops.Relu(), half((64, 64))) for name in ("a", "b", "a.x", "a.y", "c")]
    page = show(npusim.run(npusim.Network(layers)))
    page.click("#by-module .bar:has(span:text-is('a'))")
    for _ in range(2):
        page.locator("canvas").press("ArrowRight")
    assert page.inner_text("#inspector h2") == "a.x: Relu" and len(column(page, "layer")) == 3
    page.click("#by-module .bar:has(span:text-is('a'))")
    assert "module: a" in page.inner_text("#filters") and column(page, "layer") == ["a"]


def test_zooming_goes_to_the_chosen_kernel(show):
    page = show(resnet())
    page.mouse.click(*point_on(page, "kernel", 0.1))
    for _ in range(6):
        page.click("#zoom-in")
    start, end = shown_range(page)
    assert start < chosen(page).start_us + chosen(page).time_us / 2 < end
    assert end - start == pytest.approx(resnet().time_us / 64, abs=0.02)


def test_a_phone_pinches_to_zoom_and_shows_details_on_touch(show):
    page = show(matmul(), 375, compare=matmul("ascend950"))
    page.touchscreen.tap(*point_on(page, "cube: mte2", 0.7))
    assert "mte2" in page.inner_text("#note") and page.locator("#inspector h2").evaluate(IN_VIEW)
    (x, y), whole = point_on(page, "kernel", 0.5), shown_range(page)[1]
    touch = page.context.new_cdp_session(page)
    for kind, apart in (("touchStart", 20), ("touchMove", 40), ("touchMove", 80)):
        fingers = [{"x": x + side * apart, "y": y, "id": side + 1} for side in (-1, 1)]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    start, end = shown_range(page)
    assert end - start == pytest.approx(whole / 4, 0.05) and start < whole / 2 < end
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_on_a_phone_the_explanation_never_covers_the_focus(show):
    page = show(resnet(), 375)
    page.keyboard.press("k")
    for _ in range(14):
        page.keyboard.press("ArrowDown")
        assert page.locator(":focus").evaluate(IN_VIEW) and page.is_visible("#inspector h2")
    assert chosen(page).time_us == sorted(k.time_us for k in resnet().kernels)[-15]


def test_the_keys_do_all_that_a_mouse_can(show):
    page = show(matmul())
    assert all(key in page.inner_text("#help") for key in ("Shift", "Escape", "i instructions"))
    for key in ("t", "ArrowRight", "+", "+"):
        page.keyboard.press(key)
    start, end = shown_range(page)
    page.keyboard.press("Shift+ArrowRight")
    assert shown_range(page)[0] == pytest.approx(start + (end - start) / 4, abs=0.02)
    page.keyboard.press("i")
    for _ in range(12):
        page.keyboard.press("PageDown")
    number, pipe, cycle, _, text = page.locator(":focus td").all_inner_texts()
    assert number == "121" and pipe in page.inner_text("#note") and text in page.inner_text("#note")
    start, end = shown_range(page)
    assert start <= int(cycle.replace(",", "")) / 1800 <= end < start + 5
    for key in ("t", "0", "e", "Tab", "Escape"):
        page.keyboard.press(key)
    assert page.locator("canvas:focus").count() == 1 and not page.locator("#inspector h2").count()
    assert shown_range(page)[0] == 0


def test_the_chosen_row_column_and_bar_stay_in_view(show):
    page = show(resnet())
    page.locator("#kernels tbody tr").nth(40).click()
    kernel = chosen(page)
    for _ in range(2):
        page.click("#kernels th >> text=memory")
        assert page.locator(":focus").evaluate(IN_VIEW) and chosen(page) == kernel
        assert page.locator(f"{MARKED} td").last.evaluate(IN_VIEW)
    page.click("#kernels .controls button:enabled")
    assert page.locator("#kernels th[aria-sort]").evaluate(IN_VIEW)
    page.click("text=Back to the chosen row")
    assert chosen(page) == kernel
    bar = page.locator("#by-layer .bar").nth(30)
    bar.scroll_into_view_if_needed()
    before = bar.bounding_box()
    bar.click()
    assert page.locator("#by-layer [aria-pressed=true]").bounding_box() == before
    page.keyboard.press("ArrowDown")
    assert page.evaluate("document.activeElement.closest('[id]').id") == "by-layer"


def test_the_table_sorts_both_ways(show):
    page, times = show(resnet()), sorted(kernel.time_us for kernel in resnet().kernels)
    assert numbers(page, "µs") == pytest.approx(times[:-101:-1], abs=0.0051)
    page.click("#kernels th >> text=µs")
    assert numbers(page, "µs") == pytest.approx(times[:100], abs=0.0051)


def test_an_unused_core_says_so_and_the_wheel_scrolls_past_all_cores(show):
    sizes = {"small": 16, "large": 1024}
    layers = [(name, ops.MatMul(), half((n, n), (n, n))) for name, n in sizes.items()]
    page = show(npusim.run(npusim.Network(layers)))
    whole = page.inner_text("#range")
    page.select_option("#cores", label="all")
    page.mouse.move(*point_on(page, "cube 3: cube", 0.03))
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
