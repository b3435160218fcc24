"""An integer is exact or an error, over the whole range of its type."""

import numpy as np
import pytest
import torch

import npusim
from npusim import ops
from npusim.ops.operators.arithmetic import Shift
from npusim.ops.operators.random import RandomIntegers
from tests import helpers as h
from tests.ops.operators.checking import broadcastable, check, some_shape


def integers(rng, shape, dtype="int64"):
    """Of every length in bits, and the type's edges."""
    info = np.iinfo(dtype)
    whole = rng.integers(info.min, info.max, shape, dtype, endpoint=True)
    short = whole >> rng.integers(0, info.bits, shape).astype(dtype)
    edges = [n for n in (0, 1, -1, 2**31, -(2**31), 2**32, 2**32 - 1) if info.min <= n <= info.max]
    edges = np.array([*edges, info.min, info.max], dtype)
    return np.where(rng.random(shape) < 0.2, rng.choice(edges, shape), short).astype(dtype)


BINARY = {
    "add": (ops.Add(3), lambda a, b: torch.add(a, b, alpha=3)),
    "sub": (ops.Sub(), torch.sub),
    "mul": (ops.Mul(), torch.mul),
    "max": (ops.Maximum(), torch.maximum),
    "min": (ops.Minimum(), torch.minimum),
    "xor": (ops.Bitwise("xor"), torch.bitwise_xor),
    "floor": (ops.FloorDiv(), torch.floor_divide),
    "trunc": (ops.FloorDiv(True), lambda a, b: torch.div(a, b, rounding_mode="trunc")),
    "remainder": (ops.Remainder(), torch.remainder),
    "fmod": (ops.Remainder(True), torch.fmod),
    **{mode: (ops.Compare(mode), getattr(torch, mode)) for mode in ("eq", "lt", "ge")},
}


@pytest.mark.parametrize("dtype", ["int64", "int32"])
@pytest.mark.parametrize("name", BINARY)
def test_binary_ops_are_exact(name, dtype):
    rng = np.random.default_rng(list(BINARY).index(name))
    for shape in [(3, 700), some_shape(rng, most=200), ()]:
        a, b = integers(rng, shape, dtype), integers(rng, broadcastable(rng, shape), dtype)
        if name in ("floor", "trunc", "remainder", "fmod"):  # the least number over -1 traps
            b = np.where((b == 0) | (b == -1), 7, b).astype(dtype)
        check(rng, *BINARY[name], [a, b], layouts=False)


@pytest.mark.parametrize("dtype", ["int64", "int32", "int8", "uint8"])
@pytest.mark.parametrize("left", [True, False])
def test_shifts_by_any_count(dtype, left):
    rng = np.random.default_rng(1)
    x, count = integers(rng, (400,), dtype), rng.integers(0, 70, 400).astype(dtype)
    reference = torch.bitwise_left_shift if left else torch.bitwise_right_shift
    check(rng, Shift(left), reference, [x, count])
    for count in (0, 7, 31, 32, 40, 64):
        check(rng, Shift(left), reference, [x, count])


OTHERS = {
    "neg": (ops.Neg(), torch.neg),
    "abs": (ops.Abs(), torch.abs),
    "not": (ops.Not(), torch.bitwise_not),
    "sign": (ops.Sign(), torch.sign),
    "clamp": (ops.Clamp(-(2**40), 2**55 + 1), lambda x: x.clamp(-(2**40), 2**55 + 1)),
    "sum": (ops.ReduceSum(-1), lambda x: x.sum(-1)),
    "sum of all": (ops.ReduceSum(), torch.sum),
    "amax": (ops.ReduceMax(0), lambda x: x.amax(0)),
    "amin": (ops.ReduceMin(-1), lambda x: x.amin(-1)),
    "argmax": (ops.ArgMax(-1), lambda x: x.argmax(-1)),
    "any": (ops.ReduceAny(0), lambda x: x.any(0)),
    "cumsum": (ops.CumSum(-1), lambda x: x.cumsum(-1)),
    "float": (ops.Cast("float32"), lambda x: x.double()),
    "int16": (ops.Cast("int16"), lambda x: x.short()),
    "pad": (
        ops.Pad((0, 0, 1, 2), 2**62 + 1),
        lambda x: torch.constant_pad_nd(x, (1, 2), 2**62 + 1),
    ),
    "roll": (ops.Roll(1, -1), lambda x: x.roll(1, -1)),
    "flip": (ops.Flip(-1), lambda x: x.flip(-1)),
}


