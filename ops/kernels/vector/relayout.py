"""The kernel behind TransData, Transpose, Tile and Fill: boxes moved through UB.

A tile is loaded in the source's order, transposed or reordered by the vector unit, and stored in
the result's order, so that both sides of GM see long bursts.
"""

import heapq
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from math import prod
from typing import NamedTuple

from npusim.base.caches import cached
from npusim.isa.chip import Chip
from npusim.isa.code import Code
from npusim.isa.core import Core, Queue, finished, repeat
from npusim.isa.dtypes import SIZES
from npusim.isa.instructions import Instruction, Vcopy, Vdup, Vtranspose
from npusim.isa.memory import Address
from npusim.isa.plan import Plan
from npusim.isa.spec import BLOCK, ceil_div
from npusim.isa.stream import Item, Offsets

from ..legalise import legalised, needs_scratch, scratch_bytes
from ..loops import (
    ONCE,
    CopyPlan,
    DoesNotFit,
    fuse,
    offsets,
)
from ..strides import Sizes
from .boxes import Box
from .nest import Nest
from .tiled import overlap_bytes, worthwhile_cores


class _Portion(NamedTuple):
    """One core's part of one box."""

    nest: Nest
    dst: int
    src: int
    counts: Sizes
    tile: Sizes


@cached(512)
def relayout(name: str, chip: Chip, dtype: str, boxes: tuple[Box, ...], value: str = "0.0") -> Code:
    """Move `boxes` from the tensor src to dst. Boxes without a source write `value`.

    It is text because the cache would take -0.0 for 0.0.
    """
    nests = [Nest(box, SIZES[dtype]) for box in boxes]
    least = max(nest.footprint(nest.smallest()) for nest in nests)
    needed = sum(
        max(nest.layouts(nest.smallest())[side].nbytes for nest in nests) for side in (0, 1)
    )
    transposes = any(nest.across for nest in nests) and needs_scratch(chip, "transpose", dtype)
    scratch = scratch_bytes(chip) * transposes
    size = chip.ub.size - scratch
    if needed > size:
        raise DoesNotFit(f"{name} needs a ub.size of {needed + scratch}, not {chip.ub.size}")
    depth = 2 if 4 * least <= size else 1
    room = size // (2 * depth) if 2 * least <= size else 0
    work = _deal(chip, boxes, nests, room)
    plan = RelayoutPlan(chip, dtype, value, depth, scratch, tuple(map(tuple, work)))
    tiles = max(sum(prod(map(ceil_div, p.counts, p.tile)) for p in portions) for portions in work)
    tiling = {"tile_bytes": max(plan.buffer_bytes)}
    return Code(name, "vector", len(work), plan, tiling=tiling, tiles=tiles)


@dataclass(frozen=True)
class RelayoutPlan(Plan):
    chip: Chip
    dtype: str
    value: str
    depth: int  # of the queues
    scratch: int
    work: tuple[tuple[_Portion, ...], ...]  # by core

    @cached_property
    def buffer_bytes(self) -> list[int]:
        """Of a load and of a store."""
        layouts = [portion.nest.layouts(portion.tile) for own in self.work for portion in own]
        return [max(layout.nbytes for layout in side) for side in zip(*layouts, strict=True)]

    @cached_property
    def _move(self) -> Callable[..., "_Move"]:
        return cache(partial(_Move, dtype=self.dtype, value=float(self.value)))

    def items(self, core: int) -> list[Item]:
        own = Core(self.chip)
        loads = own.queue("ub", self.buffer_bytes[0], "mte2", "vector", self.depth)
        stores = own.queue("ub", self.buffer_bytes[1], "vector", "mte3", self.depth)
        for portion in self.work[core]:
            _emit(own, loads, stores, self._move, portion, len(portion.counts) - 1)
        return legalised(finished(own), self.chip, self.scratch)

    def signatures(self) -> Sequence[Hashable]:
        return [tuple((p.nest.key, p.counts, p.tile) for p in portions) for portions in self.work]

    def offsets(self, first: int, core: int) -> Offsets | None:
        pairs = zip(self.work[first], self.work[core], strict=True)
        (dst, src), *others = {
            (own.dst - portion.dst, own.src - portion.src) for portion, own in pairs
        }
        return None if others else {"dst": dst, "src": src}


def _emit(
    core: Core,
    loads: Queue,
    stores: Queue,
    move: Callable[..., "_Move"],
    portion: _Portion,
    axis: int,
) -> None:
    """The axes above `axis` are cut down to one tile already."""
    nest, dst, src, counts, tile = portion
    while axis >= 0 and counts[axis] <= tile[axis]:
        axis -= 1
    if axis < 0:
        move(nest, counts, tile).emit(core, loads, stores, dst, src)
        return
    iterations, rest = divmod(counts[axis], tile[axis])
    to, at = tile[axis] * nest.dst[axis], tile[axis] * nest.src[axis]

    def iteration(number: int, size: int = tile[axis]) -> None:
        part = (*counts[:axis], size, *counts[axis + 1 :])
        own = _Portion(nest, dst + number * to, src + number * at, part, tile)
        _emit(core, loads, stores, move, own, axis - 1)

    repeat(core, iterations, {"dst": to, "src": at}, iteration)
    if rest:
        iteration(iterations, rest)


