import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import ANY

import dask
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import npusim
from npusim import TensorSpec, ops
from npusim.studies import store, study
from npusim.studies.advice import advice_table, advise
from npusim.studies.result import mark_pareto
from tests.frontends import models
from tests.frontends.test_cli import cli

VALUES = {"l1.size": ["16KiB", "1MiB"], "batch": [1, 3]}
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


# A shell starts background jobs, CI among them, with Ctrl-C ignored.
INTERRUPTIBLE = """
import runpy, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_module("npusim")
"""


class Counting(ThreadPoolExecutor):
    submitted = 0

    def submit(self, *args):
        self.submitted += 1
        return super().submit(*args)


@pytest.fixture
def table(tmp_path):
    (tmp_path / "net.csv").write_text(models.SMALL_TABLE)
    return tmp_path / "net.csv"


def serial(table):
    rows = []
    for size in VALUES["l1.size"]:
        for batch in VALUES["batch"]:
            result = npusim.run(
                npusim.load_network(table, batch),
                chip=npusim.load_chip("ascend910b2").replace({"l1.size": size}),
            )
            rows.append(
                {
                    "l1.size": size,
                    "batch": batch,
                    "cycles": result.cycles,
                    "time_us": result.time_us,
                    "error": None,
                    "energy_j": result.energy_j,
                    "area_mm2": result.chip.area_mm2,
                    "peak_hbm_bytes": result.peak_hbm_bytes,
                    "pareto": ANY,
                    "skipped_us": 0,
                    "power_w": result.energy_j / result.time_us * 1e6,
                }
            )
    return rows


def test_local_processes_give_the_rows_of_a_serial_run(table):
    rows = npusim.sweep(npusim.load_network(table), VALUES).rows
    assert rows == serial(table) and len({row["cycles"] for row in rows}) == 4


def test_a_dask_cluster_gives_the_rows_of_a_serial_run(table):
    with LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK) as cluster:
        done = cli(
            "sweep",
            table,
            "--vary",
            "l1.size=16KiB,1MiB",
            "--vary",
            "batch=1,3",
            "--dask",
            cluster.scheduler_address,
            "--json",
        )
        ran = cluster.scheduler.n_tasks
    assert json.loads(done.stdout)["rows"] == serial(table) and ran == 4


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_sweep_resumes_without_redoing_or_losing_a_point(tmp_path, how):
    cores, points = list(range(1, 13)), tmp_path / "points"
    command = [
        "sweep",
        "alexnet",
        "--vary",
        f"cube.cores={','.join(map(str, cores))}",
        "--workers",
        "1",
        "--out",
        tmp_path,
    ]
    with subprocess.Popen(
        [sys.executable, "-c", INTERRUPTIBLE, *command], stderr=subprocess.PIPE, text=True
    ) as process:
        while process.poll() is None and len(list(points.glob("[!.]*.json"))) < 4:
            time.sleep(0.005)
        process.send_signal(how)
        # Its workers hold the pipe too, so this also waits for them to end.
        assert "Traceback" not in process.communicate(timeout=60)[1]
    kept = len(list(points.glob("[!.]*.json")))
    with Counting(1) as executor:
        resumed = npusim.sweep("alexnet", {"cube.cores": cores}, executor=executor, out=tmp_path)
        assert 4 <= kept < 12 and executor.submitted == 12 - kept
        assert (
            resumed.rows == npusim.sweep("alexnet", {"cube.cores": cores}, executor=executor).rows
        )


def test_kept_points_never_serve_another_workload_chip_or_version(table, tmp_path, monkeypatch):
    def ran(**options):
        with Counting(1) as executor:
            npusim.sweep(table, {"cube.cores": [4]}, executor=executor, out=tmp_path, **options)
        return executor.submitted

    assert [ran(), ran(), ran(chip="ascend910b4"), ran(l2="warm")] == [1, 0, 1, 1]
    assert [ran(exact=True), ran(exact=True), ran(exact=False)] == [1, 0, 0]
    table.write_text(models.SMALL_TABLE.replace("2048", "1024"))
    assert [ran(), ran()] == [1, 0]
    for point in (tmp_path / "points").iterdir():
        point.write_text("{")
    assert [ran(), ran()] == [1, 0]
    for point in (tmp_path / "points").iterdir():
        point.write_text(re.sub(r'"cycles": \d+', '"cycles": null', point.read_text()))
    assert [ran(), ran()] == [1, 0]
    for module in (store, study):
        monkeypatch.setattr(module, "simulator_version", lambda: "later")
    assert ran() == 1


