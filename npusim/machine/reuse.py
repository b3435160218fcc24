"""Which blocks a kernel comes back to, and whether L2 still has them by then."""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from npusim.isa.stream import Item, Repeat

from .prices import Prices

Block = tuple[str, int]  # a tensor and an offset


def lost_shares(
    items: Sequence[Item], prices: Prices, touched: Mapping[str, int], capacity: int
) -> dict[str, float]:
    """For each tensor, the bytes that are touched again too late, over those touched at all.

    One core's stream stands for all. Cores keep in step, so a block that several use is fetched
    once, and each of this core's blocks has as many beside it as there are parts of its tensor.
    """
    accesses = list(_accesses(items, prices))
    own: Counter[str] = Counter()
    for (tensor, _), nbytes in dict(accesses).items():
        own[tensor] += nbytes
    parts = {tensor: touched[tensor] / nbytes for tensor, nbytes in own.items()}
    held: OrderedDict[Block, float] = OrderedDict()
    seen: set[Block] = set()
    lost: Counter[str] = Counter()
    used = 0.0
    for block, nbytes in accesses:
        if block in held:
            held.move_to_end(block)
            continue
        lost[block[0]] += nbytes * (block in seen)
        seen.add(block)
        held[block] = nbytes * parts[block[0]]
        used += held[block]
        while used > capacity and held:
            used -= held.popitem(last=False)[1]
    return {tensor: nbytes / own[tensor] for tensor, nbytes in lost.items()}


def _accesses(items: Sequence[Any], prices: Prices) -> Iterator[tuple[Block, int]]:
    for item in items:
        if type(item) is Repeat:
            body = list(_accesses(item.body, prices))
            for turn in range(item.turns):
                for (tensor, offset), nbytes in body:
                    yield (tensor, offset + turn * item.steps.get(tensor, 0)), nbytes
        elif cost := prices.transfer(item):
            end = item.src if item.src.memory == "gm" else item.dst
            yield (cost.tensor, end.offset), cost.nbytes
