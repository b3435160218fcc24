"""`bind` on a function of torch's."""

from dataclasses import dataclass
from functools import wraps

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

import npusim
from examples.cross_entropy import FusedCrossEntropy
from npusim import ops


@pytest.fixture
def bind():
    bound = []
    yield lambda function, op: (bound.append(function), npusim.pytorch.bind(function, op))
    for function in bound:
        npusim.pytorch.bind(function, None)


def require_pytorchs(network, model, inputs, loss, tolerance=1e-5):
    result = npusim.run(network, model.state_dict() | inputs)
    found = dict(zip(network.outputs, result.outputs, strict=True))
    loss.backward()
    np.testing.assert_allclose(found["loss"], loss.item(), rtol=tolerance)
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(found[f"grad.{name}"], parameter.grad, atol=tolerance)
    return {kernel.name for kernel in result.kernels}


def test_the_fused_cross_entropy_gives_an_unchanged_model_pytorchs_gradients(bind):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=4500, num_hidden_layers=1, **sizes)
    model, words = transformers.LlamaForCausalLM(config), torch.randint(4500, (2, 7))
    words[0, 3] = 4499
    inputs = {"input_ids": words, "labels": words.index_fill(1, torch.tensor([1, 4]), -100)}
    bind(F.cross_entropy, FusedCrossEntropy())
    network = npusim.pytorch.capture(model, inputs)
    names = require_pytorchs(network, model, inputs, model(**inputs).loss)
    assert {"RowLosses", "RowLossesGrad"} <= names and "LogSoftmax" not in names


@dataclass(frozen=True)
class Leaky(ops.Elementwise):
    slope: float = 0.01

    def formula(self, x):
        return ops.maths.where(x > 0, x, x * self.slope)

    def derivative(self, dy, y, x):
        return ops.maths.where(x > 0, dy, dy * self.slope)


class Model(torch.nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.linear, self.activation = torch.nn.Linear(8, 8), activation

    def forward(self, x):
        y = checkpoint(lambda x: self.activation(self.linear(x)), x, use_reentrant=False)
        return (y * y).sum()


@pytest.mark.parametrize(
    ("op", "slope"),
    [
        (Leaky(), 0.01),
        (lambda negative_slope: Leaky(negative_slope), 0.01),
        (lambda negative_slope: Leaky(negative_slope), 0.5),
        (lambda **changed: Leaky(*changed.values()), 0.5),
    ],
)
def test_a_function_gets_the_arguments_that_it_names(bind, op, slope):
    model, x = Model(torch.nn.LeakyReLU(slope)), torch.randn(4, 8)
    bind(F.leaky_relu, op)
    network = npusim.pytorch.capture(model, x)
    assert "Leaky" in require_pytorchs(network, model, {"input0": x}, model(x))


@pytest.mark.parametrize("numbers", [True, False])
def test_offload_runs_it_both_ways(bind, numbers):
    model, x = Model(F.leaky_relu), torch.randn(4, 8)
    expected = torch.autograd.grad(model(x), model.linear.weight)[0]
    bind(F.leaky_relu, Leaky())
    with npusim.pytorch.offload(step=True, numbers=numbers) as offloaded:
        model(x).backward()
    torch.testing.assert_close(model.linear.weight.grad, expected)
    assert {"Leaky", "LeakyGrad"} <= {kernel.name for kernel in offloaded.result.kernels}


@dataclass(frozen=True)
class Linear(ops.Op):
    inputs = ("x", "w", "bias")

    def expand(self, x, w, bias):
        return ops.Add()(ops.MatMul(transpose_b=True)(x, w), bias)


def test_an_op_that_only_expands_has_its_parts_gradient_and_follows_autocast(bind):
    model, x = Model(torch.tanh), torch.randn(4, 8)
    bind(F.linear, Linear())
    assert "Add" in require_pytorchs(
        npusim.pytorch.capture(model, x), model, {"input0": x}, model(x)
    )
    layers = npusim.pytorch.capture(model, x, autocast="float16").layers
    assert {s.dtype for layer in layers if layer.op == Linear() for s in layer.specs} == {"float16"}


@pytest.mark.parametrize(
    ("op", "words"),
    [
        (Leaky(), "called with negative_slope=0.5; bind it to a function that takes"),
        (lambda slope, negative_slope: Leaky(slope), "takes slope, but this call has only"),
        (lambda negative_slope: 3, "gives 3, not an op"),
        (lambda negative_slope: ops.Cast("int32"), "gives int32, but here leaky_relu gives"),
        (lambda negative_slope: ops.ReduceSum(), r"gives \(\), but here leaky_relu gives \(4, 8\)"),
    ],
)
def test_a_call_that_the_op_does_not_cover_is_refused(bind, op, words):
    bind(F.leaky_relu, op)
    with pytest.raises(npusim.Error, match=words):
        npusim.pytorch.capture(Model(torch.nn.LeakyReLU(0.5)), torch.randn(4, 8))


def attention(**arguments):
    return lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, **arguments)


