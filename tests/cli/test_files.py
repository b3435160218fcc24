"""A command replaces or deletes only what npusim wrote, and checks that before it runs."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import npusim
from npusim.base.folder import Folder
from npusim.cli.main import app
from tests.frontends.test_cli import cli
from tests.frontends.test_replay import profile

TABLE = "name,m,n,k\nfc,16,16,16\n"
CHIP = 'base = "ascend910b2"\n'
SWEEP = "sweep net.csv --vary batch=1,2"


def command(words):
    """In this process, which is much quicker."""
    app(shlex.split(words), standalone_mode=False)


def contents(folder="."):
    return {str(path): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.csv").write_text(TABLE)
    np.save("x.npy", np.ones(4, "float16"))
    profile(tmp_path).rename("profile.csv")
    monkeypatch.setattr("npusim.studies.sweeping.local_processes", lambda *_: ThreadPoolExecutor(1))
    # Drawing takes most of a small run's time.
    for drawing in ("traces.Result.plot_timeline", "studies.result.Sweep.plot_pareto"):
        monkeypatch.setattr(f"npusim.{drawing}", lambda _, path: path.write_text("a picture"))


@pytest.fixture
def refused(monkeypatch):
    """Before anything is timed, and with no file changed."""

    def check(words, message):
        before = contents()
        with monkeypatch.context() as patch, pytest.raises(npusim.Error, match=message):
            patch.setattr("npusim.machine.timing.Timer.time", None)
            command(words)
        assert contents() == before

    return check


@pytest.mark.parametrize(
    "source, name, words",
    [
        ("net.csv", "kernels.csv", "run kernels.csv --out ."),
        ("profile.csv", "replay.csv", "replay replay.csv --out ."),
        ("net.csv", "sweep.csv", "sweep sweep.csv --vary batch=1 --out ."),
        ("net.csv", "t.csv", "run t.csv --save-network t.csv"),
        ("x.npy", "y.npy", "run Relu y.npy --out ."),
        ("x.npy", "a.npy", "run Relu a.npy:float32 --save-program ./a.npy"),
        ("chip.toml", "c.toml", "run net.csv --chip c.toml --save-network c.toml"),
        ("chip.toml", "c.toml", "run Relu 4 --compare c.toml --save-program c.toml"),
        ("chip.toml", "base.toml", "run net.csv --chip derived.toml --save-network base.toml"),
        ("chip.toml", "sweep.csv", "sweep net.csv --vary chip=ascend950,sweep.csv --out ."),
        ("chip.toml", "replay.csv", "replay profile.csv --chip replay.csv --out ."),
    ],
)
def test_no_input_is_replaced(refused, source, name, words):
    Path("chip.toml").write_text(CHIP)
    Path("derived.toml").write_text('base = "base.toml"')
    shutil.copy(source, name)
    refused(words, "would replace an input")


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_an_input_is_known_through_a_link(refused, link):
    command("run Relu x.npy --out o")
    link("net.csv", "other.json")
    link("o/y.npy", "z.npy")
    refused("run net.csv --save-network other.json", "would replace an input")
    refused("run Relu z.npy --out o", "would replace an input")
    command("run Sigmoid z.npy --out elsewhere")
    command("run Cast z.npy --arg dtype=float32 --out o")
    assert Path("o/y.npy").exists()


def test_an_onnx_models_external_data_is_an_input(refused):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, (16, 16)) for name in "xy")
    weight = numpy_helper.from_array(np.ones((16, 16), "float32"), "w")
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"])], "g", [x], [y], [weight]
    )
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    Path("model").mkdir()
    onnx.save(helper.make_model(graph), "model/m.onnx", **external)
    refused("run model/m.onnx --save-network model/weights.bin", "would replace an input")


@pytest.mark.parametrize(
    "name, words",
    [
        ("out/y.npy", "run Relu x.npy"),
        ("o/report.html", "run net.csv --out o"),
        ("o/replay.csv", "replay profile.csv --out o"),
        ("o/sweep_by_layer.csv", f"{SWEEP} --out o"),
        ("sweep.png", f"{SWEEP} --out ."),
    ],
)
def test_a_users_file_is_not_replaced(refused, name, words):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_text("mine")
    refused(words, f"{name} would be replaced, but npusim did not write it")
    path.unlink()
    path.symlink_to("nowhere")
    refused(words, "would be replaced")
    path.unlink()
    command(words)
    command(words)
    with path.open("r+b") as file:  # neither its size nor its first line changes
        file.seek(-1, os.SEEK_END)
        file.write(b"!")
    refused(words, "has changed since")


def test_a_copy_of_our_folder_is_ours():
    command("run Relu x.npy --out o")
    shutil.copytree("o", "copy", copy_function=shutil.copy)
    command("run Sigmoid x.npy --out copy")
    assert np.load("copy/y.npy")[0] == pytest.approx(0.731, abs=1e-3)


def test_nothing_is_deleted_in_a_folder_that_was_not_named(capsys):
    command("run Relu x.npy --out out")
    before = contents("out")
    command("run Cast x.npy --arg dtype=float32")
    assert contents("out").keys() == {*before, "out/b.npy"}
    assert "result.json is not from this run" in capsys.readouterr().err


def test_commands_share_a_folder_without_touching_each_others_files():
    commands = ["run net.csv --out o", f"{SWEEP} --out o", "replay profile.csv --out o"]
    for words in commands:
        command(words)
    names = contents("o").keys()
    for words in commands:
        command(words)
        assert contents("o").keys() == names
    assert [path.name for path in Path("o").glob(".*")] == [".npusim.json"]


def test_a_sweep_removes_its_own_stale_plots_and_no_others():
    command(f"{SWEEP} --out o")
    npusim.sweep("net.csv", {"batch": [1]}, out="o")
    assert not list(Path("o").glob("*.png"))
    Path("o/sweep.png").write_text("mine")
    npusim.sweep("net.csv", {"batch": [1]}, out="o")
    command(f"{SWEEP} --vary cube.cores=1,2 --vary l1.size=1MiB,2MiB --out o")
    assert Path("o/sweep.png").read_text() == "mine" and Path("o/pareto.png").exists()


def test_a_file_named_by_a_save_flag_is_replaced_and_stays_private():
    Path("saved.json").write_text("old")
    command("run net.csv --out o")
    for name in ("saved.json", "o/result.json"):
        os.chmod(name, 0o600)
    command("run net.csv --out o --save-network saved.json")
    assert npusim.load_network("saved.json") == npusim.load_network("net.csv")
    assert {os.stat(name).st_mode & 0o777 for name in ("saved.json", "o/result.json")} == {0o600}


@pytest.mark.parametrize(
    "words, message",
    [
        ("run net.csv --out x.npy/o", "cannot write x.npy/o: Not a directory"),
        ("run net.csv --out x.npy", "it is a file, not a folder"),
        ("replay profile.csv --out x.npy/o", "Not a directory"),
        (f"{SWEEP} --out x.npy/o", "Not a directory"),
        (f"{SWEEP} --out .", "cannot write points/.*Not a directory"),
        ("run net.csv --save-network x.npy/n.json", "Not a directory"),
        ("run net.csv --save-network .", "not a regular file"),
        ("run net.csv --out o --save-network o", "not a regular file"),
        ("run net.csv --out o --save-network o/result.json", "also among the results"),
        (f"run Relu 4 --save-program {'n' * 300}.npu", "File name too long"),
        ("run Relu 4 --save-program circle", "Too many levels"),
        ("run net.csv --out o/p --full fx", "unknown layer 'fx'"),
        ("run net.csv --out o --compare ascend96", "unknown chip"),
    ],
)
def test_what_would_lose_the_result_is_refused_before_the_run(refused, words, message):
    Path("points").touch()
    Path("circle").symlink_to("circle")
    refused(words, message)


def test_ctrl_c_at_any_moment_leaves_one_runs_files(monkeypatch):
    command("run Cast 4 --arg dtype=float32 --numbers --out o")
    before, replace, calls = contents("o"), os.replace, []

    def interrupted(source, target):
        replace(source, target)
        calls.append(target)
        if len(calls) == moment:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupted)
    for moment in range(1, 100):
        calls.clear()
        command("run Relu 64 --numbers --out o")
        if len(calls) < moment:
            break
        assert contents("o") == before
    assert moment > 15 and Path("o/y.npy").exists() and not Path("o/b.npy").exists()


def test_a_killed_runs_leftovers_do_not_stop_the_next():
    Path("o/.npusim.tmp/new").mkdir(parents=True)
    Path("o/.npusim.tmp/new/trace.json").write_text("{")
    Path("o/.npusim.lock").touch()
    command("run net.csv --out o")
    assert json.loads(Path("o/trace.json").read_text())["traceEvents"]
    assert [path.name for path in Path("o").glob(".*")] == [".npusim.json"]


@pytest.mark.parametrize("words", ["run net.csv", SWEEP, "replay profile.csv"])
def test_a_second_command_is_kept_out_of_a_folder(refused, monkeypatch, words):
    monkeypatch.setattr("npusim.base.folder._LOCK_SECONDS", 0)
    with Folder(Path("o"), [], []).claimed():
        refused(f"{words} --out o", "another npusim is writing into o")
    command(f"{words} --out o")


def test_a_file_that_appears_during_the_run_is_not_replaced():
    folder = Folder(Path("o"), ["a"], [])
    with pytest.raises(npusim.Error, match="did not write it"), folder.claimed():
        (folder.stage / "a").write_text("ours")
        Path("o/a").write_text("mine")
        folder.commit()
    assert contents("o") == {"o/a": b"mine"}


@pytest.mark.parametrize(
    "words, line",
    [
        ("run Relu 99999 --numbers --out o", "cannot write o/y.npy: File too large"),
        ("chips > /dev/full", "cannot write to standard output: No space left on device"),
        ("--help > /dev/full", "No space left on device"),
    ],
)
def test_a_failed_write_is_one_line_with_its_reason(words, line):
    script = f"ulimit -f 64; {shlex.quote(sys.executable)} -m npusim {words}"
    done = subprocess.run(script, shell=True, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, f"error: {line}\n")
    assert not Path("o").exists()


def test_escape_codes_in_files_stay_text():
    Path("chip.toml").write_text(CHIP + 'name = "a\\u001b[2J\\nb"\nhbm.size = 64')
    with pytest.raises(npusim.Error, match=r"the HBM of a\\x1b\[2J\\nb has 64"):
        command("run Relu 64 --chip chip.toml")
    Path("\x1b[2J.csv").write_text("name,m,n,k,remark\nfc,16,16,16,a\nup,0,16,16")
    shown = cli("run", "\x1b[2J.csv", code=1).stderr
    assert "\x1b" not in shown and r"\x1b[2J.csv, line 3" in shown
