"""Which blocks a kernel comes back to, and whether L2 still has them by then."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from npusim.isa.dtypes import Array
from npusim.isa.stream import Item, Repeat

from .prices import Prices


class Reuse(NamedTuple):
    """`lost` has each tensor's bytes that a core touches again too late, over those touched."""

    lost: dict[str, float]
    shared: float  # of the blocks that several cores use, those that L2 holds until all have come


def reuse_of(
    items: Sequence[Item], prices: Prices, touched: Mapping[str, int], capacity: int
) -> Reuse:
    """One core's stream stands for all.

    Each of its blocks has as many beside it as there are parts of its tensor. Cores are within a
    transfer of each other, so they share a block if L2 holds one transfer of each part.
    """
    names = list(touched)
    tensors, offsets, nbytes = _accesses(items, prices, {n: at for at, n in enumerate(names)}).T
    blocks = offsets * len(names) + tensors
    order = np.argsort(blocks, kind="stable")
    again = blocks[order[1:]] == blocks[order[:-1]]
    if not len(blocks):
        return Reuse({}, 1.0)
    last = order[np.append(~again, True)]
    own = np.bincount(tensors[last], nbytes[last], len(names))
    weights = nbytes * (np.array(list(touched.values())) / np.maximum(own, 1))[tensors]
    counts = np.bincount(tensors, minlength=len(names))
    in_flight = (np.bincount(tensors, weights, len(names)) / np.maximum(counts, 1)).sum()
    shared = min(1.0, capacity / max(float(in_flight), 1))
    if not again.any():
        return Reuse({}, shared)
    passed = weights.cumsum()
    if (passed[order[1:]] - passed[order[:-1]])[again].max() + weights.max() <= capacity:
        return Reuse({}, shared)  # even if nothing in between were touched twice
    late = _late(blocks.tolist(), weights.tolist(), capacity)
    lost = np.bincount(tensors[late], nbytes[late], len(names))
    shares = {name: float(lost[at] / own[at]) for at, name in enumerate(names) if lost[at]}
    return Reuse(shares, shared)


def _late(blocks: Sequence[int], weights: Sequence[float], capacity: int) -> list[int]:
    """The accesses whose block has been pushed out, if the least recently used leave first."""
    held: OrderedDict[int, float] = OrderedDict()
    seen, late, used = set(), [], 0.0
    for place, block in enumerate(blocks):
        if block in held:
            held.move_to_end(block)
            continue
        if block in seen:
            late.append(place)
        seen.add(block)
        held[block] = weights[place]
        used += weights[place]
        while used > capacity and held:
            used -= held.popitem(last=False)[1]
    return late


def _accesses(
    items: Sequence[Any], prices: Prices, numbers: Mapping[str, int], depth: int = 0
) -> Array:
    """A row for each transfer: its tensor's number, offset, bytes, and steps in outer loops."""
    parts, rows, width = [], list[tuple[int, ...]](), 3 + depth
    for item in items:
        if type(item) is Repeat:
            body = _accesses(item.body, prices, numbers, depth + 1)
            repeated = np.tile(body, (item.count, 1, 1))
            repeated[:, :, 1] += np.arange(item.count)[:, None] * body[:, 3]
            outer = np.delete(repeated.reshape(-1, width + 1), 3, axis=1)
            parts += [np.array(rows, np.int64).reshape(-1, width), outer]
            rows = []
        elif item.reaches_gm:
            cost = (prices.known.get(item) or prices.of(item))[0].shape.cost
            if not cost.tensor:
                continue
            end = item.src if item.src.memory == "gm" else item.dst
            rows.append((numbers[cost.tensor], end.offset, cost.nbytes, *end.steps))
    return np.concatenate([*parts, np.array(rows, np.int64).reshape(-1, width)])
