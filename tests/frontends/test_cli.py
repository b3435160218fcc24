import json
import os
import pty
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import npusim
from examples import race, vector_add
from npusim import ops
from npusim.cli.main import app
from npusim.machine.timing import Timer
from tests import helpers as h
from tests.frontends.test_replay import profile


def cli(*words, cwd=None, code=0):
    done = subprocess.run(
        [sys.executable, "-m", "npusim", *map(str, words)], cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == code and "Traceback" not in done.stderr, done.stderr
    return done


def test_resnet50_prints_each_layer_and_the_total():
    lines = cli("run", "resnet50", "--batch", 32, "--layers").stdout.splitlines()
    assert sum("conv" in line.split()[0] or "downsample" in line for line in lines) == 53
    assert f"{npusim.run(npusim.load_network('resnet50', 32)).cycles:,} cycles" in lines[-2]


def test_a_network_prints_a_summary_that_fits_one_screen(tmp_path):
    assert "--step" in cli("run", "resnet18").stdout.splitlines()[-1]
    words = "run alexnet --step --optimizer adamw --fuse --save-network step.json"
    printed = cli(*words.split(), cwd=tmp_path).stdout
    assert len(printed.splitlines()) <= 22 and max(map(len, printed.splitlines())) <= 100
    assert all(word in printed for word in ("forward", "backward", "ApplyAdamW", "peak memory"))
    assert "not simulated" not in printed
    saved = json.loads(cli("run", "step.json", "--json", cwd=tmp_path).stdout)
    assert f"{saved['cycles']:,} cycles" in printed and saved["peak_hbm_bytes"] > 0
    assert {kernel["phase"] for kernel in saved["kernels"]} == {"forward", "backward", "optimizer"}


def test_an_op_from_files_writes_its_gradients(tmp_path):
    op = ops.ConvolutionBackward((2, 1), 1)
    arrays = h.conv_inputs(np.random.default_rng(0), op, (2, 3, 7, 7), (4, 3, 3, 3))
    for name, array in zip(("dy", "x", "w"), arrays, strict=True):
        np.save(tmp_path / name, array)
    words = (
        "run ConvolutionBackward dy.npy x.npy w.npy --arg stride=2,1 --arg padding=1 --set "
        "cube.cores=2 --json"
    )
    printed = json.loads(cli(*words.split(), cwd=tmp_path).stdout)
    for name, expected in zip(("dx", "dw", "db"), h.conv_gradients(op, *arrays), strict=True):
        h.assert_exact(np.load(tmp_path / "out" / f"{name}.npy"), expected)
    result = npusim.run(
        op, *arrays, chip=npusim.load_chip("ascend910b2").replace({"cube.cores": 2})
    )
    assert printed == json.loads(json.dumps(result.to_dict()))


def test_an_input_can_have_a_type_of_its_own():
    assert "NllLoss" in cli("run", "CrossEntropy", "8x10", "8:int64", "--numbers").stdout


def test_a_saved_program_runs_and_checks(tmp_path):
    vector_add.build().save(tmp_path / "add.npu")
    race.build().save(tmp_path / "race.npu")
    assert (
        "waited for"
        in cli(
            "run",
            "add.npu",
            "--explain",
            "--numbers",
            "--out",
            "o",
            "--compare",
            "ascend950",
            cwd=tmp_path,
        ).stdout
    )
    assert {path.name for path in (tmp_path / "o").iterdir()} >= {
        "c.npy",
        "trace.json",
        "timeline.png",
        "report.html",
    }
    assert "no faults" in cli("check", tmp_path / "add.npu").stdout
    assert "race.npu, line 12" in cli("check", tmp_path / "race.npu", code=1).stdout
    assert "race" in cli("run", tmp_path / "race.npu", code=1).stderr


def test_the_listing_of_a_chip_is_a_chip_file(tmp_path):
    assert "ascend910b4" in cli("chips").stdout
    (tmp_path / "copy.toml").write_text(cli("chips", "ascend950").stdout)
    copy = npusim.load_chip(tmp_path / "copy.toml")
    assert copy.model_dump(exclude={"name", "base"}) == npusim.load_chip("ascend950").model_dump(
        exclude={"name", "base"}
    )


def test_replay_prints_measured_beside_simulated(tmp_path):
    assert (
        "75.0% of the profile's time" in cli("replay", profile(tmp_path), "--out", tmp_path).stdout
    )
    assert (tmp_path / "replay.csv").read_text().count("\n") == 6


@pytest.mark.parametrize(
    "words, message",
    [
        ("run resnet", "did you mean 'resnet50'"),
        ("run nothing.csv", "cannot read nothing.csv"),
        ("run resnet18 --batch 0", "batch is 0"),
        ("run resnet18 --batch 99999999", "HBM"),
        ("run resnet18 --step --batch 99999", "iB), but the HBM"),
        ("run resnet18 --fuse", "needs a step"),
        ("run resnet18 --step --optimizer adam", "did you mean 'adamw'"),
        ("run resnet18 --set l1.size", "KEY=VALUE"),
        ("run resnet18 --route c04", "applies to no gradient"),
        ("run MatMul 4x4 4x4 --no-input-grad", "--no-input-grad does not apply to an op"),
        ("run MatMul 4x4 4x4 --batch 0", "--batch does not apply to an op"),
        ("run MatMul 4x4 four", "neither a shape"),
        ("run MatMul 4x4 4x4 --arg transpose=1", "did you mean"),
        ("run Cast 4", "needs --arg dtype"),
        ("run Cast pickled.npy --arg dtype=float16", "cannot read pickled.npy"),
        ("run Cast doubles.npy --arg dtype=float16", "give --dtype"),
        ("run Cast b.npy --arg dtype=float16 --out .", "would replace an input"),
        ("sweep resnet18", "nothing to sweep"),
    ],
)
def test_an_error_is_one_line(tmp_path, words, message):
    for name, array in {
        "pickled": np.array([{}]),
        "doubles": np.ones(2),
        "b": np.ones(2, "f4"),
    }.items():
        np.save(tmp_path / name, array)
    (line,) = cli(*words.split(), cwd=tmp_path, code=1).stderr.splitlines()
    assert message in line


def test_importing_and_help_load_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "npusim", "--help"],
        capture_output=True,
        text=True,
    )
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "npusim" in loaded and not loaded & {"matplotlib", "torch", "onnx", "distributed"}
    assert not loaded & {"bs4", "humanize", "tabulate"}


