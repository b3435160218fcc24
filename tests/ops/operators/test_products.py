"""Grouped and quantised matmuls, and the quantising of activations."""

import ml_dtypes
import numpy as np
import pytest
import torch

import npusim
from npusim import TensorSpec, ops
from tests.helpers import GENERATIONS

E4M3, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
ENDS = [[40, 80, 120, 150], [0, 149, 149, 150], [3, 3, 20, 101], [0, 0, 0, 0]]


def run(op, *inputs, chip="ascend910b2", **options):
    """What it runs for the timed groups passes the strict checker too."""
    chip = npusim.load_chip(chip).replace({"cube.cores": 3, "vector.cores": 6})
    assert npusim.check(npusim.lower(op, *inputs, chip=chip, **options), strict=True) == []
    return npusim.run(op, *inputs, chip=chip, **options).outputs


def whole(seed, shape, dtype, most=4):
    return np.random.default_rng(seed).integers(-most, most, shape).astype(dtype)


def by_groups(x, w, ends):
    y = np.zeros((len(x), w.shape[2]))
    for group, (start, stop) in enumerate(zip([0, *ends], ends, strict=False)):
        y[start:stop] = x[start:stop].astype(float) @ w[group].astype(float)
    return y


def nibbles(codes):
    return ((codes[..., ::2] & 15) | (codes[..., 1::2] & 15) << 4).astype(np.uint8)


@pytest.mark.parametrize("chip", GENERATIONS)
@pytest.mark.parametrize("ends", ENDS, ids=str)
def test_groups_follow_their_values_whichever_are_timed(chip, ends):
    x, w, dy = (whole(1, s, "float16") for s in ((150, 100), (4, 100, 72), (150, 72)))
    given, tiling = np.array(ends, "int32"), {"m": 32, "n": 64, "k": 64}
    for op, weights in (
        (ops.GroupedMatMul(), w),
        (ops.GroupedMatMul(True, nominal=ends), w.swapaxes(1, 2).copy()),
    ):
        (y,) = run(op, x, weights, given, chip=chip, tiling=tiling)
        np.testing.assert_array_equal(y, by_groups(x, w, ends))
    for op in (ops.GroupedOuter(), ops.GroupedOuter(nominal=ends)):
        (dw,) = run(op, x, dy, given.astype("int64"), chip=chip, tiling=tiling)
        for group, (start, stop) in enumerate(zip([0, *ends], ends, strict=False)):
            np.testing.assert_array_equal(dw[group], x[start:stop].T.astype(float) @ dy[start:stop])


def test_time_follows_the_nominal_groups_and_never_the_values():
    x, w = whole(0, (64, 512), "float16"), whole(0, (8, 512, 512), "float16")
    even, uneven = (np.array(own, "int32") for own in (range(8, 72, 8), [64] * 8))
    results = [npusim.run(ops.GroupedMatMul(), x, w, ends) for ends in (even, uneven)]
    assert results[0].cycles == results[1].cycles and results[0].kernels[0].macs == 64 * 512**2
    (one,) = npusim.run(ops.GroupedMatMul(nominal=[64] * 8), x, w, uneven).kernels
    assert one.hbm_bytes < results[0].kernels[0].hbm_bytes / 4


def test_a_saved_program_refuses_other_groups_than_it_was_written_for(tmp_path):
    x, w = whole(0, (4, 16), "float16"), whole(0, (2, 16, 16), "float16")
    even, uneven = np.array([2, 4], "int32"), np.array([1, 4], "int32")
    npusim.lower(ops.GroupedMatMul(), x, w, even).save(tmp_path / "p.npu")
    program = npusim.load_program(tmp_path / "p.npu")
    np.testing.assert_array_equal(npusim.run(program, x, w, even).outputs[0], by_groups(x, w, even))
    with pytest.raises(npusim.Error, match="written out for others"):
        npusim.run(program, x, w, uneven)
    for ends in ([3, 2], [-1, 2], [2, 5]):
        with pytest.raises(npusim.Error, match="must rise from 0 to at most 4"):
            npusim.run(ops.GroupedMatMul(), x, w, np.array(ends, "int32"))


@pytest.mark.parametrize("chip", GENERATIONS)
@pytest.mark.parametrize("m, k, n", [(1, 1, 1), (33, 1100, 70), (130, 64, 260)])
def test_integer_products_are_exact(chip, m, k, n):
    a, b = whole(0, (m, k), "int8", 128), whole(1, (k, n), "int8", 128)
    a[0], b[:, 0] = -128, -127  # past what float32 holds
    expected = torch.from_numpy(a).int() @ torch.from_numpy(b).int()
    np.testing.assert_array_equal(run(ops.IntMatMul(), a, b, chip=chip)[0], expected)
    op = ops.QuantMatMul(True, dtype="int32")
    np.testing.assert_array_equal(run(op, a, b.T.copy(), chip=chip)[0], expected)


