"""The HTML report of many chips. A long run lists a repeated pass once, and must look the same."""

import pytest

from tests.traces.pages import amount, column, figures, ink, point_on, reloaded, shown_range
from tests.traces.test_ranks import run

SCHEDULE = "schedules[0]"


@pytest.fixture(params=[20_000, 10], ids=["spelt out", "folded"])
def result(request, tmp_path, monkeypatch):
    monkeypatch.setattr("npusim.traces.schedule.MOST_SPELT_OUT", request.param)
    return run(tmp_path, accumulate=6, parallel={"tp": 2, "pp": 2, "dp": 2})


def test_the_ranks_add_up_to_the_result_and_the_ink_to_each_rank(show, result):
    page = show(result)
    assert amount(figures(page)["tokens/s"]) == pytest.approx(result.tokens_per_s, abs=0.5)
    assert amount(figures(page)["kernels"]) == len(result.kernels)
    assert column(page, "rank", "#ranks") == ["0", "4"]
    for name, us in result.breakdown.items():
        assert sum(map(amount, column(page, name, "#ranks"))) / 2 == pytest.approx(us, 1e-3)
    peaks = map(amount, column(page, "peak memory", "#ranks"))
    assert max(peaks) == pytest.approx(result.peak_hbm_bytes, 1e-3)
    top = result.by("kernel")[0]
    assert page.inner_text("#by-work .bar").split() == [top["kernel"], f"{top['share']:.0%}"]
    exposed = amount(column(page, "communication", "#ranks")[0])
    assert ink(page, "not hidden", SCHEDULE) == pytest.approx(exposed / result.time_us, abs=0.02)
    for stream in ("tp", "pp", "dp"):
        us = sum(k.time_us for k in result.kernels if (k.rank, k.stream) == (0, stream))
        assert ink(page, stream, SCHEDULE) == pytest.approx(us / result.time_us, abs=0.02)


def test_a_micro_batch_leads_down_to_a_kernels_pipes(show, result):
    page = show(result)
    own = [k for k in result.kernels if (k.rank, k.micro_batch, k.phase) == (4, 3, "backward")]
    kernel = max((k for k in own if k.macs), key=lambda k: k.cycles)
    middle = kernel.start_us + kernel.time_us / 2
    page.mouse.click(*point_on(page, "rank 4", middle / result.time_us, SCHEDULE))
    assert page.inner_text(".pass").startswith("rank 4, backward pass of micro-batch 3")
    assert page.inner_text("#timelines h3") == "rank 4" and set(column(page, "rank")) == {"4"}
    start, end = shown_range(page)
    page.mouse.dblclick(*point_on(page, "kernel", (middle - start) / (end - start)))
    reloaded(page)
    about = page.inner_text("#inspector")
    assert about.count(f"{kernel.layer}: {kernel.name}") and "rank 4, micro-batch 3" in about
    assert f"from {kernel.start_us:,.2f} µs" in about and ink(page, "cube: mte2") > 0.05
    later = [k for k in result.kernels if k.rank == 4 and k.start_us > kernel.start_us]
    page.locator("#timelines canvas").press("ArrowRight")
    assert f"from {min(k.start_us for k in later):,.2f} µs" in page.inner_text("#inspector")


def test_the_keys_follow_a_micro_batch_through_the_ranks(show, result):
    page = show(result)
    page.locator("#ranks tbody tr").first.press("Enter")
    for key in ("ArrowRight", "ArrowRight", "ArrowDown"):
        page.locator("#schedules canvas").press(key)
    assert page.inner_text(".pass").startswith("rank 4, forward pass of micro-batch 1")
    page.click("#peak")
    assert "The most memory is in use here" in page.inner_text("#inspector")
