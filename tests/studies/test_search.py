"""Several workloads, a search of a grid, and what an answer rests on."""

import json
from concurrent.futures import ThreadPoolExecutor
from math import sqrt

import pandas as pd
import pytest
from distributed import Client

import npusim
from npusim import TensorSpec, ops
from npusim.studies.advice import advice_table, advise
from npusim.studies.result import doubt_lines
from tests.cli.test_files import command

CHIP = npusim.load_chip("ascend910b2")
GRID = {
    "cube.cores": [4, 8, 16, 24, 48],
    "l2.size": ["4MiB", "16MiB", "64MiB", "192MiB"],
    "hbm.bandwidth": ["200GB/s", "400GB/s", "800GB/s", "1.6TB/s", "3.2TB/s"],
    "nd2nz.rate": [40, 80, 160, 320],
}
SMALL = {"cube.cores": [2, 4, 8, 16, 32], "hbm.bandwidth": ["100GB/s", "400GB/s", "1.6TB/s"]}


def matmul(m, k, n):
    specs = TensorSpec((m, k), "float16"), TensorSpec((k, n), "float16")
    return npusim.Network([(ops.MatMul(), specs)])


class Counting(ThreadPoolExecutor):
    calls = 0

    def submit(self, *arguments):
        self.calls += 1
        return super().submit(*arguments)


@pytest.fixture
def executor():
    with Counting(1) as own:
        yield own


def test_several_workloads_give_geometric_means_and_the_largest(executor, tmp_path):
    networks = {"wide": matmul(16, 1024, 4096), "square": matmul(1024, 1024, 1024)}
    result = npusim.sweep(networks, {"cube.cores": [8, 24]}, executor=executor, out=tmp_path)
    wide, square = (npusim.run(network) for network in networks.values())
    powers = [own.energy_j / own.time_us * 1e6 for own in (wide, square)]
    row = result.rows[1]
    assert row["time_us"] == pytest.approx(sqrt(wide.time_us * square.time_us))
    assert row["energy_j"] == pytest.approx(sqrt(wide.energy_j * square.energy_j))
    assert row["power_w"] == pytest.approx(max(powers))
    assert row["peak_hbm_bytes"] == max(wide.peak_hbm_bytes, square.peak_hbm_bytes)
    each = [(r["workload"], r["time_us"], r["power_w"]) for r in result.by("workload")[2:]]
    assert each == [("wide", wide.time_us, powers[0]), ("square", square.time_us, powers[1])]
    assert "geometric means" in str(result)
    for name in ("workload", "kernel"):
        table = pd.read_csv(tmp_path / f"sweep_by_{name}.csv")
        assert list(table["workload"]) == ["wide", "square"] * 2


def test_a_workload_that_fails_is_named_and_keeps_the_point_off_the_front(executor):
    networks = {"small": matmul(16, 16, 16), "large": matmul(2048, 2048, 2048)}
    (row,) = npusim.sweep(networks, {"hbm.size": ["1MiB"]}, executor=executor).rows
    assert row["error"].startswith("large: ") and not row["pareto"] and row["time_us"] is None


def test_a_quarter_of_a_grid_finds_nearly_its_best_time(executor, tmp_path):
    options = {"limits": {"area_mm2": 400}, "executor": executor, "out": tmp_path}
    network = matmul(512, 2048, 2048)

    def best(rows):
        return min(row["time_us"] for row in rows if not row["error"])

    whole = npusim.sweep(network, GRID, **options).rows
    close = [row for row in whole if not row["error"] and row["time_us"] <= 1.05 * best(whole)]
    assert len(whole) == 400 and len(close) <= 8  # so that luck is not enough
    found = [npusim.sweep(network, GRID, trials=100, seed=n, **options).rows for n in range(5)]
    assert all(len(rows) == 100 and not any(row["error"] for row in rows) for rows in found)
    assert sum(best(rows) <= 1.05 * best(whole) for rows in found) >= 4


def test_a_search_is_seeded_resumes_and_is_the_same_on_dask(executor, tmp_path):
    network, grid = matmul(256, 256, 256), SMALL | {"l1.size": ["256KiB", "512KiB"]}
    first = npusim.sweep(network, grid, trials=8, executor=executor, out=tmp_path)
    assert len(first.rows) == executor.calls == 8
    longer = npusim.sweep(network, grid, trials=20, executor=executor, out=tmp_path)
    assert len(longer.rows) == executor.calls == 20
    with Client(processes=False, n_workers=1, dashboard_address=None) as client:
        assert npusim.sweep(network, grid, trials=20, executor=client).rows == longer.rows
    assert npusim.sweep(network, grid, trials=8, seed=1, executor=executor).rows != first.rows


def test_a_search_ends_when_the_grid_does_and_says_why_if_nothing_fits(executor):
    network = matmul(64, 64, 64)
    assert len(npusim.sweep(network, SMALL, trials=99, executor=executor).rows) == 15
    rows = npusim.sweep(network, SMALL, trials=3, limits={"area_mm2": 1}, executor=executor).rows
    assert len(rows) == 3 and all("over the limit of 1" in row["error"] for row in rows)


def test_a_search_takes_a_grid_too_large_to_list(executor):
    grid = dict.fromkeys(("gm_to_l1.rate", "nd2nz.rate", "l0c_to_gm.rate"), range(50, 1050))
    assert len(npusim.sweep(matmul(64, 64, 64), grid, trials=3, executor=executor).rows) == 3


