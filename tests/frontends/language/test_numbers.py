"""A config's step on one chip, against transformers."""

import numpy as np
import pytest
import torch

import npusim
from tests.frontends.language import small

KINDS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "pad_token_id": 3},
    "mistral": {"sliding_window": 3},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "adamw", "steps": 2},
        {"accumulate": 2, "recompute": True, "clip_grad_norm": 0.05},
        {"accumulate": 4, "recompute": 1, "fuse": True, "clip_grad_norm": 1e6},
    ],
    ids=["plain", "recipe", "fused"],
)
def test_a_step_gives_the_loss_gradients_and_new_weights(tmp_path, kind, options):
    small.check_step(small.written(tmp_path, kind, **KINDS[kind]), small.batch_of(4), **options)


@pytest.mark.parametrize("split", [{"accumulate": 2}, {"parallel": {"dp": 2}}])
@pytest.mark.parametrize("counted", [1, 0])
def test_the_loss_is_the_mean_over_all_counted_labels(tmp_path, split, counted):
    batch = small.batch_of(2, ignored=0)
    batch["labels"][0, 1 + counted :] = -100
    loss = small.check_step(small.written(tmp_path), batch, **split)["loss"]
    model = small.model_in(tmp_path)
    rows = [model(**{name: x[[row]] for name, x in batch.items()}).loss.item() for row in (0, 1)]
    assert loss == pytest.approx((rows[0] + 7 * rows[1]) / 8 if counted else rows[1], rel=1e-5)


LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 100,
}
SHAPES = {
    "a head_dim of its own": ("llama", {"head_dim": 16}),
    "Qwen3's default head_dim": ("qwen3", {"head_dim": ...}),
    "default KV heads": ("llama", {"num_key_value_heads": ...}),
    "Mistral's window": ("mistral", {"sliding_window": 5}),
    "no window": ("mistral", {"sliding_window": None}),
    "a window that is off": ("qwen2", {"sliding_window": 5, "max_window_layers": 0}),
    "a window in later layers": (
        "qwen2",
        {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1},
    ),
    "layer_types": (
        "qwen3",
        {
            "sliding_window": 2,
            "use_sliding_window": True,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
    "llama3 under rope_scaling": ("llama", {"rope_scaling": LLAMA3, "rope_theta": 500}),
    "llama3 under rope_parameters": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500}}),
    "linear, by type": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "dynamic": (
        "llama",
        {"rope_scaling": {"type": "dynamic", "factor": 3.0}, "max_position_embeddings": 8},
    ),
    "yarn": (
        "qwen2",
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_inference_gives_the_last_logits(tmp_path, name):
    kind, keys = SHAPES[name]
    model, tokens = small.model_in(small.written(tmp_path, kind, **keys)), small.batch_of(2, 20)
    network = npusim.load_network(tmp_path, 2, "float32", inference=True, seq=20)
    (logits,) = npusim.run(network, tokens | model.state_dict(), chip=small.CHIP).outputs
    with torch.no_grad():
        np.testing.assert_allclose(logits, model(tokens["input_ids"]).logits[:, -1], atol=2e-5)


@pytest.mark.parametrize("chip, dtype", [("ascend910b2", "bfloat16"), ("ascend910a", "float16")])
def test_a_16_bit_step_keeps_float32_gradients_master_weights_and_state(tmp_path, chip, dtype):
    narrow = getattr(torch, dtype)
    model, batch = small.model_in(small.written(tmp_path)).to(narrow).float(), small.batch_of(2)
    network = npusim.load_network(tmp_path, 2, dtype, step=True, seq=small.SEQ)
    before = {name: x.clone() for name, x in model.state_dict().items()}
    ours, state = small.our_step(network, batch | before, chip)
    wanted = small.their_step(model, batch, small.OPTIMISERS["sgd"](model.parameters()))
    masters = {name: state[f"optimizer.{name}.master"] for name in before}
    small.assert_same(ours | masters, wanted, before, within=0.1 if dtype == "bfloat16" else 0.02)
    assert {x.dtype.name for x in state.values()} == {"float32"}
    for name, master in masters.items():
        assert ours[f"grad.{name}"].dtype == np.float32 and ours[name].dtype.name == dtype
        assert (ours[name] == master.astype(ours[name].dtype)).all()
    # The next step goes on from the master weights, though the 16-bit ones lost the change.
    second, later = small.our_step(network, batch | ours | state, chip)
    name = "model.norm.weight"
    moved = later[f"optimizer.{name}.master"] - masters[name]
    np.testing.assert_allclose(
        moved, -1e-3 * (0.9 * ours[f"grad.{name}"] + second[f"grad.{name}"]), atol=2e-7
    )


def test_dropout_differs_between_blocks_and_micro_batches_and_is_recomputed_alike(tmp_path):
    small.written(tmp_path, attention_dropout=0.5)
    row = small.batch_of(1, ignored=0)
    weights = small.model_in(tmp_path).state_dict()

    def step(rows, **options):
        network = npusim.load_network(tmp_path, 1, "float32", step=True, seq=small.SEQ, **options)
        seeds = {node.op.seed for node in network._job.stages[0].nodes if hasattr(node.op, "seed")}
        assert len(seeds) == 2
        return small.our_step(network, {k: x.repeat(rows, 1) for k, x in row.items()} | weights)[0]

    small.assert_same(step(1, recompute=True), plain := step(1))
    assert abs(step(2, accumulate=2)["loss"] - plain["loss"]) > 1e-3


def test_a_token_or_a_label_outside_the_vocabulary_is_an_error(tmp_path):
    weights = small.model_in(small.written(tmp_path)).state_dict()
    for key, tp in (("input_ids", 1), ("input_ids", 2), ("labels", 2)):
        batch = small.batch_of(1)
        batch[key][0, 3] = 33
        network = npusim.load_network(tmp_path, 1, "float32", step=True, seq=8, parallel={"tp": tp})
        with pytest.raises(IndexError, match="33, but must be from 0 to 32"):
            npusim.run(network, batch | weights)


def test_a_mask_that_would_matter_and_one_micro_batch_are_refused(tmp_path):
    weights = small.model_in(small.written(tmp_path, num_hidden_layers=1)).state_dict()
    network = npusim.load_network(tmp_path, 1, "float32", step=True, seq=8, accumulate=2)
    values, right = small.batch_of(2) | weights, np.tri(2, 8, 5, dtype=int)
    small.our_step(network, values | {"attention_mask": right})
    with pytest.raises(npusim.Error, match="attention_mask hides tokens"):
        small.our_step(network, values | {"attention_mask": right[:, ::-1]})
    with pytest.raises(npusim.Error, match=r"must have \(2, 8\): all 2 micro-batches"):
        small.our_step(network, small.batch_of(1) | weights)
