"""Simulated times: no shape costs a cliff, and large kernels keep up with the HBM."""

import numpy as np
import pytest

import npusim
from benchmarks import streaming
from npusim import TensorSpec, ops

CASES = list(streaming.cases())


def half(*shape, format=None):
    return TensorSpec(shape, "float16", format)


def after_launch(op, spec, chip="ascend910b2"):
    """In microseconds, and over the time of the input's bytes at the HBM's bandwidth."""
    result = npusim.run(op, spec, chip=chip)
    (kernel,) = result.kernels
    time = streaming.streaming_cycles(kernel) / result.chip.clock_mhz
    return time / (spec.nbytes / result.chip.hbm.bandwidth * 1e6)


@pytest.mark.parametrize("op, specs", CASES, ids=[f"{op.label} {s[0]}" for op, s in CASES])
def test_a_large_kernel_takes_at_most_half_again_its_bytes_time(op, specs):
    long_chains = op.label in ("Gelu", "GeluGrad", "LayerNorm", "LayerNormBetaGammaBackprop")
    most = 1.65 if long_chains and specs[0].dtype == "float16" else 1.5
    assert max(ratio for _, _, ratio in streaming.ratios(op, specs, "ascend910b2")) <= most


def test_sums_with_few_results_use_the_whole_bandwidth():
    assert after_launch(ops.ReduceSum(0), TensorSpec((2**24,), "float32")) < 1.1
    assert after_launch(ops.ReduceSum((0, 2, 3)), half(32, 64, 112, 112)) < 1.1


@pytest.mark.parametrize(
    "op, spec, sizes, chip",
    [
        (ops.ReduceSum(0), lambda c: half(100_000, c), (3, 16, 17, 32), "ascend910b2"),
        (ops.ReduceSum(1), lambda c: half(100_003, c), (3, 17, 32), "ascend910b2"),
        (ops.ReduceSum((0, 1, 2)), lambda c: half(8, 128, 128, c), (24, 32), "ascend950"),
        (ops.Transpose((1, 0, 2)), lambda c: half(1024, 256, c), (1, 2, 3, 16), "ascend910b2"),
        (ops.TransData("NC1HWC0"), lambda c: half(16, c, 112, 112), (16, 17, 32), "ascend910b2"),
        (ops.Softmax(), lambda c: half(200_000, c), (2, 7, 17, 32), "ascend910b2"),
    ],
)
def test_a_ragged_or_tiny_size_is_no_slower_than_a_larger_whole_one(op, spec, sizes, chip):
    *smaller, largest = (npusim.run(op, spec(c), chip=chip).cycles for c in sizes)
    assert max(smaller) <= 1.05 * largest


@pytest.mark.parametrize("channels", [3, 17, 24])
@pytest.mark.parametrize("formats", [("NHWC", "NC1HWC0"), ("NC1HWC0", "NHWC")])
def test_ragged_channels_last_cost_no_cliff(formats, channels):
    def time_us(count):
        shape = (16, 128, 128, count) if formats[0] == "NHWC" else (16, count, 128, 128)
        spec = npusim.TensorSpec(shape, "float16", formats[0])
        return npusim.run(ops.TransData(formats[1]), spec).time_us

    assert time_us(channels) < 2 * time_us(32)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_ragged_channels_last_keep_their_values(dtype):
    x = np.random.default_rng(0).standard_normal((2, 48, 48, 17)).astype(dtype)
    spec = npusim.TensorSpec(x.shape, dtype, "NHWC")
    there = npusim.lower(ops.TransData("NC1HWC0"), spec)
    (blocked,) = npusim.run(there, x, check=True).outputs
    np.testing.assert_array_equal(
        blocked, npusim.isa.pack(x.transpose(0, 3, 1, 2), there.outputs[0])
    )
    back = npusim.lower(ops.TransData("NHWC"), there.outputs[0])
    np.testing.assert_array_equal(npusim.run(back, blocked, check=True).outputs[0], x)
