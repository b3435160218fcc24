"""A captured call's numbers at the edges of their types: PyTorch's, or an error."""

from math import inf, nan

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npusim
from npusim import ops
from npusim.pytorch import offload
from tests.frontends.against_eager import assert_as_eager, simulated

T = torch.tensor
LONG = torch.iinfo(torch.int64)

EXACT = {
    "least positive": (lambda x: torch.where(x > 0, x, LONG.max).min(), T([5, 0, 7])),
    "greatest negative": (lambda x: torch.where(x < 0, x, LONG.min).max(), T([-5, 0, -7])),
    "product": (lambda x: (x * x, x**2), T([65536])),
    "sum": (torch.sum, T([2**30, 2**30])),
    "left shift": (lambda x: x << 40, T([1])),
    "right shift": (lambda x, by: x >> by, T([-8, 5]).int(), T([31, 32]).int()),
    "add": (torch.add, T([2**31, 2**40]), T([1, 1])),
    "compare": (torch.eq, T([2**32]), T([0])),
    "casts to bytes": (lambda x: (x.byte(), x.char()), T([100.99, 127.99])),
    "log2": (lambda x: x.log2().floor(), T([2.0**15, 2.0**-13])),
    "power of two": (lambda x: (2**x).long(), T([15.0])),
    "float8": (lambda x: x.to(torch.float8_e4m3fn).float(), T([500.0, -1e4])),
}


@pytest.mark.parametrize("name", EXACT)
def test_a_result_is_exact(name):
    assert_as_eager(*EXACT[name], exact=True)


def test_int64_is_exact_in_a_lone_op_and_under_offload():
    (total,) = npusim.run(ops.Add(), np.array([2**31, 2**40]), np.array([1, 1])).outputs
    (same,) = npusim.run(ops.Compare("eq"), np.array([2**32]), np.array([0])).outputs
    with offload(step=True) as offloaded:
        square = T([65536]) * T([65536])
    assert (total.tolist(), same.tolist()) == ([2**31 + 1, 2**40 + 1], [False])
    assert square.item() == 2**32 and offloaded.result.kernels and not offloaded.result.skipped


def test_the_sine_of_a_large_angle_keeps_its_phase():
    assert_as_eager(lambda x: (x.sin(), x.cos()), T([1e8, -3e20, 1e38]))


@pytest.mark.parametrize("size, value", [(768, 5000.1), (7, 1000000.1)])
def test_the_layer_norm_of_equal_values_is_zero(size, value):
    found = simulated(lambda x: F.layer_norm(x, (size,)), torch.full((1, size), value))
    assert found["output0"].abs().max() < 1e-5


@pytest.mark.parametrize("own", [True, False])
@pytest.mark.parametrize("way", ["amax", "amin", "prod", "sum", "mean"])
def test_a_scattered_nan_reaches_only_its_own_place(way, own):
    def scatter(x, index, source):
        return x.scatter_reduce(0, index, source, way, include_self=own)

    assert_as_eager(scatter, torch.zeros(4), T([0, 0, 1, 2]), T([nan, 1.0, 2.0, -inf]))


@pytest.mark.parametrize(
    "dtype, size", [(torch.float16, 100), (torch.float16, 3e-5), (torch.float32, 1e30)]
)
def test_hypot_has_the_whole_range_of_its_type(dtype, size):
    a, b = (T([[3, 4, 0, 0, inf, nan], [4, 4, 0, -2, nan, 1]]) * size).to(dtype)
    found = simulated(torch.hypot, a, b)["output0"]
    rounding = torch.finfo(dtype).eps
    torch.testing.assert_close(found, torch.hypot(a, b), rtol=rounding, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "function, values",
    [
        (torch.erfc, [-3, 0, 0.5, 4, 9, inf]),
        (torch.sinh, [-89.3, -1e-5, 0.99, 1.01, 89.3]),
        (torch.cosh, [-89.3, 0, 89.3]),
        (torch.acosh, [0.5, 1, 1.000001, 1e9, 3e38]),
    ],
)
def test_a_function_keeps_its_digits_to_the_ends_of_its_range(function, values):
    found = simulated(function, T(values))["output0"]
    torch.testing.assert_close(found, function(T(values)), rtol=5e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_remainder_is_exact_for_any_quotient(dtype):
    generator, info = torch.Generator().manual_seed(0), torch.finfo(dtype)
    powers = torch.rand(2, 2000, generator=generator, dtype=torch.float64) * 2 - 1
    a, b = (info.max**powers * powers.flip(1).sign()).to(dtype)
    found = simulated(lambda a, b: (a.fmod(b), a.fmod(1.5), a // b), a, b)
    # NumPy's is exact, where PyTorch's vector code gives NaN for the longest quotients.
    for name, divisor in (("output0", b.double().numpy()), ("output1", 1.5)):
        np.testing.assert_array_equal(found[name], np.fmod(a.double().numpy(), divisor))
    torch.testing.assert_close(found["output2"], (a.double() // b.double()).to(dtype))


def test_every_bit_of_randint_is_random():
    drawn = simulated(lambda x: x + torch.randint(0, 2**30, (4000,)), T(0))["output0"]
    shares = (drawn[:, None] >> torch.arange(31) & 1).float().mean(0)
    assert (shares[:30] - 0.5).abs().max() < 0.04 and shares[30] == 0


@pytest.mark.parametrize("bounds", [(10,), (-3, 2)])
def test_randint_keeps_within_its_bounds(bounds):
    def draw(x):
        return x + torch.randint(*bounds, (400,)), torch.randint_like(x.expand(400), *bounds)

    for drawn in simulated(draw, T(0)).values():
        assert drawn.unique().tolist() == list(range(*bounds))


A = torch.arange(6.0).reshape(3, 2)
OUT_OF_RANGE = {
    "index": (lambda a, i, j: a[i, j], A, T([0]), T([2])),
    "index_put": (lambda a, i, j: a.index_put((i, j), T(9.0)), A, T([0]), T([2])),
    "gather": (lambda a, i: a.gather(1, i), A, T([[-1]])),
    "one_hot": (lambda i: F.one_hot(i, 3), T([3])),
    "label": (F.cross_entropy, A, T([0, 1, 2**32])),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_index_out_of_range_is_an_error(name):
    function, *inputs = OUT_OF_RANGE[name]
    with pytest.raises((IndexError, RuntimeError)):
        function(*inputs)
    with pytest.raises(npusim.Error, match=f"index (is )?{inputs[-1].flatten()[-1]}.* must be"):
        simulated(function, *inputs)


def test_a_division_by_zero_is_an_error():
    with pytest.raises(npusim.Error, match="divided by zero"):
        simulated(lambda a, b: a // b, T([7]), T([0]))