def test_int4_is_exact_and_twice_as_fast_as_int8_where_the_cube_has_it():
    a, b = whole(0, (20, 330), "int8", 8), whole(1, (50, 330), "int8", 8)
    op = ops.QuantMatMul(True, dtype="int32", packed="int4")
    np.testing.assert_array_equal(run(op, nibbles(a), nibbles(b))[0], a.astype(int) @ b.T)
    four = npusim.run(op, *[TensorSpec((2048, 2048), "uint8")] * 2).kernels[0]
    eight = npusim.run(ops.IntMatMul(), *[TensorSpec((2048, 2048), "int8")] * 2).kernels[0]
    assert four.macs == 2 * eight.macs and four.energy["cube"] < 1.1 * eight.energy["cube"]
    assert four.busy["cube"] * four.cores == pytest.approx(eight.busy["cube"] * eight.cores, 0.1)
    with pytest.raises(npusim.Error, match="ascend950 takes .*mxfp4.*not int4"):
        run(op, nibbles(a), nibbles(b), chip="ascend950")


@pytest.mark.parametrize("chip", GENERATIONS)
@pytest.mark.parametrize("kind", ["int8", "weights", "int4 weights"])
@pytest.mark.parametrize("ends", [None, [0, 37, 69]], ids=["dense", "grouped"])
def test_scaled_products_are_within_one_rounding(chip, kind, ends):
    rng, groups = np.random.default_rng(0), 3 if ends else 1
    w = whole(1, (groups, 90, 202), "int8", 8 if "int4" in kind else 128)
    x = whole(2, (70, 202), "int8" if kind == "int8" else "float16", 16)
    w_scale, bias = rng.random((2, groups, 90), "float32") / 100
    x_scale = rng.random((70, 1), "float32")
    expected = by_groups(x, w.swapaxes(1, 2) * w_scale[:, None], ends or [70]) * x_scale
    expected += by_groups(np.ones((70, 1)), bias[:, None], ends or [70])
    op = ops.QuantMatMul(True, "float16", "int4" if "int4" in kind else "")
    w = nibbles(w) if op.packed else w
    inputs = (
        (w, w_scale, x_scale, bias, np.array(ends, "int32"))
        if ends
        else (w[0], w_scale, x_scale, bias)
    )
    np.testing.assert_allclose(run(op, x, *inputs, chip=chip)[0], expected, 2**-10, 1e-5)


@pytest.mark.parametrize("dtype", [E4M3, ml_dtypes.float8_e5m2])
def test_8_bit_floats_take_one_scale_each(dtype):
    x, w = whole(0, (20, 70), "float32").astype(dtype), whole(1, (70, 40), "float32").astype(dtype)
    scales = np.float32(0.5), np.float32(3)
    (y,) = run(ops.QuantMatMul(), x, w, *scales, chip="ascend950")
    np.testing.assert_array_equal(y, x.astype(float) @ w.astype(float) * 1.5)


@pytest.mark.parametrize(
    "chip, dtype, most", [*((c, "int8", 127) for c in GENERATIONS), ("ascend950", E4M3, 448)]
)
def test_dynamic_quantisation_scales_each_row_and_keeps_zeros(chip, dtype, most):
    x = np.random.default_rng(0).standard_normal((37, 333)).astype("float16")
    x[5] = 0
    y, scale = run(ops.DynamicQuant(dtype), x, chip=chip)
    expected = np.abs(x).max(1, keepdims=True).astype("float32") / most
    np.testing.assert_allclose(scale, np.where(expected, expected, 1), 2e-7)
    scaled = x / scale
    np.testing.assert_array_equal(y, (np.rint(scaled) if dtype == "int8" else scaled).astype(dtype))


def mx(x, kind):
    """By the OCP specification: the elements, and the exponents of their scales."""
    dtype, most = (E4M3, 448) if kind == "mxfp8" else (E2M1, 6)
    blocks = x.astype(float).reshape(len(x), -1, 32)
    with np.errstate(divide="ignore"):
        largest = np.floor(np.log2(np.abs(blocks).max(2, keepdims=True)))
    exponents = np.maximum(largest - np.floor(np.log2(most)), -127)
    return (blocks / 2**exponents).clip(-most, most).astype(dtype), exponents