@pytest.mark.parametrize(
    "network, values, options, message",
    [
        ("resnet18", {"nd2nz.startup": [1, 9]}, {"trials": 1}, "nd2nz.startup costs no area or"),
        ("resnet18", [{"cube.cores": 8}], {"trials": 1}, "must be a dict of lists"),
        ("resnet18", SMALL, {"trials": 0}, "trials is 0"),
        ("resnet18", SMALL, {"trials": 2, "seed": -1}, "seed is -1"),
        ({}, SMALL, {}, "must name from 1 to 64 networks"),
    ],
)
def test_bad_studies_are_refused(network, values, options, message):
    with pytest.raises(npusim.Error, match=message):
        npusim.sweep(network, values, **options)


def test_a_gain_from_a_larger_l1_is_traced_to_a_loose_start_up(executor):
    network, sizes = matmul(512, 2048, 512), {"l1.size": ["128KiB", "1MiB"]}
    result = npusim.sweep(network, sizes, sensitivity=True, executor=executor)
    doubt = next(own for own in result.rests_on if own["key"] == "nd2nz.startup")
    halved = CHIP.replace({"nd2nz.startup": CHIP["nd2nz.startup"] * doubt["factor"]})
    small, large = npusim.sweep(network, sizes, chip=halved, executor=executor).rows
    assert doubt["gain"] == pytest.approx(1 - large["time_us"] / small["time_us"])
    assert "times nd2nz.startup, the best point gains" in str(result)


def test_advice_covers_the_clock_and_the_links_and_says_when_its_order_changes(executor):
    advice = advise(matmul(512, 512, 512), CHIP, sensitivity=True, executor=executor)
    rows = {next(iter(row["change"]), ""): row for row in advice.rows}
    assert rows["clock_mhz"]["time_us"] < rows[""]["time_us"]
    assert rows["server.link_bandwidth"]["area_mm2"] > rows[""]["area_mm2"]
    assert any(doubt["reorders"] for doubt in advice.rests_on)
    assert "the order changes" in advice_table(advice)


def test_the_command_searches_for_several_workloads(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("npusim.studies.sweeping.local_processes", lambda *_: Counting(1))
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text("fc,16,16,16")
    tables = f"{tmp_path / 'a.csv'} {tmp_path / 'b.csv'}"
    command(f"sweep {tables} --vary cube.cores=1,2,4,8 --trials 2 --out {tmp_path / 'o'} --json")
    assert len(json.loads(capsys.readouterr().out)["rows"]) == 2
    assert len(pd.read_csv(tmp_path / "o" / "sweep_by_workload.csv")) == 4


def test_a_slowest_point_that_feels_no_loose_value_does_not_hide_what_the_best_rest_on(executor):
    points = [{"clock_mhz": 950}, {"l1.size": "128KiB"}, {"hbm.bandwidth": "1GB/s"}]
    result = npusim.sweep(matmul(512, 2048, 512), points, sensitivity=True, executor=executor)
    doubt = next(own for own in result.rests_on if own["key"] == "nd2nz.startup")
    assert result.rows[0]["time_us"] < result.rows[1]["time_us"]
    assert doubt["overtaken"] and doubt["fastest"] == points[1]
    assert "with l1.size=128KiB first; the former best gains" in str(result)


def test_a_best_point_that_stays_first_is_not_named_as_a_new_one():
    doubt = {"key": "k", "factor": 0.5, "fastest": {"cube.cores": 48}, "gain": 0.3}
    _, line = doubt_lines([doubt | {"gain_before": 0.2, "reorders": True, "overtaken": False}])
    assert line.endswith("the order changes behind the best point, which gains 30.0%, not 20.0%")


@pytest.mark.parametrize("cores, limits", [([4], {}), ([4, 8], {"time_us": 0.001})])
def test_no_order_is_said_to_hold_among_fewer_than_two_points(executor, cores, limits):
    options = {"limits": limits, "sensitivity": True, "executor": executor}
    result = npusim.sweep(matmul(64, 64, 64), {"cube.cores": cores}, **options)
    assert result.rests_on is None and "holds" not in str(result)


def test_a_search_shows_a_mistyped_value_once_and_spends_no_trial_on_it(executor):
    grid = {"cube.cores": [4, 8, 1024], "l2.size": ["32MiB", "64MiBB"]}
    options = {"trials": 6, "limits": {"area_mm2": 700}, "executor": executor}
    rows = npusim.sweep(matmul(64, 64, 64), grid, **options).rows
    (error,) = (row["error"] for row in rows if row["error"])
    assert "64MiBB" in error and len(rows) == 3 and executor.calls == 2


def test_the_command_refuses_to_search_a_list_of_points_in_its_own_words():
    with pytest.raises(npusim.Error, match="--trials searches a grid; give --vary"):
        command("sweep resnet18 --point cube.cores=4 --trials 2")


def test_bytes_past_a_limit_are_written_in_full(executor):
    limits = {"peak_hbm_bytes": "1MiB"}
    (row,) = npusim.sweep(matmul(512, 512, 512), [{}], limits=limits, executor=executor).rows
    assert row["error"] == "peak_hbm_bytes is 1,572,864, over the limit of 1,048,576"
