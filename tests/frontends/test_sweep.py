import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import LocalCluster

import npusim
from npusim import TensorSpec, ops
from npusim.studies import store
from tests.frontends import models
from tests.frontends.test_cli import cli

VALUES = {"l1.size": ["16KiB", "1MiB"], "batch": [1, 3]}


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
                }
            )
    return rows


def test_local_processes_give_the_rows_of_a_serial_run(table):
    rows = npusim.sweep(npusim.load_network(table), VALUES).rows
    assert rows == serial(table) and len({row["cycles"] for row in rows}) == 4


def test_a_dask_cluster_gives_the_rows_of_a_serial_run(table):
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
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
    table.write_text(models.SMALL_TABLE.replace("2048", "1024"))
    assert [ran(), ran()] == [1, 0]
    for point in (tmp_path / "points").iterdir():
        point.write_text("{")
    assert [ran(), ran()] == [1, 0]
    monkeypatch.setattr(store, "simulator_version", lambda: "later")
    assert ran() == 1


def test_an_impossible_point_is_a_row_with_its_error(table, tmp_path):
    result = npusim.sweep(
        table, {"chip": ["ascend910a", "ascend950"], "l1.size": ["=1", "1MiB"]}, out=tmp_path
    )
    assert [bool(row["error"]) for row in result.rows] == [True, True, True, False]
    assert result.rows[1]["cycles"] is None and "not float32" in str(result)
    assert "ascend950,'=1,,," in (tmp_path / "sweep.csv").read_text()
    result.plot(tmp_path / "heat.png")
    assert (tmp_path / "heat.png").read_bytes().startswith(b"\x89PNG")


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
        ({"batch": []}, "no values"),
        ({"batch": range(10**9)}, "1,000,000,000 points"),
        ({"batch": range(400), "cube.cores": range(400)}, "limit is 100,000"),
    ],
)
def test_bad_values_are_refused(values, words):
    with pytest.raises(npusim.Error, match=words):
        npusim.sweep("resnet18", values)