def relayout_cycles(chip: Chip, dtype: str, boxes: Sequence[Box]) -> float:
    """Roughly what one core would take."""
    return sum(Nest(box, SIZES[dtype]).cycles(chip) for box in boxes)


def _deal(
    chip: Chip, boxes: Sequence[Box], nests: Sequence[Nest], room: int
) -> list[list[_Portion]]:
    """Cut each box in proportion to its work, and give each piece to the least loaded core."""
    costs = [nest.cycles(chip) for nest in nests]
    total = sum(costs)
    cores = worthwhile_cores(chip, total + len(boxes) * chip.ub_to_gm.startup)
    work: list[list[_Portion]] = [[] for _ in range(cores)]
    loads = [(0.0, core) for core in range(cores)]
    for index in sorted(range(len(boxes)), key=lambda i: -costs[i]):
        box, nest = boxes[index], nests[index]
        share = nest.share(max(1, int(cores * costs[index] / total + 1e-9)))
        tile = nest.grow(share, min(room, overlap_bytes(chip, nest.footprint(share))))
        for dst, src, counts in nest.parts(nest.counts, share):
            load, core = loads[0]
            work[core].append(_Portion(nest, box.dst + dst, (box.src or 0) + src, counts, tile))
            cost = costs[index] * prod(counts) / prod(nest.counts) + chip.ub_to_gm.startup
            heapq.heapreplace(loads, (load + cost + 1e-9, core))
    return [portions for portions in work if portions]


class _Move:
    """What tiles of one shape have in common: all but their place in GM."""

    def __init__(self, nest: Nest, part: Sizes, tile: Sizes, dtype: str, value: float) -> None:
        self.nest, self.part, self.dtype, self.value = nest, part, dtype, value
        (_, self.loaded), (self.nbytes, self.stored) = nest.layouts(tile)
        loops = [
            loop
            for axis, loop in enumerate(zip(part, self.loaded, nest.src, strict=False))
            if axis != nest.across
        ]
        self.load = None if nest.is_fill else CopyPlan(nest.burst(part), tuple(loops))
        loops = list(zip(part, nest.dst, self.stored, strict=True))
        self.store = CopyPlan((part[0] + sum(nest.pad)) * nest.size, tuple(loops[1:]))
        self._reordered: dict[tuple[int, int], list[Instruction]] = {}

    def emit(self, core: Core, loads: Queue, stores: Queue, dst: int, src: int) -> None:
        if self.load:
            self.load.emit(
                core, loads.alloc() + self.nest.pad[0] * self.loaded[0], Address("src", src)
            )
            loads.push()
            source, target = loads.pop(), stores.alloc()
            if (target.offset, source.offset) not in self._reordered:
                self._reordered[target.offset, source.offset] = list(self._reorder(target, source))
            core.stream += self._reordered[target.offset, source.offset]
            loads.free()
        else:
            fill = Vdup(stores.alloc(), self.value, self.dtype, self.nbytes // BLOCK)
            core.emit(fill)
        stores.push()
        self.store.emit(core, Address("dst", dst), stores.pop())
        stores.free()

    def _reorder(self, target: Address, source: Address) -> Iterator[Instruction]:
        """From the order in which the tile was loaded to that in which it is stored."""
        part, across, before = self.part, self.nest.across, self.nest.pad[0]
        loops = enumerate(zip(part, self.stored, self.loaded, strict=True))
        others = tuple(loop for axis, loop in loops if axis not in (0, across))
        blocks = ceil_div(part[across] * self.nest.size, BLOCK)
        if across == 0:
            inner, outer, *rest = (*fuse((*others, (blocks, BLOCK, BLOCK))), ONCE, ONCE)
            for to, at in offsets(rest):
                yield Vcopy(target + to, source + at, inner[0], outer[0], *inner[1:], *outer[1:])
            return
        outer, *rest = (*fuse(others), ONCE)
        shape = before + part[0], part[across], self.stored[across], self.loaded[0]
        for to, at in offsets(rest):
            for block in range(blocks if before else 0):
                yield Vdup(
                    source + at + block * BLOCK,
                    0.0,
                    self.dtype,
                    before,
                    outer[0],
                    self.loaded[0],
                    outer[2],
                )
            yield Vtranspose(target + to, source + at, self.dtype, *shape, *outer)
