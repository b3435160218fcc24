"""`offload` with `step=True`, and the backward passes that reach it by other roads."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import npusim
from npusim import TensorSpec, ops
from npusim.pytorch import offload
from tests.frontends import zoo


@pytest.mark.parametrize(
    "name, optimiser",
    [
        zoo.case("resnet", lambda p: torch.optim.SGD(p, 0.01, 0.9, foreach=True)),
        zoo.case("llama", lambda p: torch.optim.AdamW(p, eps=1e-3)),
        zoo.case("unet", lambda p: torch.optim.Adagrad(p, eps=1e-3)),
    ],
)
def test_an_unchanged_loop_trains_as_on_pytorch(name, optimiser):
    def train(model, context):
        own = optimiser(model.parameters())
        with context:
            for _ in range(2):
                own.zero_grad()
                model(**inputs)["loss"].backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                own.step()
        return model.state_dict()

    (model, inputs), offloaded = zoo.build(name), offload(step=True, cube_math_type="keep_dtype")
    expected = train(copy.deepcopy(model), nullcontext())
    torch.testing.assert_close(train(model, offloaded), expected, rtol=1e-3, atol=1e-5)
    assert not offloaded.result.skipped
    assert {row["phase"] for row in offloaded.result.by("phase")} == {
        "forward",
        "backward",
        "optimizer",
    }


def test_what_the_chip_cannot_do_runs_on_the_host_and_is_listed():
    x = torch.tensor([0.0, 2.0, 3.0])
    with offload(step=True) as offloaded:
        found = x.exp().lgamma(), x.nonzero(), x.double() + 1
    torch.testing.assert_close(found, (x.exp().lgamma(), x.nonzero(), x.double() + 1))
    assert set(offloaded.result.skipped) == {
        "aten.lgamma",
        "aten.nonzero",
        "aten._to_copy",
        "aten.add",
    }
    assert sum("stand-in" in kernel.name for kernel in offloaded.result.kernels) == 4
    assert 0 < offloaded.result.skipped_us < offloaded.result.time_us


def test_integers_past_int32_are_exact():
    with offload(step=True) as offloaded:
        found = torch.tensor([2**40]) + 1, torch.tensor([65536]) * torch.tensor([65536])
    assert found == (2**40 + 1, 2**32) and not offloaded.result.skipped


def test_a_step_has_channel_dropout_and_claims_no_peak_memory():
    with offload(step=True) as offloaded:
        planes = nn.Dropout2d(0.5)(torch.ones(4, 16, 2, 2)).flatten(2)
    assert set(map(tuple, planes.flatten(0, 1).tolist())) == {(0,) * 4, (2,) * 4}
    assert not offloaded.result.skipped and "peak memory" not in str(offloaded.result)


def test_dropout_follows_the_seed():
    def draw(seed):
        torch.manual_seed(seed)
        with offload(step=True):
            return F.dropout(torch.ones(1000), 0.25)

    assert torch.equal(draw(0), draw(0)) and not torch.equal(draw(0), draw(1))
    assert 200 < (draw(0) == 0).sum() < 300


def backward(loss, **options):
    with offload(cube_math_type="keep_dtype", **options) as offloaded:
        loss.backward()
    return offloaded.result


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_compiled_model_gets_pytorchs_strides_and_its_own_names(layout):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Conv2d(8, 8, 3))
    x = torch.randn(2, 4, 9, 9).contiguous(memory_format=layout).requires_grad_()
    expected = torch.autograd.grad(model(x).sum(), x)[0]
    result = backward(torch.compile(model, backend="aot_eager")(x).sum(), model=model)
    torch.testing.assert_close(x.grad, expected, check_stride=True)
    assert list(dict.fromkeys(kernel.layer for kernel in result.kernels)) == ["1", "0"]


def test_channels_last_takes_the_time_of_nhwc():
    conv = (
        nn.Conv2d(64, 64, 3, padding=1, device="meta").half().to(memory_format=torch.channels_last)
    )
    x = torch.empty(8, 56, 56, 64, device="meta").half().permute(0, 3, 1, 2).requires_grad_()
    maps, w = (
        TensorSpec((8, 56, 56, 64), "float16", "NHWC"),
        TensorSpec((64, 3, 3, 64), "float16", "NHWC"),
    )
    expected = npusim.run(ops.ConvolutionBackward(padding=1), maps, maps, w)
    assert backward(conv(x).sum(), numbers=False).cycles == expected.cycles


@pytest.mark.parametrize("step", [False, True])
def test_autocast_reaches_the_meta_device(step):
    def cycles(device, enabled=True):
        layer, x = nn.Linear(64, 64, device=device), torch.ones(64, 64, device=device)
        with offload(numbers=False, step=step) as offloaded:
            with torch.autocast("cpu", enabled=enabled):
                y = layer(x)
            y.sum().backward()
        return offloaded.result.cycles

    assert cycles("meta") == cycles("cpu") != cycles("meta", False)


def test_attention_takes_one_time_on_any_host_device():
    def attend(device, numbers=False):
        torch.manual_seed(0)
        given = [torch.randn(2, 3, 40, 16, device=device, requires_grad=True) for _ in "qkv"]
        loss = F.scaled_dot_product_attention(*given, is_causal=True).square().sum()
        expected = torch.autograd.grad(loss, given, retain_graph=True)
        return backward(loss, numbers=numbers).cycles, tuple(x.grad for x in given), expected

    cycles, found, expected = attend("cpu", True)
    assert cycles == attend("meta")[0] > 0
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bias", [False, True])
def test_a_checkpoints_second_forward_is_timed(bias):
    model = nn.Sequential(nn.Linear(32, 32, bias), nn.Tanh())
    x = torch.randn(16, 32, requires_grad=True)
    result = backward(checkpoint(model, x, use_reentrant=False).sum())
    assert sum(kernel.macs for kernel in result.kernels) == 3 * 16 * 32 * 32


class WithOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        return a.clone()

    @staticmethod
    def backward(ctx, dy):
        return torch.mm(dy, dy, out=torch.empty(0)).addmm_(dy, dy, alpha=2)


@pytest.mark.parametrize(
    "function, shapes",
    [
        (lambda x, w, b: torch.conv_tbc(x, w, b, 1), [(5, 2, 4), (3, 4, 6), (6,)]),
        (torch.mv, [(5, 7), (7,)]),
        (WithOut.apply, [(6, 6)]),
    ],
)
def test_rarer_products_are_simulated(function, shapes):
    given = [torch.randn(shape, requires_grad=True) for shape in shapes]
    expected = torch.autograd.grad(function(*given).square().sum(), given)
    result = backward(function(*given).square().sum())
    torch.testing.assert_close(tuple(x.grad for x in given), expected, rtol=1e-4, atol=1e-4)
    assert sum(kernel.macs for kernel in result.kernels) > 0
    assert not {"aten.mm", "aten.mv", "aten.addmm_"} & result.skipped.keys()
