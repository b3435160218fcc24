"""How an ATen op that has no rule comes down to others: by PyTorch's own ways, and a few more."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table

from . import bags, bytes_resize, ordering, scatters
from .overrides import with_autograd

aten = torch.ops.aten


def _weight_norm_backward(dy: Any, v: Any, g: Any, norm: Any, dim: int) -> Any:
    along = (dy * v).sum([axis for axis in range(v.ndim) if axis != dim], keepdim=True)
    return (g / norm) * (dy - v * (along / norm**2)), (along / norm).reshape(g.shape)


def _distances(a: Any, b: Any, p: float, _: Any = None) -> Any:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


def _conv_tbc(x: Any, w: Any, bias: Any, pad: int = 0) -> Any:
    y = aten.convolution(
        x.permute(1, 2, 0), w.permute(2, 1, 0), bias, [1], [pad], [1], False, [0], 1
    )
    return y.permute(2, 0, 1)


def _pairs(x: Any, p: float = 2) -> Any:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


def _adaptive_max_pool(x: Any, size: Any) -> Any:
    """Each window is gathered at the length of the longest, with its last place repeated."""
    rank, places = len(size), torch.zeros((), dtype=torch.int64)
    for axis, (n, out) in enumerate(zip(x.shape[-rank:], size, strict=True)):
        at = torch.arange(out)[:, None]
        own = (at * n // out + torch.arange(-(-n // out) + (n % out > 0))).minimum(
            ((at + 1) * n - 1) // out
        )
        shape = [1] * 2 * rank
        shape[axis], shape[rank + axis] = own.shape
        places = places * n + own.reshape(shape)
    taps = x.flatten(-rank)[..., places.flatten(rank)]
    y, chosen = taps.max(-1)
    return y, places.flatten(rank).expand(taps.shape).gather(-1, chosen[..., None])[..., 0]


def _integer_avg_pool(rank: int, x: Any, kernel: Any, *given: Any) -> Any:
    """Exact sums of the windows, cut towards zero by the divisors of a float pool."""
    defaults: list[Any] = [[], [0], False, True, None]
    stride, padding, ceil, counts_padding, divisor = list(given) + defaults[len(given) :]
    window = kernel, stride or kernel, padding, ceil
    ones = torch.ones(1, *x.shape[-rank:])
    pool = getattr(aten, f"avg_pool{rank}d")
    sizes = (pool(ones, *window, True, 1) / pool(ones, *window, counts_padding)).round().long()[0]
    for axis in range(-rank, 0):
        width, step, before = (each[axis % len(each)] for each in window[:3])
        after = (sizes.shape[axis] - 1) * step + width - before - x.shape[axis]
        x = aten.constant_pad_nd(x, [0, 0] * (-1 - axis) + [before, after])
        x = x.unfold(axis, width, step).sum(-1)
    return x.div(divisor or sizes, rounding_mode="trunc")


def _unpool(rank: int, dy: Any, x: Any, places: Any) -> Any:
    zeros = torch.zeros_like(x).flatten(-rank)
    return zeros.scatter_add(-1, places.flatten(-rank), dy.flatten(-rank)).reshape(x.shape)


def _trilinear(a: Any, b: Any, c: Any, *given: Any) -> Any:
    """A product of three, each with the axes that it lacks listed, summed over some axes."""
    axes = range(a.ndim + len(given[0]))
    *own, kept = ([n for n in axes if n not in lacks] for lacks in given[:4])
    return torch.einsum(a, own[0], b, own[1], c, own[2], kept)


def _linspace(func: Any, start: Any, end: Any, steps: int, **options: Any) -> Any:
    """Integers are worked out as integers: PyTorch's float64 would be float32 here."""
    dtype = options.get("dtype")
    if dtype is None or dtype.is_floating_point:
        return decomposition_table[func](start, end, steps, **options)
    first, last = (x.to(dtype).long() if torch.is_tensor(x) else int(x) for x in (start, end))
    gaps, at = max(steps - 1, 1), torch.arange(steps)
    part = (last - first) % gaps * at
    below = (last - first) // gaps * at + first + part // gaps
    return below + ((below < 0) & (part % gaps != 0))  # towards zero