@pytest.mark.parametrize("kind", ["mxfp8", "mxfp4"])
@pytest.mark.parametrize("k", [32, 1184])
def test_mx_types_follow_the_ocp_specification(kind, k):
    rng = np.random.default_rng(0)
    x, w = (
        rng.standard_normal((n, k), "float32") * 2.0 ** rng.integers(-9, 9, (n, 1))
        for n in (21, 50)
    )
    x, w = x.astype("float16"), w.astype("float32")
    x[3] = 0
    found, values = [], []
    for own in (x, w):
        (codes, scales), (elements, exponents) = (
            run(ops.MxQuant(kind), own, chip="ascend950"),
            mx(own, kind),
        )
        bits = elements.view("uint8").reshape(own.shape)
        np.testing.assert_array_equal(codes, bits if kind == "mxfp8" else nibbles(bits))
        np.testing.assert_array_equal(scales, exponents[..., 0] + 127)
        found.append((codes, scales))
        values.append((elements.astype(float) * 2**exponents).reshape(own.shape))
    (a, a_scales), (b, b_scales) = found
    (y,) = run(ops.QuantMatMul(True, packed=kind), a, b, b_scales, a_scales, chip="ascend950")
    room = np.abs(values[0]) @ np.abs(values[1]).T
    assert (np.abs(y - values[0] @ values[1].T) <= 1e-6 * room).all()


@pytest.mark.parametrize(
    "op, specs, message",
    [
        (ops.GroupedMatMul(), "4x8:float16 2x8x8:float16 3:int32", "each of the 2 groups"),
        (ops.GroupedMatMul(), "4x8:float16 2x9x8:float16 2:int32", "needs 8 along the summed"),
        (ops.QuantMatMul(), "4x8:int8 8x8:float16", "w is float16, but must be int8 or"),
        (ops.QuantMatMul(), "4x8:int8 8x6:int8 4:float32", r"w_scale is .* one float, or \(6,\)"),
        (ops.QuantMatMul(True, packed="mxfp8"), "4x32:uint8 8x32:uint8", "w_scale is missing"),
        (ops.MxQuant(), "4x33:float16", "a multiple of 32"),
    ],
)
def test_bad_operands_are_refused(op, specs, message):
    pairs = (word.split(":") for word in specs.split())
    with pytest.raises(npusim.Error, match=message):
        npusim.run(
            op, *(TensorSpec([*map(int, shape.split("x"))], dtype) for shape, dtype in pairs)
        )


@pytest.mark.parametrize("chip", GENERATIONS)
@pytest.mark.parametrize("packed", ["", "int4"])
def test_a_few_rows_meet_raw_weights_as_integer_terms_within_one_rounding(chip, packed):
    rng, most = np.random.default_rng(0), 8 if packed else 128
    x = (rng.standard_normal((5, 330)) * 10.0 ** np.arange(-6, 4, 2)[:, None]).astype("float16")
    x[1], w = 0, whole(1, (70, 330), "int8", most)
    scales, bias = rng.random((2, 70), "float32") / most
    op, given = ops.QuantMatMul(True, "float16", packed), nibbles(w) if packed else w
    (y,) = run(op, x, given, scales, None, bias, chip=chip)
    expected = x.astype(float) @ w.T * scales + bias
    room = 2**-11 * np.abs(expected) + 2**-19 * np.abs(x).max(1, keepdims=True) * 330**0.5 + 1e-7
    assert (np.abs(y - expected) <= room).all()
    x[2, 7] = np.inf
    (y,) = run(op, x, given, scales, chip=chip)
    assert np.isfinite(y[[0, 1, 3, 4]]).all() and (
        chip == "ascend910a" or not np.isfinite(y[2]).any()
    )


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda core, x: core.unpack(x, ["int4"]), "unpack takes uint8"),
        (lambda core, x: core.pack(x, ["int4"]), "unknown kind"),
        (lambda core, x: core.matmul(x, x.T, packed=["int4"]), "unknown packed"),
        (lambda core, x: core.matmul(x, x.T, packed="mxfp4"), "8 elements, but mxfp4 needs a"),
        (lambda core, x: core.matmul(x, x.T, packed="mxfp4", scales=x), "scales is one tile"),
        (lambda core, x: core.matmul(x, x.T, scales=(x, x)), "which need packed"),
    ],
)
def test_packed_tiles_are_refused_plainly(call, message):
    class Kernel(ops.TileOp):
        def kernel(self, core, x, y):
            core.store(y, call(core, core.load(x)))

    with pytest.raises(npusim.Error, match=message):
        npusim.run(Kernel(), npusim.TensorSpec((4, 4), "uint8"), chip="ascend950")
