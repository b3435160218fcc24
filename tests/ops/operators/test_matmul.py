import numpy as np
import pytest

import npusim
from npusim import TensorSpec, ops
from tests import helpers as h


@pytest.mark.parametrize("seed", range(70))
def test_matmul_matches_pytorch(seed):
    rng = np.random.default_rng(seed)
    chip, transposed = h.some_chip(rng), (rng.random(2) < 0.5).tolist()
    m, k, n = rng.choice([1, 5, 16, 33, 70], 3).tolist()
    batches = h.pick(rng, [((), ()), ((), ()), ((3,), (3,)), ((2,), ()), ((2, 1), (3,))])
    dtype, make = h.some_dtype(rng, chip), h.integers if seed % 2 else h.normal
    a, b = make(rng, (*batches[0], m, k), dtype), make(rng, (*batches[1], k, n), dtype)
    given = [x.swapaxes(-1, -2) if t else x for x, t in zip((a, b), transposed, strict=True)]
    formats = [h.pick(rng, [None, None, "FRACTAL_NZ"]) for _ in range(2)]
    (c,), result = h.run(ops.MatMul(*transposed), *given, chip=chip, formats=formats)
    expected = (h.double(a) @ h.double(b)).numpy()
    assert c.dtype == a.dtype and sum(kernel.macs for kernel in result.kernels) == c.size * k
    if make is h.integers:
        h.assert_exact(c, expected)
    else:
        h.assert_rounded(c, expected, (h.double(a).abs() @ h.double(b).abs()).numpy(), k)


def test_an_empty_sum_is_zero():
    (c,) = npusim.run(ops.MatMul(), np.ones((3, 0), "f2"), np.ones((0, 4), "f2")).outputs
    h.assert_exact(c, np.zeros((3, 4)))


def test_only_a_chip_without_nd2nz_needs_transdata():
    specs = [TensorSpec((64, 64), "float16")] * 2
    assert h.names(npusim.lower(ops.MatMul(), *specs)) == ["MatMul"]
    on_910a = h.names(npusim.lower(ops.MatMul(), *specs, chip="ascend910a"))
    assert on_910a == ["TransData", "TransData", "MatMul", "TransData"]


@pytest.mark.parametrize("resident", ["none", "a", "b"])
def test_a_forced_tiling_is_used_and_changes_no_number(resident):
    rng = np.random.default_rng(0)
    a, b = h.integers(rng, (100, 200)), h.integers(rng, (200, 90))
    tiling = {"m": 32, "n": 48, "k": 16, "k_l1": 64, "resident": resident, "cores": 2}
    (c,), result = h.run(ops.MatMul(), a, b, tiling=tiling, chip=h.eager("ascend910b2"))
    h.assert_exact(c, h.double(a) @ h.double(b))
    assert result.kernels[0].tiling == tiling | {"split_k": 1}


def test_a_filter_gradient_says_why_it_keeps_no_operand_in_l1():
    specs = [TensorSpec(s, "float16") for s in ((1, 16, 4, 4), (1, 16, 4, 4), (16, 16, 1, 1))]
    with pytest.raises(npusim.Error, match=r"resident is 'a'.* only 'none'.*dx\.resident"):
        npusim.lower(ops.ConvolutionBackward(), *specs, tiling={"resident": "a"})


def test_larger_buffers_give_larger_tiles():
    specs = [TensorSpec((2048, 2048), "float16")] * 2
    small = npusim.load_chip("ascend910b2").replace({"l0c.size": "16KiB"})
    few, many = (
        npusim.run(ops.MatMul(), *specs, chip=chip).kernels[0].tiling
        for chip in (small, "ascend910b2")
    )
    assert few["m"] * few["n"] * 4 <= 16384 < many["m"] * many["n"] * 4
