"""`scaled_dot_product_attention` as one op each way, as on an accelerator, on any host device."""

from typing import Any

import numpy as np
import torch

from npusim import ops
from npusim.base.errors import Error
from npusim.ops.operators.attention import MOST_HEAD_SIZE
from npusim.ops.operators.op import Value

from .overrides import LIBRARY, define, with_autograd
from .site import BOUND, Site

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_OPTIONS = "float dropout, bool causal, float? scale"


def attend(
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if not _fits(q, k, v, attn_mask, enable_gqa):
        return NotImplemented
    shape = (*q.shape[:-1], v.shape[-1])
    if attn_mask is not None and attn_mask.ndim > 3 and q.ndim > 4:
        attn_mask = attn_mask.expand(*q.shape[:-3], *attn_mask.shape[-3:])
    q, k, v, attn_mask = (x if x is None else _with_four_axes(x) for x in (q, k, v, attn_mask))
    return _FORWARD(q, k, v, attn_mask, dropout_p, is_causal, scale)[0].view(shape)


def _with_four_axes(x: Any) -> Any:
    return x.flatten(0, -4) if x.ndim > 4 else x[(None,) * (4 - x.ndim)]


def _fits(q: Any, k: Any, v: Any, mask: Any, grouped: bool) -> bool:
    """What the kernel does not take is left to PyTorch: as products and a softmax, or its error."""
    if any(
        x.is_nested or x.dtype != q.dtype or x.ndim != q.ndim or not x.numel() for x in (q, k, v)
    ):
        return False
    if q.ndim < 2 or q.dtype not in _TYPES or max(q.shape[-1], v.shape[-1]) > MOST_HEAD_SIZE:
        return False
    if k.shape[:-1] != v.shape[:-1] or (q.shape[:-3], q.shape[-1]) != (k.shape[:-3], k.shape[-1]):
        return False
    if q.ndim > 2 and (q.shape[-3] % k.shape[-3] or q.shape[-3] > k.shape[-3] > 1 and not grouped):
        return False
    if mask is None:
        return True
    sizes = zip(reversed(mask.shape), reversed((*q.shape[:-1], k.shape[-2])), strict=False)
    takes = mask.dtype in (torch.bool, torch.float32, q.dtype) and mask.ndim <= q.ndim
    return takes and all(own in (1, size) for own, size in sizes)


def _like(x: Any, size: int) -> Any:
    """With its axes in the order of x's, as the kernel leaves it."""
    order = sorted(range(3), key=lambda axis: -x.stride(axis) or -torch.inf)
    return torch.empty_permuted((*x.shape[:3], size), (*order, 3), dtype=x.dtype, device=x.device)


def _forward_shapes(q: Any, k: Any, v: Any, *_: Any) -> Any:
    stats = q.new_empty((2, *q.shape[:3]), dtype=torch.float32)
    return _like(q, v.shape[3]), stats, q.new_empty(1, dtype=torch.int32)


def _backward_shapes(*given: Any) -> Any:
    dmask = [given[7].new_empty(given[7].shape)] if given[-1] else []
    return [*(_like(x, x.shape[3]) for x in given[:3]), *dmask]


def _by_pytorch(q: Any, k: Any, v: Any, mask: Any, seed: int, *options: Any) -> Any:
    dropout, causal, scale = options
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return _SDPA.decompose(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=True)


def _forward_on_host(q: Any, k: Any, v: Any, mask: Any, *options: Any) -> Any:
    """A negative seed says that PyTorch drew the dropout."""
    y, stats, seed = _forward_shapes(q, k, v)
    seed.random_(-(2**31), 0) if options[0] else seed.fill_(-1)
    return y.copy_(_by_pytorch(q, k, v, mask, int(seed), *options)), stats.zero_(), seed


def _backward_on_host(*given: Any) -> Any:
    q, k, v, dy, _, _, seed, mask, *options, mask_grad = given
    if options[0] and int(seed) >= 0:
        raise Error("the simulator drew attention's dropout; call backward inside offload too")
    with with_autograd():
        leaves = [x.detach().requires_grad_() for x in (q, k, v, *[mask] * mask_grad)]
        y = _by_pytorch(*leaves[:3], leaves[3] if mask_grad else mask, int(seed), *options)
        found = torch.autograd.grad(y, leaves, dy)
    return [to.copy_(dx) for to, dx in zip(_backward_shapes(*given), found, strict=True)]


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.options = inputs[4:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, dy: Any, *_: Any) -> Any:
    q, k, v, mask, *made = ctx.saved_tensors
    mask_grad = mask is not None and ctx.needs_input_grad[3]
    return (*_BACKWARD(q, k, v, dy, *made, mask, *ctx.options, mask_grad), *[None] * 4)[:7]


def _forward_rule(site: Site, q: Value, k: Value, v: Value, mask: Any, *options: Any) -> Any:
    dropout, causal, scale = options
    op = ops.Attention(causal, scale, dropout, site.math, site.seed() if dropout else 0)
    y, stats, seed = op(q, k, v, mask)
    return y, stats, seed or site.draft.constant(np.zeros(1, np.int32))


def _backward_rule(site: Site, *given: Any) -> Any:
    *tensors, seed, mask, dropout, causal, scale, mask_grad = given
    op = ops.AttentionGrad(causal, scale, dropout, site.math, mask_grad)
    return op(*tensors, seed if dropout else None, mask)


_FORWARD = define(
    f"attention(Tensor q, Tensor k, Tensor v, Tensor? mask, {_OPTIONS}) "
    "-> (Tensor, Tensor, Tensor)",
    _forward_shapes,
    _forward_on_host,
)
_BACKWARD = define(
    "attention_backward(Tensor q, Tensor k, Tensor v, Tensor dy, Tensor y, Tensor stats, "
    f"Tensor seed, Tensor? mask, {_OPTIONS}, bool mask_grad) -> Tensor[]",
    _backward_shapes,
    _backward_on_host,
)
torch.library.register_autograd(_FORWARD.default, _gradients, setup_context=_keep, lib=LIBRARY)
BOUND.update({_FORWARD: _forward_rule, _BACKWARD: _backward_rule})
