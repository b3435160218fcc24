"""Inference with a cache, and with quantised weights."""

import ml_dtypes
import numpy as np
import pytest
import torch

import npusim
from tests.frontends.language import small
from tests.frontends.language.test_experts import written as with_experts
from tests.ops.operators.test_products import mx

QUANTS = ("w8a8", "w8a16", "w4a16", "fp8", "mxfp8", "mxfp4")
CHIP_950 = npusim.load_chip("ascend950").replace({"cube.cores": 2, "vector.cores": 4})


def inference(folder, batch=2, **options):
    return npusim.load_network(folder, batch, "float32", inference=True, **options)


@pytest.mark.parametrize(
    "keys, parallel",
    [
        ({"kind": "qwen3"}, None),
        ({"kind": "mistral", "sliding_window": 4}, None),
        ({"kind": "llama"}, {"dp": 2, "tp": 2, "pp": 2}),
    ],
)
def test_given_the_cache_a_step_gives_the_logits_of_the_whole_sequence(tmp_path, keys, parallel):
    folder = small.written(tmp_path, **keys)
    model, tokens = small.model_in(folder), small.batch_of(2, seq=9)["input_ids"]
    whole, state = model(tokens), {}
    for start, stop in ((0, 5), (5, 8), (8, 9)):
        options = {"seq": stop - start, "context": start, "parallel": parallel}
        network = inference(folder, 1 if parallel else 2, **options)
        values = {"input_ids": tokens[:, start:stop]} | model.state_dict() | state
        result = npusim.run(network, values, chip=small.CHIP)
        np.testing.assert_allclose(
            result.outputs[0], whole.logits[:, stop - 1].detach(), 1e-3, 1e-4
        )
        state = result.state
    if "sliding_window" not in keys:
        keys = whole.past_key_values.layers[1].keys.detach()
        np.testing.assert_allclose(state["past_key_values.1.key"], keys, 1e-3, 1e-4)
    with pytest.raises(npusim.Error, match="the values lack 'past_key_values.0.key'"):
        npusim.run(network, {"input_ids": tokens[:, :1]} | model.state_dict())


def test_the_cache_is_held_once_and_updated_in_place(tmp_path):
    folder = small.written(tmp_path, hidden_size=512, num_hidden_layers=1)
    result = npusim.run(npusim.load_network(folder, 8, inference=True, seq=1, context=32767))
    nbytes = 2 * 8 * 2 * 32768 * 128 * 2
    assert sum(own["bytes"] for own in result.memory() if own["kind"] == "cache") == nbytes
    assert result.peak_hbm_bytes < 1.02 * nbytes and result.tokens_per_s == pytest.approx(
        8e6 / result.time_us
    )
    attention = next(k for k in result.kernels if k.name == "IncreFlashAttention")
    assert attention.time_us < 1.25 * nbytes / result.chip.hbm.bandwidth * 1e6
    assert sum(kernel.hbm_bytes for kernel in result.kernels) < 1.05 * nbytes


def rounded(x, quant):
    """Through the recipe's type and back."""
    values = x.detach().reshape(-1, x.shape[-1]).numpy()
    if quant.startswith("mx"):
        elements, exponents = mx(np.pad(values, ((0, 0), (0, -values.shape[1] % 32))), quant)
        back = (elements.astype(float) * 2**exponents).reshape(len(values), -1)[:, : x.shape[-1]]
    else:
        most = {"w4a16": 7, "fp8": 448}.get(quant, 127)
        scale = np.abs(values).max(1, keepdims=True) / np.float32(most)
        scaled = values / np.where(scale, scale, 1)
        own = (
            scaled.clip(-most, most).astype(ml_dtypes.float8_e4m3fn)
            if quant == "fp8"
            else np.rint(scaled)
        )
        back = own.astype(float) * scale
    return torch.tensor(back).float().reshape(x.shape)


@pytest.mark.parametrize("quant", QUANTS)
def test_each_quant_is_its_recipe_and_a_row_of_zeros_stays_zeros(tmp_path, quant):
    folder = small.written(tmp_path, "qwen2", num_hidden_layers=1, intermediate_size=45)
    model, tokens = small.model_in(folder), small.batch_of(2, seq=3)["input_ids"]
    model.model.layers[0].mlp.up_proj.weight.data[3] = 0
    model.model.embed_tokens.weight.data[tokens[0, 0]] = 0
    values = {"input_ids": tokens} | model.state_dict()
    network = inference(folder, seq=3, quant=quant)
    network.save(tmp_path / "saved.json")
    network = npusim.load_network(tmp_path / "saved.json")
    (logits,) = npusim.run(network, values, chip=CHIP_950, check=True).outputs
    for linear in (m for m in model.model.layers.modules() if isinstance(m, torch.nn.Linear)):
        linear.weight.data = rounded(linear.weight, quant)
        if not quant.endswith("a16"):
            linear.register_forward_pre_hook(lambda _, given: rounded(given[0], quant))
    np.testing.assert_allclose(logits, model(tokens).logits[:, -1].detach(), 1e-4, 1e-4)


@pytest.mark.parametrize("quant", ["w8a8", "w8a16", "mxfp8"])
def test_quantised_experts_give_the_same_however_they_are_spread(tmp_path, quant):
    folder = with_experts(tmp_path, num_hidden_layers=1)
    model, tokens = small.model_in(folder), small.batch_of(2, seq=3)["input_ids"]
    values = {"input_ids": tokens} | model.state_dict()
    one, spread = (
        npusim.run(inference(folder, seq=3, quant=quant, **own), values, chip=CHIP_950).outputs[0]
        for own in ({}, {"batch": 1, "parallel": {"dp": 2, "ep": 2}})
    )
    np.testing.assert_allclose(one, spread, 1e-5, 1e-5)
    exact = model(tokens).logits[:, -1].detach().numpy()
    assert (
        0 < np.linalg.norm(one - exact) < (0.15 if "mx" in quant else 0.03) * np.linalg.norm(exact)
    )


def test_llama_3_8b_decodes_near_its_bytes_time_and_w8a8_saves_what_its_bytes_say():
    spare = []
    for quant in (None, "w8a8"):
        options = {"inference": True, "seq": 1, "context": 4096, "quant": quant}
        result = npusim.run(npusim.load_network("llama3_8b", **options))
        read = (own for own in result.memory() if "embed_tokens" not in own["name"])
        least = sum(own["bytes"] for own in read) / result.chip.hbm.bandwidth * 1e6
        assert least < result.time_us < 1.6 * least
        spare.append((result.time_us, least))
    assert spare[0][0] - spare[1][0] == pytest.approx(spare[0][1] - spare[1][1], 0.15)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"quant": "fp8"}, "quant is 'fp8', but ascend910b2 has w8a8, w8a16, w4a16$"),
        ({"quant": "int3"}, "w8a8, w8a16, w4a16, fp8, mxfp8, mxfp4"),
        ({"context": -1}, "context is -1"),
        ({"context": 2**30}, "context is 1073741824"),
        ({"context": 4, "step": True, "inference": False}, "needs inference"),
        ({"quant": "w8a8", "step": True, "inference": False}, "needs inference"),
    ],
)
def test_what_cannot_be_is_refused(tmp_path, options, message):
    with pytest.raises(npusim.Error, match=message):
        npusim.run(
            npusim.load_network(small.written(tmp_path), seq=1, **{"inference": True} | options)
        )
