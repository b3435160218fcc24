"""Decompositions of the ops that write by index or by mask."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

from .ordering import scan

aten = torch.ops.aten
_MOST_OVERLAPS = 16  # windows that hold one element, each of which takes two kernels


def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    if not source.numel():
        return x.clone()
    places = (mask.reshape(-1).cumsum(0) - 1).clamp(0, source.numel() - 1)
    return torch.where(mask, source.reshape(-1)[places].reshape(x.shape), x)


def _diagonal_scatter(x: Any, part: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    places = torch.arange(x.numel()).reshape(x.shape).diagonal(offset, dim1, dim2)
    return x.reshape(-1).index_put([places], part).reshape(x.shape)


def _col2im(columns: Any, size: Any, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Any:
    """The gradient of im2col: each element is added where it would have been taken from."""
    grid = torch.arange(1, size[0] * size[1] + 1, dtype=torch.float32).reshape(1, 1, *size)
    places = aten.im2col(grid, kernel, dilation, padding, stride).reshape(-1).long()
    planes = columns.reshape(-1, places.numel()).t()
    total = planes.new_zeros(grid.numel() + 1, planes.shape[1]).index_put([places], planes, True)
    return total[1:].t().reshape(*columns.shape[:-2], columns.shape[-2] // math.prod(kernel), *size)


def _joined_by_place(join: Callable[..., Any], x: Any, dim: int, index: Any, source: Any) -> Any:
    """A sort brings each place's elements together, and a scan joins them. Other places are 0."""
    dim, size = dim % x.ndim, x.shape[dim]
    repeats = [axis != dim and not index.stride(axis) for axis in range(index.ndim)]
    places, order = index[tuple(slice(1 if same else None) for same in repeats)].sort(dim)

    def within_runs(earlier: Any, later: Any) -> Any:
        return torch.where(earlier[1] == later[1], join(earlier[0], later[0]), later[0]), later[1]

    rows = source.gather(dim, order.expand(index.shape))
    rows, _ = scan([rows.float() if rows.is_floating_point() else rows, places], dim, within_runs)
    following = aten.constant_pad_nd(places, [0, 0] * (x.ndim - 1 - dim) + [-1, 1], -1)
    ends = torch.where(places != following, places, size).expand(index.shape)
    zeros = rows.new_zeros([n + (axis == dim) for axis, n in enumerate(x.shape)])
    return zeros.scatter(dim, ends, rows).narrow(dim, 0, size)


def _scatter_reduce(
    x: Any, dim: int, index: Any, source: Any, reduce: str, *, include_self: bool = True
) -> Any:
    """The chip scatters only sums."""
    if not index.numel():
        return x.clone()
    shape, (x, index, source) = x.shape, torch.atleast_1d(x, index, source)
    source = source[tuple(map(slice, index.shape))]
    counts = torch.zeros_like(x, dtype=torch.int32)
    counts = counts.scatter_add(dim, index, torch.ones_like(source, dtype=torch.int32))
    if reduce in ("sum", "mean"):
        total = (x if include_self else x.masked_fill(counts > 0, 0)).scatter_add(
            dim, index, source
        )
        counts = (counts + int(include_self)).clamp_min(1)
        rounding = None if x.is_floating_point() else "floor"
        total = total if reduce == "sum" else total.div(counts, rounding_mode=rounding)
        return total.reshape(shape)
    join = {"amax": torch.maximum, "amin": torch.minimum, "prod": torch.mul}[reduce]
    found = _joined_by_place(join, x, dim, index, source)
    return torch.where(counts > 0, join(x, found) if include_self else found, x).reshape(shape)


def _scatter_product(x: Any, dim: int, index: Any, source: Any, *, reduce: str) -> Any:
    factors = source if torch.is_tensor(source) else x.new_full(index.shape, source)
    return _scatter_reduce(x, dim, index, factors, "prod")


def _index_reduce(x: Any, dim: int, index: Any, source: Any, *way: Any, **own: Any) -> Any:
    if source.ndim:
        index = index.reshape(-1, *[1] * (x.ndim - 1 - dim % max(x.ndim, 1))).expand(source.shape)
    return _scatter_reduce(x, dim, index, source, *way, **own)


def _put(x: Any, index: Any, source: Any, accumulate: bool = False) -> Any:
    flat = x.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), accumulate)
    return flat.reshape(x.shape)


def _masked_scatter_backward(dy: Any, mask: Any, shape: Any) -> Any:
    chosen, size = mask.expand(dy.shape).reshape(-1), math.prod(shape)
    places = torch.where(chosen, chosen.cumsum(0) - 1, size)
    return dy.new_zeros(size + 1).index_put([places], dy.reshape(-1), True)[:size].reshape(shape)


def _unfold_backward(dy: Any, shape: Any, dim: int, size: int, step: int) -> Any:
    """Windows that overlap little: each `step` of their elements tile the axis, with no scatter."""
    if not shape or not dy.numel() or size > _MOST_OVERLAPS * step:
        return decomposition_table[aten.unfold_backward.default](dy, shape, dim, size, step)
    dim, terms = dim % len(shape), []
    for start, part in zip(range(0, size, step), dy.split(step, -1), strict=True):
        if part.shape[-1] < step:
            part = aten.constant_pad_nd(part, [0, step - part.shape[-1]])
        line = part.movedim(-1, dim + 1).flatten(dim, dim + 1)
        ends = [start, shape[dim] - start - line.shape[dim]]
        terms.append(aten.constant_pad_nd(line, [0, 0] * (len(shape) - 1 - dim) + ends))
    return sum(terms[1:], terms[0])


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.scatter_reduce.two: _scatter_reduce,
    aten.scatter.reduce: _scatter_product,
    aten.scatter.value_reduce: _scatter_product,
    aten.index_reduce.default: _index_reduce,
    aten.take.default: lambda x, index: x.reshape(-1)[index.reshape(-1)].reshape(index.shape),
    aten.put.default: _put,
    aten.masked_scatter.default: _masked_scatter,
    aten.masked_scatter_backward.default: _masked_scatter_backward,
    aten.diagonal_scatter.default: _diagonal_scatter,
    aten.col2im.default: _col2im,
    aten.unfold_backward.default: _unfold_backward,
}