@pytest.mark.parametrize("name", OTHERS)
def test_unary_ops_reductions_and_copies_are_exact(name):
    rng = np.random.default_rng(list(OTHERS).index(name))
    for shape in [(5, 77), (1, 1), (40, 2)]:
        check(rng, *OTHERS[name], [integers(rng, shape)], layouts=False)


def test_sums_of_int32_and_of_many_elements_do_not_wrap():
    rng = np.random.default_rng(2)
    for name in ("sum", "cumsum"):
        check(rng, *OTHERS[name], [integers(rng, (3, 50), "int32")])
    many = np.full(70_000, 2**32 - 1)
    assert npusim.run(ops.ReduceSum(), many).outputs[0] == 70_000 * (2**32 - 1)


def test_a_broadcast_or_indexed_int64_keeps_its_high_word():
    rng = np.random.default_rng(3)
    column, x, index = integers(rng, (9, 1)), integers(rng, (9, 4)), rng.integers(0, 4, (9, 3))
    check(rng, ops.Expand((9, 40)), lambda x: x.expand(9, 40), [column])
    check(rng, ops.Mul(), lambda a, b: a * b, [column, np.ones((9, 40), "f4")], gradients=[])
    check(rng, ops.Gather(1), lambda x, index: x.gather(1, index), [x, index])
    for rows in (9, 1):
        given = [x[:rows], index[:rows, :1], column[:rows]]
        check(rng, ops.Scatter(1), lambda x, *rest: x.scatter(1, *rest), given)
        check(rng, ops.Scatter(1, True), lambda x, *rest: x.scatter_add(1, *rest), given)


def test_constants_and_powers_are_exact():
    def result(op, *inputs):
        return npusim.run(op, *map(np.array, inputs)).outputs[0].tolist()

    assert result(ops.Fill((2,), 2**63 - 1, "int64")) == [2**63 - 1] * 2
    assert result(ops.Arange(2**60, 2**60 + 5, 2)) == [2**60, 2**60 + 2, 2**60 + 4]
    assert result(ops.Pow(), [65536, 3, -2, -1, 2], [2, 39, 63, -3, 64]) == [
        *(2**32, 3**39, -(2**63), -1, 0)
    ]
    floats = np.array([2.0**62 * 1.5, -(2.0**63), -3e9, -0.9], "f4")
    assert result(ops.Cast("int64"), floats) == [int(x) for x in floats]


@pytest.mark.parametrize("op", [ops.FloorDiv(), ops.Remainder()])
def test_a_division_by_zero_is_an_error(op):
    with pytest.raises(npusim.Error, match="divided by zero"):
        npusim.run(op, np.array([7, 7]), np.array([1, 0]))


@pytest.mark.parametrize("span", [10, 2**30, 2**45, 2**63 + 2**62])
def test_every_bit_of_a_random_integer_is_random(span):
    low = -(span // 2)
    (drawn,) = npusim.run(RandomIntegers((4000,), low, low + span, 5, "int64")).outputs
    above = np.array([int(n) - low for n in drawn], object)
    assert above.min() >= 0 and above.max() < span and above.max() >= span * 0.9 - 1
    for bit in range(1 if span == 10 else span.bit_length() - 2):
        assert abs((above >> bit & 1).mean() - 0.5) < 0.04


def test_a_tile_kernel_refuses_an_int64_that_it_would_cut():
    class Copy(ops.TileOp):
        def kernel(self, core, x, y):
            for rows in core.share(x.shape[0], 8):
                core.store(y[rows], core.load(x[rows]) + 1)

    x = np.arange(32).reshape(4, 8)
    np.testing.assert_array_equal(npusim.run(Copy(), x, chip=h.GENERATIONS[1]).outputs[0], x + 1)
    with pytest.raises(npusim.Error, match="4294967296.*int32"):
        npusim.run(Copy(), x + 2**32)
