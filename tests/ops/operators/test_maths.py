"""The functions that are built from the vector unit's own, over the whole range of each type."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npusim
from npusim import ops
from npusim.isa.dtypes import numpy_dtype
from npusim.ops.operators import special
from npusim.ops.operators.random import Bernoulli, RandomIntegers, RandomPermutation
from tests import helpers as h
from tests.frontends.against_eager import assert_as_eager
from tests.ops.test_cliffs import bytes_us, empty, gradient_of, randn, timed

COUNT = 20_000
FLOATS = ["float16", "bfloat16", "float32"]
EDGES = [0.0, -0.0, 1, -1, 2, -3, 0.5, np.inf, -np.inf, np.nan]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")


def any_bits(rng, dtype):
    """Every exponent as likely as another, and every pair of the edges."""
    kind = numpy_dtype(dtype)
    drawn = rng.integers(256, size=(2, COUNT * kind.itemsize), dtype=np.uint8).view(kind)
    drawn[:, : len(EDGES) ** 2] = np.reshape(np.meshgrid(EDGES, EDGES), (2, -1))
    return drawn


def computed(op, *arrays, chip="ascend910b2"):
    return npusim.run(op, *arrays, chip=chip, check=True).outputs[0].astype("f8")


@pytest.mark.parametrize("dtype", FLOATS)
def test_remainders_and_quotients_of_any_two_floats(dtype):
    a, b = any_bits(np.random.default_rng(0), dtype)
    chip, wide = (
        "ascend910a" if dtype == "float32" else "ascend950",
        (a.astype("f8"), b.astype("f8")),
    )
    for op, reference in (ops.Remainder(True), np.fmod), (ops.Remainder(), np.remainder):
        wanted = reference(*wide).astype("f4").astype(a.dtype).astype("f8")
        np.testing.assert_array_equal(computed(op, a, b, chip=chip), wanted)
    wanted = torch.floor_divide(*map(torch.tensor, wide)).float().numpy().astype(a.dtype)
    rounding = 2.4e-7 * (dtype == "float32")
    np.testing.assert_allclose(computed(ops.FloorDiv(), a, b), wanted.astype("f8"), rounding)


@pytest.mark.parametrize("name", ["asin", "acos", "tan"])
def test_a_circular_function_keeps_its_stated_error(name):
    sizes = np.concatenate([np.geomspace(1e-12, 1, COUNT), np.linspace(0, 1, COUNT), EDGES])
    x = (np.concatenate([sizes, -sizes]) * (1.5 if name == "tan" else 1)).astype("f4")
    wanted = getattr(torch, name)(h.double(x))
    np.testing.assert_allclose(computed(special.Special(name), x), wanted, rtol=1e-6)


def test_the_sine_and_cosine_of_every_bfloat16():
    x = torch.arange(2**16).to(torch.int16).view(torch.bfloat16)
    assert_as_eager(lambda x: (x.sin(), x.cos()), x)


def test_angles_of_any_size():
    x, y = any_bits(np.random.default_rng(0), "float32")
    for op, reference in (ops.Sin(), torch.sin), (ops.Cos(), torch.cos):
        np.testing.assert_allclose(computed(op, x), reference(h.double(x)), rtol=0, atol=1e-6)
    found, wanted = (
        np.arctan(computed(special.Special("tan"), x)),
        np.arctan(np.tan(x.astype("f8"))),
    )
    np.testing.assert_allclose(np.sin(found - wanted), wanted * 0, atol=1e-6)
    wanted = torch.atan2(h.double(x), h.double(y))
    np.testing.assert_allclose(computed(special.Atan2(), x, y), wanted, rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_a_power_in_16_bits_is_within_a_rounding_and_exact_on_whole_numbers(dtype):
    rng, kind = np.random.default_rng(0), numpy_dtype(dtype)
    a, b = any_bits(rng, dtype)
    b[COUNT // 2 :] = rng.standard_normal(COUNT // 2)
    wanted = torch.pow(h.double(a), h.double(b)).float().numpy().astype(kind).astype("f8")
    signless = (a == 0) & np.isinf(wanted)  # -0 counts as 0
    found, info = computed(ops.Pow(), a, b), torch.finfo(getattr(torch, dtype))
    np.testing.assert_allclose(found[~signless], wanted[~signless], info.eps, info.tiny)
    a, b = np.meshgrid(np.arange(-40.0, 41), np.arange(6.0))
    wanted = (a**b).astype("f4").astype(kind).astype("f8")
    np.testing.assert_array_equal(computed(ops.Pow(), a.astype(kind), b.astype(kind)), wanted)


def test_the_gradient_of_elu_is_one_kernel():
    assert_as_eager(lambda x: F.elu(x, 0.7), randn(5, 40, grad=True))
    x = empty(64, 64)
    assert [kernel.name for kernel in timed(gradient_of(F.elu), x, x).kernels] == ["EluGrad"]


@pytest.mark.parametrize(
    "function, count, dtype",
    [
        (torch.asin, 1, torch.float16),
        (torch.tan, 1, torch.float32),
        (torch.pow, 2, torch.bfloat16),
        (torch.remainder, 2, torch.float32),
    ],
)
def test_a_long_formula_takes_a_few_times_its_bytes(function, count, dtype):
    x = empty(2**24, dtype=dtype)
    assert timed(function, *[x] * count).time_us < 12 + 4 * (count + 1) * bytes_us(x)


@pytest.mark.parametrize("count", [0, 1, 2, 3, 1000, 30_001])
def test_a_permutation_has_each_number_once_and_no_order(count):
    chip = h.GENERATIONS[count % 3]
    drawn = computed(RandomPermutation(count, 5, "int64"), chip=chip)
    np.testing.assert_array_equal(np.sort(drawn), np.arange(count))
    if count > 3:
        pairs = (drawn, np.arange(count)), (drawn[1:], drawn[:-1])
        assert all(abs(np.corrcoef(*pair)[0, 1]) < 4 / count**0.5 for pair in pairs)
        assert len(np.unique(np.diff(drawn) % count)) == pytest.approx(0.632 * count, rel=0.06)


def test_small_integers_and_bits_are_drawn_evenly():
    drawn = computed(RandomIntegers((COUNT,), -3, 7, 1, "int32")).astype(int)
    np.testing.assert_allclose(np.bincount(drawn + 3), [COUNT / 10] * 10, rtol=0.08)
    widest = computed(RandomIntegers((COUNT,), 0, 2**15, 1, "int32"))
    assert 0 <= widest.min() < 20 and 2**15 - 20 < widest.max() < 2**15
    assert computed(Bernoulli((COUNT,), 0.3, 1, "float16")).mean() == pytest.approx(0.3, abs=0.01)