def test_progress_shows_on_a_terminal():
    ours, theirs = pty.openpty()
    code = (
        "import npusim.progress as p, npusim; p.DELAY_SECONDS = 0; "
        "npusim.run(npusim.load_network('alexnet'))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(theirs)
        shown = b""
        try:
            while piece := os.read(ours, 4096):
                shown += piece
        except OSError:  # Linux's end of file on a terminal
            pass
    os.close(ours)
    assert process.returncode == 0 and b"alexnet" in shown and b"%" in shown


def test_an_op_without_inputs_is_only_timed_unless_numbers_are_asked_for(tmp_path):
    fill = ["run", "Fill", "--arg", "value=3", "--arg", "dtype=float16", "--arg"]
    # No computer holds this, so it would be refused if either chip computed it.
    huge = [*fill, f"shape={2**39}", "--set", "hbm.size=2TiB", "--set", "ub.size=64MiB"]
    assert "add --numbers" in cli(*huge).stdout
    assert "this computer has" in cli(*huge, "--numbers", code=1).stderr
    timed = cli(*fill, "shape=9", "--json", "--compare", "ascend950", "--out", tmp_path).stdout
    assert not (tmp_path / "b.npy").exists()
    assert cli(*fill, "shape=9", "--json", "--numbers", "--out", tmp_path).stdout == timed
    assert np.load(tmp_path / "b.npy").tolist() == [3] * 9


CONVOLUTION = ["run", "ConvolutionBackward", "1x2x3x3", "1x2x3x3", "2x2x1x1", "--out", "o"]


def arrays_in(folder):
    return sorted(path.stem for path in folder.glob("*.npy"))


def test_a_reused_folder_loses_our_stale_files_and_keeps_the_users(tmp_path):
    cli(*CONVOLUTION, "--numbers", cwd=tmp_path)
    np.save(tmp_path / "o" / "mine.npy", np.ones(1))
    np.save(tmp_path / "o" / "db.npy", np.ones(7))  # no longer ours
    done = cli(*CONVOLUTION, "--numbers", "--arg", "output_mask=0,1,0", cwd=tmp_path)
    assert arrays_in(tmp_path / "o") == ["db", "dw", "mine"]
    assert "earlier run's dx.npy" in done.stderr and "db.npy is not from this run" in done.stderr
    assert "mine" not in done.stderr
    cli("run", "alexnet", "--out", "o", cwd=tmp_path)
    assert arrays_in(tmp_path / "o") == ["db", "mine"]


def test_a_run_that_reads_from_its_folder_keeps_the_arrays_there(tmp_path):
    cli(*CONVOLUTION[:-1], "out", "--numbers", cwd=tmp_path)
    done = cli("run", "Relu", "out/dx.npy", "--out", "out", cwd=tmp_path)
    assert arrays_in(tmp_path / "out") == ["db", "dw", "dx", "y"]
    assert "dw.npy is not from this run" in done.stderr and "dx.npy" not in done.stderr


@pytest.mark.parametrize("text", ["{", "[]", '{"version": 1, "files": {"../mine": STAMP}}'])
def test_a_damaged_list_of_our_files_removes_nothing(tmp_path, text):
    (tmp_path / "o").mkdir()
    (tmp_path / "mine").write_text("mine")
    stamp = [4, (tmp_path / "mine").stat().st_mtime_ns]
    (tmp_path / "o" / ".npusim.json").write_text(text.replace("STAMP", str(stamp)))
    assert not cli(*CONVOLUTION, cwd=tmp_path).stderr and (tmp_path / "mine").exists()


@pytest.mark.parametrize(
    "words",
    [
        "run net.csv --compare ascend950",
        "run Relu 64 --numbers",
        "sweep net.csv --vary batch=1,2 --dask here",
        "advise net.csv --dask here",
        "replay PROFILE",
    ],
)
@pytest.mark.parametrize("exact", [False, True])
def test_exact_reaches_the_timer_from_every_command(tmp_path, monkeypatch, words, exact):
    seen, time = set(), Timer.time

    def spy(timer, *arguments):
        seen.add(timer.exact)
        return time(timer, *arguments)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Timer, "time", spy)
    monkeypatch.setattr("npusim.cli.options.dask_cluster", lambda _: ThreadPoolExecutor(1))
    (tmp_path / "net.csv").write_text("name,m,n,k\nfc,16,16,16\n")
    given = [str(profile(tmp_path)) if word == "PROFILE" else word for word in words.split()]
    app([*given, *["--exact"] * exact], standalone_mode=False)
    assert seen and any(seen) == exact
