"""Decompositions of `embedding_bag` and its gradients."""

from collections.abc import Callable
from typing import Any

import torch

from .ordering import scan

aten = torch.ops.aten
_SUM, _MEAN, _MAX = range(3)


class _Bags:
    """`of` is each index's bag. What follows a last offset is a bag too, which is then cut off."""

    def __init__(self, index: Any, offsets: Any, padding: int) -> None:
        starts = torch.zeros(len(index) + 1, dtype=torch.int32)
        starts = starts.index_add(0, offsets[1:], torch.ones_like(offsets[1:], dtype=torch.int32))
        self.of = starts[:-1].cumsum(0, dtype=torch.int32)
        self.counts = (index != padding)[:, None]
        self._has_padding = padding >= 0
        self.ends = torch.cat([offsets[1:], offsets.new_full((1,), len(index))])
        self.sizes = (self.ends - offsets).int()[:, None]
        if self._has_padding:
            self.sizes = torch.zeros_like(self.sizes).index_add(0, self.of, self.counts.int())

    def means(self, sums: Any, mode: int) -> Any:
        return sums.float() / self.sizes[: len(sums)].clamp_min(1) if mode == _MEAN else sums

    def shares(self, rows: Any, weights: Any) -> Any:
        """The rows, each as much as it counts in its bag."""
        rows = rows if weights is None else rows.float() * weights[:, None]
        return torch.where(self.counts, rows, 0) if self._has_padding else rows

    def spread(self, dy: Any) -> Any:
        """Each index's row of dy."""
        return aten.constant_pad_nd(dy, [0, 0, 0, len(self.sizes) - len(dy)])[self.of]


def are_even(index: Any, table: Any, mode: str, per_sample_weights: Any, **options: Any) -> bool:
    """Whether F.embedding_bag, which names all its options, has a row of indices for each bag."""
    plain = all(options[name] is None for name in ("offsets", "max_norm", "padding_idx"))
    plain &= not options["scale_grad_by_freq"] and not options["sparse"]
    plain &= index.ndim == table.ndim == 2 and index.numel() > 0 and not index.is_nested
    if per_sample_weights is not None:
        alike = (per_sample_weights.shape, per_sample_weights.dtype) == (index.shape, table.dtype)
        return plain and alike and mode == "sum"
    return plain and mode in ("sum", "mean")


def even(index: Any, table: Any, mode: str, per_sample_weights: Any, **_: Any) -> Any:
    """PyTorch would flatten such bags, and their offsets would then be data."""
    rows = torch.nn.functional.embedding(index, table)
    if per_sample_weights is not None:
        rows = rows.float() * per_sample_weights[..., None]
    return getattr(rows, mode)(1).to(table.dtype)


def _largest(rows: Any, index: Any, bags: _Bags) -> Any:
    """Each bag's maximum, and the rows of the table that it came from: -1 in an empty bag."""

    def join(earlier: Any, later: Any) -> Any:
        beats = (earlier[1] < 0) | ((later[1] >= 0) & (later[0] > earlier[0]))
        wins = beats | (earlier[2] != later[2])
        return *(torch.where(wins, later[n], earlier[n]) for n in (0, 1)), later[2]

    # PyTorch keeps a NaN that opens its bag, and passes over any other.
    is_first = bags.counts.cumsum(0) - (bags.sizes.cumsum(0) - bags.sizes)[bags.of] == 1
    sources = torch.where(bags.counts & (is_first | (rows == rows)), index[:, None].int(), -1)
    rows, sources, _ = scan([rows, sources, bags.of[:, None]], 0, join)
    last = (bags.ends - 1).clamp_min(0)
    filled = bags.sizes > 0
    return torch.where(filled, rows[last], 0), torch.where(filled, sources[last], -1)


def _forward(table: Any, index: Any, offsets: Any, *given: Any) -> Any:
    defaults: list[Any] = [False, _SUM, False, None, False, -1]
    _, mode, _, weights, has_end, padding = list(given) + defaults[len(given) :]
    bags, rows, count = _Bags(index, offsets, padding), aten.embedding(table, index), len(offsets)
    if mode == _MAX and len(index):
        y, sources = _largest(rows, index, bags)
    else:
        shares = bags.shares(rows.float() if mode == _MEAN else rows, weights)
        y = bags.means(shares.new_zeros(count, table.shape[1]).index_add(0, bags.of, shares), mode)
        sources = torch.full(y.shape, -1)
    return y[: count - has_end], bags.of, bags.sizes[:, 0], sources[: count - has_end]


def _backward(dy: Any, index: Any, offsets: Any, _: Any, __: Any, sources: Any, *given: Any) -> Any:
    count, by_frequency, mode, _, weights, padding = (*given, -1)[:6]
    if mode == _MAX:
        zeros = dy.new_zeros(count, dy.shape[1])
        return zeros.scatter_add(0, sources.clamp_min(0).long(), torch.where(sources < 0, 0, dy))
    bags = _Bags(index, offsets, padding)
    shares = bags.shares(bags.spread(bags.means(dy, mode)), weights)
    return aten.embedding_dense_backward(shares, index, count, -1, by_frequency)


def _weights_backward(dy: Any, table: Any, index: Any, offsets: Any, *given: Any) -> Any:
    bags = _Bags(index, offsets, (*given, -1)[2])
    return bags.shares(bags.spread(dy).float() * table[index], None).sum(1)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._embedding_bag.default: _forward,
    aten._embedding_bag_forward_only.default: _forward,
    aten._embedding_bag_backward.default: _backward,
    aten._embedding_bag_per_sample_weights_backward.default: _weights_backward,
}