def _triangle_indices(upper: bool, rows: int, columns: int, offset: int = 0, **_: Any) -> Any:
    """Each row's run of columns. PyTorch's own way takes square roots in float64."""
    edges = [min(max(row + offset + (not upper), 0), columns) for row in range(rows)]
    counts = [columns - edge if upper else edge for edge in edges]
    if not (total := sum(counts)):
        return torch.zeros(2, 0, dtype=torch.int64)
    edge = (torch.arange(rows) + (offset + (not upper))).clamp(0, columns)
    lengths = columns - edge if upper else edge
    row = aten.repeat_interleave(lengths, output_size=total)
    shifts = lengths.cumsum(0) - (columns if upper else lengths)
    return torch.stack([row, torch.arange(total) - shifts[row]])


def _reduced(losses: Any, reduction: int) -> Any:
    return losses.mean() if reduction == 1 else losses.sum() if reduction else losses


def _multilabel_margin(x: Any, target: Any, reduction: int) -> Any:
    """PyTorch's own decomposition also counts the labels that follow the -1 which ends them."""
    listed = (target.reshape(target.shape or 1) < 0).cumsum(-1) == 0
    labels, scores = torch.where(listed, target, 0), x.float().reshape(listed.shape)
    is_label = torch.zeros_like(scores).scatter_add(-1, labels, listed.float()) > 0
    margins = 1 - scores.gather(-1, labels).unsqueeze(-1) + scores.unsqueeze(-2)
    counts = listed.unsqueeze(-1) & ~is_label.unsqueeze(-2) & (margins > 0)
    losses = torch.where(counts, margins, 0).sum((-2, -1)) / scores.shape[-1]
    return _reduced(losses, reduction), is_label


def _multi_margin(
    x: Any, target: Any, p: int = 1, margin: float = 1, weight: Any = None, reduction: int = 1
) -> Any:
    scores, labels = torch.atleast_2d(x.float()), target.reshape(-1, 1)
    margins = margin - scores.gather(1, labels) + scores
    counts = (margins > 0) & (torch.arange(scores.shape[1]) != labels)
    losses = torch.where(counts, margins, 0).pow(p).mean(1, keepdim=True)
    return _reduced(losses if weight is None else losses * weight[labels], reduction)


def _loss_backward(loss: Callable[..., Any], dy: Any, x: Any, *given: Any) -> Any:
    return _by_autograd(lambda x: loss(x, *given).reshape(dy.shape), dy.float(), x)[0]


def _shrink_backward(dy: Any, x: Any, edge: float) -> Any:
    return torch.where(x.abs() > edge, dy, 0)


def _by_autograd(forward: Callable[..., Any], dy: Any, *tensors: Any) -> Any:
    """The gradients of a forward decomposition, for an op whose own backward has none."""
    with with_autograd():
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        return torch.autograd.grad(forward(*leaves), leaves, dy, materialize_grads=True)


def _grid_sampler_backward(dy: Any, x: Any, grid: Any, *given: Any) -> Any:
    sample = decomposition_table[aten.grid_sampler_2d.default]
    return _by_autograd(lambda x, grid: sample(x, grid, *given[:3]), dy, x, grid)


