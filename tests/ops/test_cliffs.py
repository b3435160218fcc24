"""Calls that an obvious lowering makes many times too slow: their numbers, and their times."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npusim
from npusim import TensorSpec, ops
from npusim.ops.kernels.lowering import Lowering
from npusim.ops.kernels.vector.pool_bits import max_pool_bits
from npusim.ops.operators.reductions import ReduceProduct
from npusim.ops.operators.sorting import Sort
from tests import helpers as h
from tests.frontends.against_eager import assert_as_eager, simulated
from tests.ops.operators import checking as c

CHIP = npusim.load_chip("ascend910b2")
SMALL_UB = CHIP.replace({"ub.size": 8192})


def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def randn(*shape, dtype=torch.float32, grad=False):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return x.to(dtype).requires_grad_(grad)


def timed(function, *inputs, chip=CHIP, **options):
    network = npusim.pytorch.capture(function, inputs, backward=False, **options)
    return npusim.run(network, chip=chip)


def bytes_us(*tensors):
    return sum(x.numel() * x.element_size() for x in tensors) / CHIP.hbm.bandwidth * 1e6


def gradient_of(function):
    def backward(x, dy):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(function(x), x, dy)

    return backward


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    "shape, dtype, chip",
    [
        ((3, 5), torch.float32, CHIP),
        ((101, 70), torch.float16, CHIP),
        ((2, 7000), torch.bfloat16, CHIP),
        ((3, 1100), torch.float32, SMALL_UB),
        ((2, 300), torch.int8, SMALL_UB),
        ((2, 40), torch.int64, CHIP),
        ((2, 300), torch.int32, CHIP),
        ((3, 40), torch.float32, "ascend910a"),
    ],
)
def test_sorts_are_stable_and_put_nans_last(shape, dtype, chip, descending):
    x = (randn(*shape) * 9).round().to(dtype)
    if dtype.is_floating_point:
        x[0, :5] = torch.tensor([np.inf, np.nan, -0.0, -np.nan, -np.inf])
    sort = lambda x: x.sort(stable=True, descending=descending)  # noqa: E731
    assert_as_eager(sort, x, exact=True, chip=chip)


@pytest.mark.parametrize("count", [1, 7, 100, 130])
@pytest.mark.parametrize("largest", [False, True])
def test_topk_of_rows_of_many_blocks(count, largest):
    x = randn(2, 1100, grad=True)
    assert_as_eager(lambda x: x.topk(count, largest=largest), x, exact=True, chip=SMALL_UB)


def test_a_long_sort_is_far_from_quadratic():
    short, long = (timed(torch.sort, empty(1, n)).time_us for n in (19008, 152064))
    assert long < min(8 * short, 200)
    assert timed(lambda x: x.topk(50), empty(1, 152064)).time_us < 30


def set_slice(cache, x):
    cache[:, :, 5:6] = x
    return cache.sum(2)


def copy_rows(cache, x):
    return cache.index_copy_(2, torch.tensor([5]), x).sum(2)


@pytest.mark.parametrize("update", [set_slice, copy_rows])
def test_a_cache_is_updated_in_place(update):
    result = timed(update, empty(1, 8, 32768, 128), empty(1, 8, 1, 128))
    assert sum(k.time_us for k in result.kernels if k.name != "ReduceSum") < 4
    cache, x = randn(1, 2, 40, 128), randn(1, 2, 1, 128)
    before, wanted = cache.clone(), cache.clone()
    found = simulated(update, cache, x)
    torch.testing.assert_close(found["output0"], update(wanted, x))
    assert torch.equal(found["input0"], wanted) and torch.equal(cache, before)


PLACES = [np.s_[1, :, 5], np.s_[:, 1:3, 5:6], np.s_[-1, None, ::2, 3:9:2, :64]]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("keeps_old", [False, True])
def test_a_write_along_several_axes_moves_only_its_part(place, adds, keeps_old):
    def update(cache, x):
        cache = cache.clone() if keeps_old else cache
        if adds:
            cache[place] += x
        else:
            cache[place] = x
        return cache.sum(2)

    if not keeps_old:
        cache = empty(2, 4, 32768, 128)
        result = timed(update, cache, empty(*cache[place].shape))
        assert sum(k.time_us for k in result.kernels if k.name != "ReduceSum") < 5
    cache = randn(2, 4, 10, 128)
    x, wanted = randn(*cache[place].shape), cache.clone()
    found = simulated(update, cache, x)
    torch.testing.assert_close(found["output0"], update(wanted, x))
    assert torch.equal(found.get("input0", cache), wanted)


def test_a_write_into_a_slice_of_a_broadcast_leaves_the_other_slices():
    def function(x, part):
        rows = (x + 1).expand(3, 512)
        return rows.select_scatter(rows[1].slice_scatter(part, 0, 0, 256), 0, 1)

    assert_as_eager(function, randn(512), randn(256), exact=True)


def test_what_is_read_later_or_is_the_callers_is_not_overwritten():
    def function(x, part):
        rows, y = torch.tensor([1]), x + 1
        view = y.t()
        return y.index_copy(0, rows, part), view * 2, x.index_copy(0, rows, part), x * 3

    assert_as_eager(function, randn(40, 128), randn(1, 128), exact=True)


def test_a_product_reads_its_operand_before_that_is_updated():
    def function(x, w):
        y = x + 1
        product = y @ w
        y[:1] = 0
        return y, product.relu()

    x, w = randn(512, 256).round().half(), randn(256, 256).round().half()
    found = simulated(function, x, w, fuse=True)
    torch.testing.assert_close(list(found.values()), list(function(x, w)))


PLANES = {
    "pool": lambda x: F.avg_pool2d(x, 3, 1, 1),
    "pool without its padding": lambda x: F.avg_pool2d(x, (3, 2), (2, 3), 1, True, False),
    "pool in 1-D": lambda x: F.avg_pool1d(x.flatten(2), 5, 2),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (4, 5)),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, scale_factor=1.5, mode="bicubic"),
    "reflect": lambda x: F.pad(x, (2, 1, 3, 0), "reflect"),
    "flip": lambda x: x.flip(-1),
}


@pytest.mark.parametrize("name", PLANES)
@pytest.mark.parametrize("chip", [CHIP, SMALL_UB, "ascend910a"], ids=["910b", "small", "910a"])
def test_planes_are_resampled_in_one_kernel(name, chip):
    x = randn(2, 9, 14, 11, grad=True)
    assert_as_eager(PLANES[name], x, chip=chip)
    last = x.detach().half().repeat(1, 2, 1, 1).contiguous(memory_format=torch.channels_last)
    found = simulated(PLANES[name], last, chip=chip)["output0"]
    torch.testing.assert_close(found, PLANES[name](last.float()).half())
    assert len(timed(PLANES[name], empty(2, 9, 14, 11), chip=chip).kernels) == 1


def test_an_average_pool_and_its_gradient_are_near_their_bytes():
    x, pool = empty(32, 288, 35, 35), PLANES["pool"]
    for result in timed(pool, x), timed(gradient_of(pool), x, x):
        assert len(result.kernels) == 1 and result.time_us < 2.2 * bytes_us(x, x)


def every_other(x):
    x = x.clone()
    x[..., 1::3] = 7
    return x


JOINS = {
    "columns": lambda x: torch.cat([x[..., :1], -x[..., 3:4]], -1),
    "unlike": lambda x: torch.cat([x[..., :3], -x], -1),
    "stack": lambda x: torch.stack([x, -x, x], -1),
    "pad": lambda x: F.pad(x, (1, 2, 0, 1), value=3),
    "roll": lambda x: x.roll(1, -1),
    "slice": lambda x: x[..., :1] * 2,
    "every other": every_other,
}


@pytest.mark.parametrize("name", JOINS)
@pytest.mark.parametrize("way", [0, 1, -1])
def test_each_way_to_join_short_rows_is_exact(name, way, monkeypatch):
    chosen = lambda self, ways, launch: ways[way % len(ways)]  # noqa: E731
    monkeypatch.setattr("npusim.ops.kernels.lowering.Lowering.fastest", chosen)
    for chip, dtype in zip(h.GENERATIONS, (torch.float16, torch.float32, torch.int64), strict=True):
        x = (randn(3, 37, 5) * 100).to(dtype)
        assert_as_eager(JOINS[name], x.requires_grad_(dtype.itemsize == 4), exact=True, chip=chip)


def test_columns_are_joined_nearly_as_fast_as_rows():
    x = empty(2**20, 1)
    rows, columns = (timed(lambda *parts, at=at: torch.cat(parts, at), x, x) for at in (0, 1))
    sliced = timed(gradient_of(lambda x: x[:, :1]), empty(2**20, 2), x)
    assert max(columns.time_us, sliced.time_us) < 2 * rows.time_us


def by_pairs(x, cos, sin):
    a, b = x[..., 0::2], x[..., 1::2]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)


def by_halves(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([-b, a], -1) * sin


@pytest.mark.parametrize("rotary, width", [(by_pairs, 64), (by_halves, 128)])
def test_a_fused_rotary_embedding_is_one_kernel(rotary, width):
    x = empty(1, 32, 2048, 128)
    result = timed(rotary, x, empty(2048, width), empty(2048, width), fuse=True)
    assert len(result.kernels) == 1 and result.time_us < 2.5 * bytes_us(x, x)
    inputs = randn(2, 9, 3, 128).transpose(1, 2), randn(9, width), randn(1, 9, width)
    torch.testing.assert_close(simulated(rotary, *inputs, fuse=True)["output0"], rotary(*inputs))


@pytest.mark.parametrize("seed", range(18))
def test_stacked_products_are_exact(seed):
    rng, chip = np.random.default_rng(seed), h.GENERATIONS[seed % 3]
    m, n, k = (int(rng.choice([1, 3, 8, 16, 21, 40])) for _ in range(3))
    batch = h.pick(rng, [(203,), (3, 70), (2, 3, 35)])
    flips = [bool(flip) for flip in rng.integers(2, size=2)]
    dtype = h.pick(rng, ["float16", "float32"]) if seed % 3 else "float16"
    a = h.integers(rng, (*batch, *((k, m) if flips[0] else (m, k))), dtype)
    b = h.integers(rng, (*batch[seed % 2 :], *((n, k) if flips[1] else (k, n))), dtype)
    result = npusim.run(ops.MatMul(*flips), a, b, chip=chip, check=True)
    a, b = (x.swapaxes(-1, -2) if flip else x for x, flip in zip((a, b), flips, strict=True))
    np.testing.assert_array_equal(result.outputs[0], a @ b)
    assert next(k.tiling["m"] * k.tiling["n"] for k in result.kernels if k.macs) >= 4 * m * n


def test_a_batch_of_small_products_is_near_its_bytes():
    a, b = empty(4096, 1, 64), empty(4096, 64, 64)
    assert timed(torch.bmm, a, b).time_us < 1.6 * bytes_us(a, a, b)


def test_a_bias_does_not_keep_a_long_sum_on_one_core():
    x, w = empty(1, 65536), empty(16, 65536)
    assert timed(F.linear, x, w, empty(16)).time_us < 1.1 * timed(F.linear, x, w).time_us
    inputs = (randn(*shape).round() for shape in ((2, 65536), (5, 65536), (5,)))
    assert_as_eager(F.linear, *inputs, exact=True)


def test_one_element_is_tiled_as_fast_as_it_is_expanded():
    one = TensorSpec((1,), "float16")
    tiled, expanded = (npusim.run(op((1000, 1000)), one) for op in (ops.Tile, ops.Expand))
    assert tiled.time_us < 1.2 * expanded.time_us


def test_no_step_in_time_hangs_on_a_ragged_or_strided_shape():
    softmax = [timed(lambda x: x.softmax(-1), empty(1024, n)).time_us for n in (1000, 1024)]
    assert softmax[0] < 1.15 * softmax[1]
    assert timed(lambda x: x[:, :4].contiguous(), empty(8, 8)).time_us < 2
    w, conv = empty(128, 128, 3, 3), lambda x, w: F.conv2d(x, w, padding=1)
    even, odd = (timed(conv, empty(n, 128, 28, 28), w).time_us for n in (16, 17))
    assert odd < 1.1 * even


def test_the_engine_draws_the_vector_units_mask_at_its_own_rate():
    x, op = np.ones((37, 1000), np.float16), ops.Dropout(0.3, seed=2**40 + 5)
    masks = [npusim.run(op, x, chip=chip, check=True).outputs[1] for chip in h.GENERATIONS]
    assert all(np.array_equal(mask, masks[0]) for mask in masks)
    drawn = npusim.run(op, TensorSpec((84_000_000 * 8,), "float16")).kernels[0]
    assert drawn.time_us == pytest.approx(5261, rel=0.01)  # as measured on a 910B


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_of_one_size_cost_an_embedding_and_a_sum(mode):
    inputs = empty(16384, 16, dtype=torch.int64), empty(100_000, 64, dtype=torch.float32)
    plain = timed(lambda index, w: F.embedding(index, w).sum(1), *inputs)
    assert timed(lambda *x: F.embedding_bag(*x, mode=mode), *inputs).time_us < 1.1 * plain.time_us
    index, w = torch.arange(24).reshape(6, 4) * 5 % 9, randn(9, 7, grad=True)
    assert_as_eager(lambda *x: F.embedding_bag(*x, mode=mode), index, w)
    assert_as_eager(lambda *x: F.embedding_bag(*x, mode=mode, padding_idx=-4), index, w)


@pytest.mark.parametrize("dtypes", [("float32", "float16"), ("bfloat16", "float32")])
def test_a_cast_pairs_blocks_of_channels_without_a_transpose(dtypes):
    x = h.normal(np.random.default_rng(0), (2, 27, 9, 31), dtypes[0])
    program = npusim.lower(
        ops.Cast(dtypes[1]), TensorSpec(x.shape, x.dtype, "NC1HWC0"), chip=SMALL_UB
    )
    (found,) = npusim.run(program, npusim.isa.pack(x, program.inputs[0]), check=True).outputs
    np.testing.assert_array_equal(found, npusim.isa.pack(x.astype(found.dtype), program.outputs[0]))
    assert "vtranspose" not in {x.mnemonic for x in program.kernels[0].code.stream(0)}


@pytest.mark.parametrize("chip", [CHIP, SMALL_UB, "ascend910a"], ids=["910b", "small", "910a"])
def test_a_pool_with_a_mask_of_bits_marks_each_first_maximum(chip):
    x = h.integers(np.random.default_rng(0), (2, 16, 11, 13))
    op, spec = ops.MaxPool(3, 2, 1), TensorSpec(x.shape, "float16", "NC1HWC0")
    wanted = npusim.run(npusim.lower(op, spec), npusim.isa.pack(x, spec)).outputs
    lowering, pooled = Lowering(npusim.load_chip(chip)), op.infer(spec)[0]
    code, mask = max_pool_bits(lowering.chip, spec, pooled, op._axes(x.shape[2:]))
    specs = {"x": spec, "y": pooled, "mask": mask}
    lowering.launch(code, **{name: lowering.new(own, name) for name, own in specs.items()})
    program = npusim.Program(
        lowering.chip, specs, ("x",), ("y", "mask"), tuple(lowering.kernels), True
    )
    y, bits = npusim.run(program, npusim.isa.pack(x, spec), check=True).outputs
    np.testing.assert_array_equal(y, wanted[0])
    by_tap = np.unpackbits(bits, -1).sum((0, 2))
    np.testing.assert_array_equal(by_tap, (wanted[1] != 0).sum((0, 1, 4, 5, 6)).ravel())


def test_a_running_product_is_far_from_quadratic():
    x = empty(48, 4096)
    assert timed(gradient_of(lambda x: x.prod(-1)), x, empty(48)).time_us < 1000
    for x in randn(3, 13, grad=True), (randn(3, 13) * 3).int():
        assert_as_eager(lambda x: x.cumprod(1), x)


@pytest.mark.parametrize("shape", [(5, 0, 5), (2, 3, 0, 4), (0, 3, 4, 4)])
def test_an_empty_tensor_is_flipped(shape):
    assert_as_eager(lambda x: x.flip(1, 2), torch.zeros(shape, requires_grad=True))


@pytest.mark.parametrize("seed", range(12))
def test_a_product_is_one_reduction(seed):
    rng = np.random.default_rng(seed)
    shape = c.some_shape(rng, rank=int(rng.integers(1, 4)), most=6000)
    x = c.values(rng, shape, "float32", 0.02) + h.pick(rng, [1, -1])
    x[rng.random(shape) < 1 / max(*shape, 1)] = 0
    axis, x = int(rng.integers(len(shape))), x.astype(c.numpy_dtype(h.pick(rng, c.TYPES)))
    c.check(rng, ReduceProduct(axis), lambda x: x.prod(axis), [x], slack=4)


def test_products_of_short_rows_are_near_their_bytes():
    x = empty(2**22, 5)
    assert timed(lambda x: x.prod(-1), x).time_us < 2 * bytes_us(x)


@pytest.mark.parametrize("window", [(-1, 2, 1), (1, 5, 2), (1, 2, 3), (0, 3, 3), (-1, 18, 1)])
def test_the_gradient_of_windows_adds_up_their_overlaps(window):
    assert_as_eager(lambda x: x.unfold(*window), randn(4, 12, 20, grad=True))


def test_the_gradient_of_windows_needs_no_scatter():
    x, dy = empty(64, 2**16), empty(64, 2**16 - 1, 2)
    assert timed(gradient_of(lambda x: x.unfold(1, 2, 1)), x, dy).time_us < 6 * bytes_us(x, dy)


def test_a_running_sum_in_int32_wraps():
    x = (randn(2, 1100) * 2**29).int()
    assert_as_eager(lambda x: x.cumsum(1, dtype=torch.int32), x, exact=True)


def test_bags_by_offsets_cost_little_more_than_a_gather_and_a_scatter():
    index, offsets = (empty(n, dtype=torch.int64) for n in (2**18, 2**14))
    w = empty(100_000, 64, dtype=torch.float32)
    bags = timed(lambda *x: F.embedding_bag(*x, mode="sum"), index, w, offsets)
    assert bags.time_us < 3.3 * timed(F.embedding, index, w).time_us


def test_a_resize_with_many_taps_has_tiles_of_several_rows():
    x, dy = empty(8, 64, 64, 64, dtype=torch.bfloat16), empty(8, 64, 128, 128, dtype=torch.bfloat16)
    resize = lambda x: F.interpolate(x, scale_factor=2, mode="bicubic")  # noqa: E731
    assert timed(gradient_of(resize), x, dy).time_us < 6 * bytes_us(x, dy)
    chip = CHIP.replace({"ub.size": 2**16})
    assert_as_eager(resize, randn(1, 9, 7, 50, grad=True), chip=chip)


def test_a_max_pool_of_few_channels_fills_its_lanes_with_the_batch():
    pool = lambda x: F.max_pool2d(x, 3, 2, 1)  # noqa: E731
    few, many = (timed(pool, empty(*lead, 56, 56)).time_us for lead in ((256, 3), (48, 16)))
    assert few < 1.1 * many
    assert_as_eager(pool, randn(7, 3, 9, 8, grad=True), exact=True)


@pytest.mark.parametrize("shape, count", [((3, 7000), 8), ((70, 190), 3), ((2, 2900), 50)])
def test_a_short_topk_merges_only_the_heads_of_its_lists(shape, count):
    x = randn(*shape).numpy()
    values, places = npusim.run(Sort(True, count), x, check=True).outputs
    np.testing.assert_array_equal(places, np.argsort(-x, kind="stable")[:, :count])
    np.testing.assert_array_equal(values, np.take_along_axis(x, places, 1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_an_odd_power_of_minus_zero_is_negative(dtype):
    y = torch.tensor([-3, -2, -1, -0.5, 0, 0.5, np.inf, -np.inf], dtype=dtype)
    assert_as_eager(torch.pow, torch.full_like(y, -0.0), y, exact=True)


@pytest.mark.parametrize("shape, dtype", [((40, 13), torch.float16), ((2, 9, 3, 7), torch.float32)])
def test_many_ragged_rows_are_picked_from_a_padded_copy(shape, dtype):
    chip, axis = CHIP.replace({"mte.ragged_burst_cycles": 10**5}), len(shape) // 4
    x, index = randn(*shape, dtype=dtype).round(), torch.arange(60) * 7 % shape[axis]

    def function(x, index):
        picked, rows = x.index_select(axis, index), x.narrow(axis, 1, 8)
        return picked, x.index_add(axis, index, picked), x.index_copy(axis, index[:8], rows)

    assert_as_eager(function, x, index, exact=True, chip=chip)
    assert sum(k.name == "Slice" for k in timed(function, x, index, chip=chip).kernels) >= 2


def test_ragged_rows_are_picked_nearly_as_fast_as_whole_blocks():
    index = empty(2**20, dtype=torch.int64)
    ragged, whole = (timed(F.embedding, index, empty(2**16, n)).time_us for n in (13, 16))
    assert ragged < 1.3 * whole


@pytest.mark.parametrize("scan", [torch.cumsum, torch.cumprod])
def test_a_scan_takes_a_few_passes(scan):
    x = empty(2**16, 128, dtype=torch.float32)
    assert timed(lambda x: scan(x, 1), x).time_us < 6.5 * bytes_us(x, x)
    assert_as_eager(lambda x: scan(x, 1), randn(33, 75).sign() * 2 ** randn(33, 75).round())


def test_a_short_middle_axis_is_reduced_in_long_bursts():
    x = empty(69740, 3, 42)
    assert timed(lambda x: x.amax(1), x).time_us < 6 * bytes_us(x)


def test_a_resize_of_few_long_planes_uses_enough_cores():
    resize = lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")  # noqa: E731
    assert timed(gradient_of(resize), empty(2, 2, 17, 1000), empty(2, 2, 34, 2000)).time_us < 22