IN_C = {
    "causal": (F.scaled_dot_product_attention, attention(is_causal=True, scale=0.3), (True, 0.3)),
    "defaults": (F.scaled_dot_product_attention, attention(), (False, None)),
    "keyword": (torch.add, lambda x: torch.add(x, x * x, alpha=2), (2,)),
    "wrapped": (torch.Tensor.__pow__, lambda x: x**2, (2,)),
    "positions": (torch.sum, lambda x: torch.sum(x, 1, True), (1, True)),
}
MAKERS = {
    F.scaled_dot_product_attention: lambda is_causal, scale: ops.Attention(is_causal, scale),
    torch.Tensor.__pow__: lambda exponent: None,
    torch.add: lambda alpha: ops.Add(alpha),
    torch.sum: lambda dim, keepdim: ops.ReduceSum(dim, keepdim),
}


@pytest.mark.parametrize("case", IN_C)
def test_a_function_written_in_c_has_all_its_arguments(bind, case):
    (function, call, values), x = IN_C[case], torch.randn(4, 8)
    model, made = Model(call), []

    @wraps(MAKERS[function])
    def make(**named):
        made.append(tuple(named.values()))
        return MAKERS[function](**named)

    bind(function, make)
    network = npusim.pytorch.capture(model, x)
    require_pytorchs(network, model, {"input0": x}, model(x), tolerance=1e-3)
    assert set(made) == {values}


def test_a_default_for_each_axis_is_the_default(bind):
    model, x = torch.nn.Conv2d(2, 3, 3), torch.randn(1, 2, 5, 5)
    op = ops.Convolution(cube_math_type="use_fp16")
    bind(F.conv2d, op)
    assert op in [layer.op for layer in npusim.pytorch.capture(model, x, backward=False).layers]


def overwritten(x):
    F.leaky_relu(x[1:], inplace=True)
    return x


def test_a_call_in_place_changes_its_input(bind):
    model, x = Model(overwritten), torch.randn(4, 8)
    bind(F.leaky_relu, lambda inplace: Leaky())
    network = npusim.pytorch.capture(model, x)
    assert "Leaky" in require_pytorchs(network, model, {"input0": x}, model(x))
    with npusim.pytorch.offload(step=True, numbers=False):
        (found,) = torch.autograd.grad(model(x), model.linear.weight)
    torch.testing.assert_close(found, model.linear.weight.grad)


def test_out_and_a_function_of_torchs_in_the_ops_place_are_refused(bind):
    bind(torch.exp, ops.Exp())
    with pytest.raises(npusim.Error, match="called with out="):
        npusim.pytorch.capture(lambda x: torch.exp(x, out=x), torch.ones(3), backward=False)
    with pytest.raises(npusim.Error, match="must be an op"):
        bind(F.relu, F.gelu)


@dataclass(frozen=True)
class First(ops.Op):
    """For a norm without weights."""

    inputs = ("x", "mean", "variance")

    def expand(self, x, mean, variance):
        return ops.Mul()(x, 2.0)


@pytest.mark.parametrize(
    ("function", "kind"),
    [(F.batch_norm, torch.nn.BatchNorm1d), (F.instance_norm, torch.nn.InstanceNorm1d)],
)
def test_a_bound_norm_that_would_update_its_statistics_is_refused(bind, function, kind):
    model, x = kind(4, affine=False, track_running_stats=True), torch.randn(2, 4, 8)
    bind(function, lambda **_: First())
    with pytest.raises(npusim.Error, match="updates running_mean.*gives None in training"):
        npusim.pytorch.capture(model, x, backward=False)
    network = npusim.pytorch.capture(model.eval(), x, backward=False)
    assert any(isinstance(op, First) for _, op, _ in network.layers)


def test_a_norm_that_is_bound_only_outside_training_updates_its_statistics(bind):
    model, x = torch.nn.BatchNorm1d(4, affine=False), torch.randn(2, 4, 8)
    bind(F.batch_norm, lambda training, **_: None if training else First())
    network = npusim.pytorch.capture(model, x, backward=False)
    outputs = npusim.run(network, model.state_dict() | {"input0": x}).outputs
    model(x)
    found = dict(zip(network.outputs, outputs, strict=True))
    np.testing.assert_allclose(found["running_mean"], model.running_mean, atol=1e-6)


def test_a_bound_call_that_writes_to_another_argument_is_refused(bind):
    bind(F.embedding, lambda **_: ops.Mul())
    with pytest.raises(npusim.Error, match=r"embedding writes to an argument of shape \(5, 3\)"):
        npusim.pytorch.capture(torch.nn.Embedding(5, 3, max_norm=1), torch.tensor([1, 2]))
