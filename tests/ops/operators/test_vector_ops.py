import numpy as np
import pytest
import torch

import npusim
from npusim import TensorSpec, ops
from tests import helpers as h

DTYPES = ["float16", "bfloat16", "float32", "float8_e4m3fn"]
RANKS = {
    "NC1HWC0": 4,
    "NDC1HWC0": 5,
    "FRACTAL_Z": 4,
    "FRACTAL_Z_3D": 5,
    "FRACTAL_Z_C04": 4,
    "FRACTAL_NZ": 3,
}


def chip_for(rng):
    return h.pick(rng, [npusim.load_chip, h.eager, h.tiny, h.tiny])(h.pick(rng, h.GENERATIONS))


def some_shape(rng, rank, most=6000):
    while True:
        shape = tuple(int(n) for n in rng.choice([1, 1, 2, 3, 5, 16, 17, 40, 130], rank))
        if np.prod(shape) <= most:
            return shape


def fractal_case(rng):
    format = h.pick(rng, list(RANKS))
    shape, groups = list(some_shape(rng, RANKS[format], 3000)), 1
    if format == "FRACTAL_Z_C04":
        shape[1] = int(rng.integers(1, 5))
    elif "FRACTAL_Z" in format and rng.random() < 0.6:
        groups = h.pick(rng, [2, 3, 20])
        shape = [groups * min(shape[0], 5), min(shape[1], 24), *(min(n, 3) for n in shape[2:])]
    return format, tuple(shape), groups


@pytest.mark.parametrize("seed", range(60))
def test_transdata_packs_and_unpacks(seed):
    rng = np.random.default_rng(seed)
    (format, shape, groups), chip = fractal_case(rng), chip_for(rng)
    a = h.normal(rng, shape, h.pick(rng, DTYPES))
    plain = h.pick(
        rng, {3: ["ND"], 4: ["NCHW", "NHWC"], 5: ["NCDHW", "NDHWC", "DHWCN"]}[len(shape)]
    )
    for source, target in ((plain, format), (format, plain)):
        (b,), result = h.run(
            ops.TransData(target, groups), a, chip=chip, formats=[source], groups=groups
        )
        h.assert_exact(b, a)
        assert h.names(result) == ["TransData"]


@pytest.mark.parametrize("seed", range(50))
def test_cast_rounds_like_ml_dtypes_in_any_format(seed):
    rng = np.random.default_rng(seed)
    format, shape, groups = fractal_case(rng)
    format = format if seed % 3 else None
    a, dtype = h.normal(rng, shape, h.pick(rng, DTYPES)), h.pick(rng, DTYPES)
    (b,), result = h.run(ops.Cast(dtype), a, chip=chip_for(rng), formats=[format], groups=groups)
    assert b.dtype.name == dtype and "Cast" in h.names(result)
    h.assert_exact(b, a)


def test_unpacking_three_channels_is_no_slower_than_sixteen():
    three, sixteen = (
        npusim.run(ops.TransData("NCHW"), TensorSpec((8, c, 224, 224), "float16", "NC1HWC0"))
        for c in (3, 16)
    )
    assert three.cycles <= sixteen.cycles


def test_only_the_910a_saturates():
    a = np.array([1e6, -1e6, 65519, 1 + 2**-11, 1 + 3 * 2**-11], np.float32)
    (b,) = npusim.run(ops.Cast("float16"), a).outputs
    assert b.tolist() == [np.inf, -np.inf, 65504, 1, 1 + 2**-9]
    (b,) = npusim.run(ops.Cast("float16"), a, chip="ascend910a").outputs
    assert b.tolist() == [65504, -65504, 65504, 1, 1 + 2**-9]


@pytest.mark.parametrize("seed", range(40))
def test_transpose_and_tile_match_numpy(seed):
    rng = np.random.default_rng(seed)
    a, chip = (
        h.normal(rng, some_shape(rng, rng.integers(0, 6)), h.pick(rng, DTYPES)),
        h.some_chip(rng),
    )
    perm, reps = rng.permutation(a.ndim).tolist(), rng.integers(1, 3, rng.integers(1, 4)).tolist()
    h.assert_exact(h.run(ops.Transpose(perm), a, chip=chip)[0][0], a.transpose(perm))
    h.assert_exact(h.run(ops.Tile(reps), a, chip=chip)[0][0], np.tile(a, reps))


@pytest.mark.parametrize("seed", range(50))
def test_reduce_sum_matches_pytorch(seed):
    rng = np.random.default_rng(seed)
    a = h.integers(rng, some_shape(rng, rng.integers(1, 6)), h.pick(rng, DTYPES[:3]), 50)
    axes = [axis for axis in range(a.ndim) if rng.random() < 0.6] or [-1]
    formats = ["NC1HWC0"] if a.ndim == 4 and seed % 2 else None
    (b,), _ = h.run(ops.ReduceSum(axes), a, chip=h.some_chip(rng), formats=formats)
    h.assert_exact(b, h.double(a).sum(axes))


@pytest.mark.parametrize("seed", range(40))
def test_dilation_matches_a_strided_assignment(seed):
    rng = np.random.default_rng(seed)
    rank = h.pick(rng, [1, 2, 2, 3])
    a = h.normal(
        rng,
        (2, h.pick(rng, [1, 17]), *rng.integers(3, 7 if rank == 3 else 14, rank)),
        h.pick(rng, DTYPES),
    )
    steps, pads = rng.integers(1, 4, rank), rng.integers(-1, 4, (rank, 2))
    spread = torch.zeros(
        (*a.shape[:2], *((a.shape[2:] - np.ones(rank, int)) * steps + 1)), dtype=torch.float64
    )
    spread[(..., *(slice(None, None, step) for step in steps))] = h.double(a)
    op = ops.Dilation(steps, pads.ravel())
    (b,), _ = h.run(op, a, chip=chip_for(rng), formats=h.random_formats(rng, a.ndim)[:1])
    h.assert_exact(b, torch.nn.functional.pad(spread, pads[::-1].ravel().tolist()))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (33, 1001)])
def test_fill(shape, dtype):
    (b,), _ = h.run(ops.Fill(shape, 0.3, dtype), chip=h.tiny("ascend910b2"))
    h.assert_exact(b, np.full(shape, 0.3))


def test_fill_keeps_the_sign_of_zero():
    signs = [
        np.signbit(npusim.run(ops.Fill(4, zero, "float16")).outputs[0][0]) for zero in (0.0, -0.0)
    ]
    assert signs == [False, True]


def test_a_fractal_input_gives_a_fractal_result():
    spec = TensorSpec((2, 20, 5, 5), "float32", "NC1HWC0")
    for op in (ops.Cast("float16"), ops.Dilation(2), ops.Tile(2), ops.Transpose((1, 0, 2, 3))):
        assert npusim.lower(op, spec).outputs[0].format == "NC1HWC0"
