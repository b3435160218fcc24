"""Configs as people have them; and a language model saved, swept and run from the command line."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from math import prod

import pytest

import npusim
from tests.cli.test_files import command
from tests.frontends.language import small


def load(source, **options):
    return npusim.load_network(source, **{"step": True, "seq": 8} | options)


@pytest.mark.parametrize(
    "name, parameters",
    [("llama2_7b", 6_738_415_616), ("llama2_70b", 68_976_648_192), ("llama3_8b", 8_030_261_248)],
)
def test_a_built_in_has_its_published_parameters(name, parameters):
    inputs = npusim.load_network(name, inference=True, seq=1).inputs
    assert sum(prod(spec.shape) for spec in inputs.values()) == parameters + 1


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
def test_what_a_config_leaves_out_is_as_in_transformers(tmp_path, kind):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, "num_hidden_layers": 1}))
    with small.torch.device("meta"):
        config = small.transformers.AutoConfig.from_pretrained(tmp_path)
        weights = small.transformers.AutoModelForCausalLM.from_config(config).state_dict()
    shapes = {name: spec.shape for name, spec in load(tmp_path).inputs.items()}
    assert shapes == {name: x.shape for name, x in weights.items()} | dict.fromkeys(
        ("input_ids", "labels"), (1, 8)
    )


def test_a_file_is_read_however_it_was_saved(tmp_path):
    keys = {"architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16", "use_cache": 3}
    text = json.dumps(small.KEYS | keys | {"rope_scaling": None, "head_dim": None}, indent=2)
    (tmp_path / "tiny.JSON").write_text(text, encoding="utf-8-sig", newline="\r\n")
    network = load(tmp_path / "tiny.JSON")
    assert network.name == "tiny" and network.inputs["lm_head.weight"].dtype == "bfloat16"


@pytest.mark.parametrize(
    "keys, dtype",
    [
        ({"torch_dtype": "torch.bfloat16"}, "bfloat16"),
        ({"torch_dtype": "auto"}, "float16"),
        ({"dtype": "float32", "torch_dtype": "bfloat16"}, "float32"),
        ({"model_type": "qwen2", "sliding_window": 0, "use_sliding_window": False}, "float16"),
        ({"sliding_window": -1}, "float16"),
    ],
)
def test_other_spellings_and_an_unused_window_are_taken(tmp_path, keys, dtype):
    assert load(small.written(tmp_path, **keys)).inputs["lm_head.weight"].dtype == dtype


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"model_type": "gemma2"}, "model_type is 'gemma2'.*llama, mistral.*pytorch.capture"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures is.*capture"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu', but must be 'silu' or 'swish'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config is .* left out"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ({"rope_scaling": {"type": "longrope"}}, "unknown rope_type 'longrope'"),
        ({"rope_scaling": {"type": "linear"}}, "needs factor"),
        ({"hidden_size": 0}, "hidden_size is 0, but must be greater"),
        ({"hidden_size": True}, "hidden_size is True, but must be a number"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers is 1000000, but .* 1024"),
        ({"num_key_value_heads": 3}, "must divide num_attention_heads, 4"),
        ({"head_dim": 7}, "head_dim is 7, but must be even"),
        ({"hidden_size": 28}, r"head_dim is 7 \(hidden_size 28 over 4 heads\)"),
        ({"model_type": ...}, "model_type is missing; add it, as one of llama"),
        ({"torch_dtype": "int8"}, "torch_dtype is 'int8', but must be one of float16"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window is 0"),
        ({"pad_token_id": 33}, "pad_token_id is 33"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "layer_types has 1 entries"),
    ],
)
def test_a_key_that_we_cannot_honour_is_an_error(tmp_path, keys, message):
    with pytest.raises(npusim.Error, match=f"config.json: .*{message}"):
        load(small.written(tmp_path, **keys))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"seq": 0}, "seq is 0"),
        ({"seq": 2**20, "batch": 32}, "the limit is 16,777,216"),
        ({"recompute": 33}, "recompute is 33, but must be a whole number from 0 to 32.*or True"),
        ({"parallel": {"layers": [14, 18]}}, "pp is 1; give pp=2"),
        ({"step": False}, "needs step=True"),
        ({"step": False, "inference": True, "recompute": True}, "needs a step"),
        ({"dtype": "hifloat8"}, "float16, bfloat16, float32"),
        ({"accumulate": 2**14, "parallel": {"pp": 8, "virtual_stages": 8}}, "1,048,576"),
    ],
)
def test_the_limits(options, message):
    with pytest.raises(npusim.Error, match=message):
        load("llama2_7b", **options)


def test_a_saved_model_has_its_block_once_and_runs_as_it_did(tmp_path):
    options = {"accumulate": 2, "clip_grad_norm": 1, "recompute": 1, "dtype": "float32"}
    options["parallel"] = {"tp": 2, "pp": 2, "dp": 2, "zero": 1, "layers": [3, 1]}
    network = load(small.written(tmp_path, num_hidden_layers=4), **options)
    network.save(tmp_path / "saved.json")
    assert (tmp_path / "saved.json").read_text().count(
        '"op": "AttentionGrad"'
    ) == 2  # one recomputes
    loaded, values = npusim.load_network(tmp_path / "saved.json"), small.batch_of(4)
    assert (loaded.nodes, loaded.inputs, loaded.state) == (
        network.nodes,
        network.inputs,
        network.state,
    )
    values |= small.model_in(tmp_path).state_dict()
    ours, again = (npusim.run(own, values, chip=small.CHIP) for own in (network, loaded))
    assert ours.to_dict() == again.to_dict()
    assert all((a == b).all() for a, b in zip(ours.outputs, again.outputs, strict=True))
    with pytest.raises(npusim.Error, match="tp is 4, but the saved network is laid out for tp=2"):
        npusim.load_network(tmp_path / "saved.json", parallel={"tp": 4})


def test_each_keyword_and_each_key_of_parallel_can_be_swept(tmp_path):
    base = {"tp": 2, "pp": 2, "dp": 2}
    network = load(small.written(tmp_path, num_hidden_layers=4), accumulate=2, parallel=base)
    split = [
        {"tp": 1},
        {"pp": 4},
        {"dp": 4},
        {"zero": 2},
        {"overlap": False},
        {"virtual_stages": 2},
    ]
    split += [{"sequence_parallel": True}, {"layers": [1, 3]}, {"tp_overlap": True}]
    others = [{"seq": 16}, {"recompute": True}, {"accumulate": 3}, {"clip_grad_norm": 1.0}]
    rows = npusim.sweep(network, [*split, *others, {"tp": 4}], executor=ThreadPoolExecutor(1)).rows
    loaded = [load(tmp_path, accumulate=2, parallel=base | own) for own in split]
    loaded += [load(tmp_path, **{"accumulate": 2} | own, parallel=base) for own in others]
    assert [row["cycles"] for row in rows[:-1]] == [npusim.run(own).cycles for own in loaded]
    assert "allowed: 1, 2" in rows[-1]["error"] and (rows[0]["pp"], rows[0]["seq"]) == (2, 8)


@pytest.mark.parametrize(
    "words, options",
    [
        ("--recompute --accumulate 2", {"recompute": True, "accumulate": 2}),
        ("--clip-grad-norm 0.5 --recompute 1", {"recompute": 1, "clip_grad_norm": 0.5}),
        (
            "--parallel tp=2,layers=1,2,pp=2,sequence_parallel --parallel overlap=false,dp=2",
            {
                "parallel": {
                    "tp": 2,
                    "pp": 2,
                    "dp": 2,
                    "layers": [1, 2],
                    "sequence_parallel": True,
                    "overlap": False,
                }
            },
        ),
    ],
)
def test_each_keyword_has_its_flag(tmp_path, capsys, words, options):
    command(f"run {small.written(tmp_path, num_hidden_layers=3)} --step --seq 8 --json {words}")
    printed = json.loads(capsys.readouterr().out)
    assert printed == json.loads(json.dumps(npusim.run(load(tmp_path, **options)).to_dict()))
    assert printed["tokens_per_s"] == 8 * printed["samples_per_s"] and 0 < printed["mfu"] < 1
    assert sum(held["bytes"] for held in printed["memory"]) == printed["peak_hbm_bytes"]


def test_it_needs_no_extra_and_its_summary_fits_one_screen(tmp_path):
    words = [
        "npusim",
        "run",
        str(small.written(tmp_path)),
        "--step",
        "--seq",
        "8",
        "--parallel",
        "pp=2",
    ]
    code = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'onnx']))\n"
    code += f"sys.argv = {words}\nfrom npusim.cli.main import main\nmain()"
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert len(lines) <= 24
    for word in ("tokens/s", "MFU", "gradient", "host.op_us", "2 x ascend910b2"):
        assert any(word in line for line in lines), word


@pytest.mark.parametrize(
    "words, changes",
    [
        ("", {}),
        ("--accumulate 1", {"accumulate": 1}),
        ("--clip-grad-norm none", {"clip_grad_norm": None}),
        ("--parallel tp=2,dp=1,zero=0", {"parallel": {"tp": 2}}),
        ("--parallel zero=0", {"parallel": {"tp": 2, "dp": 2}}),
    ],
)
def test_a_saved_recipe_changes_to_a_usual_value_too(tmp_path, capsys, words, changes):
    options = {"accumulate": 2, "clip_grad_norm": 1, "parallel": {"tp": 2, "dp": 2, "zero": 1}}
    load(small.written(tmp_path), **options).save(tmp_path / "saved.json")
    command(f"run {tmp_path / 'saved.json'} --json {words}")
    printed, wanted = json.loads(capsys.readouterr().out), load(tmp_path, **options | changes)
    assert printed["cycles"] == npusim.run(wanted).cycles


@pytest.mark.parametrize(
    "words, message",
    [
        ("saved.json --parallel tp=1", "tp is 1, but the saved network is laid out for tp=2"),
        ("saved.json --seq 16", "seq cannot change a saved network"),
        ("params.json --step --seq 8", 'no config.json, which has "model_type"'),
        ("llama3-8b --step --seq 8", "did you mean 'llama3_8b'"),
        ("Qwen/Qwen2.5-7B --step --seq 8", "download its config.json"),
        ("models/net.onnx --step", "cannot read"),
        ("resnet18 --step --seq 8", "seq is for a language model, but 'resnet18' is none"),
        (". --step --dtype int8", "dtype is 'int8', but a language model's must be one of"),
        (". --step --dtype bfloat16 --chip ascend910a", "takes float16; give .*--dtype float16"),
        (". --step --parallel dp=2,zero", "gives zero no value"),
        (". --step --parallel dp=2,ep", "gives ep no value"),
        (". --step --clip-grad-norm big", "clip_grad_norm is 'big', but must be a number"),
    ],
)
def test_a_refusal_names_the_real_mistake(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(small.written(tmp_path))
    load(".", parallel={"tp": 2}).save("saved.json")
    (tmp_path / "params.json").write_text('{"dim": 32, "n_layers": 2}')
    with pytest.raises(npusim.Error, match=message):
        command(f"run {words}")


def test_a_sweep_turns_master_weights_off_whatever_else_it_varies(tmp_path):
    network = load(small.written(tmp_path), optimizer="adamw")
    grid = {"tp": [1, 2], "master_weights": [True, False]}
    rows = npusim.sweep(network, grid, executor=ThreadPoolExecutor(1)).rows
    peaks = {(row["tp"], row["master_weights"]): row["peak_hbm_bytes"] for row in rows}
    assert all(peaks[tp, False] < peaks[tp, True] for tp in (1, 2))
