"""What holds a step's memory, and what is advised when it does not fit."""

import re
from collections import Counter

import pytest
import torch
import transformers

import npusim
from npusim.base.units import size_text
from npusim.fitting import NoRoom
from tests.cli.test_files import command
from tests.frontends.language import small

KEYS = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "vocab_size": 512}


def by_kind(result):
    totals = Counter()
    for held in result.memory():
        totals[held["kind"]] += held["bytes"]
    return totals


def test_each_kind_is_what_pytorch_holds(tmp_path):
    model = small.model_in(small.written(tmp_path, **KEYS))
    batch, optimizer = small.batch_of(8, 128), torch.optim.AdamW(model.parameters())
    weights, saved = {p.untyped_storage().data_ptr() for p in model.parameters()}, {}

    def keep(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        loss = model(**batch, use_cache=False).loss
    loss.backward()
    optimizer.step()
    theirs = {
        "weight": sum(p.nbytes for p in model.parameters()),
        "gradient": sum(p.grad.nbytes for p in model.parameters()),
        "optimizer": sum(x.nbytes for state in optimizer.state.values() for x in state.values()),
        "activation": sum(nbytes for at, nbytes in saved.items() if at not in weights),
    }
    # With accumulation the gradients are there from the start, and so at the peak.
    step = npusim.pytorch.capture(
        model, batch | {"use_cache": False}, optimizer="adamw", accumulate=2
    )
    result = npusim.run(step)
    assert {kind: by_kind(result)[kind] for kind in theirs} == pytest.approx(theirs, rel=0.1)
    sizes = [held["bytes"] for held in result.memory()]
    assert sizes == sorted(sizes, reverse=True) and sum(sizes) == result.peak_hbm_bytes
    assert {
        "name": "grad.lm_head.weight",
        "kind": "gradient",
        "bytes": 2**19,
        "layer": "lm_head",
    } in result.memory()


def test_a_configs_step_agrees_with_the_model_captured_and_fused(tmp_path):
    keys = {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "vocab_size": 4096,
    }
    config = transformers.AutoConfig.from_pretrained(small.written(tmp_path, **keys))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
        tokens = torch.zeros(4, 512, dtype=torch.long)
    recipe = {"optimizer": "adamw", "accumulate": 2, "fuse": True}
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    captured = npusim.run(npusim.pytorch.capture(model, inputs, master_weights=True, **recipe))
    ours = npusim.run(npusim.load_network(tmp_path, 4, "bfloat16", step=True, seq=512, **recipe))
    for figure in ("time_us", "peak_hbm_bytes", "tokens_per_s", "mfu"):
        assert getattr(ours, figure) == pytest.approx(getattr(captured, figure), rel=0.1), figure
    macs = sum(
        p.numel() for name, p in model.named_parameters() if "proj" in name or "head" in name
    )
    macs = 3 * 2 * 4 * 512 * (macs + 2 * 513 * 2048)  # and causal attention's, in two blocks
    assert ours.mfu == pytest.approx(macs / (24 * 4096 * ours.cycles))


def refusal(network, size):
    with pytest.raises(npusim.Error, match="would take") as caught:
        npusim.run(network, chip=npusim.load_chip("ascend910b2").replace({"hbm.size": size}))
    return str(caught.value)


@pytest.mark.parametrize(
    "options, size, advised, useless",
    [
        ({"batch": 16, "seq": 128}, "100MiB", ["recompute=True", "batch=", "tp"], []),
        ({"batch": 1, "seq": 16}, "40MiB", ["zero", "tp"], ["batch", "recompute"]),
        ({"batch": 8, "seq": 128, "dtype": "float32"}, "100MiB", ["bfloat16"], []),
        (
            {"batch": 4, "seq": 512},
            "24MiB",
            ["recompute=True, batch=1, accumulate=4, parallel"],
            [],
        ),
    ],
)
def test_each_way_that_a_refusal_names_does_fit(tmp_path, options, size, advised, useless):
    options = {"dtype": "bfloat16", "step": True, "optimizer": "adamw"} | options
    message = refusal(npusim.load_network(small.written(tmp_path, **KEYS), **options), size)
    advice = message.partition("It would fit with ")[2]
    assert all(kind in message for kind in ("weight", "optimizer"))
    assert all(word in advice for word in advised) and not any(word in advice for word in useless)
    chip = npusim.load_chip("ascend910b2").replace({"hbm.size": size})
    *ways, larger = advice.partition(". ")[0].split("; or with ")
    for way in ways:
        changes = eval(f"dict({way.rpartition(' (')[0]})")
        assert npusim.run(npusim.load_network(tmp_path, **options | changes), chip=chip).cycles
    roomy = chip.replace({"hbm.size": re.fullmatch("hbm.size=(.*)", larger)[1]})
    assert npusim.run(npusim.load_network(tmp_path, **options), chip=roomy).cycles


def test_a_captured_step_is_advised_no_smaller_batch_than_one():
    with torch.device("meta"):
        model, x = (
            torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8))),
            torch.ones(1, 1024),
        )
    message = refusal(npusim.pytorch.capture(model, x, optimizer="adamw"), "64MiB")
    assert "optimizer 64" in message and '"zero"' in message and "batch" not in message


def test_a_program_gets_61_of_64_gib():
    def step(gib):
        x = torch.empty(round(gib * 2**13), 2**15, dtype=torch.bfloat16, device="meta")
        return npusim.run(npusim.pytorch.capture(torch.neg, x, backward=False))

    assert step(60.9).peak_hbm_bytes > 60.8 * 2**30
    with pytest.raises(
        npusim.Error, match=r"61\.8 GiB.* has 64 GiB, of which hbm.usable leaves 60\.99"
    ):
        step(61.8)


@pytest.mark.parametrize(
    "split", [{"tp": 2}, {"dp": 2}, {"pp": 2, "virtual_stages": 2}, {"pp": 2, "layers": [1, 3]}]
)
def test_advice_on_many_chips_is_whole_and_has_the_runs_own_peak(tmp_path, capsys, split):
    options = {"batch": 2, "seq": 32, "step": True, "parallel": split}
    network = npusim.load_network(small.written(tmp_path, **KEYS), **options)
    peak = npusim.run(network, chip=small.CHIP).peak_hbm_bytes
    chip = small.CHIP.replace({"hbm.size": int(0.8 * peak)})
    with pytest.raises(NoRoom, match=f"take {peak:,} bytes") as caught:
        npusim.run(network, chip=chip)
    keywords, flags = (
        re.findall(r"with (.+?) \(([\d.]+ MiB)\);", message.partition("It would")[2])
        for message in (str(caught.value), caught.value.with_flags)
    )
    assert keywords and "--set hbm.size=" in caught.value.with_flags
    for (way, size), (words, _) in zip(keywords, flags, strict=True):
        other = npusim.load_network(tmp_path, **options | eval(f"dict({way})"))
        assert size_text(npusim.run(other, chip=chip).peak_hbm_bytes) == size
        if words.startswith("--parallel"):
            cores = "--set cube.cores=2 --set vector.cores=4"
            command(f"run {tmp_path} --step --batch 2 --seq 32 {cores} {words}")
            assert f"peak memory: {size}" in capsys.readouterr().out
