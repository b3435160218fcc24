import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import npusim
from tests.cli.test_files import command
from tests.frontends.onnx_files import normal, written
from tests.frontends.test_cli import cli

MODEL = "g (float[batch, sequence, 2] x) => (float[] y) { y = MatMul(x, w) }"


@pytest.mark.parametrize("sizes", ["--size sequence=500 --batch 3", "--size x=3x500x2"])
def test_each_command_loads_for_inference_at_the_given_sizes(tmp_path, monkeypatch, capsys, sizes):
    monkeypatch.setattr("npusim.studies.sweeping.local_processes", lambda *_: ThreadPoolExecutor(1))
    path = written(tmp_path, MODEL, w=normal(2, 4))
    network = npusim.load_network(path, 3, inference=True, sizes={"sequence": 500})
    for words in ("run", "sweep --vary fuse=false", "advise --no-sensitivity"):
        command(f"{words} {path} --inference {sizes} --json")
        printed = json.loads(capsys.readouterr().out)
        assert printed.get("rows", [printed])[0]["time_us"] == npusim.run(network).time_us


@pytest.mark.parametrize(
    "words, message",
    [
        ("run m.onnx --size 128", "--size is '128', but must be like sequence=128"),
        ("run m.onnx --size sequence=-1", "--size is 'sequence=-1'"),
        ("run m.onnx --size sequence=1 --size sequence=2", "gives 'sequence' two sizes"),
        ("run alexnet --size sequence=1", "named axes of an ONNX file"),
        ("run alexnet --step --inference", "one or the other"),
        ("run Relu 4 --inference", "--inference does not apply"),
        ("run Relu 4 --size n=4", "--size does not apply"),
    ],
)
def test_a_bad_size_or_mode_is_refused(words, message):
    with pytest.raises(npusim.Error, match=message):
        command(words)


def test_the_cubes_math_type_has_a_flag(tmp_path):
    (tmp_path / "fc.csv").write_text("name,m,n,k\nfc,64,64,64\n")
    words = "run", tmp_path / "fc.csv", "--dtype", "float32", "--chip", "ascend910a"
    assert "total on" in cli(*words).stdout
    assert "not float32" in cli(*words, "--cube-math-type", "keep_dtype", code=1).stderr


def test_random_ends_of_groups_are_even(capsys):
    command("run GroupedMatMul 40x64 4x64x32 4:int32 --numbers")
    assert "y: float16 (40, 32)" in capsys.readouterr().out


def test_quant_may_be_none_as_in_a_sweep(tmp_path, capsys):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 32}
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 1, **sizes}))
    command(f"run {config} --inference --seq 1 --quant none")
    assert "Quant" not in capsys.readouterr().out
