"""What the tiler finds for hard shapes, and what a user may ask of it."""

import numpy as np
import pytest
import torch

import npusim
from npusim import TensorSpec, ops
from npusim.cli.workloads import tiling_from
from tests.helpers import GENERATIONS, eager, integers, names, run

DX, DW = (True, False, False), (False, True, False)


def half(*shapes):
    return [TensorSpec(shape, "float16") for shape in shapes]


def cube_kernels(op, *shapes, **options):
    return [k for k in npusim.run(op, *half(*shapes), **options).kernels if k.unit != "vector"]


def cube_us(op, *shapes, **options):
    return sum(kernel.time_us for kernel in cube_kernels(op, *shapes, **options))


@pytest.mark.parametrize("chip", GENERATIONS)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_long_sum_is_split_within_one_kernel(chip, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-1, 2, (9001, side)).astype(dtype) for side in (40, 24))
    op = ops.MatMul(transpose_a=True, cube_math_type="allow_fp32_down_precision")
    (c,), result = run(op, a, b, chip=eager(chip), tiling={"m": 48, "n": 32})
    (kernel,) = (kernel for kernel in result.kernels if kernel.name == "MatMul")
    assert kernel.tiling["split_k"] > 1 and "MemSet" not in names(result)
    assert np.array_equal(c, (torch.tensor(a).double().T @ torch.tensor(b).double()).numpy())


def test_a_split_sum_is_faster_and_a_deterministic_one_is_not_split():
    op, shapes = ops.MatMul(transpose_a=True), ((100352, 384), (100352, 96))
    assert cube_us(op, *shapes) < 0.6 * cube_us(op, *shapes, tiling={"split_k": 1})
    shapes = (50000, 64, 1, 1), (50000, 8, 2, 2), (64, 8, 2, 2)
    for deterministic in (False, True):
        op = ops.ConvolutionBackward(output_mask=DW, deterministic=deterministic)
        (kernel,) = cube_kernels(op, *shapes)
        assert (kernel.name, kernel.tiling["split_k"] == 1) == ("MatMul", deterministic)


def test_tiles_are_walked_in_bands_that_fit_l2():
    chip = npusim.load_chip("ascend910b2")
    small = chip.replace({"l2.size": "32MiB"})
    fitting, banded = (
        cube_kernels(ops.MatMul(), (4096, 4096), (4096, 8192), chip=c)[0] for c in (chip, small)
    )
    assert banded.time_us < 1.15 * fitting.time_us and banded.hbm_bytes > fitting.hbm_bytes


def test_bands_change_no_number():
    rng = np.random.default_rng(1)
    a, b = integers(rng, (200, 96), "float16"), integers(rng, (96, 500), "float16")
    chip = eager("ascend910b2").replace({"l2.size": "64KiB", "cube.cores": 2})
    (c,), _ = run(ops.MatMul(), a, b, chip=chip, tiling={"m": 32, "n": 32})
    assert np.array_equal(c, (a.astype("f8") @ b.astype("f8")).astype("float16"))


def test_a_patch_embeddings_dw_loads_only_the_rows_that_it_needs():
    op = ops.ConvolutionBackward(stride=16, output_mask=DW)
    patches = cube_us(op, (32, 768, 14, 14), (32, 3, 224, 224), (768, 3, 16, 16))
    padded = cube_us(
        ops.MatMul(transpose_a=True), (6272, 768), (6272, 16 * 256)
    )  # 3 channels to 16
    assert patches < 2 * padded


def test_a_depthwise_dx_on_a_small_map_takes_far_less_than_eight_times_the_work():
    def dx_us(channels, side):
        op = ops.ConvolutionBackward(padding=3, groups=channels, output_mask=DX)
        return cube_us(op, *[(32, channels, side, side)] * 2, (channels, 1, 7, 7))

    assert dx_us(768, 7) < 0.5 * dx_us(96, 56)


CASES = [
    (ops.MatMul(), (2048, 2048), (2048, 2048)),
    (ops.MatMul(), (32, 4096), (4096, 4096)),
    (ops.MatMul(transpose_a=True), (30000, 200), (30000, 72)),
    (ops.Convolution(2, 1), (8, 64, 57, 57), (96, 64, 3, 3)),
    (
        ops.ConvolutionBackward(2, 1, output_mask=DX),
        (8, 96, 28, 28),
        (8, 64, 56, 56),
        (96, 64, 3, 3),
    ),
    (ops.ConvolutionBackward(1, 1, output_mask=DW), *[(32, 512, 7, 7)] * 2, (512, 512, 3, 3)),
]


@pytest.mark.parametrize("case", CASES)
def test_tuning_gains_little_and_a_reported_tiling_gives_the_same_kernel(case):
    found = [cube_kernels(*case, tiling=tiling)[0] for tiling in (None, "tuned", {"n": 48})]
    assert found[1].cycles <= found[0].cycles < 1.15 * found[1].cycles
    for kernel in found:
        (again,) = cube_kernels(*case, tiling=kernel.tiling)
        assert (again.cycles, again.tiling) == (kernel.cycles, kernel.tiling)


def test_dx_and_dw_take_tilings_of_their_own():
    op, shapes = ops.ConvolutionBackward(padding=1), (*[(8, 128, 16, 16)] * 2, (128, 128, 3, 3))
    tiling = tiling_from(["cores=5", "dx.n=32", "dw.m=48", "dw.cores=7"])
    dx, dw = (kernel.tiling for kernel in cube_kernels(op, *shapes, tiling=tiling))
    assert (dx["n"], dw["m"]) == (32, 48) and dx["cores"] <= 5 < dw["cores"] <= 7
    with pytest.raises(npusim.Error, match="tiling dx is 3, but must be a dict"):
        cube_kernels(op, *shapes, tiling={"dx": 3})
    with pytest.raises(npusim.Error, match="unknown tiling key 'dx'"):
        cube_kernels(ops.MatMul(), (16, 16), (16, 16), tiling={"dx": {}})


def test_a_network_and_a_sweep_are_tuned(tmp_path):
    op, specs = ops.MatMul(), half((6304, 768), (768, 3072))
    network = npusim.Network([("fc", op, specs)])
    tuned = npusim.run(network, tiling="tuned").cycles
    assert tuned == npusim.run(op, *specs, tiling="tuned").cycles < npusim.run(network).cycles
    for tiling in (None, "tuned"):  # a kept point does not stand for one with another tiling
        sweep = npusim.sweep(network, {"cube.cores": [24]}, tiling=tiling, out=tmp_path, workers=1)
        assert (sweep.rows[0]["cycles"] == tuned) == bool(tiling)


def test_a_larger_l1_is_not_slower():
    network, chip = npusim.load_network("vit_b16", 32), npusim.load_chip("ascend910b2")
    small, large = (
        npusim.run(network, chip=chip.replace({"l1.size": size})) for size in ("1MiB", "4MiB")
    )
    assert large.cycles <= 1.01 * small.cycles
