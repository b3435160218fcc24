import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npusim
from npusim import ops
from npusim.isa.dtypes import numpy_dtype
from tests import helpers as h
from tests.ops.operators import checking as c

UNARY = [
    (ops.Neg(), torch.neg),
    (ops.Abs(), torch.abs),
    (ops.Sign(), torch.sign),
    (ops.Round(), torch.round),
    (ops.Round("floor"), torch.floor),
    (ops.Round("ceil"), torch.ceil),
    (ops.Round("trunc"), torch.trunc),
    (ops.Clamp(-1, 0.5), lambda x: x.clamp(-1, 0.5)),
    (ops.Clamp(max=1), lambda x: x.clamp(max=1)),
    (ops.Exp(), torch.exp),
    (ops.Expm1(), torch.expm1),
    (ops.Log(), torch.log),
    (ops.Log1p(), torch.log1p),
    (ops.Sqrt(), torch.sqrt),
    (ops.Rsqrt(), torch.rsqrt),
    (ops.Erf(), torch.erf),
    (ops.Sin(), torch.sin),
    (ops.Cos(), torch.cos),
    (ops.Atan(), torch.atan),
    (ops.Relu(), F.relu),
    (ops.LeakyRelu(0.2), lambda x: F.leaky_relu(x, 0.2)),
    (ops.HardTanh(0, 6), F.relu6),
    (ops.Sigmoid(), torch.sigmoid),
    (ops.Tanh(), torch.tanh),
    (ops.Silu(), F.silu),
    (ops.Gelu(), lambda x: x * torch.special.ndtr(x)),  # F.gelu's infinities differ by the build
    (ops.Gelu("tanh"), lambda x: F.gelu(x, approximate="tanh")),
    (ops.HardSigmoid(), F.hardsigmoid),
    (ops.HardSwish(), F.hardswish),
    (ops.Softplus(), F.softplus),
]
BINARY = [
    (ops.Add(), torch.add),
    (ops.Add(-3), lambda a, b: a - 3 * b),
    (ops.Sub(), torch.sub),
    (ops.Mul(), torch.mul),
    (ops.Div(), torch.div),
    (ops.Maximum(), torch.maximum),
    (ops.Minimum(), torch.minimum),
]


def named(cases):
    return pytest.mark.parametrize("op, reference", cases, ids=[repr(op) for op, _ in cases])


@pytest.mark.parametrize("seed", range(4))
@named(UNARY)
def test_a_function_and_its_gradient(op, reference, seed):
    rng = np.random.default_rng([seed, *repr(op).encode()])
    dtype = h.pick(rng, c.TYPES)
    c.check(rng, op, reference, [c.values(rng, c.some_shape(rng), dtype, 3)], dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@named(UNARY)
def test_infinities_and_nans_go_through_as_in_pytorch(op, reference, dtype):
    x = np.array([*c.SPECIAL, -1, 1, 100, -100, 1e-6, 6e4], numpy_dtype(dtype))
    c.check(np.random.default_rng(0), op, reference, [x[:-1]], gradients=[])


@pytest.mark.parametrize("seed", range(12))
@named(BINARY)
def test_broadcasting_and_its_gradient(op, reference, seed):
    rng = np.random.default_rng([seed, *repr(op).encode()])
    shape = c.some_shape(rng)
    shapes = [shape, c.broadcastable(rng, shape)][:: h.pick(rng, [1, -1])]
    special = seed % 3 == 0
    arrays = [c.values(rng, own, h.pick(rng, c.TYPES), special=special) for own in shapes]
    c.check(rng, op, reference, arrays, [] if special else None, slack=8)


@pytest.mark.parametrize("seed", range(40))
def test_types_are_promoted_as_in_pytorch(seed):
    rng = np.random.default_rng(seed)
    types = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32"]
    a, b = (
        rng.integers(1, 12, h.pick(rng, [(), (3, 5), (5,)])).astype(h.pick(rng, types))
        for _ in range(2)
    )
    a, b = np.asarray(a), h.pick(rng, [np.asarray(b)] * 3 + [2, 2.5, True])
    op, reference = h.pick(rng, [BINARY[0], BINARY[3], BINARY[4]])
    expected = reference(torch.tensor(a), torch.tensor(b) if isinstance(b, np.ndarray) else b)
    c.check(rng, op, lambda *_: expected, [a, b], [], dtype=str(expected.dtype)[6:])


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, -2, 0.5, -0.5, 2.5, 40, None])
def test_powers(exponent):
    rng = np.random.default_rng(0)
    base = c.values(rng, (9, 33), "float32", 0.7)
    other = np.round(c.values(rng, (33,), "float32") * 2) / 2 if exponent is None else exponent
    c.check(rng, ops.Pow(), torch.pow, [base, other], [], slack=8)
    c.check(rng, ops.Pow(), torch.pow, [np.abs(base) + np.float32(0.1), other], slack=8)


def test_powers_at_the_edges():
    edges = np.array([*c.SPECIAL, 1, -1, 2, -3, 0.5], np.float32)
    c.check(np.random.default_rng(0), ops.Pow(), torch.pow, [edges[:, None], edges], [])


