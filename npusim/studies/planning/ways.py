"""The ways to split a step that a plan considers."""

from collections.abc import Iterator
from itertools import product
from math import gcd
from typing import Any, NamedTuple

from npusim.base.errors import ArgumentError
from npusim.frontends.language.config import Shape
from npusim.frontends.language.splitting import blocks_of_chunks, divisors, require_splits
from npusim.ops.graph.recipe import PARALLEL_KEYS, Recipe, read_recipe

_MOST_TOKENS = 16_384  # in a micro-batch of several sequences: more only cost memory
_MOST_VIRTUAL = 8


class Way(NamedTuple):
    batch: int
    recipe: Recipe
    recompute: bool | int = False

    @property
    def keywords(self) -> dict[str, Any]:
        """Of `load_network`."""
        split = {key: getattr(self.recipe, key) for key in ("dp", "tp", "pp")}
        split |= {key: x for key, x in self.recipe.changes().items() if key in PARALLEL_KEYS}
        own = {"batch": self.batch, "accumulate": self.recipe.accumulate}
        return own | {"recompute": self.recompute, "parallel": split}


class Refusal(NamedTuple):
    parallel: dict[str, int]
    why: str


def all_ways(shape: Shape, chips: int, global_batch: int, seq: int) -> Iterator[Way | Refusal]:
    """Without recomputation, which is added only as far as memory asks for it."""
    for tp in divisors(chips):
        for pp in divisors(chips // tp):
            split = {"dp": chips // tp // pp, "tp": tp, "pp": pp}
            try:
                yield from _with_split(shape, split, global_batch, seq)
            except ArgumentError as error:
                yield Refusal(split, str(error))


def _with_split(shape: Shape, split: dict[str, int], global_batch: int, seq: int) -> Iterator[Way]:
    dp, tp, pp = split.values()
    require_splits(shape, read_recipe(split), seq)
    blocks = min(blocks_of_chunks(shape.blocks, read_recipe(split)))
    if global_batch % dp:
        raise ArgumentError(f"dp is {dp}, but must divide global_batch, {global_batch}")
    virtuals = [n for n in divisors(blocks) if n == 1 or pp > 1 and n <= _MOST_VIRTUAL]
    levels = range(4 if dp > 1 else 1)
    spreads = divisors(gcd(dp, shape.experts.count if shape.experts else 1))
    for batch in reversed(_batches(global_batch // dp, seq)):
        sequence = [False, True] if tp > 1 and batch * seq % tp == 0 else [False]
        for virtual, zero, splits, ep in product(virtuals, levels, sequence, spreads):
            own = {"virtual_stages": virtual, "zero": zero, "sequence_parallel": splits, "ep": ep}
            micro_batches = {"accumulate": global_batch // dp // batch, "tp_overlap": tp > 1}
            yield Way(batch, read_recipe(split | own | micro_batches))


def _batches(share: int, seq: int) -> list[int]:
    """Those that divide a replica's share, each at least half as large again as the last."""
    found = [1]
    for size in divisors(share):
        if 2 * size >= 3 * found[-1] and size * seq <= _MOST_TOKENS:
            found.append(size)
    return found
