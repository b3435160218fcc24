from contextlib import nullcontext

import pytest
import torch
from torch import nn

import npusim
from npusim.pytorch import offload
from tests.frontends import models


def gradients(model, x, context, autocast=False):
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = model(x).float().square().mean()
    with context:
        loss.backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


def assert_same_gradients(model, x, tolerance, autocast=False, **options):
    offloaded = offload(**{"cube_math_type": "keep_dtype"} | options)
    ours, theirs = (
        gradients(model, x, context, autocast) for context in (offloaded, nullcontext())
    )
    for name in theirs:
        assert (ours[name] - theirs[name]).norm() <= tolerance * theirs[name].norm(), name
    return offloaded.result


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_resnet18s_gradients_agree_layer_by_layer():
    model = models.resnet18()
    result = assert_same_gradients(model, torch.randn(2, 3, 64, 64), 1e-4)
    simulated = {
        name
        for name, m in model.named_modules()
        if isinstance(m, nn.Conv2d | nn.Linear | nn.MaxPool2d)
    }
    assert {kernel.layer for kernel in result.kernels} == simulated
    assert result.skipped[
        "aten.native_batch_norm_backward"
    ] == 20 and "native_batch_norm_backward x20" in str(result)


def test_autocast_computes_in_bfloat16():
    model, x = models.small(), torch.randn(4, 3, 32, 32)
    result = assert_same_gradients(model, x, 0.02, autocast=True)
    assert result.energy["cube"] < 0.8 * assert_same_gradients(model, x, 1e-5).energy["cube"]
    assert {kernel.layer for kernel in result.kernels} == {"stem", "pool", "grouped", "up", "fc"}


def test_the_gradients_are_the_simulators():
    model, x = models.small(), torch.randn(4, 3, 32, 32)
    assert_same_gradients(model, x, 2e-3, cube_math_type="use_hf32")
    with pytest.raises(AssertionError):
        assert_same_gradients(model, x, 1e-5, cube_math_type="use_hf32")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8, bias=False)

    def forward(self, x):
        return (self.project(x) @ x.mT).softmax(-1) @ x


@pytest.mark.parametrize(
    "layers, shape, kernel",
    [
        (lambda: [nn.Conv1d(3, 4, 3), nn.MaxPool1d(2)], (2, 3, 11), "MaxPoolGradWithMask"),
        (
            lambda: [nn.Conv2d(3, 4, 1), nn.MaxPool2d(3, 2, 1, ceil_mode=True)],
            (3, 6, 8),
            "MaxPoolGradWithMask",
        ),
        (lambda: [nn.Conv3d(3, 4, 2)], (2, 3, 4, 4, 4), "Conv3DBackpropFilter"),
        (lambda: [Attention()], (2, 5, 8), "BatchMatMul"),
    ],
)
def test_other_kinds_of_layer(layers, shape, kernel):
    result = assert_same_gradients(nn.Sequential(*layers()), torch.randn(shape), 1e-5)
    assert kernel in {k.name for k in result.kernels}


def test_what_cannot_be_simulated_is_left_and_listed():
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.MaxPool2d(2, dilation=2)).double()
    result = assert_same_gradients(model, torch.randn(1, 1, 6, 6).double(), 0)
    assert not result.kernels
    assert (
        result.skipped["aten.convolution_backward"]
        == result.skipped["aten.max_pool2d_with_indices_backward"]
        == 1
    )


def test_meta_tensors_are_timed_like_the_built_in_network():
    with torch.device("meta"):
        model, x = models.resnet18().half(), torch.empty(8, 3, 224, 224).half()
    with offload(numbers=False) as offloaded:
        model(x).sum().backward()
    built_in = npusim.load_network("resnet18", batch=8, input_grad=False)
    assert models.kernels(offloaded.result) == models.kernels(npusim.run(built_in))
    with pytest.raises(npusim.Error, match="numbers=False"), offload():
        model(x).sum().backward()


def test_a_refusal_names_the_layer_and_leaves_pytorch_as_it_was():
    model, x = models.small(), torch.randn(1, 3, 32, 32)
    with pytest.raises(npusim.Error, match="layer 'fc'.*allow_fp32_down_precision"):
        gradients(model, x, offload("ascend910a", cube_math_type="keep_dtype"))
    assert gradients(model, x, nullcontext()) and not nn.modules.module._global_forward_hooks