_OURS: dict[Any, Callable[..., Any]] = {
    **bags.DECOMPOSITIONS,
    **bytes_resize.DECOMPOSITIONS,
    **ordering.DECOMPOSITIONS,
    **scatters.DECOMPOSITIONS,
    aten.adaptive_max_pool2d.default: _adaptive_max_pool,
    aten.adaptive_max_pool3d.default: _adaptive_max_pool,
    aten.adaptive_max_pool2d_backward.default: partial(_unpool, 2),
    aten.adaptive_max_pool3d_backward.default: partial(_unpool, 3),
    aten.avg_pool2d.default: partial(_integer_avg_pool, 2),
    aten.avg_pool3d.default: partial(_integer_avg_pool, 3),
    aten.multi_margin_loss.default: _multi_margin,
    aten.multi_margin_loss_backward.default: partial(_loss_backward, _multi_margin),
    aten.multilabel_margin_loss_forward.default: _multilabel_margin,
    aten.multilabel_margin_loss_backward.default: partial(
        _loss_backward, lambda *given: _multilabel_margin(*given[:3])[0]
    ),
    aten._trilinear.default: _trilinear,
    aten.angle.default: lambda x: torch.where(x.isnan(), x, (x < 0) * math.pi),
    **{
        func: partial(_linspace, func)
        for func in (getattr(aten.linspace, name) for name in aten.linspace.overloads())
    },
    aten.tril_indices.default: partial(_triangle_indices, False),
    aten.triu_indices.default: partial(_triangle_indices, True),
    aten.hardshrink_backward.default: _shrink_backward,
    aten.softshrink_backward.default: _shrink_backward,
    aten.fmax.default: lambda a, b: torch.where((a > b) | b.isnan(), a, b),
    aten.fmin.default: lambda a, b: torch.where((a < b) | b.isnan(), a, b),
    aten.signbit.default: lambda x: (x < 0) | (1 / x < 0),
    aten.isin.Tensor_Tensor: lambda x, among, invert=False, **_: (
        (x.unsqueeze(-1) == among.reshape(-1)).any(-1) ^ invert
    ),
    aten.addbmm.default: lambda x, a, b, **scales: x.addmm(
        a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales
    ),
    aten.grid_sampler_2d_backward.default: _grid_sampler_backward,
    aten._cdist_backward.default: (
        lambda dy, a, b, p, _: _by_autograd(lambda a: _distances(a, b, p), dy, a)[0]
    ),
    aten._pdist_forward.default: _pairs,
    aten._pdist_backward.default: lambda dy, x, p, _: _by_autograd(lambda x: _pairs(x, p), dy, x)[
        0
    ],
    aten.conv_tbc.default: _conv_tbc,
    aten._weight_norm_interface_backward.default: _weight_norm_backward,
    aten._cdist_forward.default: _distances,
    aten.glu.default: lambda x, dim=-1: x.chunk(2, dim)[0] * x.chunk(2, dim)[1].sigmoid(),
}


@cache
def _table() -> dict[Any, Callable[..., Any]]:
    return {**decomposition_table, **dict(core_aten_decompositions().items()), **_OURS}


def decomposition(func: Any) -> Callable[..., Any] | None:
    if func.namespace == "prims":
        return getattr(func, "impl_aten", None)
    if func in _table():
        return _table()[func]
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return func.decompose if func.has_kernel_for_dispatch_key(composite) else None


@cache
def functional_twin(func: Any) -> Any:
    """For an op that writes into its first argument or into `out`, the one that returns that."""
    schema, name = func._schema, func.overloadpacket.__name__
    wanted = [argument.name for argument in schema.arguments if not argument.is_out]
    stem = name.removesuffix("_") if not name.endswith("__") else name.replace("__i", "__")
    for candidate in (stem, f"{stem}_functional"):
        packet = getattr(getattr(torch.ops, func.namespace), candidate, None)
        overloads = [getattr(packet, own) for own in packet.overloads()] if packet else []
        for twin in sorted(overloads, key=lambda op: op._overloadname != func._overloadname):
            same = [argument.name for argument in twin._schema.arguments] == wanted
            pairs = zip(twin._schema.arguments, schema.arguments, strict=False)
            if same and not twin._schema.is_mutable and all(a.type == b.type for a, b in pairs):
                return twin
    return None
