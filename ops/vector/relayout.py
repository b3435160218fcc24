"""The kernel behind TransData, Transpose, Tile and Fill: boxes moved through UB.

A tile is loaded in the source's order, turned or reordered by the vector unit, and stored in the
result's order, so that both sides of GM see long bursts.
"""

import heapq
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

from npusim.isa.chip import Chip
from npusim.isa.core import Core, Queue, finished
from npusim.isa.dtypes import SIZES
from npusim.isa.instructions import Instruction, Vcopy, Vdup, Vtranspose
from npusim.isa.memory import Address
from npusim.isa.program import Code
from npusim.isa.spec import BLOCK, ceil_div, round_up

from ..loops import (
    ONCE,
    DoesNotFit,
    Loop,
    balanced,
    chunks,
    fuse,
    like_cores,
    offsets,
    splits,
    strided_copy,
)
from .boxes import Box
from .tiled import overlap_bytes, transfer_cycles, worthwhile_cores

Sizes = tuple[int, ...]


class _Layout(NamedTuple):
    nbytes: int
    strides: Sizes


class _Nest:
    """A box's loops in normal form. Axis 0 is dense in the result, axis `across` in the source."""

    def __init__(self, box: Box, size: int) -> None:
        self.size, self.pad, self.is_fill = size, box.pad, box.src is None
        loops = [(n, dst, dst if self.is_fill else src) for n, dst, src in box.loops]
        dense = [loops.pop()] if any(box.pad) else []
        loops = dense + sorted(fuse(tuple(loops)), key=lambda loop: loop[1])
        if not loops or loops[0][1] != size:
            loops.insert(0, (1, size, size))
        along_source = [axis for axis, loop in enumerate(loops) if loop[2] == size]
        if along_source[:1] == [0] and box.pad[0]:  # zeros cannot be loaded in front of a burst
            along_source.pop(0)
        if not along_source:
            along_source.append(len(loops))
            loops.append((1, 0, size))
        self.across = along_source[0]
        self.counts, self.dst, self.src = zip(*loops, strict=True)
        self.dst_order = tuple(range(len(loops)))
        others = sorted(
            set(self.dst_order) - {self.across}, key=lambda a: abs(self.src[a]) or 2**62
        )
        self.src_order = (self.across, *others)
        self.key = (self.dst, self.src, self.pad, self.is_fill)
        self._layouts: dict[Sizes, tuple[_Layout, _Layout]] = {}

    def layouts(self, tile: Sizes) -> tuple[_Layout, _Layout]:
        """How a tile lies in UB as it is loaded, and as it is stored."""
        if tile not in self._layouts:
            turned = self.across != 0
            loaded = self._layout(
                self.src_order, (tile[0] + self.pad[0], *tile[1:]), 0 if turned else -1
            )
            stored = self._layout(self.dst_order, tile, self.across if turned else -1)
            self._layouts[tile] = _Layout(0, ()) if self.is_fill else loaded, stored
        return self._layouts[tile]

    def _layout(self, order: Sizes, tile: Sizes, spread: int) -> _Layout:
        strides = [self.size] * len(tile)
        nbytes = round_up(tile[order[0]] * self.size, BLOCK)
        for axis in order[1:]:
            if axis == spread and tile[axis] > 1:
                nbytes |= BLOCK  # an odd number of blocks keeps the rows in different bank groups
            strides[axis] = nbytes
            nbytes *= tile[axis]
        return _Layout(nbytes, tuple(strides))

    def footprint(self, tile: Sizes) -> int:
        return max(layout.nbytes for layout in self.layouts(tile))

    def smallest(self) -> Sizes:
        return (self.counts[0] if any(self.pad) else 1, *[1] * (len(self.counts) - 1))

    def multiple(self, axis: int) -> int:
        return BLOCK // self.size if axis in (0, self.across) else 1

    def grow(self, limits: Sizes, nbytes: float) -> Sizes:
        """The tile within `limits` and `nbytes` whose shorter GM burst is longest."""
        tile = self.smallest()
        sides = [self.dst_order, self.src_order]
        while sides:
            wanted = [self._next_axis(order, tile, limits) for order in sides]
            side = wanted.index(min(wanted))
            axis = wanted[side][1]
            grown = (
                tile
                if axis < 0
                else (*tile[:axis], min(2 * tile[axis], limits[axis]), *tile[axis + 1 :])
            )
            if axis >= 0 and self.footprint(grown) <= nbytes:
                tile = grown
            else:
                del sides[side]
        return tuple(
            balanced(limit, size, self.multiple(axis) if size % self.multiple(axis) == 0 else 1)
            for axis, (limit, size) in enumerate(zip(limits, tile, strict=True))
        )

    @staticmethod
    def _next_axis(order: Sizes, tile: Sizes, limits: Sizes) -> tuple[int, int]:
        run = 1
        for axis in order:
            run *= tile[axis]
            if tile[axis] < limits[axis]:
                return run, axis
        return 0, -1

    def cycles(self, chip: Chip) -> float:
        """Roughly what the box takes on one core."""
        loaded, stored = (layout.nbytes for layout in self.layouts(self.counts))
        rows = [
            prod(self.counts) // self.counts[a]
            for a in (0, self.across)
            if self.counts[a] * self.size % BLOCK
        ]
        return (
            transfer_cycles(chip, loaded, stored)
            + max(rows, default=0) * chip.mte.ragged_burst_cycles
        )

    def share(self, cores: int) -> Sizes:
        """The part of the box that each of at most `cores` cores takes."""
        grain = self.grow(self.counts, 4096)
        parts, _ = splits(tuple(map(ceil_div, self.counts, grain)), cores)
        largest = 1.0
        for axis, count in enumerate(self.counts):
            largest = largest * -(-count // (parts[axis] * self.multiple(axis)))
        best = parts[:, int((largest * (1 + 1e-4 * parts.prod(axis=0))).argmin())]
        return tuple(
            min(count, round_up(ceil_div(count, int(n)), self.multiple(axis)))
            for axis, (count, n) in enumerate(zip(self.counts, best, strict=True))
        )


class _Piece(NamedTuple):
    """One core's part of one box."""

    nest: _Nest
    dst: int
    src: int
    counts: Sizes
    tile: Sizes


@lru_cache(maxsize=512)
def relayout(name: str, chip: Chip, dtype: str, boxes: tuple[Box, ...], value: str = "0.0") -> Code:
    """Move `boxes` from the tensor src to dst. Boxes without a source write `value`.

    It is text because the cache would take -0.0 for 0.0.
    """
    nests = [_Nest(box, SIZES[dtype]) for box in boxes]
    least = max(nest.footprint(nest.smallest()) for nest in nests)
    needed = sum(
        max(nest.layouts(nest.smallest())[side].nbytes for nest in nests) for side in (0, 1)
    )
    if needed > chip.ub.size:
        raise DoesNotFit(f"{name} needs a ub.size of {needed}, not {chip.ub.size}")
    depth = 2 if 4 * least <= chip.ub.size else 1
    room = chip.ub.size // (2 * depth) if 2 * least <= chip.ub.size else 0
    work = _deal(chip, boxes, nests, room)
    sizes = [max(p.nest.layouts(p.tile)[side].nbytes for w in work for p in w) for side in (0, 1)]

    def stream(index: int) -> list[Instruction]:
        core = Core(chip)
        loads = core.queue("ub", sizes[0], "mte2", "vector", depth)
        stores = core.queue("ub", sizes[1], "vector", "mte3", depth)
        for nest, dst, src, counts, tile in work[index]:
            for to, at, part in _parts(nest, counts, tile):
                if nest.is_fill:
                    core.emit(
                        Vdup(
                            stores.alloc(),
                            float(value),
                            dtype,
                            nest.layouts(tile)[1].nbytes // BLOCK,
                        )
                    )
                else:
                    _load_and_turn(
                        core, loads, stores, nest, dtype, Address("src", src + at), part, tile
                    )
                stores.push()
                loops = tuple(zip(part, nest.dst, nest.layouts(tile)[1].strides, strict=True))
                burst = (part[0] + sum(nest.pad)) * nest.size
                strided_copy(core, Address("dst", dst + to), stores.pop(), burst, loops[1:])
                stores.free()
        return finished(core)

    groups = like_cores(tuple((p.nest.key, p.counts, p.tile) for p in pieces) for pieces in work)
    steps = max(sum(prod(map(ceil_div, p.counts, p.tile)) for p in pieces) for pieces in work)
    return Code(
        name, "vector", len(work), stream, lambda: groups, 0, {"tile_bytes": max(sizes)}, steps
    )


def _deal(
    chip: Chip, boxes: Sequence[Box], nests: Sequence[_Nest], room: int
) -> list[list[_Piece]]:
    """Cut each box in proportion to its work, and give each piece to the least loaded core."""
    costs = [nest.cycles(chip) for nest in nests]
    total = sum(costs)
    cores = worthwhile_cores(chip, total + len(boxes) * chip.ub_to_gm.startup)
    work: list[list[_Piece]] = [[] for _ in range(cores)]
    loads = [(0.0, core) for core in range(cores)]
    for index in sorted(range(len(boxes)), key=lambda i: -costs[i]):
        box, nest = boxes[index], nests[index]
        share = nest.share(max(1, int(cores * costs[index] / total + 1e-9)))
        tile = nest.grow(share, min(room, overlap_bytes(chip, nest.footprint(share))))
        for dst, src, counts in _parts(nest, nest.counts, share):
            load, core = loads[0]
            work[core].append(_Piece(nest, box.dst + dst, (box.src or 0) + src, counts, tile))
            cost = costs[index] * prod(counts) / prod(nest.counts) + chip.ub_to_gm.startup
            heapq.heapreplace(loads, (load + cost + 1e-9, core))
    return [pieces for pieces in work if pieces]


def _parts(nest: _Nest, counts: Sizes, tile: Sizes) -> list[tuple[int, int, Sizes]]:
    """The destination offset, source offset and sizes of each tile."""
    parts: list[tuple[int, int, Sizes]] = [(0, 0, ())]
    for count, size, dst, src in reversed(list(zip(counts, tile, nest.dst, nest.src, strict=True))):
        parts = [
            (to + part.start * dst, at + part.start * src, (len(part), *sizes))
            for (to, at, sizes), part in product(parts, chunks(count, size))
        ]
    return parts


def _load_and_turn(
    core: Core,
    loads: Queue,
    stores: Queue,
    nest: _Nest,
    dtype: str,
    src: Address,
    part: Sizes,
    tile: Sizes,
) -> None:
    (_, loaded), (_, stored) = nest.layouts(tile)
    across, before = nest.across, nest.pad[0]
    loops = list(zip(part, loaded, nest.src, strict=True))
    burst = loops.pop(across)[0] * nest.size
    strided_copy(core, loads.alloc() + before * loaded[0], src, burst, tuple(loops))
    loads.push()
    source, target = loads.pop(), stores.alloc()
    turns: list[Loop] = [
        x for a, x in enumerate(zip(part, stored, loaded, strict=True)) if a not in (0, across)
    ]
    if across == 0:
        turns.append((ceil_div(burst, BLOCK), BLOCK, BLOCK))
        inner, outer, *rest = (*fuse(tuple(turns)), ONCE, ONCE)
        for to, at in offsets(rest):
            core.emit(Vcopy(target + to, source + at, inner[0], outer[0], *inner[1:], *outer[1:]))
    else:
        outer, *rest = (*fuse(tuple(turns)), ONCE)
        for to, at in offsets(rest):
            for block in range(ceil_div(burst, BLOCK) if before else 0):
                zeros = source + at + block * BLOCK
                core.emit(Vdup(zeros, 0.0, dtype, before, outer[0], loaded[0], outer[2]))
            rows, cols = before + part[0], part[across]
            core.emit(
                Vtranspose(
                    target + to, source + at, dtype, rows, cols, stored[across], loaded[0], *outer
                )
            )
    loads.free()