@pytest.mark.parametrize("trunc", [False, True])
@pytest.mark.parametrize("dtype, most", [("int32", 2**31 - 1), ("int64", 50), ("float32", 50)])
def test_whole_division(dtype, most, trunc):
    rng, mode = np.random.default_rng(0), "trunc" if trunc else "floor"
    a = rng.integers(-most, most, (40, 1)).astype(dtype)
    b = np.array([1, -1, 2, 3, -7, 10, 1000, 65537, -(2**24) - 2], dtype)
    c.check(rng, ops.FloorDiv(trunc), lambda a, b: a.div(b, rounding_mode=mode), [a, b])
    c.check(rng, ops.Remainder(trunc), torch.fmod if trunc else torch.remainder, [a, b])


@pytest.mark.parametrize("mode", ["eq", "ne", "lt", "le", "gt", "ge"])
@pytest.mark.parametrize("seed", range(3))
def test_comparisons(mode, seed):
    rng = np.random.default_rng(seed)
    shape, dtype = c.some_shape(rng), h.pick(rng, c.TYPES)
    a, b = (
        c.values(rng, s, dtype, special=1).round() for s in (shape, c.broadcastable(rng, shape))
    )
    c.check(rng, ops.Compare(mode), getattr(torch, mode), [np.asarray(a), np.asarray(b)], [])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64"])
def test_logic(dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 200, shape).astype(dtype) for shape in ((7, 40), (40,)))
    a[0], b[::2] = 0, 0
    for mode in ("and", "or", "xor"):
        c.check(rng, ops.Bitwise(mode), getattr(torch, f"bitwise_{mode}"), [a, b], dtype=dtype)
    c.check(rng, ops.Not(), torch.bitwise_not, [a], dtype=dtype)


@pytest.mark.parametrize("seed", range(10))
def test_where(seed):
    rng = np.random.default_rng(seed)
    shape, dtype = c.some_shape(rng), h.pick(rng, c.TYPES)
    condition = np.asarray(rng.random(c.broadcastable(rng, shape)) < 0.5)
    other = h.pick(rng, [c.values(rng, c.broadcastable(rng, shape), dtype), -np.inf])
    arrays = [condition, c.values(rng, shape, dtype, special=0.5), other]
    c.check(rng, ops.Where(), torch.where, arrays, chip=h.tiny("ascend910b2"), slack=4)


@pytest.mark.parametrize("old", ["bool", "uint8", "int8", "int16", "int32", "int64", "float16"])
def test_casts_between_kinds(old):
    rng = np.random.default_rng(0)
    a = (rng.random((5, 37)) * 100).round(1).astype(old)
    for new in ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float16"):
        (b,), _ = h.run(ops.Cast(new), a, chip=c.some_chip(rng))
        assert b.dtype == new and (b == a.astype(new)).all()


# The bounds that docs/operators.md states: relative, and absolute.
ERRORS = [
    (ops.Tanh(), torch.tanh, 20, 2e-6, 0),
    (ops.Sigmoid(), torch.sigmoid, 80, 1e-6, 0),
    (ops.Erf(), torch.erf, 6, 2e-6, 0),
    (ops.Gelu(), F.gelu, 12, 1e-6, 1e-6),
    (ops.Sin(), torch.sin, 1e5, 0, 1e-6),
    (ops.Cos(), torch.cos, 1e5, 0, 1e-6),
    (ops.Atan(), torch.atan, 1e4, 1e-6, 0),
    (ops.Expm1(), torch.expm1, 80, 1e-6, 0),
    (ops.Log1p(), torch.log1p, 0.99, 1e-6, 0),
]


@pytest.mark.parametrize(
    "op, reference, reach, relative, absolute", ERRORS, ids=[repr(e[0]) for e in ERRORS]
)
def test_an_approximated_function_keeps_its_stated_error(op, reference, reach, relative, absolute):
    sizes = np.concatenate([np.geomspace(1e-12, reach, 50_000), np.linspace(0, reach, 50_000)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    (y,) = npusim.run(op, x).outputs
    np.testing.assert_allclose(y, reference(h.double(x)), rtol=relative, atol=absolute)


def test_gelu_of_every_float16_is_within_a_rounding_and_1_5e_5():
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = x[np.isfinite(x)]
    (y,) = npusim.run(ops.Gelu(), x).outputs
    np.testing.assert_allclose(y, F.gelu(h.double(x)), rtol=2**-11, atol=1.5e-5)


@pytest.mark.parametrize("format", ["NHWC", "NC1HWC0", "FRACTAL_Z", "FRACTAL_NZ"])
def test_an_op_alone_keeps_the_format_and_its_zero_padding(format):
    x = c.values(np.random.default_rng(0), (3, 21, 5, 6), "float16")
    spec = h.to_storage(x, format)[1]
    assert npusim.lower(ops.Exp(), spec).outputs == (spec,)
    (y,), _ = h.run(ops.Exp(), x, formats=[format])
    c.assert_close(y, h.double(x).exp())
