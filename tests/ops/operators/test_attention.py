"""Fused attention against PyTorch's, forward and backward."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import npusim
from npusim import TensorSpec, ops
from tests.helpers import GENERATIONS, double, names, normal, pick, run, tiny

# With one key, dk is a sum of differences that cancel, so float32 shows the order of BLAS's sums.
TOLERANCE = {"float16": 4e-3, "bfloat16": 2.5e-2, "float32": 3e-5}


def both_ways(arrays, mask=None, chip="ascend910b2", tiling=None, seed=0, **arguments):
    """y, dq, dk, dv, and the gradient of a mask of floats."""
    q, k, v, dy = arrays
    masks = [] if mask is None else [mask]
    forward = ops.Attention(**arguments, seed=seed)
    (y, stats, seed), _ = run(forward, q, k, v, *masks, chip=chip, tiling=tiling)
    grad = ops.AttentionGrad(**arguments, mask_grad=mask is not None and mask.dtype != bool)
    given = q, k, v, dy, y, stats, seed, mask
    result = npusim.run(grad, *given, chip=chip, tiling=tiling, check=True)
    return [y, *(found for found in result.outputs if found is not None)]


def by_pytorch(arrays, mask=None, causal=False, scale=None):
    *inputs, dy = map(double, arrays)
    added = torch.zeros(inputs[0].shape[2], inputs[1].shape[2], dtype=torch.float64)
    if causal:
        added = added.masked_fill(torch.ones_like(added).triu(1) > 0, -np.inf)
    if mask is not None and mask.dtype == bool:
        added = added.masked_fill(~torch.from_numpy(mask), -np.inf)
    elif mask is not None:
        inputs.append(double(mask))
    for tensor in inputs:
        tensor.requires_grad_()
    added = sum(inputs[3:], added)
    y = scaled_dot_product_attention(*inputs[:3], added, scale=scale, enable_gqa=True)
    return [y.detach(), *torch.autograd.grad(y, inputs, dy)]


def inputs(rng, heads, lengths, sizes, dtype="float16", batch=1):
    (own, shared), (queries, keys), (size, value_size) = heads, lengths, sizes
    shapes = (own, queries, size), (shared, keys, size), (shared, keys, value_size)
    return [normal(rng, (batch, *shape), dtype) for shape in (*shapes, (own, queries, value_size))]


def assert_close(found, expected, dtype):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        bound = TOLERANCE[dtype] * max(float(theirs.abs().max()), 1)
        np.testing.assert_allclose(ours.astype("f8"), theirs.numpy(), rtol=0, atol=bound)


@pytest.mark.parametrize("window", [1, 16, 40, 70, 500])
def test_a_window_is_a_banded_mask_without_its_work(window):
    arrays = inputs(np.random.default_rng(window), (2, 1), (150, 150), (16, 16))
    behind = np.arange(150)[:, None] - np.arange(150)
    band, tiling = (behind >= 0) & (behind < window), {"rows": 32, "cols": 16, "cores": 3}
    found = both_ways(arrays, causal=True, window=window, tiling=tiling)
    assert_close(found, by_pytorch(arrays, band), "float16")
    specs = (TensorSpec(x.shape, x.dtype) for x in arrays[:3])
    (kernel,) = npusim.run(ops.Attention(True, window=window), *specs, tiling=tiling).kernels
    assert kernel.macs == 2 * 32 * band.sum()
    assert kernel._issued_macs <= 2 * 32 * 160 * (window + 32 + 2 * 16)


@pytest.mark.parametrize("seed", range(24))
def test_it_equals_pytorch(seed):
    rng = np.random.default_rng(seed)
    chip = npusim.load_chip(GENERATIONS[seed % 3]).replace({"cube.cores": 3, "vector.cores": 6})
    dtype = pick(rng, [name for name in TOLERANCE if name in chip.cube.dtypes])
    heads, batch = pick(rng, [(1, 1), (2, 2), (2, 1), (4, 2)]), pick(rng, [1, 1, 2])
    lengths = [pick(rng, [1, 2, 17, 33, 48, 70]) for _ in "qk"]
    sizes = [pick(rng, [1, 8, 20, 64]) for _ in "kv"]
    arrays = inputs(rng, heads, lengths, sizes, dtype, batch)
    shape = [pick(rng, [1, n]) for n in (batch, heads[0], *lengths)][rng.integers(3) :]
    mask = pick(rng, [None, rng.random(shape) < 0.7, normal(rng, shape, dtype)])
    options = {"causal": bool(rng.integers(2)), "scale": pick(rng, [None, 0.3])}
    tiling = pick(rng, [None, {"rows": 16, "cols": 16}, {"rows": 32, "cols": 16}])
    found = both_ways(arrays, mask, chip, tiling, **options)
    assert_close(found, by_pytorch(arrays, mask, **options), dtype)


@pytest.mark.parametrize("chip", GENERATIONS)
def test_the_largest_heads_and_several_full_tiles(chip):
    arrays = inputs(np.random.default_rng(0), (2, 1), (300, 300), (256, 256))
    assert_close(
        both_ways(arrays, chip=chip, causal=True), by_pytorch(arrays, causal=True), "float16"
    )


def test_small_buffers_take_small_tiles():
    chip = tiny("ascend910b2").replace({"ub.size": "8KiB"})
    arrays = inputs(np.random.default_rng(0), (1, 1), (40, 40), (16, 16))
    assert_close(both_ways(arrays, chip=chip), by_pytorch(arrays), "float16")


def test_a_row_that_is_masked_whole_is_as_in_pytorch():
    """With -inf it gives zeros. With the lowest float, as model libraries mask, it is the mean."""
    arrays = inputs(np.random.default_rng(0), (1, 1), (4, 40), (8, 8), "float32")
    mask = np.zeros((4, 40), "float32")
    mask[1], mask[2] = -np.inf, np.finfo("float32").min
    assert_close(both_ways(arrays, mask), by_pytorch(arrays, mask), "float32")


@pytest.mark.parametrize("chip", GENERATIONS)
def test_dropout_drops_its_share_and_the_backward_pass_drops_the_same(chip):
    q, k, v, dy = inputs(np.random.default_rng(1), (2, 2), (90, 64), (16, 64))
    options = {"chip": chip, "dropout": 0.25, "tiling": {"rows": 32, "cols": 32}}
    identity = np.broadcast_to(np.eye(64, dtype="float16"), v.shape).copy()
    kept, other = (both_ways((q * 0, k, identity, dy), seed=n, **options)[0] != 0 for n in (5, 6))
    assert abs(kept.mean() - 0.75) < 0.015
    neighbours = (np.roll(kept, 1, axis) for axis in (1, 2, 3))
    for different in (other, *neighbours):  # independent draws agree 62.5% of the time
        assert abs((kept == different).mean() - 0.625) < 0.02
    leaves = [double(x).requires_grad_() for x in (q, k, v)]
    weights = (leaves[0] @ leaves[1].mT / 4).softmax(-1) * torch.from_numpy(kept) / 0.75
    y = weights @ leaves[2]
    expected = [y.detach(), *torch.autograd.grad(y, leaves, double(dy))]
    assert_close(both_ways((q, k, v, dy), seed=5, **options), expected, "float16")


def test_its_memory_grows_with_the_length_and_not_its_square():
    def peak(length):
        spec = TensorSpec((1, 2, length, 64), "float16")
        stats = TensorSpec((2, 1, 2, length), "float32")
        programs = (
            npusim.lower(ops.Attention(dropout=0.1), *[spec] * 3),
            npusim.lower(ops.AttentionGrad(), *[spec] * 5, stats),
        )
        return np.array([npusim.run(program).peak_hbm_bytes for program in programs])

    assert (peak(2048) < 4.1 * peak(512)).all()


@pytest.mark.parametrize(
    "shapes, words",
    [
        ([(2, 8, 16)] * 3, r"\[batch, heads, length, size\]"),
        ([(1, 3, 8, 16), (1, 2, 8, 16), (1, 2, 8, 16)], "a multiple"),
        ([(1, 2, 8, 16), (1, 2, 8, 16), (1, 2, 9, 16)], "the heads and length of v"),
        ([(1, 1, 8, 257)] * 3, "at most 256"),
        ([(1, 1, 8, 16)] * 3 + [(8, 7)], r"must broadcast to \(1, 1, 8, 8\)"),
    ],
)
def test_wrong_shapes_are_refused(shapes, words):
    with pytest.raises(npusim.Error, match=words):
        npusim.run(ops.Attention(), *(TensorSpec(shape, "float16") for shape in shapes))


def test_llamas_attention_is_near_the_vendors_and_faster_than_its_parts():
    """The vendor's times are from a Llama-like step on a 910B4 (Ascend/msinsight)."""
    q, k, v = (
        torch.empty(1, heads, 4096, 128, dtype=torch.bfloat16, device="meta", requires_grad=True)
        for heads in (16, 8, 8)
    )

    def fused(q, k, v):
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    def in_parts(q, k, v):
        return (q @ k.repeat_interleave(2, 1).mT).softmax(-1) @ v.repeat_interleave(2, 1)

    results = [
        npusim.run(npusim.pytorch.capture(f, (q, k, v)), chip="ascend910b4")
        for f in (fused, in_parts)
    ]
    times = {row["kernel"]: row["time_us"] for row in results[0].by("kernel")}
    assert times["FlashAttentionScore"] < 1.35 * 882
    assert times["FlashAttentionScoreGrad"] < 1.35 * 2264
    ours, parts = ({row["phase"]: row["time_us"] for row in r.by("phase")} for r in results)
    assert all(ours[phase] < parts[phase] for phase in parts)


@pytest.mark.parametrize("numbers", [True, False])
def test_a_transformer_layer_uses_it_and_equals_pytorch(numbers):
    torch.manual_seed(0)
    layer, x = torch.nn.MultiheadAttention(16, 2), torch.randn(9, 2, 16, requires_grad=True)
    bias = torch.randn(9, 9, requires_grad=True)

    def gradients():
        y = layer(x, x, x, need_weights=False, attn_mask=bias)[0]
        return torch.autograd.grad(y.square().sum(), (x, bias, layer.in_proj_weight))

    with npusim.pytorch.offload(step=True, numbers=numbers) as offload:
        found = gradients()
    assert {"FlashAttentionScore", "FlashAttentionScoreGrad"} < set(names(offload.result))
    torch.testing.assert_close(found, gradients(), rtol=1e-4, atol=1e-5)
