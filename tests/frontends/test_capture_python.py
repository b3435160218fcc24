"""What a model's Python does around its ops: branches, closures, hooks, draws and autocast."""

import base64
import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as t
from torch import nn
from torch.utils.checkpoint import checkpoint

import npusim
from npusim.pytorch import capture, offload
from tests.frontends import zoo
from tests.frontends.test_capture import assert_step, outputs

T = torch.tensor


class Calls(nn.Module):
    """A module with these attributes, whose forward is `function(self, ...)`."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def numbers(model, *inputs, **options):
    state = model.state_dict() if isinstance(model, nn.Module) else {}
    values = state | {f"input{n}": x for n, x in enumerate(inputs)}
    return outputs(capture(model, inputs, **options), values)


def kernels(network):
    return [(kernel.name, kernel.cycles) for kernel in npusim.run(network).kernels]


# Random numbers


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("way", ["capture", "offload"])
def test_a_checkpoint_draws_its_mask_again(reentrant, way):
    def model(x):
        return checkpoint(lambda t: F.dropout(t, 0.5).square(), x, use_reentrant=reentrant)

    x = torch.ones(64, requires_grad=True)
    if way == "capture":
        loss, gradient = numbers(model, x).values()
    else:
        with offload(step=True):
            (loss := model(x).sum()).backward()
        loss, gradient = loss.detach(), x.grad
    assert 0 < loss < 256 and gradient.sum() == 2 * loss


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(
    "draw",
    [
        lambda x: F.dropout(x, 0.5),
        lambda x: x * torch.randn_like(x),
        lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    ],
)
def test_each_step_and_each_seed_draws_anew(draw, saved, tmp_path):
    def steps(seed):
        torch.manual_seed(seed)
        network = capture(draw, x, backward=False)
        if saved:
            network.save(tmp_path / "step.json")
            network = npusim.load_network(tmp_path / "step.json")
        first = npusim.run(network, {"input0": x})
        return first.outputs[0], npusim.run(network, {"input0": x} | first.state).outputs[0]

    x = torch.ones(16, 16)
    np.testing.assert_equal(steps(0), steps(0))
    assert len({array.tobytes() for array in (*steps(0), *steps(1))}) == 4


@pytest.mark.parametrize(
    "draw", [lambda: random.random(), lambda: np.random.uniform(0, 1), lambda: torch.rand([])]
)
def test_layer_drop_has_one_answer(draw):
    def model(x):
        for _ in range(8):
            x = x if draw() < 0.3 else x.exp()
        return x

    before = random.getstate()
    with pytest.warns(match="middling"):
        assert len(kernels(capture(model, torch.ones(4), backward=False))) == 8
    assert random.getstate() == before


# Branches


def llama(**options):
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 64}
    return t.LlamaForCausalLM(t.LlamaConfig(vocab_size=50, **sizes, **options)).train()


@pytest.mark.parametrize("way", ["no cache", "mask", "checkpoints"])
def test_llamas_attention_stays_causal(way):
    def attention(model, **inputs):
        network = capture(model, {"input_ids": words, "labels": words} | inputs)
        return {repr(node.op) for node in network.nodes if "Attention" in node.op.label}

    model, words = llama(num_hidden_layers=1), torch.zeros(1, 4096, dtype=torch.long)
    expected = attention(model)
    if way == "checkpoints":
        model.gradient_checkpointing_enable()
    given = {"no cache": {"use_cache": False}, "mask": {"attention_mask": torch.ones_like(words)}}
    assert attention(model, **given.get(way, {})) == expected
    assert len(expected) == 2 and all("causal=True" in op for op in expected)


def test_each_blocks_rotary_is_its_own():
    words = torch.zeros(1, 8, dtype=torch.long)
    network = capture(llama(num_hidden_layers=2), {"input_ids": words}, backward=False)
    layers = {node.layer for node in network.nodes} - {"LlamaForCausalLM", "lm_head"}
    assert all(layer.startswith("model") for layer in layers)


def test_a_branch_follows_the_inputs_and_a_run_is_held_to_it(tmp_path):
    def model(x, mask):
        return x * 2 if mask.all() else x

    x, line = torch.ones(3), model.__code__.co_firstlineno + 1
    capture(model, (x, T([1, 1, 1])), backward=False).save(tmp_path / "step.json")
    network = npusim.load_network(tmp_path / "step.json")
    assert [name for name, _ in kernels(network)] == ["Mul"]
    assert outputs(network, {"input0": x, "input1": T([3, 1, 2])})["output0"].tolist() == [2] * 3
    with pytest.raises(npusim.Error, match=f"test_capture_python.py, line {line} read True"):
        outputs(network, {"input0": x, "input1": T([1, 0, 1])})


@pytest.mark.parametrize(
    "is_bad",
    [lambda y: y.isnan().any(), lambda y: not y.isfinite().all(), lambda y: (y != y).sum() > 0],
)
def test_a_test_for_nans_finds_none_and_a_run_is_held_to_it(is_bad):
    model = Calls(lambda m, x: x if is_bad(y := m.fc(x)) else y, fc=nn.Linear(2, 2))
    x = torch.ones(2)
    network = capture(model, x, backward=False)
    found = outputs(network, model.state_dict() | {"input0": x})["output0"]
    np.testing.assert_allclose(found, model(x).detach(), rtol=1e-5)
    with pytest.raises(npusim.Error, match="capture it again"):
        outputs(network, model.state_dict() | {"input0": x * torch.nan})


@pytest.mark.parametrize(
    "function",
    [
        lambda x, mask: x[mask],
        lambda x, mask: x[:, mask[0]],
        lambda x, mask: x.masked_select(mask) + mask.nonzero().sum(1),
        lambda x, mask: x.index_put([mask], x.flatten()[:3] * 2),
        lambda x, mask: x.flatten().repeat_interleave(mask.flatten() * 2),
    ],
)
def test_a_shape_follows_a_given_mask(function):
    x, mask = torch.randn(2, 3, requires_grad=True), T([[1, 0, 1], [0, 0, 1]]).bool()
    network = capture(function, (x, mask), loss=lambda y: y.cumsum(-1).sin().sum())
    other = T([[0, 1, 1], [1, 0, 0]]).bool()
    loss = function(x, other).cumsum(-1).sin().sum()
    expected = {"loss": loss.item(), "grad.input0": torch.autograd.grad(loss, x)[0].numpy()}
    assert_step(outputs(network, {"input0": x, "input1": other}), expected)
    with pytest.raises(npusim.Error, match="capture it again"):
        outputs(network, {"input0": x, "input1": ~mask.logical_and(T(False))})


def detr():
    backbone = t.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    config = t.DetrConfig(backbone_config=backbone, num_queries=3, **zoo.SEQ2SEQ)
    return t.DetrModel(config), {"pixel_values": torch.randn(1, 3, 32, 32)}


def wav2vec2():
    convolutions = {"conv_dim": [8], "conv_stride": [5], "conv_kernel": [10]}
    config = t.Wav2Vec2Config(**zoo.BLOCK, **convolutions, num_conv_pos_embeddings=4)
    return t.Wav2Vec2ForCTC(config), {"input_values": torch.randn(1, 400), "labels": T([[3, 4]])}


def encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 1)
    return model, (torch.randn(2, 5, 16), nn.Transformer.generate_square_subsequent_mask(5))


@pytest.mark.filterwarnings("ignore:.*middling")
@pytest.mark.parametrize("build", [detr, wav2vec2, encoder])
def test_models_that_look_at_their_values_give_a_step(build):
    model, inputs = build()
    network = capture(model.train(), inputs)
    assert set(network.skipped) <= {"aten._ctc_loss", "aten._ctc_loss_backward"}
    assert {kernel.phase for kernel in npusim.run(network).kernels} == {"forward", "backward"}


def test_a_batch_norm_without_a_momentum():
    model, inputs = Calls(lambda m, x: {"loss": m.bn(x).sin().sum()}), torch.randn(4, 3)
    model.bn = nn.BatchNorm1d(3, momentum=None)
    model(inputs)
    found = numbers(model, inputs * 2)
    model(inputs * 2)
    np.testing.assert_allclose(found["bn.running_var"], model.bn.running_var, rtol=1e-5)
    assert kernels(capture(model.to("meta"), inputs))


def test_a_sparse_embedding_names_its_layer_and_argument():
    model = nn.Sequential(nn.Embedding(4, 2, padding_idx=0, sparse=True))
    with pytest.raises(npusim.Error, match="layer '0': sparse is True"):
        capture(model, T([1, 2]))


# Writes, hooks and closures


def test_a_tensor_that_is_given_twice_is_one():
    def model(a, b):
        a.add_(1)
        return b * 1

    x = torch.zeros(2)
    assert numbers(model, x, x, backward=False)["output0"].tolist() == [1, 1] and not x.any()
    with pytest.raises(npusim.Error, match="'input0', which shares memory with 'input1'"):
        capture(model, (x, x[1:]), backward=False)
    apart = outputs(capture(torch.sub, (x, x), backward=False), {"input0": x, "input1": x + 1})
    assert apart["output0"].tolist() == [-1, -1]


@pytest.mark.parametrize("own", [{"t": 0}, {"t": np.float32(0)}, {}])
def test_a_python_counter_allows_one_step_and_takes_no_time(own, tmp_path):
    def forward(m, x):
        m.t = getattr(m, "t", 0) + 2
        return x * float(m.t)

    model, x = Calls(forward, **own), torch.ones(3)
    capture(model, x, backward=False).save(tmp_path / "step.json")
    network = npusim.load_network(tmp_path / "step.json")
    assert vars(model).get("t") is own.get("t")
    assert kernels(network) == kernels(capture(lambda x: x * 2.0, x, backward=False))
    first = npusim.run(network, {"input0": x})
    assert first.outputs[0].tolist() == [2] * 3
    with pytest.raises(npusim.Error, match="Python number 't'.*in a tensor"):
        npusim.run(network, {"input0": x} | first.state)


@pytest.mark.parametrize(
    "view", [lambda w: w.detach().t(), lambda w: w.data, lambda w: w.data[1:], lambda w: w[1:]]
)
def test_an_attribute_in_a_weights_memory_is_a_view_of_it(view, tmp_path):
    model = Calls(lambda m, x: (x @ m.w) @ m.view.t(), w=nn.Parameter(torch.randn(4, 4)))
    model.view, x = view(model.w), torch.randn(2, 4)
    capture(model, x, optimizer="sgd").save(tmp_path / "step.json")
    network = npusim.load_network(tmp_path / "step.json")
    assert all(array.size == 1 for array in network._constants.values())
    model.w.data.normal_()
    found = outputs(network, model.state_dict() | {"input0": x})
    model(x).sum().backward()
    np.testing.assert_allclose(found["grad.w"], model.w.grad, rtol=1e-4, atol=1e-5)


def test_shared_memory_that_is_no_view_is_refused():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.ones(2, 4)
    model[1].weight.data = model[0].weight.data.t()
    assert capture(model, x)
    for optimizer in ("sgd", torch.optim.SGD(model.parameters())):
        with pytest.raises(npusim.Error, match="'0.weight', which shares memory with '1.weight'"):
            capture(model, x, optimizer=optimizer)
    w = nn.Parameter(torch.ones(4))
    with pytest.raises(npusim.Error, match="'bits' shares memory with 'w', but is no plain view"):
        capture(Calls(lambda m, x: x * m.w * m.bits, w=w, bits=w.data.view(torch.int32)), x)
    with pytest.raises(npusim.Error, match="'old' shares memory with 'w', but the call assigns"):
        capture(Calls(lambda m, x: setattr(m, "old", m.old * 2) or x * m.w, w=w, old=w.data), x)


def test_attributes_are_left_as_they_were_and_changed_ones_are_outputs():
    def forward(m, x):
        y = x * m.w
        m.history.append(y.detach())
        seen.append(y)
        m.ema.add_(y.detach()[0])
        m.mean = m.mean * 0.5 + y.detach()[0]
        m.calls += 1
        return y

    seen, x = [], torch.ones(2, 3)
    own = {"history": [], "ema": torch.ones(3), "mean": torch.ones(3), "calls": 0}
    model = Calls(forward, w=nn.Parameter(torch.ones(3)), **copy.deepcopy(own))
    network = capture(model, x)
    torch.testing.assert_close({name: getattr(model, name) for name in own}, own)
    assert not seen and set(network.inputs) == {"input0", "w"}
    values = model.state_dict() | {"input0": x}
    second = outputs(network, values | outputs(network, values))
    assert (second["ema"].tolist(), second["mean"].tolist()) == ([3] * 3, [1.75] * 3)


@pytest.mark.parametrize("optimizer", ["sgd", torch.optim.SGD])
def test_setting_data_and_a_tensors_hook(optimizer):
    def forward(m, x):
        m.w.data = m.w.data.clamp(-1, 1)
        return (m.w * x).square() + m.b

    model = Calls(forward, w=nn.Parameter(T([3.0, 0.5])), b=nn.Parameter(torch.ones(2)))
    model.b.register_hook(lambda gradient: gradient * 0)
    own = optimizer if optimizer == "sgd" else optimizer(model.parameters())
    found = numbers(model, torch.ones(2), optimizer=own)
    assert (found["grad.w"].tolist(), found["grad.b"].tolist()) == ([2, 1], [0, 0])
    assert found["w"] == pytest.approx([1, 0.5], abs=0.05) and model.w[0] == 3


def test_the_old_data_outlives_its_replacement():
    def forward(m, x):
        kept = m.w.data
        m.w.data = kept.sign()
        y = x * m.w.clone()
        m.w.data = kept
        return y + m.w

    model = Calls(forward, w=nn.Parameter(T([3.0, -0.5])))
    assert numbers(model, torch.ones(2), backward=False)["output0"].tolist() == [4, -1.5]


def test_a_real_cache_is_read_and_left_as_it_was():
    model, words = zoo.build("llama")[0].eval(), T([[3, 4, 5]])
    with torch.no_grad():
        inputs = {"past_key_values": model(words).past_key_values, "input_ids": T([[6]])}
        network = capture(model, inputs, backward=False)
        found = outputs(network, model.state_dict() | {"input_ids": T([[6]])})["output0"]
        np.testing.assert_allclose(found, model(**inputs).logits, atol=1e-5)


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, dy: dy * 2)


@pytest.mark.parametrize("reentrant", [True, False])
def test_closed_over_parameters_are_trained_and_left_as_they_were(reentrant):
    def model(x):
        return checkpoint(fc, x, use_reentrant=reentrant).square() + Doubling.apply(fc.bias)

    fc, x = nn.Linear(3, 3), torch.randn(2, 3, requires_grad=True)
    found = numbers(model, x)
    assert fc.weight.grad is None and fc.bias.grad is None
    model(x).sum().backward()
    for name, parameter in fc.named_parameters():
        np.testing.assert_allclose(found[f"grad.fc.{name}"], parameter.grad, rtol=1e-4)


def test_a_saved_network_holds_nothing_that_was_closed_over(tmp_path):
    m, x, labels = nn.Linear(4, 4), torch.randn(3, 4), T([1, 3, 2])
    network = capture(lambda x: m(x), x, backward=False, loss=lambda y: F.cross_entropy(y, labels))
    network.save(tmp_path / "step.json")
    text = (tmp_path / "step.json").read_text()
    for tensor in (m.weight, m.bias, labels):
        assert base64.b64encode(tensor.detach().numpy().tobytes()).decode() not in text
    loaded = npusim.load_network(tmp_path / "step.json")
    values = {"input0": x, "m.weight": m.weight, "m.bias": m.bias, "labels": labels}
    assert list(network.inputs) == ["input0"] and loaded.inputs.keys() == values.keys()
    expected = pytest.approx(F.cross_entropy(m(x), labels).item())
    assert outputs(loaded, values)["loss"] == outputs(network, {"input0": x})["loss"] == expected


def test_a_compiled_model_is_captured_as_it_is_written():
    model, inputs = zoo.build("unet")
    assert kernels(capture(torch.compile(model), inputs)) == kernels(capture(model, inputs))


# Autocast


def types(function, *inputs, **options):
    network = capture(function, inputs, backward=False, autocast="float16", **options)
    return [spec.dtype for spec in network.outputs.values()]


def test_autocast_has_torch_npus_lists():
    x = torch.ones(2, 4, 4, 4).half()
    wide = F.layer_norm, F.group_norm, F.softmax, F.log_softmax, torch.cumsum, torch.pow
    arguments = (4,), 2, 1, 1, 1, 2
    found = types(lambda x: [f(x, own) for f, own in zip(wide, arguments, strict=True)], x)
    found += types(lambda x: [x.sum(), x.norm(), x.exp(), x.rsqrt(), F.mse_loss(x, x)], x)
    assert found == ["float32"] * 11
    kept = lambda x: [F.rms_norm(x, (4,)), F.interpolate(x, 8), F.avg_pool3d(x, 2), x.float() @ x]  # noqa: E731
    assert types(kept, x) == ["float16"] * 4
    with torch.autocast("cpu", torch.float16):  # and afterwards the CPU has its own again
        assert x.softmax(1).dtype == torch.float16


def test_the_callers_autocast_counts():
    model, x = nn.Linear(64, 64), torch.ones(8, 64)
    with torch.autocast("cpu", torch.bfloat16):
        network = capture(model, x)
        assert torch.is_autocast_enabled("cpu")
    assert network == capture(model, x, autocast="bfloat16")


@pytest.mark.parametrize("device", ["cpu", "cuda", "npu"])
def test_a_region_may_turn_autocast_off_or_on(device):
    def model(x):
        with torch.autocast(device, enabled=False):
            wide = x @ x
            with torch.autocast(device, torch.bfloat16):
                return wide, x @ x

    assert types(lambda x: [*model(x), x @ x], torch.ones(4, 4)) == [
        "float32",
        "bfloat16",
        "float16",
    ]


def test_a_function_that_was_decorated_for_cuda_stays_float32():
    wide = torch.autocast("cuda", enabled=False)(lambda x: x @ x)
    assert types(wide, torch.ones(4, 4)) == ["float32"]


def test_float32_runs_as_torch_npu_runs_it():
    model, inputs = zoo.build("unet")
    default, kept, hf32 = (
        kernels(capture(model, inputs, **options))
        for options in ({}, {"cube_math_type": "keep_dtype"}, {"cube_math_type": "use_hf32"})
    )
    assert default == hf32 != kept
    linear = capture(nn.Linear(8, 8), torch.ones(2, 8))
    assert npusim.run(linear, chip="ascend910a").cycles
