"""The page of a sweep and of a plan, in a real browser."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import npusim
from npusim import ops
from npusim.studies.result import front_of
from tests.cli.test_files import command
from tests.frontends.language import small
from tests.traces.pages import HOSTILE, amount, column, figures, half, numbers, reloaded

GAP = "B − A, µs"
NETWORK = npusim.Network(
    [
        (HOSTILE, ops.MatMul(), half((512, 512), (512, 512))),
        ("relu", ops.Relu(), half((4096, 1024))),
    ]
)


def sweep(values, network=NETWORK, **options):
    with ThreadPoolExecutor(1) as executor:
        return npusim.sweep(network, values, executor=executor, **options)


@pytest.mark.parametrize("width", [1280, 375])
def test_a_sweep_shows_its_front_sorts_and_compares_any_two_points(show, width):
    values = {"cube.cores": [4, 24, 96], "hbm.bandwidth": ["900GB/s", "2TB/s", "100GB/s"]}
    result = sweep(values, limits={"area_mm2": 900})
    page, timed = show(result, width), [row for row in result.rows if not row["error"]]
    assert page.locator("#against-area_mm2 circle").count() == len(timed) == 6
    front = page.locator("#against-area_mm2 circle[fill='#d55e00']").count()
    assert front == sum(row["pareto"] for row in timed) == int(figures(page)["on the front"])
    assert "over the limit of 900" in column(page, "error", "#points")[-1]
    times = list(map(amount, column(page, "time", "#points")[:6]))
    assert times == pytest.approx(sorted(row["time_us"] for row in timed), abs=0.0051)
    page.click("#points th >> text=hbm.bandwidth")
    assert column(page, "hbm.bandwidth", "#points")[::3] == ["100GB/s", "900GB/s", "2TB/s"]
    for side, number in (("A", 3), ("B", 5)):
        page.click(f"text=Choose {side}")
        page.locator(f"#points td:first-child:text-is('{number}')").click()
    reloaded(page)
    keys = page.locator("#settings table").last.locator("td").all_inner_texts()
    assert keys == ["cube.cores", "4", "24", "hbm.bandwidth", "100GB/s", "2TB/s"]
    by_layer = result.by("layer")
    a, b = ({r["layer"]: r["time_us"] for r in by_layer[2 * n : 2 * n + 2]} for n in (2, 4))
    moved = zip(
        column(page, "layer", "#differences"), numbers(page, GAP, "#differences"), strict=True
    )
    assert dict(moved) == pytest.approx({name: b[name] - a[name] for name in a}, abs=0.0051)
    page.locator("#against-area_mm2 svg").press("ArrowUp")
    assert "b=5" not in page.url and not page.locator("td b").count()
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_swept_chips_show_their_keys_and_several_workloads_each_ones_time(show):
    networks = {"both": NETWORK, "relu": npusim.Network(NETWORK.layers[1:])}
    result = sweep({"chip": ["ascend910b2", "ascend950"]}, networks)
    page = show(result)
    assert "cube.cores" in page.inner_text("#settings") and "geometric" in page.inner_text("#notes")
    times = numbers(page, "A, µs", "#differences") + numbers(page, "B, µs", "#differences")
    expected = sorted(row["time_us"] for row in result.by("workload"))
    assert sorted(times) == pytest.approx(expected, abs=0.0051)


def test_points_without_totals_say_why(show, monkeypatch):
    assert "was not timed" in show(sweep({"hbm.size": [1]})).inner_text("#differences")
    monkeypatch.setattr("npusim.traces.study_page.MOST_TOTALS", 10)
    assert "keep the file small" in show(sweep({"cube.cores": [4, 8]})).inner_text("#differences")


def test_a_plan_shows_its_ways_where_their_time_goes_and_what_was_left_out(show, tmp_path):
    with ThreadPoolExecutor(1) as executor:
        sizes = {"chips": 2, "global_batch": 2, "seq": 8, "executor": executor}
        plan = npusim.plan(small.written(tmp_path), **sizes)
    page, (b, a, *_) = show(plan), plan.rows
    rates = list(map(amount, column(page, "tokens/s", "#points")))
    assert rates == pytest.approx([row["tokens_per_s"] for row in plan.rows], abs=0.5)
    front = list(front_of(plan.rows, ("time_us", "peak_hbm_bytes")))
    assert column(page, "front", "#points") == ["yes" * (row in front) for row in plan.rows]
    names, gaps = column(page, "activity", "#differences"), numbers(page, GAP, "#differences")
    expected = [b["breakdown"][name] - a["breakdown"][name] for name in names]
    assert gaps == pytest.approx(expected, abs=0.0051) and len(names) == 3
    assert column(page, "why", "#left-out") == [row["why"] for row in plan.left_out][:100]


def test_the_commands_write_their_pages_and_keep_a_users_own(visit, tmp_path, monkeypatch):
    for module in ("sweeping", "planning.search"):
        monkeypatch.setattr(
            f"npusim.studies.{module}.local_processes", lambda *_: ThreadPoolExecutor(1)
        )
    (tmp_path / "net.csv").write_text("name,m,n,k\nfc,16,16,16\n")
    for name, words in {
        "sweep": f"{tmp_path / 'net.csv'} --vary batch=1,2",
        "plan": f"{small.written(tmp_path)} --chips 1 --global-batch 1 --seq 8",
    }.items():
        page = tmp_path / name / "report.html"
        command(f"{name} {words} --out {page.parent}")
        assert column(visit(page), "time", "#points")
        page.write_text("mine")
        with pytest.raises(npusim.Error, match="report.html would be replaced"):
            command(f"{name} {words} --out {page.parent}")
        assert page.read_text() == "mine"


def test_two_points_are_compared_even_if_all_are_past_a_limit(show):
    page = show(sweep({"cube.cores": [4, 8]}, limits={"time_us": 0.001}))
    assert sorted(column(page, "is", "#points")) == ["A", "B"]


def test_the_energy_axis_has_the_tables_unit(show):
    page = show(sweep({"cube.cores": [4, 8]}))
    energies = column(page, "energy", "#points")
    *ticks, label, _ = page.locator("#against-energy_j text:not(.mark)").all_text_contents()
    assert label == "energy, mJ" and all(text.endswith(" mJ") for text in energies)
    assert float(ticks[0]) <= min(map(amount, energies)) * 1e3 < 2 * float(ticks[0])
