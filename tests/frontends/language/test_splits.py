"""No split of a language model over chips changes its outputs."""

import math
import random

import numpy as np
import pytest
import torch

import npusim
from tests.frontends.language import small


def drawn(seed):
    rng = random.Random(seed)
    pp, virtual = rng.choice([(1, 1), (2, 1), (3, 1), (2, 2)])
    blocks = pp * virtual + rng.randrange(2)
    split = {"tp": rng.choice([1, 2]), "pp": pp, "virtual_stages": virtual}
    split |= {"dp": rng.choice([1, 2, 3] if pp * split["tp"] < 3 else [1, 2]), "zero": seed % 4}
    split |= {key: rng.random() < 0.5 for key in ("sequence_parallel", "overlap", "tp_overlap")}
    if pp > 1 and rng.random() < 0.5:
        split["layers"] = [virtual] * (pp - 1) + [blocks - virtual * (pp - 1)]
    keys = {"num_hidden_layers": blocks, "tie_word_embeddings": rng.random() < 0.5}
    keys |= {"attention_bias": rng.random() < 0.3, "pad_token_id": rng.choice([None, 20])}
    options = {"accumulate": rng.randint(1, 3), "parallel": split, "fuse": rng.random() < 0.2}
    options |= {"clip_grad_norm": rng.choice([None, 0.05]), "recompute": rng.random() < 0.3}
    return rng.choice(["llama", "qwen2", "qwen3"]), keys, options


@pytest.mark.parametrize("seed", range(16))
def test_any_split_gives_one_chips_outputs(tmp_path, seed):
    kind, keys, options = drawn(seed)
    batch = small.batch_of(options["accumulate"] * options["parallel"]["dp"], seed=seed)
    small.check_step(small.written(tmp_path, kind, **keys), batch, 1 + (seed < 4), **options)


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("split", [{"tp": 2}, {"pp": 2}, {"tp": 2, "pp": 2, "dp": 2, "zero": 1}])
def test_a_replicated_or_tied_weight_counts_once_in_the_norm(tmp_path, split, sequence_parallel):
    small.written(tmp_path, "qwen3", tie_word_embeddings=True)
    parallel = split | {"sequence_parallel": sequence_parallel}
    small.check_step(tmp_path, small.batch_of(2), clip_grad_norm=0.01, parallel=parallel)


@pytest.mark.parametrize("tp", [2, 4])
def test_the_padding_of_the_vocabulary_is_no_word(tmp_path, tp):
    weights = small.model_in(small.written(tmp_path, num_key_value_heads=4)).state_dict()
    weights["lm_head.weight"].zero_()
    network = npusim.load_network(tmp_path, 1, "float32", step=True, seq=8, parallel={"tp": tp})
    outputs, _ = small.our_step(network, small.batch_of(1) | weights)
    assert outputs["loss"] == pytest.approx(math.log(33), rel=1e-6)
    assert outputs["grad.lm_head.weight"].shape == (33, 32)


def test_an_interleaved_pipeline_takes_fewer_micro_batches_than_stages(tmp_path):
    small.written(tmp_path, num_hidden_layers=8)
    parallel = {"pp": 4, "virtual_stages": 2}
    small.check_step(tmp_path, small.batch_of(3), accumulate=3, parallel=parallel)


def test_sharded_master_weights_are_one_chips(tmp_path):
    weights = small.model_in(small.written(tmp_path)).to(torch.bfloat16).state_dict()
    values, steps = small.batch_of(2) | weights, []
    for split in ({"accumulate": 2}, *({"parallel": {"dp": 2, "zero": n}} for n in (1, 3))):
        network = npusim.load_network(tmp_path, 1, "bfloat16", step=True, seq=8, **split)
        outputs, state = small.our_step(network, values)
        outputs, state = small.our_step(network, values | outputs | state)
        steps.append(outputs | state)
    for other in steps[1:]:
        small.assert_same(other, steps[0], within=1e-5)


@pytest.mark.parametrize(
    "split", [{"tp": 2, "sequence_parallel": True}, {"tp": 2, "pp": 2, "dp": 2}]
)
def test_inference_splits_too(tmp_path, split):
    model, tokens = small.model_in(small.written(tmp_path)), small.batch_of(2 * split.get("dp", 1))
    network = npusim.load_network(tmp_path, 2, "float32", inference=True, seq=8, parallel=split)
    (logits,) = npusim.run(network, tokens | model.state_dict(), chip=small.CHIP).outputs
    with torch.no_grad():
        np.testing.assert_allclose(logits, model(tokens["input_ids"]).logits[:, -1], atol=2e-5)


@pytest.mark.parametrize(
    "split, message",
    [
        ({"tp": 4}, "tp is 4, but must divide the 4 heads, the 2 KV heads.*allowed: 1, 2$"),
        ({"pp": 3}, "pp is 3, but the model has 2 blocks; allowed: 1 to 2"),
        ({"pp": 2, "virtual_stages": 2}, "2 x 2, but the model has 2 blocks"),
        ({"pp": 2, "layers": [1, 2]}, r"add up to the 2 blocks, such as \[1, 1\]"),
        ({"tp": 2, "sequence_parallel": True}, "which is 7.*a multiple of 2, such as 8"),
        ({"zero": 4}, "zero is 4, but must be a whole number from 0 to 3"),
        ({"dp": 2**20, "tp": 2}, "the limit is 1,048,576"),
        ({"tensor": 2}, "unknown key of parallel 'tensor'"),
    ],
)
def test_a_split_that_cannot_work_names_the_sizes_that_would(tmp_path, split, message):
    with pytest.raises(npusim.Error, match=message):
        npusim.load_network(small.written(tmp_path), step=True, seq=7, parallel=split)
