"""What earlier releases stored opens whole. Never write the files in stored/ again.

convolution.npu and pool.npu are from release fe8f1f5, and the rest from 740200e.
"""

import json
import os
import shutil
import tomllib
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import npusim
from npusim import ops
from npusim.cli.main import app
from tests import helpers as h

STORED = Path(__file__).parent / "stored"


def stored_json(name):
    return json.loads((STORED / name).read_text())


def command(*words):
    app(list(map(str, words)), standalone_mode=False)


def test_a_stored_convolution_gives_pytorchs_gradients():
    op, program = (
        ops.ConvolutionBackward(2, 1),
        npusim.load_program(STORED / "convolution.npu"),
    )
    arrays = h.conv_inputs(np.random.default_rng(0), op, (1, 3, 6, 6), (4, 3, 3, 3))
    outputs = npusim.run(program, *arrays).outputs
    for actual, expected in zip(outputs, h.conv_gradients(op, *arrays), strict=True):
        h.assert_exact(actual, expected)


def test_a_stored_pool_gives_pytorchs_gradient():
    x = torch.randperm(48).reshape(1, 3, 4, 4).double().requires_grad_()
    y = torch.nn.functional.max_pool2d(x, 2)
    arrays = (t.detach().numpy().astype("f2") for t in (y, x, y))
    (dx,) = npusim.run(npusim.load_program(STORED / "pool.npu"), *arrays).outputs
    h.assert_exact(dx, torch.autograd.grad(y, x, y)[0])


def test_a_stored_program_keeps_its_changed_chip():
    program = npusim.load_program(STORED / "relu.npu")
    (y,) = npusim.run(program, np.arange(-4, 4).astype("float16")).outputs
    assert program.chip["cube.cores"] == 8
    h.assert_exact(y, np.load(STORED / "run/y.npy"))


@pytest.mark.parametrize("name", ["alexnet", "table_step", "captured_step", "captured_fft"])
def test_a_saved_network_has_every_op_and_is_timed(name, tmp_path):
    saved, network = stored_json(f"{name}.json"), npusim.load_network(STORED / f"{name}.json")
    assert [(type(node.op).__name__, node.layer, node.phase) for node in network.nodes] == [
        (node["op"], node["layer"], node["phase"]) for node in saved["nodes"]
    ]
    assert all(getattr(network, key) == saved[key] for key in ("name", "fractal", "fuse"))
    assert list(network.inputs) == saved["inputs"] and set(network.state) >= set(saved["state"])
    lacking = [node["arguments"]["name"] for node in saved["nodes"] if node["op"] == "Skipped"]
    result = npusim.run(network)
    assert result.cycles > 0 and result.skipped == Counter(lacking) + Counter(saved["skipped"])
    network.save(tmp_path / "again.json")
    assert npusim.load_network(tmp_path / "again.json") == network


@pytest.mark.parametrize("name", ["table_step", "captured_step"])
def test_a_saved_step_gives_the_numbers_that_it_gave(name):
    """The captured one has dropout, AdamW and a constant."""
    network, arrays = npusim.load_network(STORED / f"{name}.json"), np.load(STORED / f"{name}.npz")
    result = npusim.run(network, {key: arrays[f"inputs/{key}"] for key in network.inputs})
    found = {"outputs": dict(zip(network.outputs, result.outputs, strict=True))}
    found["state"] = result.state
    for key in (key for key in arrays if not key.startswith("inputs/")):
        kind, tensor = key.split("/")
        scale = np.abs(arrays[key]).max()
        np.testing.assert_allclose(found[kind][tensor], arrays[key], atol=2e-3 * scale, err_msg=key)


def test_a_stored_chip_file_sets_every_key_that_it_names():
    chip, values = npusim.load_chip(STORED / "chip.toml"), {}
    for key, value in tomllib.loads((STORED / "chip.toml").read_text()).items():
        nested = isinstance(value, dict)
        values |= (
            {f"{key}.{inner}": own for inner, own in value.items()} if nested else {key: value}
        )
    assert len(values) > 90 and values.pop("scalar.tiling_cycles")
    assert json.loads(json.dumps({key: chip[key] for key in values})) == values


def test_a_stored_table_gives_the_step_that_it_gave():
    step, saved = (
        npusim.load_network(STORED / name, step=True) for name in ("layers.csv", "table_step.json")
    )
    assert (step.inputs, step.outputs) == (saved.inputs, saved.outputs)


@pytest.fixture
def run_again(tmp_path):
    """The folder of `npusim run Relu x.npy --out`, after the same command of today's."""
    folder = shutil.copytree(STORED / "run", tmp_path / "run")
    for name, (_, nanoseconds) in stored_json("run/.npusim.json")["files"].items():
        if (folder / name).exists():
            os.utime(folder / name, ns=(nanoseconds, nanoseconds))  # git keeps no times
    command("run", "Relu", 8, "--out", folder)
    return folder


def test_a_stored_runs_folder_is_ours_and_todays_files_have_its_keys(run_again):
    def both(name):
        return stored_json(f"run/{name}"), json.loads((run_again / name).read_text())

    assert not (run_again / "y.npy").exists()  # this run has no numbers
    old, new = both("result.json")
    assert old.keys() <= new.keys() and old["kernels"][0].keys() <= new["kernels"][0].keys()
    old, new = both("trace.json")
    assert old["otherData"].keys() <= new["otherData"].keys()
    kinds = [{(e["ph"], e.get("cat")) for e in trace["traceEvents"]} for trace in (old, new)]
    assert kinds[0] <= kinds[1]


def test_a_stored_sweeps_folder_is_ours_and_its_points_are_kept_but_timed_again(tmp_path):
    folder = shutil.copytree(STORED / "sweep", tmp_path / "sweep")
    points = {path: json.loads(path.read_text()) | {"cycles": 1} for path in folder.glob("*/*")}
    for path, point in points.items():
        path.write_text(json.dumps(point))
    table = STORED / "layers.csv"
    command("sweep", table, "--vary", "l1.size=256KiB,1MiB", "--out", folder, "--workers", 1)
    old, new = (pd.read_csv(own / "sweep.csv") for own in (STORED / "sweep", folder))
    assert list(new)[: len(old.columns)] == list(old)
    chip = npusim.load_chip("ascend910b2").replace({"l1.size": "1MiB"})
    assert new["cycles"][1] == npusim.run(npusim.load_network(table), chip=chip).cycles
    assert len(points) == 2 and {path: json.loads(path.read_text()) for path in points} == points


def test_a_users_picture_in_a_stored_sweeps_folder_is_not_ours(tmp_path):
    folder = shutil.copytree(STORED / "sweep", tmp_path / "sweep")
    (folder / "sweep.png").write_bytes(b"mine")
    npusim.sweep(STORED / "layers.csv", [{}], out=folder, workers=1)
    assert (folder / "sweep.png").read_bytes() == b"mine" and not (folder / "pareto.png").exists()
