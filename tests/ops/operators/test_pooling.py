import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npusim
from npusim import TensorSpec, ops
from tests import helpers as h


def case(seed):
    """Inputs full of ties and below zero, where a padding of zeros would win."""
    rng = np.random.default_rng(seed)
    chip = h.some_chip(rng)
    kernel = rng.integers(1, 5, 2)
    stride = kernel if seed % 4 == 0 else rng.integers(1, 5, 2)
    sizes = kernel + rng.integers(0, 12, 2)
    padding = h.pick(rng, ["same", "valid", None, None])
    pads = rng.integers(0, kernel[:, None], (2, 2)) * (padding is None)
    if padding == "same":
        total = np.maximum((-(-sizes // stride) - 1) * stride + kernel - sizes, 0)
        pads = np.stack([total // 2, total - total // 2], 1)
    dtype = h.pick(rng, list(h.ROUNDING))
    x = (h.integers(rng, (2, h.pick(rng, [1, 17]), *sizes), "float32", 1) - 2).astype(
        h.numpy_dtype(dtype)
    )
    arguments = {
        "kernel_size": kernel.tolist(),
        "stride": stride.tolist(),
        "padding": padding or pads.ravel().tolist(),
    }
    source = h.double(x).requires_grad_()
    padded = F.pad(source, pads[::-1].ravel().tolist(), value=-np.inf)
    y = F.max_pool2d(padded, arguments["kernel_size"], arguments["stride"])
    dy, format = h.integers(rng, tuple(y.shape), dtype, 100), h.pick(rng, [None, "NHWC", "NC1HWC0"])
    return chip, arguments, format, x, dy, source, padded, y


@pytest.mark.parametrize("seed", range(45))
def test_forward_and_mask_gradient_match_pytorch(seed):
    chip, arguments, format, x, dy, source, _, expected = case(seed)
    (y, mask), _ = h.run(ops.MaxPool(**arguments), x, chip=chip, formats=[format])
    h.assert_exact(y, expected.detach())
    (dx,), _ = h.run(
        ops.MaxPoolGradWithMask(x.shape[2:], **arguments),
        dy,
        mask,
        chip=chip,
        formats=[format, None],
    )
    h.assert_exact(dx, torch.autograd.grad(expected, source, h.double(dy))[0])


@pytest.mark.parametrize("seed", range(100, 145))
def test_all_max_gives_every_tie_the_whole_gradient(seed):
    chip, arguments, format, x, dy, source, padded, y = case(seed)
    (kh, kw), (sh, sw) = arguments["kernel_size"], arguments["stride"]
    spread = torch.zeros_like(padded)
    for i, j in np.ndindex(*y.shape[2:]):
        window = (..., slice(i * sh, i * sh + kh), slice(j * sw, j * sw + kw))
        spread[window] += (padded[window] == y[..., i, j, None, None]) * h.double(dy)[
            ..., i, j, None, None
        ]
    maxima = y.detach().numpy().astype(x.dtype)
    (dx,), _ = h.run(ops.MaxPoolGrad(**arguments), dy, x, maxima, chip=chip, formats=[format] * 3)
    h.assert_exact(dx, torch.autograd.grad(padded, source, spread)[0])


def test_kernel_equal_to_stride_needs_no_accumulation():
    def variant(kernel):
        specs = [TensorSpec((1, 16, n, n), "float16", "NC1HWC0") for n in (4, 9, 4)]
        program = npusim.lower(ops.MaxPoolGrad(kernel, 2), *specs)
        return npusim.run(program).kernels[0].tiling["variant"], "vadd" in str(program)

    assert variant(2) == ("all-max, no overlap", False)
    assert variant(3) == ("all-max", True)


def test_a_window_of_minus_infinity_gives_its_gradient_to_a_real_pixel():
    x = np.full((1, 1, 2, 2), -np.inf, np.float16)
    y, mask = npusim.run(ops.MaxPool(3, 2, 1), x).outputs
    (dx,) = npusim.run(ops.MaxPoolGradWithMask(2, 3, 2, 1), np.ones_like(y), mask).outputs
    assert mask.shape == (1, 1, 3, 3, 1, 1, 16)
    assert dx.ravel().tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("chip", h.GENERATIONS)
@pytest.mark.parametrize("dtype", h.ROUNDING)
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
def test_an_infinite_gradient_stays_in_its_place_or_saturates(chip, dtype, stride, special):
    x = np.array([[[[1, 2], [3, 4]]]], h.numpy_dtype(dtype))
    (y, mask), _ = h.run(ops.MaxPool(2, stride), x, chip=chip)
    dy, expected = np.full_like(y, special), special
    if chip == "ascend910a" and dtype != "float32":
        expected = np.sign(special) * float(ml_dtypes.finfo(x.dtype).max)
    (masked,), _ = h.run(ops.MaxPoolGradWithMask(2, 2, stride), dy, mask, chip=chip)
    (compared,), _ = h.run(ops.MaxPoolGrad(2, stride), dy, x, y, chip=chip)
    h.assert_exact(masked.ravel(), [0, 0, 0, expected])
    h.assert_exact(compared.ravel(), [0, 0, 0, expected])


@pytest.mark.parametrize("chip, expected", [("ascend910a", 65504), ("ascend910b2", np.inf)])
def test_a_sum_of_overlapping_windows_overflows_as_the_chip_does(chip, expected):
    x = np.pad(np.ones((1, 1), "f2"), 1)[None, None]
    y, mask = npusim.run(ops.MaxPool(2, 1), x, chip=chip).outputs
    dy = np.full_like(y, 60_000)
    (masked,), _ = h.run(ops.MaxPoolGradWithMask(3, 2, 1), dy, mask, chip=chip)
    (compared,), _ = h.run(ops.MaxPoolGrad(2, 1), dy, x, y, chip=chip)
    assert masked[0, 0, 1, 1] == compared[0, 0, 1, 1] == expected
