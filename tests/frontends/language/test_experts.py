"""Models with experts, against Hugging Face's."""

import numpy as np
import pytest
import torch

import npusim
from tests.frontends.language import small

MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN = {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 12, "head_dim": 8}


def written(folder, kind="mixtral", **keys):
    return small.written(folder, kind, **(MIXTRAL if kind == "mixtral" else QWEN) | keys)


def starved(model):
    """No token chooses the second expert: the router sees one large, constant feature."""
    model.model.embed_tokens.weight.data[:, 0] = 9
    for block in model.model.layers:
        block.post_attention_layernorm.weight.data[0] = 1
        block.mlp.gate.weight.data[:, 0] = torch.tensor([0, -9, 0, 0])
    return model


def assert_same_step(folder, model, rows=2, clip=None, **options):
    batch, weights = small.batch_of(rows), {n: w.clone() for n, w in model.state_dict().items()}
    sizes = {"dtype": "float32", "seq": 8, "clip_grad_norm": clip}
    network = npusim.load_network(folder, step=True, **sizes, **options)
    ours = dict(
        zip(
            network.outputs,
            npusim.run(network, batch | weights, chip=small.CHIP).outputs,
            strict=True,
        )
    )
    theirs = small.their_step(model, batch, small.OPTIMISERS["sgd"](model.parameters()), clip)
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        np.testing.assert_allclose(
            ours[name], expected, 1e-3, 2e-5 * (clip or 1) + 1e-7, err_msg=name
        )
    return ours


@pytest.mark.parametrize(
    "kind, keys",
    [
        ("mixtral", {"sliding_window": 3}),
        ("qwen3_moe", {"norm_topk_prob": True, "attention_bias": True}),
        ("qwen3_moe", {"mlp_only_layers": [0], "num_experts_per_tok": 1}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 3}),
    ],
)
def test_a_step_is_hugging_faces(tmp_path, kind, keys):
    folder = written(tmp_path, kind, **keys)
    assert_same_step(folder, small.model_in(folder), batch=2)


@pytest.mark.parametrize(
    "options",
    [
        {"batch": 2, "recompute": True},
        {"parallel": {"dp": 2, "ep": 2, "zero": 1}, "clip": 0.01},
        {"parallel": {"dp": 4, "ep": 4}, "rows": 4, "clip": 0.01, "imbalance": 1.7},
        {"parallel": {"dp": 4, "ep": 2, "zero": 3}, "rows": 4, "clip": 0.01},
        {"parallel": {"dp": 2, "ep": 2, "zero": 2, "tp": 2}, "accumulate": 2, "rows": 4},
        {"parallel": {"tp": 2, "sequence_parallel": True}, "batch": 2, "clip": 0.01},
    ],
    ids=str,
)
def test_no_split_changes_it_though_an_expert_gets_no_token(tmp_path, options):
    folder = written(tmp_path, num_hidden_layers=1)
    ours = assert_same_step(folder, starved(small.model_in(folder)), **options)
    gradient = ours["grad.model.layers.0.mlp.experts.down_proj"]
    assert not gradient[1].any() and gradient[0].any()


def test_experts_go_with_a_pipeline_and_are_saved(tmp_path):
    folder, parallel = written(tmp_path), {"dp": 2, "ep": 2, "pp": 2}
    ours = assert_same_step(folder, small.model_in(folder), parallel=parallel)
    npusim.load_network(folder, 1, "float32", step=True, seq=8, parallel=parallel).save(
        tmp_path / "n.json"
    )
    values = small.batch_of(2) | small.model_in(folder).state_dict()
    again = npusim.run(npusim.load_network(tmp_path / "n.json"), values, chip=small.CHIP)
    assert again.outputs[0] == ours["loss"]


def test_ep_spreads_the_weights_and_imbalance_slows_the_busiest_chip(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_local_experts": 8}
    folder = written(tmp_path, num_hidden_layers=1, **sizes)

    def run(ep, imbalance=1):
        options = {"parallel": {"dp": 4, "ep": ep}, "imbalance": imbalance}
        return npusim.run(npusim.load_network(folder, inference=True, seq=2048, **options))

    def held(result):
        return sum(own["bytes"] for own in result.memory() if ".experts." in own["name"])

    def grouped(result):
        return [kernel for kernel in result.kernels if kernel.name == "GroupedMatmul"]

    one, four, uneven = run(1), run(4), run(4, 3)
    assert held(one) == 4 * held(four) == 8 * 3 * 512 * 1024 * 2
    assert sum(k.name == "AllToAll" for k in four.kernels) == 3
    for result in (one, four, uneven):
        assert sum(k.macs for k in grouped(result)) == pytest.approx(
            2048 * 2 * 3 * 512 * 1024, 1e-6
        )
    busy = [sum(k.busy["cube"] * k.tiling["cores"] for k in grouped(x)) for x in (four, uneven)]
    assert busy[1] / busy[0] == pytest.approx((3 + 5 / 7) / 2, 0.05)
    assert uneven.time_us > four.time_us


def test_a_plan_tries_ep(tmp_path):
    plan = npusim.plan(
        written(tmp_path, num_hidden_layers=1), chips=2, global_batch=2, seq=8, workers=1
    )
    assert {row["parallel"].get("ep", 1) for row in plan.rows} == {1, 2}


@pytest.mark.parametrize("name, billions", [("mixtral_8x7b", 46.70), ("qwen3_30b_a3b", 30.53)])
def test_the_built_ins_have_their_published_parameters(name, billions):
    inputs = npusim.load_network(name, inference=True, seq=1).inputs
    assert sum(np.prod(spec.shape) for spec in inputs.values()) / 1e9 == pytest.approx(
        billions, abs=0.01
    )


@pytest.mark.parametrize(
    "keys, options, message",
    [
        ({}, {"parallel": {"dp": 3, "ep": 3}}, "has 4 experts; allowed: 1, 2, 4"),
        ({}, {"parallel": {"ep": 2}}, "ep is 2, but must divide dp, 1"),
        ({}, {"imbalance": 2.5}, "imbalance is 2.5, but"),
        ({"model_type": "llama"}, {"imbalance": 2}, "the model has no experts"),
        ({"model_type": "llama"}, {"parallel": {"dp": 2, "ep": 2}}, "has no experts"),
        ({"num_experts_per_tok": 5}, {}, "num_experts_per_tok is 5, but there are 4"),
        ({"output_router_logits": True}, {}, "output_router_logits is True.*capture"),
        ({"router_jitter_noise": 0.1}, {}, "router_jitter_noise is 0.1"),
    ],
)
def test_what_cannot_be_is_refused(tmp_path, keys, options, message):
    with pytest.raises(npusim.Error, match=message):
        npusim.load_network(written(tmp_path, **keys), step=True, seq=8, **options)
