"""PyTorch's integer, 8-bit and grouped products, and Hugging Face's expert models."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npusim
from tests.frontends.language import small
from tests.frontends.language.test_experts import starved, written

CHIP = npusim.load_chip("ascend950").replace({"cube.cores": 2, "vector.cores": 4})


def whole(*shape, dtype=torch.float32, most=4):
    seeded = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-most, most, shape, generator=seeded).to(dtype)


def assert_as_pytorch(function, *inputs, chip=CHIP, rtol=0.0, **options):
    network = npusim.pytorch.capture(function, inputs, backward=False, **options)
    result = npusim.run(network, dict(zip(network.inputs, inputs, strict=True)), chip=chip)
    assert not network.skipped
    np.testing.assert_allclose(result.outputs[0].astype(float), function(*inputs).double(), rtol)
    return result


@pytest.mark.parametrize("chip", ["ascend910a", "ascend910b2", "ascend950"])
@pytest.mark.parametrize("fuse", [False, True])
def test_int_mm_with_scales_and_weight_only_products(chip, fuse):
    x, w, scales = (
        whole(40, 96, dtype=torch.int8, most=128),
        whole(48, 96, dtype=torch.int8),
        whole(48),
    )
    options = {"chip": chip, "fuse": fuse}
    assert_as_pytorch(lambda x, w: torch._int_mm(x, w.T), x, w, **options)
    assert_as_pytorch(lambda x, w, s: (torch._int_mm(x, w.T) * s).half(), x, w, scales, **options)
    halves = whole(5, 96).half(), w, scales.half()
    assert_as_pytorch(torch._weight_int8pack_mm, *halves, **options)


@pytest.mark.parametrize("b_type", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("by_row", [False, True])
def test_scaled_mm(b_type, by_row):
    a, b = whole(32, 64, dtype=torch.float8_e4m3fn), whole(48, 64, dtype=b_type)
    scales = (whole(32, 1), whole(1, 48)) if by_row else (torch.tensor(0.5), torch.tensor(3.0))

    def product(a, b, a_scale, b_scale, bias):
        return torch._scaled_mm(a, b.T, a_scale, b_scale, bias, out_dtype=torch.bfloat16)

    assert_as_pytorch(product, a, b, *scales, whole(48).bfloat16(), rtol=2**-8)


@pytest.mark.parametrize("by_row", [False, True])
def test_the_functional_scaled_mm(by_row):
    a, b = whole(16, 32, dtype=torch.float8_e4m3fn), whole(32, 32, dtype=torch.float8_e4m3fn)
    scales = (whole(16, 1), whole(1, 32)) if by_row else (torch.tensor(0.5), torch.tensor(3.0))
    recipe = F.ScalingType.RowWise if by_row else F.ScalingType.TensorWise

    def product(a, b, a_scale, b_scale, bias):
        return F.scaled_mm(a, b.T, a_scale, recipe, b_scale, recipe, bias=bias)

    assert_as_pytorch(product, a, b, *scales, whole(32).bfloat16(), rtol=2**-8)


def test_a_scaled_8_bit_result_stops_at_its_largest():
    a = whole(16, 32, dtype=torch.float8_e4m3fn)
    assert_as_pytorch(lambda a, scale: torch._scaled_mm(a, a.T, scale, scale), a, torch.tensor(4.0))


def test_int_mm_of_unsigned_rows():
    x = whole(3, 40, most=128).add(128).to(torch.uint8)
    assert_as_pytorch(torch._int_mm, x, whole(40, 5, dtype=torch.int8, most=128))


@pytest.mark.parametrize(
    "a, b",
    [
        ((32, 16), (3, 16, 24)),
        ((16, 32), (32, 24)),
        ((3, 8, 16), (16, 32)),
        ((3, 8, 16), (3, 16, 24)),
    ],
)
def test_every_form_of_grouped_mm(a, b):
    ends = [] if len(a) == len(b) == 3 else [torch.tensor([8, 8, 32], dtype=torch.int32)]
    assert_as_pytorch(torch._grouped_mm, whole(*a).half(), whole(*b).half(), *ends)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("fuse", [False, True])
def test_an_expert_model_is_captured_whole_and_follows_other_routings(tmp_path, kind, fuse):
    model = small.model_in(written(tmp_path, kind, num_hidden_layers=1))
    network = npusim.pytorch.capture(model, small.batch_of(2), fuse=fuse)
    assert not network.skipped
    batch = small.batch_of(2, seed=1)
    result = npusim.run(network, batch | starved(model).state_dict(), chip=small.CHIP)
    ours, loss = dict(zip(network.outputs, result.outputs, strict=True)), model(**batch).loss
    loss.backward()
    np.testing.assert_allclose(ours["loss"], loss.item(), 1e-5)
    for name, weight in model.named_parameters():
        np.testing.assert_allclose(ours[f"grad.{name}"], weight.grad, 1e-3, 1e-5, err_msg=name)
    assert sum(kernel.name == "GroupedMatmul" for kernel in result.kernels) == 6