def test_an_impossible_point_is_a_row_with_its_error(table, tmp_path):
    table.write_text(models.SMALL_TABLE.replace("float32", "bfloat16"))
    result = npusim.sweep(
        table, {"chip": ["ascend910a", "ascend950"], "l1.size": ["=1", "1MiB"]}, out=tmp_path
    )
    assert [bool(row["error"]) for row in result.rows] == [True, True, True, False]
    assert result.rows[1]["cycles"] is None and "not bfloat16" in str(result)
    assert "ascend950,'=1,,," in (tmp_path / "sweep.csv").read_text()
    result.plot(tmp_path / "heat.png")
    assert (tmp_path / "heat.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_fails_only_if_every_point_does(table, tmp_path):
    assert not cli("sweep", table, "--vary", "cube.cores=0,1").stderr
    done = cli("sweep", table, "--vary", "cube.cores=0,9999", "--out", tmp_path, code=1)
    assert "every point of the sweep failed; the first: cube.cores is 0" in done.stderr
    assert "9999" in done.stdout and "9999" in (tmp_path / "sweep.csv").read_text()


def test_a_network_made_in_python_sweeps_over_batch_and_type():
    def network(batch, dtype):
        dy, c0 = TensorSpec((batch, 20, 4, 4), dtype), TensorSpec((), dtype).c0
        return npusim.Network(
            [
                (
                    ops.MaxPoolGradWithMask(8, 2),
                    [dy, TensorSpec((batch, -(-20 // c0), 2, 2, 4, 4, c0), dtype)],
                )
            ]
        )

    (row,) = npusim.sweep(network(1, "float16"), {"batch": [5], "type": ["float32"]}).rows
    assert row["cycles"] == npusim.run(network(5, "float32")).cycles


@pytest.mark.parametrize(
    "values, words",
    [
        ({"l1.sise": [1]}, "did you mean 'l1.size'"),
        ([{"batch": 1}, 3], "a list with a dict for each point"),
        ([{"fusion": True}], "unknown sweep key 'fusion'"),
        ({"batch": []}, "no values"),
        ({"batch": range(10**9)}, "1,000,000,000 points"),
        ({"batch": range(400), "cube.cores": range(400)}, "limit is 100,000"),
    ],
)
def test_bad_values_are_refused(values, words):
    with pytest.raises(npusim.Error, match=words):
        npusim.sweep("resnet18", values)


def in_threads(*arguments, **options):
    with ThreadPoolExecutor(1) as executor:
        return npusim.sweep(*arguments, executor=executor, **options)


def test_a_list_of_points_goes_into_pandas_with_the_front_and_the_totals(table, tmp_path):
    points = [{}, {"cube.cores": 1}, {"l2.size": "1GiB", "cube.cores": 1}, {"batch": 0}]
    result = in_threads(table, points, out=tmp_path)
    frame = pd.DataFrame(result.rows)
    assert list(frame["cube.cores"]) == [24, 1, 1, 24] and frame["l2.size"][1] == "192MiB"
    assert list(frame["pareto"]) == [True, True, False, False]
    for key in ("layer", "kernel"):
        totals = pd.read_csv(tmp_path / f"sweep_by_{key}.csv")
        assert len(totals) == len(result.by(key)) > 3
        assert totals["energy_j"].sum() == pytest.approx(frame["energy_j"].sum())
        assert totals["time_us"].sum() == pytest.approx(frame["time_us"].sum())
    result.plot_pareto(tmp_path / "front.svg")
    assert "cube.cores=1" in (tmp_path / "front.svg").read_text()


@pytest.mark.parametrize("seed", range(5))
def test_the_front_is_the_rows_that_no_other_beats(seed):
    figures = np.random.default_rng(seed).integers(1, 5, (40, 3))
    rows = [{"time_us": t, "energy_j": e, "area_mm2": a, "error": None} for t, e, a in figures]
    mark_pareto(rows)
    beaten = [any((o <= own).all() and (o < own).any() for o in figures) for own in figures]
    assert [not row["pareto"] for row in rows] == beaten


def test_a_point_over_a_limit_is_off_the_front_and_one_too_large_is_not_run(table):
    values = {"cube.cores": [1, 24, 200]}
    slow, fast, _ = in_threads(table, values).rows
    limits = {"area_mm2": 700, "time_us": (slow["time_us"] + fast["time_us"]) / 2}
    with Counting(1) as executor:
        rows = npusim.sweep(table, values, executor=executor, limits=limits).rows
    assert executor.submitted == 2 and [row["pareto"] for row in rows] == [False, True, False]
    assert rows[0]["error"].startswith("time_us is") and "over the limit of 700" in rows[2]["error"]
    (row,) = in_threads(table, [{}], limits={"peak_hbm_bytes": "1KiB"}).rows
    assert "over the limit of 1,024" in row["error"]
    with pytest.raises(npusim.Error, match="is '1,5GiB', but must be a number with a unit"):
        npusim.sweep(table, values, limits={"peak_hbm_bytes": "1,5GiB"})
    with pytest.raises(npusim.Error, match="unknown limit 'area'"):
        npusim.sweep(table, values, limits={"area": 1})


def test_fuse_and_fractal_are_keys(table):
    step = npusim.load_network(table, 2, step=True)
    rows = in_threads(step, {"fuse": [False, True], "fractal": [False, True]}).rows
    both = npusim.run(npusim.load_network(table, 2, step=True, fuse=True, fractal=True))
    assert rows[0]["cycles"] == npusim.run(step).cycles > rows[3]["cycles"] == both.cycles
    assert "fuse needs a step" in in_threads(table, {"fuse": [True]}).rows[0]["error"]


def test_changed_chips_are_named_by_what_differs(table, tmp_path):
    chip = npusim.load_chip("ascend910b2")
    chips = [chip, chip.replace({"l1.size": "1MiB"}), chip.replace({"hbm.bandwidth": "2TB/s"})]
    in_threads(table, {"chip": chips}, out=tmp_path).plot(tmp_path / "chips.svg")
    assert list(pd.read_csv(tmp_path / "sweep.csv")["chip"]) == [
        "ascend910b2",
        "ascend910b2 with l1.size=1MiB",
        "ascend910b2 with hbm.bandwidth=2000GB/s",
    ]
    assert "l1.size=1MiB" in (tmp_path / "chips.svg").read_text()


def test_a_line_has_a_true_axis(table):
    drawn = in_threads(table, {"hbm.bandwidth": ["3.2TB/s", "100GB/s", "200GB/s"]}).plot().axes
    assert list(drawn[0].lines[0].get_xdata()) == [1e11, 2e11, 3.2e12]


def test_the_command_takes_points_and_draws_them(table, tmp_path):
    points = ["l1.size=1MiB cube.cores=8", "ub.size=64KiB"]
    done = cli("sweep", table, *(w for p in points for w in ("--point", p)), "--out", tmp_path)
    assert "64KiB" in done.stdout and (tmp_path / "pareto.png").exists()
    assert not (tmp_path / "sweep.png").exists()  # three keys vary


def test_advice_ranks_the_resources_by_the_time_gained():
    streaming = [TensorSpec(shape, "float16") for shape in ((16, 4096), (4096, 8192))]
    network, chip = npusim.Network([(ops.MatMul(), streaming)]), npusim.load_chip("ascend910b2")
    with ThreadPoolExecutor(1) as executor:
        advice = advise(network, chip, executor=executor)
    now, best, *others = advice.rows
    assert list(best["change"]) == ["hbm.bandwidth"] and best["area_mm2"] > now["area_mm2"]
    assert best["time_us"] < 0.7 * min(row["time_us"] for row in (now, *others))
    assert advice_table(advice).splitlines()[2].startswith("hbm.bandwidth=2764.8GB/s")


class Fatal(ops.TileOp):
    def infer(self, x):
        os._exit(1)


def test_dask_workers_that_are_missing_or_die_and_a_scheduler_that_stops(table, tmp_path):
    with (
        dask.config.set(
            {"distributed.scheduler.allowed-failures": 0, "distributed.comm.timeouts.connect": "2s"}
        ),
        LocalCluster(n_workers=0, threads_per_worker=1, **LOOPBACK) as cluster,
        Client(cluster, timeout=2, set_as_default=False) as client,
    ):
        threading.Timer(4.5, cluster.scale, [1]).start()
        with pytest.warns(match="has no workers"):
            (row,) = npusim.sweep(table, {"batch": [1]}, executor=client, out=tmp_path).rows
        assert row["cycles"] == npusim.run(npusim.load_network(table, 1)).cycles
        fatal = npusim.Network([(Fatal(), [TensorSpec((4, 4), "float16")])])
        (row,) = npusim.sweep(fatal, {"cube.cores": [1]}, executor=client, out=tmp_path).rows
        assert "KilledWorker" in row["error"]
        client.wait_for_workers(1)  # the one that died is started again
        cluster.scale(0)
        while cluster.workers:  # a worker that is still there would do the point
            time.sleep(0.1)
        threading.Timer(1, cluster.sync, [cluster.scheduler.close]).start()
        with pytest.raises(npusim.Error, match="finished points are kept"):
            npusim.sweep(table, {"batch": [1, 2]}, executor=client, out=tmp_path)
    assert len(list((tmp_path / "points").iterdir())) == 1
