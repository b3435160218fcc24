"""core.html, in a real browser."""

import numpy as np
import pytest

import npusim
from npusim import TensorSpec, ops
from npusim.traces import player

RNG = np.random.default_rng(0)
A, B = (RNG.integers(-3, 4, (32, 32)).astype("float16") for _ in range(2))
PIXEL = """([x, y]) => {
    const canvas = byId("tile");
    const pen = canvas.getContext("2d");
    return [...pen.getImageData(x * canvas.width, y * canvas.height, 1, 1).data];
}"""


@pytest.fixture
def play(visit, tmp_path):
    def open_player(*workload, width=1280, first=0, **options):
        npusim.debug(*workload, **options).save(tmp_path / "core.html", first)
        return visit(tmp_path / "core.html", width)

    return open_player


def line(page):
    return page.inner_text("#instruction code >> nth=0")


def step_to(page, mnemonic):
    for _ in range(200):
        if line(page).startswith(mnemonic):
            return
        page.keyboard.press("ArrowRight")
    raise AssertionError(f"no {mnemonic}")


@pytest.mark.parametrize("width", [1280, 375])
def test_it_shows_the_tile_the_buffers_and_who_waits(play, width):
    page = play(ops.MatMul(), A, B, width=width, tiling={"cores": 1})
    assert line(page).startswith("nd2nz")
    assert page.locator("#diagram .current").get_attribute("data-path") == "gm>l1"
    assert "waits for mte2" in page.inner_text("#pipes tr:has-text('mte1') >> nth=0")
    assert page.inner_text("#held [data-memory=l0c]") == "nothing yet"
    step_to(page, "mmad")
    assert page.inner_text("#tile-about") == "32×32 float32 at l0c[0], in fractals of 16×16."
    assert page.locator("#held [data-memory=l1] button").count() == 2
    product = A.astype("float32") @ B
    page.focus("#tile")
    for key in ("ArrowDown", "ArrowDown", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    assert page.inner_text("#tile-value") == f"[1, 2] = {product[1, 2]:g}"
    for pick, is_red in ((np.argmax, True), (np.argmin, False)):
        row, column = divmod(int(pick(product)), 32)
        red, _, blue, _ = page.evaluate(PIXEL, [(column + 0.5) / 32, (row + 0.5) / 32])
        assert (red > blue) == is_red
    assert max(page.evaluate(PIXEL, [0.5, 0.3])[:3]) < 200  # the edge of a fractal
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert (
        page.locator("#diagram").bounding_box()["y"] < page.locator("#timeline").bounding_box()["y"]
    )


def test_it_goes_by_keys_by_the_slider_and_by_the_timeline(play):
    stops = list(npusim.debug(ops.MatMul(), A, B))
    page = play(ops.MatMul(), A, B)
    seen = [line(page)]
    for _ in range(5):
        page.keyboard.press("ArrowRight")
        seen.append(line(page))
    assert seen == [stop.text for stop in stops if stop.wrote is not None]
    page.locator("#slider").fill("0")
    assert page.inner_text("#position") == "instruction 0"
    (mmad,) = (stop for stop in stops if stop.mnemonic == "mmad")
    x = page.evaluate("cycle => GUTTER + (cycle - view().start) * view().scale", mmad.start + 2)
    y = page.evaluate("(lanes.findIndex(lane => lane.pipe == 'cube') + 0.5) * LANE_HEIGHT")
    page.click("#timeline", position={"x": x, "y": y})
    assert line(page) == mmad.text
    assert f"cycles {mmad.start:,} to {mmad.end:,}" in page.inner_text("#instruction")
    page.reload()
    page.wait_for_selector("body[data-ready]")
    assert line(page) == mmad.text
    page.click("#held [data-memory=l0a] button")
    assert line(page).startswith("load2d dst=l0a")
    page.keyboard.press("End")
    assert line(page).startswith("fixpipe")


def test_a_mix_kernel_shows_both_cores_and_its_source(play):
    page = play(ops.Attention(), *[A.reshape(1, 1, 32, 32) / 4] * 3)
    assert page.locator("#diagram [data-memory].absent").count() == 0
    step_to(page, "vexp")
    assert "On the vector core" in page.inner_text("#instruction")
    assert "attention.py, line" in page.inner_text("#source")
    assert "cube core: cube" in page.inner_text("#pipes")


def test_a_builders_names_and_lines_stay_text(play):
    builder, name = npusim.Builder(), "</script><b>/*DATA*/"
    x = builder.input("x", TensorSpec((16,), "float16"))
    core = builder.kernel(name, "vector").core()
    core.copy(core.alloc("ub", 32), x, 32)  # <i>mine</i>
    page = play(builder.build(), A[0, :16])
    assert page.inner_text("h1") == name
    assert page.inner_text("#source").endswith("# <i>mine</i>")
    assert "absent" in page.get_attribute("#diagram [data-memory=l1]", "class")


def test_a_long_kernel_has_a_window_that_moves(play, monkeypatch):
    monkeypatch.setattr(player, "MOST_INSTRUCTIONS", 20)
    tiling = {"m": 16, "n": 16, "k": 16, "cores": 1}
    total = len(list(npusim.debug(ops.MatMul(), A, B, tiling=tiling)))
    page = play(ops.MatMul(), A, B, tiling=tiling, first=20)
    about = f"Instructions 20 to 39 of {total} are shown. For the next, give --first 40."
    assert about in page.inner_text("#about")
    assert page.locator("#held [data-memory=l1] button:disabled").count()
    with pytest.raises(npusim.Error, match=f"there are {total} instructions"):
        play(ops.MatMul(), A, B, tiling=tiling, first=total)


def test_a_window_shows_what_began_before_it(play):
    pipes, tiling = {}, {"m": 16, "n": 16, "k": 16, "cores": 1}
    for first in (0, 20):
        page = play(ops.MatMul(), A, B, tiling=tiling, first=first)
        for place in range(20, 30):
            page.locator("#slider").fill(str(place - first))
            pipes.setdefault(first, []).append(set(page.inner_text("#pipes").splitlines()))
    for whole, window in zip(pipes[0], pipes[20], strict=True):
        assert window <= whole and all("idle" in row for row in whole - window)


def test_on_a_phone_the_timeline_stays_under_the_finger(play):
    page = play(ops.MatMul(), A, B, width=375)
    timeline, tops, lines = page.locator("#timeline"), set(), set()
    timeline.evaluate("element => element.scrollIntoView({block: 'center'})")
    box = timeline.bounding_box()
    for lane in range(4):
        page.touchscreen.tap(box["x"] + 150, box["y"] + 18 * lane + 9)
        tops.add(timeline.bounding_box()["y"])
        lines.add(line(page))
    assert len(lines) == 4 and all(abs(top - box["y"]) <= 2 for top in tops)
