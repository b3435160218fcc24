"""A bias joins the cube kernel."""

import numpy as np
import pytest

import npusim
from npusim import TensorSpec, ops
from tests import helpers as h
from tests.ops.operators import checking as c


@pytest.mark.parametrize("seed", range(40))
def test_a_convolution_with_a_bias_and_its_gradients(seed):
    rng = np.random.default_rng(seed)
    chip = c.some_chip(rng)
    arguments, x, w = h.random_conv(rng, chip)
    reference, dtype = ops.ConvolutionBackward(**arguments), h.some_dtype(rng, chip)
    op = (ops.ConvolutionTranspose if arguments.pop("transposed", 0) else ops.Convolution)(
        **arguments
    )
    filters = h.output_shape(reference, x, w)[1]
    arrays = [h.integers(rng, shape, dtype) for shape in (x, w, (filters,))]

    def expected(x, w, bias):
        return h.conv_forward(reference, x, w) + bias.reshape(-1, *[1] * (x.ndim - 2))

    c.check(rng, op, expected, arrays, slack=16, chip=chip, layouts=False)


@pytest.mark.parametrize("seed", range(30))
def test_a_matmul_of_any_views_with_a_bias_and_its_gradients(seed):
    rng = np.random.default_rng(seed)
    chip, transposed = c.some_chip(rng), rng.integers(0, 2, 2).astype(bool).tolist()
    m, n, k = (h.pick(rng, [1, 5, 16, 40, 300 if chip.ub.size > 5000 else 0]) for _ in range(3))
    batch, dtype = h.pick(rng, [(), (), (3,), (2, 3)]), h.some_dtype(rng, chip)
    a = (*batch, *((m, k)[:: -1 if transposed[0] else 1]))
    b = (*c.broadcastable(rng, batch), *((k, n)[:: -1 if transposed[1] else 1]))
    arrays = [h.integers(rng, shape, dtype) for shape in (a, b, (n,))]

    def expected(a, b, bias):
        return (a.mT if transposed[0] else a) @ (b.mT if transposed[1] else b) + bias

    c.check(rng, ops.MatMul(*transposed), expected, arrays, slack=16, chip=chip)


@pytest.mark.parametrize("chip", h.GENERATIONS)
def test_it_takes_no_kernel_and_next_to_no_time(chip):
    a, b, bias = (TensorSpec(shape, "float16") for shape in ((4096, 768), (768, 3072), (3072,)))
    plain, biased = (npusim.run(ops.MatMul(), a, b, *more, chip=chip) for more in ((), (bias,)))
    assert h.names(biased) == h.names(plain) and biased.cycles < 1.08 * plain.cycles
