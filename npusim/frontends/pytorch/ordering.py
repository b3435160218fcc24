"""Decompositions of the ops that order, count or draw elements."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

aten = torch.ops.aten
_FEW_EDGES = 256  # comparing a value with each of them is quicker than a binary search's gathers


def scan(tensors: Sequence[Any], dim: int, join: Callable[[Any, Any], Sequence[Any]]) -> Any:
    """Hillis and Steele's: `join(earlier, later)` at distances 1, 2, 4 and so on."""
    length, reach = tensors[0].shape[dim] if tensors[0].ndim else 1, 1
    while reach < length:
        parts = ([t.narrow(dim, start, length - reach) for t in tensors] for start in (0, reach))
        joined = zip(tensors, join(*parts), strict=True)
        tensors = [torch.cat([old.narrow(dim, 0, reach), new], dim) for old, new in joined]
        reach *= 2
    return tuple(tensors)


def _places(x: Any, dim: int) -> Any:
    if not x.ndim:
        return torch.zeros((), dtype=torch.int32)
    line = torch.arange(x.shape[dim], dtype=torch.int32)
    return line.reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim)).expand(x.shape)


def _running_extreme(beats: Callable[..., Any], x: Any, dim: int) -> Any:
    def join(earlier: Any, later: Any) -> Any:
        wins = beats(later[0], earlier[0]) | later[0].isnan()
        return [torch.where(wins, new, old) for old, new in zip(earlier, later, strict=True)]

    return scan([x, _places(x, dim)], dim, join)


def _logcumsumexp(x: Any, dim: int) -> Any:
    return scan([x.float()], dim, lambda earlier, later: [earlier[0].logaddexp(later[0])])[0]


def _cumprod(x: Any, dim: int, dtype: Any = None) -> Any:
    """PyTorch's own decomposition multiplies through a mask of all pairs."""
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    wide = x.to(dtype).float() if dtype.is_floating_point else x.to(dtype)
    return scan([wide.clone()], dim, lambda earlier, later: [earlier[0] * later[0]])[0].to(dtype)


def _in_order(pick: Callable[[Any], Any], x: Any, dim: int = -1, keepdim: bool = False) -> Any:
    """The element of each sorted row that `pick` gives the place of, and where it was."""
    if not x.ndim:
        return x.clone(), torch.zeros((), dtype=torch.int64)
    rows, order = x.movedim(dim, -1).sort(stable=True)
    place = pick(rows).expand(*rows.shape[:-1], 1)
    found = (t.gather(-1, place).movedim(-1, dim) for t in (rows, order))
    return tuple(t if keepdim else t.squeeze(dim) for t in found)


def _numbers(rows: Any) -> Any:
    return (rows == rows).sum(-1, keepdim=True)


def _middle_of_numbers(rows: Any) -> Any:
    return (_numbers(rows) - 1).clamp_min(0) >> 1


def _middle(rows: Any) -> Any:
    """Or the first NaN, which is sorted to just after the numbers."""
    count = _numbers(rows)
    return torch.where(count < rows.shape[-1], count, (rows.shape[-1] - 1) // 2)


def _commonest(rows: Any) -> Any:
    """The end of the first longest run."""
    places = _places(rows, -1)
    starts = torch.where(rows != rows.roll(1, -1), places, 0)
    return (places - starts.cummax(-1).values).argmax(-1, keepdim=True)


def _median_of_all(pick: Callable[[Any], Any], x: Any) -> Any:
    if not x.numel():  # as PyTorch casts a NaN
        wide = x.dtype in (torch.int32, torch.int64)
        nan = torch.nan if x.is_floating_point() else torch.iinfo(x.dtype).min * wide
        return x.new_full((), nan)
    return _in_order(pick, x.reshape(-1))[0]


def _kthvalue(x: Any, k: int, *where: Any) -> Any:
    return _in_order(lambda _: torch.full((), k - 1), x, *where)


def _histc(x: Any, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    flat = x.reshape(-1)
    if min == max and x.numel():
        low, high = flat.amin(), flat.amax()
        torch._assert_async((low - low) == (high - high), "the range of histc is not finite")
        low, high = low - (low == high).to(x.dtype), high + (low == high).to(x.dtype)
    else:
        low, high = x.new_full((), min), x.new_full((), max)
    inside = (flat >= low) & (flat <= high)
    places = ((flat - low) * bins / (high - low)).clamp(0, bins - 1)
    counts = torch.zeros(bins, dtype=torch.int32)
    return counts.index_add(0, torch.where(inside, places, 0).int(), inside.int())


def _multinomial(weights: Any, count: int, replacement: bool = False, **_: Any) -> Any:
    weights = weights.float()
    valid = ((weights >= 0) & (weights < torch.inf)).all() & (weights.sum(-1) > 0).all()
    torch._assert_async(
        valid, "the weights of multinomial must be finite, not negative and not all zero"
    )
    if replacement and count > 1:
        # A rounding in the sums must not give a share to a weight of zero.
        ends = torch.where(weights > 0, weights.cumsum(-1), 0).unsqueeze(-2)
        draws = torch.rand(*weights.shape[:-1], count, 1) * ends.amax(-1, keepdim=True)
        return (ends > draws).int().argmax(-1)
    # As PyTorch does it: a race of exponential waits.
    waits = (1 - torch.rand(weights.shape)).log().abs()
    speeds = torch.where(weights > 0, weights / waits, -1)
    return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices


def _searchsorted(
    edges: Any, x: Any, *, right: bool = False, side: Any = None, sorter: Any = None, **_: Any
) -> Any:
    if sorter is not None:
        edges = edges.gather(-1, sorter)
    passes = torch.gt if right or side == "right" else torch.ge
    x = x if torch.is_tensor(x) else torch.full((), x)
    count = edges.shape[-1]
    if count <= _FEW_EDGES:
        edges = edges if edges.ndim == 1 else edges.unsqueeze(-2)
        return passes(edges, x.unsqueeze(-1)).logical_not().sum(-1)
    low = torch.zeros(x.shape, dtype=torch.int32)
    high = low + count
    for _step in range(count.bit_length()):
        middle = (low + high) >> 1
        place = middle.clamp_max(count - 1)
        edge = aten.index(edges, [place]) if edges.ndim == 1 else edges.gather(-1, place.long())
        is_past = passes(edge, x) | (low == high)
        low, high = torch.where(is_past, low, middle + 1), torch.where(is_past, middle, high)
    return low


def _bucketize(x: Any, edges: Any, **options: Any) -> Any:
    return _searchsorted(edges, x, **options)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.cummax.default: partial(_running_extreme, torch.ge),
    aten.cummin.default: partial(_running_extreme, torch.le),
    aten.cumprod.default: _cumprod,
    aten.logcumsumexp.default: _logcumsumexp,
    aten.median.default: partial(_median_of_all, _middle),
    aten.median.dim: partial(_in_order, _middle),
    aten.nanmedian.default: partial(_median_of_all, _middle_of_numbers),
    aten.nanmedian.dim: partial(_in_order, _middle_of_numbers),
    aten.kthvalue.default: _kthvalue,
    aten.mode.default: partial(_in_order, _commonest),
    aten.histc.default: _histc,
    aten.multinomial.default: _multinomial,
    aten.searchsorted.Tensor: _searchsorted,
    aten.searchsorted.Scalar: _searchsorted,
    aten.bucketize.Tensor: _bucketize,
    aten.bucketize.Scalar: _bucketize,
}
