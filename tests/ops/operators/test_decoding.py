"""Attention of a few queries, and after a cache, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npusim
from npusim import TensorSpec, ops
from tests.helpers import GENERATIONS


def operands(queries, keys, heads=4, kv_heads=2):
    torch.manual_seed(0)
    shapes = (1, heads, queries, 16), *[(1, kv_heads, keys, 16)] * 2
    return [torch.randn(shape).half().float().requires_grad_() for shape in shapes]


def attend(op, chip, *tensors):
    arrays = [x.detach().numpy() for x in tensors]
    arrays = [x.astype("float16") if x.dtype.kind == "f" else x for x in arrays]
    assert npusim.check(npusim.lower(op, *arrays, chip=chip), strict=True) == []
    return arrays, npusim.run(op, *arrays, chip=chip)


@pytest.mark.parametrize("chip", GENERATIONS)
@pytest.mark.parametrize(
    "queries, keys, mask",
    [(1, 37, None), (1, 700, (1, 1, 1, 700)), (3, 700, (3, 700)), (2, 45, (1, 4, 1, 45))],
)
def test_a_few_queries_with_their_gradients(chip, queries, keys, mask):
    q, k, v = operands(queries, keys)
    masks = (
        [torch.rand(mask) < torch.linspace(-1, 1, keys)] if mask else []
    )  # none of the first half
    expected = F.scaled_dot_product_attention(q, k, v, *masks, enable_gqa=True)
    arrays, result = attend(ops.Attention(), chip, q, k, v, *masks)
    assert "IncreFlashAttention" in [kernel.name for kernel in result.kernels]
    y, stats, _ = result.outputs
    np.testing.assert_allclose(y, expected.detach(), atol=2e-3)
    expected.sum().backward()
    inputs = *arrays[:3], np.ones_like(y), y, stats, None, *arrays[3:]
    for found, x in zip(
        npusim.run(ops.AttentionGrad(), *inputs, chip=chip).outputs, (q, k, v), strict=False
    ):
        np.testing.assert_allclose(found, x.grad, atol=4e-3)


@pytest.mark.parametrize("queries", [1, 2, 150])
@pytest.mark.parametrize("past, window", [(0, None), (300, None), (300, 70), (20, 90)])
def test_causal_queries_after_a_cache(queries, past, window):
    q, k, v = operands(queries, past + queries + 5)
    behind = torch.arange(past, past + queries)[:, None] - torch.arange(k.shape[2])
    seen = (behind >= 0) & (behind < (window or 10**6))
    _, result = attend(ops.Attention(True, window=window, past=past), "ascend910b2", q, k, v)
    expected = F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
    np.testing.assert_allclose(result.outputs[0], expected.detach(), atol=2e-3)
    assert sum(kernel.macs for kernel in result.kernels) == 4 * 32 * seen.sum()


@pytest.mark.parametrize("batch, heads, kv_heads", [(1, 32, 8), (1, 8, 1), (16, 96, 8)])
def test_decoding_reads_the_cache_once_on_many_cores(batch, heads, kv_heads):
    shapes = (batch, heads, 1, 128), *[(batch, kv_heads, 2**19 // batch // kv_heads, 128)] * 2
    result = npusim.run(ops.Attention(), *(TensorSpec(shape, "float16") for shape in shapes))
    assert result.time_us < 1.3 * 2**28 / result.chip.hbm.bandwidth * 1e6


def test_rows_that_ub_cannot_hold_take_the_general_kernel():
    q, k = (npusim.TensorSpec(shape, "float16") for shape in ((1, 128, 1, 256), (1, 1, 64, 256)))
    names = [
        npusim.run(ops.Attention(), q, k, k, chip=chip).kernels[-1].name
        for chip in ("ascend910a", "ascend910b2")
    ]
    assert names == ["FlashAttentionScore", "IncreFlashAttention"]


def test_a_window_that_lacks_keys_names_the_past():
    q, k = (npusim.TensorSpec((1, 1, length, 16), "float16") for length in (1, 30))
    with pytest.raises(npusim.Error, match="as queries plus past=100"):
        npusim.run(ops.Attention(causal=True, window=5, past=100), q, k, k)


@pytest.mark.parametrize("chip", GENERATIONS)
@pytest.mark.parametrize("is_bool", [False, True])
def test_a_few_causal_queries_with_a_mask(chip, is_bool):
    q, k, v = operands(5, 305)
    kept, seen = torch.rand(305) < 0.7, torch.arange(300, 305)[:, None] >= torch.arange(305)
    mask = kept if is_bool else torch.where(kept, 0.0, -torch.inf)
    _, result = attend(ops.Attention(True, past=300), chip, q, k, v, mask)
    expected = F.scaled_dot_product_attention(q, k, v, seen & kept, enable_gqa=True)
    np.testing.assert_allclose(result.outputs[0], expected.detach(), atol=2e-3)


def test_a_few_causal_queries_read_the_cache_once():
    q, k = (TensorSpec(shape, "float16") for shape in ((1, 32, 4, 128), (1, 8, 32768, 128)))
    result = npusim.run(ops.Attention(True, past=32764), q, k, k)
    assert result.time_us < 1.8 * 2 * k.nbytes / result.chip.hbm.bandwidth * 1e6
    with pytest.raises(npusim.Error, match="past is 3, which needs causal=True"):
        ops.Attention(past=3)
