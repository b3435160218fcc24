"""The instructions for 4-bit elements and scales, against ml_dtypes and NumPy."""

import ml_dtypes
import numpy as np
import pytest

import npusim

RNG = np.random.default_rng(0)


def program(tmp_path, chip, tensors, unit, *lines):
    text = f'npusim 1\nchip {chip}\n{tensors}\nkernel "Test" unit={unit}\ncore 0\n'
    (tmp_path / "test.npu").write_text(text + "\nbarrier\n".join(lines))
    return npusim.load_program(tmp_path / "test.npu")


@pytest.mark.parametrize("kind", ["int4", "mxfp4"])
def test_packing_rounds_to_even_and_saturates(tmp_path, kind):
    tensors = "input x shape=128 dtype=float16\noutput y shape=128 dtype=float16"
    lines = f"vpack ub[256] ub float16 {kind} 128", f"vunpack ub[512] ub[256] float16 {kind} 128"
    own = program(
        tmp_path, "ascend950", tensors, "vector", "copy ub x 256", *lines, "copy y ub[512] 256"
    )
    x = np.arange(-16, 16, 0.25, dtype="float16")
    e2m1 = x.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype("float16")
    expected = np.rint(x).clip(-8, 7) if kind == "int4" else e2m1
    np.testing.assert_array_equal(npusim.run(own, x).outputs[0], expected)


def product(tmp_path, chip, dtype, tensors, *lines):
    """Of a and b, each 16 rows of 32 bytes."""
    operands = "".join(f"input {name} shape=16,32 dtype={dtype}\n" for name in "ab")
    loads = "copy l0a a 512", "copy l0b b 512"
    return program(tmp_path, chip, operands + tensors, "cube", *loads, *lines)


def scaled(tmp_path, dtype, by_column):
    return product(
        tmp_path,
        "ascend910b2",
        "int8",
        f"input scales shape=16 dtype=float32\noutput y shape=16,16 dtype={dtype}",
        "copy l1 scales 64",
        "mmad l0c l0a l0b int8 16 16 32",
        f"fixpipe_scaled y l0c {dtype} 16 16 64 dst_stride={16 * np.dtype(dtype).itemsize} "
        f"src_dtype=int32 scales=l1 by_column={by_column}",
    )


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("by_column", [False, True])
def test_fixpipe_scales_the_sums_by_ten_bits_of_mantissa(tmp_path, dtype, by_column):
    a, b = RNG.integers(-128, 128, (2, 16, 32), "int8")
    scales = RNG.uniform(0.002, 0.008, 16).astype("float32")
    kept = scales.astype("float16").astype("float32")
    values = (a.astype(int) @ b.T).astype("float32") * (kept if by_column else kept[0])
    expected = np.rint(values).clip(-128, 127) if dtype == "int8" else values
    (y,) = npusim.run(scaled(tmp_path, dtype, by_column), a, b, scales).outputs
    np.testing.assert_array_equal(y, expected.astype(dtype))


def test_the_910b_makes_no_float32_of_scaled_integer_sums(tmp_path):
    with pytest.raises(npusim.Error, match="float16.*int8"):
        npusim.run(scaled(tmp_path, "float32", False))


def with_mx(tmp_path, chip):
    return product(
        tmp_path,
        chip,
        "uint8",
        "input scales shape=16,32 dtype=uint8\noutput y shape=16,16 dtype=float32",
        "copy l1 scales 512",
        "load_scales l0a l1 16 2 512",
        "load_scales l0b l1 16 2 512 first_col=5",
        "mmad l0c l0a l0b mxfp4 16 16 64",
        "fixpipe y l0c float32 16 16 64 dst_stride=64",
    )


def test_mx_elements_count_times_their_scales(tmp_path):
    codes = RNG.integers(0, 16, (2, 16, 64), "uint8")
    scales = RNG.integers(125, 129, (16, 32), "uint8")
    factors = scales.view(ml_dtypes.float8_e8m0fnu).astype(float).repeat(32, axis=1)
    a, b = codes.view(ml_dtypes.float4_e2m1fn).astype(float)
    expected = (a * factors[:, :64]) @ (b * factors[:, 5 * 32 : 7 * 32]).T
    stored = codes[..., 0::2] | codes[..., 1::2] << 4
    (y,) = npusim.run(with_mx(tmp_path, "ascend950"), *stored, scales).outputs
    np.testing.assert_array_equal(y, expected)
    with pytest.raises(npusim.Error, match="MX types"):
        npusim.run(with_mx(tmp_path, "ascend910b2"))
