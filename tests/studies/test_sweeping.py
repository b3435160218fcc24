import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch

import npusim
from npusim.ops.graph.draft import Draft
from npusim.ops.graph.network import network_of
from npusim.studies import executors
from npusim.studies.advice import advice_table, advise


class Weighing(ThreadPoolExecutor):
    """Counts the bytes that a cluster would be sent."""

    sent = 0

    def submit(self, function, *arguments):
        self.sent += len(pickle.dumps(arguments))
        return super().submit(function, *arguments)


def test_a_constant_is_not_sent_with_each_point():
    table, draft = np.ones((512, 512), "float32"), Draft()
    x = draft.input("x", npusim.TensorSpec(table.shape, "float32"))
    draft.outputs["y"] = npusim.ops.Add()(x, draft.constant(table)).name
    network = network_of(draft, "biased")
    assert len(pickle.dumps(network)) > table.nbytes
    with Weighing(1) as executor:
        rows = npusim.sweep(network, {"vector.cores": [12, 24, 48]}, executor=executor).rows
    assert executor.sent < table.nbytes / 10
    assert rows[2]["cycles"] == npusim.run(network).cycles
    assert len(pickle.dumps(network)) > table.nbytes  # the caller's keeps its values


def test_rows_say_how_much_of_their_time_is_stand_ins(tmp_path):
    x = torch.ones(8, 256, 256)
    network = npusim.pytorch.capture(lambda x: torch.fft.fft2(x).abs(), x, backward=False)
    expected = npusim.run(network).skipped_us
    with ThreadPoolExecutor(1) as executor:
        for _ in range(2):  # the second time, from the kept point
            result = npusim.sweep(network, [{}], executor=executor, out=tmp_path)
            assert result.rows[0]["skipped_us"] == expected > 0
        plain = npusim.pytorch.capture(torch.relu, x, backward=False)
        whole = npusim.sweep(plain, [{}], executor=executor)
        advice = advise(network, npusim.load_chip("ascend910b2"), executor=executor)
    (point,) = (tmp_path / "points").iterdir()
    assert json.loads(point.read_text())["skipped_us"] == expected
    assert pd.read_csv(tmp_path / "sweep.csv")["skipped_us"][0] == pytest.approx(expected)
    assert f"{expected:,.2f}" in str(result) and "stand-in" in str(result)
    assert whole.rows[0]["skipped_us"] == 0 and "skipped" not in str(whole)
    assert advice.rows[0]["skipped_us"] == expected and "stand-in" in advice_table(advice)


def test_a_script_without_its_guard_is_told_so_where_workers_are_spawned(tmp_path):
    (tmp_path / "net.csv").write_text("fc,16,16,16")
    (tmp_path / "study.py").write_text(
        "import types, npusim\n"
        "npusim.studies.executors.sys = types.SimpleNamespace(platform='darwin')\n"
        "npusim.sweep('net.csv', {'batch': [1]})\n"
    )
    done = subprocess.run(
        [sys.executable, "study.py"], cwd=tmp_path, capture_output=True, text=True
    )
    (line,) = (line for line in done.stderr.splitlines() if line.startswith("npusim."))
    assert '__name__ == "__main__"' in line and "memory" not in line


@pytest.mark.parametrize("workers", [None, 100])
def test_windows_gets_no_more_workers_than_it_can_wait_for(monkeypatch, workers):
    monkeypatch.setattr(executors, "sys", type("Windows", (), {"platform": "win32"}))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(executors, "ProcessPoolExecutor", lambda n, *_: ThreadPoolExecutor(n))
    with executors.local_processes(workers, 1000) as pool:
        assert pool._max_workers == 61
