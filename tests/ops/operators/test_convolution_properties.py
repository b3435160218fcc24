"""Seeded random convolutions against PyTorch, on every generation and on tiny chips."""

import numpy as np
import pytest

from npusim import ops
from tests import helpers as h


@pytest.mark.parametrize("seed", range(150))
def test_backward_matches_pytorch(seed):
    rng = np.random.default_rng(seed)
    chip = h.some_chip(rng)
    arguments, x, w = h.random_conv(rng, chip)
    mask = (True, True, True) if rng.random() < 0.7 else tuple(rng.random(3) < 0.5)
    op = ops.ConvolutionBackward(**arguments, output_mask=mask, deterministic=rng.random() < 0.2)
    exact = seed % 3 > 0
    arrays = h.conv_inputs(
        rng, op, x, w, h.some_dtype(rng, chip), h.integers if exact else h.normal
    )
    h.assert_gradients(op, arrays, exact, chip=chip, formats=h.random_formats(rng, len(x)))


@pytest.mark.parametrize("seed", range(30))
def test_mixed_types_are_promoted_and_cast_back(seed):
    rng = np.random.default_rng(1000 + seed)
    chip = h.pick(rng, [h.eager, h.tiny])(h.pick(rng, ["ascend910b2", "ascend950"]))
    arguments, x, w = h.random_conv(rng, chip)
    op = ops.ConvolutionBackward(**arguments)
    arrays = [
        a.astype(h.numpy_dtype(h.some_dtype(rng, chip)))
        for a in h.conv_inputs(rng, op, x, w, "float32")
    ]
    h.assert_gradients(op, arrays, chip=chip, formats=h.random_formats(rng, len(x)))


@pytest.mark.parametrize("seed", range(25))
def test_composed_route_matches_pytorch(seed):
    rng = np.random.default_rng(2000 + seed)
    chip = h.pick(rng, [h.eager, h.eager, h.tiny])(h.pick(rng, h.GENERATIONS))
    arguments, x, w = h.random_conv(rng, chip, transposed=False)
    op = ops.ConvolutionBackward(**arguments)
    arrays = h.conv_inputs(rng, op, (min(x[0], 2), *x[1:]), w, h.some_dtype(rng, chip))
    h.assert_gradients(
        op, arrays, chip=chip, route="composed", formats=h.random_formats(rng, len(x))
    )


@pytest.mark.parametrize("seed", range(50))
def test_forward_matches_pytorch(seed):
    rng = np.random.default_rng(3000 + seed)
    chip = h.some_chip(rng)
    arguments, *shapes = h.random_conv(rng, chip, transposed=False)
    op, dtype = ops.Convolution(**arguments), h.some_dtype(rng, chip)
    x, w = (h.integers(rng, shape, dtype) for shape in shapes)
    (y,), _ = h.run(
        op, x, w, chip=chip, groups=op.groups, formats=h.random_formats(rng, x.ndim)[1:]
    )
    h.assert_exact(y, h.conv_forward(op, h.double(x), h.double(w)))


@pytest.mark.parametrize("seed", range(30))
def test_a_fractal_filter_gradient_has_the_c0_of_its_inputs_and_zeros_between_groups(seed):
    rng = np.random.default_rng(seed)
    chip = h.pick(rng, [h.eager, h.tiny])("ascend950" if seed % 3 else "ascend910b2")
    groups, (ci, co, k) = h.pick(rng, [1, 2, 3, 7]), rng.integers(1, [21, 21, 3]).tolist()
    dtype = h.pick(rng, [name for name in chip.cube.dtypes if name != "hf32"])
    backward = ops.ConvolutionBackward(groups=groups)
    arrays = h.conv_inputs(rng, backward, (1, ci * groups, 3, 4), (co * groups, ci, k, k), dtype)
    (dw,), result = h.run(
        ops.Conv2DBackpropFilter(k, groups=groups), *arrays[:2], chip=chip, formats=["NC1HWC0"] * 2
    )
    h.assert_exact(dw, h.conv_gradients(backward, *arrays)[1])
    assert result.outputs[0].shape[-1] == 32 // arrays[0].itemsize
