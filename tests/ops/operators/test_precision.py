import warnings

import numpy as np
import pytest

import npusim
from npusim import ops
from tests import helpers as h


def hf32(array, bits):
    """Rounded to `bits` of mantissa, ties away from zero, without bit operations."""
    mantissa, exponent = np.frexp(array.astype(np.float64))
    return np.ldexp(
        np.sign(mantissa) * np.floor(np.abs(mantissa) * 2 ** (bits + 1) + 0.5), exponent - bits - 1
    )


def inputs(op, dtype="float32"):
    return h.conv_inputs(np.random.default_rng(0), op, (2, 9, 6, 6), (10, 9, 3, 3), dtype, h.normal)


@pytest.mark.parametrize("mode", ["use_hf32", "allow_fp32_down_precision", 3])
@pytest.mark.parametrize("chip, bits", [("ascend910b2", 11), ("ascend950", 10)])
def test_hf32_rounds_the_inputs_and_differs_from_float32(chip, bits, mode):
    op = ops.ConvolutionBackward(cube_math_type=mode)
    arrays = inputs(op)
    outputs, _ = h.run(op, *arrays, chip=chip)
    rounded, exact = (
        h.conv_gradients(op, *(hf32(a, bits) for a in arrays)),
        h.conv_gradients(op, *arrays),
    )
    for i in (0, 1):
        assert (
            np.abs(outputs[i] - rounded[i]).max()
            < 2e-5
            < 1e-3
            < np.abs(outputs[i] - exact[i]).max()
        )


def test_hf32_ties_go_away_from_zero_and_specials_survive():
    a = np.array([[1 + 2**-12], [-1 - 2**-12], [1 + 2**-13], [np.inf], [np.nan]], "f4")
    (c,) = npusim.run(ops.MatMul(cube_math_type="use_hf32"), a, np.ones((1, 1), "f4")).outputs
    np.testing.assert_array_equal(c[:, 0], [1 + 2**-11, -1 - 2**-11, 1, np.inf, np.nan])


@pytest.mark.parametrize(
    "chip, mode", [("ascend910a", "allow_fp32_down_precision"), ("ascend910b2", "use_fp16")]
)
def test_float32_goes_through_float16(chip, mode):
    op = ops.ConvolutionBackward(cube_math_type=mode)
    arrays = inputs(op)
    (dx, dw, _), _ = h.run(op, *arrays, chip=chip)
    expected = h.conv_gradients(op, *(a.astype("f2") for a in arrays))
    assert dx.dtype == dw.dtype == np.float32 and np.array_equal(dx, dx.astype("f2"))
    np.testing.assert_allclose(dx, expected[0], rtol=2**-11, atol=2e-5)
    np.testing.assert_allclose(dw, expected[1], atol=2e-5)


def test_use_fp16_warns_about_bfloat16():
    op = ops.ConvolutionBackward(cube_math_type="use_fp16")
    with pytest.warns(UserWarning, match="bfloat16"):
        assert (
            npusim.run(op, *inputs(op, "bfloat16"), chip="ascend910a").outputs[0].dtype.name
            == "bfloat16"
        )


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "hifloat8"])
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.filterwarnings("ignore:cube_math_type")
def test_8_bit_results_are_the_exact_ones_rounded_once(dtype, seed):
    rng = np.random.default_rng(seed)
    chip = h.pick(rng, [h.eager, h.tiny])("ascend950")
    arguments, x, w = h.random_conv(rng, chip)
    op = ops.ConvolutionBackward(**arguments, cube_math_type=seed % 4)
    h.assert_gradients(
        op, h.conv_inputs(rng, op, x, w, dtype), chip=chip, formats=h.random_formats(rng, len(x))
    )


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "hifloat8"])
def test_8_bit_inputs_differ_from_float32_by_their_rounding(dtype):
    op = ops.Conv2DBackpropFilter(3)
    arrays = inputs(ops.ConvolutionBackward())
    narrow = [a.astype(h.numpy_dtype(dtype)) for a in arrays]
    (dw,), _ = h.run(op, *narrow[:2], chip="ascend950")
    rounded, exact = (h.conv_gradients(op, *given)[1] for given in (narrow, arrays))
    assert np.abs(dw - rounded).max() < 1e-4 < 0.1 < np.abs(dw - exact).max()


def test_a_chip_without_float32_lowers_bfloat16_too():
    op = ops.ConvolutionBackward(cube_math_type="allow_fp32_down_precision")
    arrays = h.conv_inputs(np.random.default_rng(0), op, (2, 9, 6, 6), (10, 9, 3, 3), "bfloat16")
    assert h.names(h.assert_gradients(op, arrays, chip="ascend910a")).count("Cast") == 5


def test_a_chip_with_float32_but_no_hf32_keeps_float32():
    chip = npusim.load_chip("ascend910b2").replace({"cube.dtypes": ["float16", "float32"]})
    op, a = ops.MatMul(cube_math_type=1), np.full((1, 1), 1 + 2**-20, "f4")
    assert npusim.run(op, a, np.ones_like(a), chip=chip).outputs[0] == a


@pytest.mark.parametrize("mode", range(4))
@pytest.mark.parametrize(
    "dtype, idle", [("float32", ()), ("float16", (3,)), ("float8_e4m3fn", (1, 2, 3))]
)
def test_a_math_type_without_effect_gives_a_warning(mode, dtype, idle):
    spec = npusim.TensorSpec((4, 4), dtype)
    with warnings.catch_warnings(record=True, action="always") as caught:
        npusim.lower(ops.MatMul(cube_math_type=mode), spec, spec, chip="ascend950")
    assert [f"no effect on {dtype}" in str(w.message) for w in caught] == [True] * (mode in idle)


@pytest.mark.parametrize(
    "chip, convolution, product",
    [
        ("ascend910a", "use_fp16", "use_fp16"),
        ("ascend910b2", "use_hf32", "keep_dtype"),
        ("ascend950", "use_hf32", "keep_dtype"),
    ],
)
def test_torch_npu_lowers_float32_convolutions_but_not_matmuls(chip, convolution, product):
    dy, x, w = inputs(ops.ConvolutionBackward())
    for kind, arrays, like in (
        (ops.ConvolutionBackward, (dy, x, w), convolution),
        (ops.MatMul, (x[0], x[1]), product),
    ):
        found, expected = (
            npusim.run(kind(cube_math_type=mode), *arrays, chip=chip).outputs[0]
            for mode in ("torch_npu", like)
        )
        np.testing.assert_array_equal(found, expected)
