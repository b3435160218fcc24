"""A box's loops, cut into tiles that fit UB and keep the bursts in GM long."""

from itertools import product
from math import prod
from typing import NamedTuple

from npusim.base.frozen import ByArguments
from npusim.isa.chip import Chip
from npusim.isa.spec import BLOCK, ceil_div, round_up

from ..loops import balanced, chunks, fuse, splits
from ..strides import Sizes
from .boxes import Box
from .tiled import transfer_cycles


class UbLayout(NamedTuple):
    nbytes: int
    strides: Sizes


class Nest(ByArguments):
    """A box's loops in normal form. Axis 0 is dense in the result, axis `across` in the source."""

    def __init__(self, box: Box, size: int) -> None:
        self.blocked = box.blocked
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
        self.key = (self.dst, self.src, self.pad, self.is_fill, self.blocked)
        self._layouts: dict[Sizes, tuple[UbLayout, UbLayout]] = {}

    def layouts(self, tile: Sizes) -> tuple[UbLayout, UbLayout]:
        """How a tile lies in UB as it is loaded, and as it is stored."""
        if tile not in self._layouts:
            transposed, padded = self.across != 0, (tile[0] + self.pad[0], *tile[1:])
            loaded = self._layout(self.src_order, padded, 0 if transposed else -1)
            stored = self._layout(self.dst_order, padded, self.across if transposed else -1)
            self._layouts[tile] = UbLayout(0, ()) if self.is_fill else loaded, stored
        return self._layouts[tile]

    def _layout(self, order: Sizes, tile: Sizes, spread: int) -> UbLayout:
        strides = [self.size] * len(tile)
        nbytes = round_up(tile[order[0]] * self.size, BLOCK)
        for axis in order[1:]:
            if axis == spread and tile[axis] > 1:
                nbytes |= BLOCK  # an odd number of blocks keeps the rows in different bank groups
            strides[axis] = nbytes
            nbytes *= tile[axis]
        return UbLayout(nbytes, tuple(strides))

    def burst(self, tile: Sizes) -> int:
        """The bytes of a load's run.

        Reading a fractal's padding too keeps its pixels in one burst.
        """
        nbytes, whole = tile[self.across] * self.size, tile[self.across] == self.counts[self.across]
        return round_up(nbytes, BLOCK) if self.blocked and whole else nbytes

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
            for a, burst in (
                (0, (self.counts[0] + sum(self.pad)) * self.size),
                (self.across, self.burst(self.counts)),
            )
            if burst % BLOCK
        ]
        return (
            transfer_cycles(chip, loaded, stored)
            + max(rows, default=0) * chip.mte.ragged_burst_cycles
        )

    def share(self, cores: int) -> Sizes:
        """The part of the box that each of at most `cores` cores takes."""
        grain = self.grow(self.counts, 4096)
        parts = splits(tuple(map(ceil_div, self.counts, grain)), cores)
        largest = 1.0
        for axis, count in enumerate(self.counts):
            largest = largest * -(-count // (parts[axis] * self.multiple(axis)))
        best = parts[:, int((largest * (1 + 1e-4 * parts.prod(axis=0))).argmin())]
        return tuple(
            min(count, round_up(ceil_div(count, int(n)), self.multiple(axis)))
            for axis, (count, n) in enumerate(zip(self.counts, best, strict=True))
        )

    def parts(self, counts: Sizes, tile: Sizes) -> list[tuple[int, int, Sizes]]:
        """The destination offset, source offset and sizes of each tile of `counts`."""
        parts: list[tuple[int, int, Sizes]] = [(0, 0, ())]
        for axis in reversed(range(len(counts))):
            parts = [
                (
                    to + part.start * self.dst[axis],
                    at + part.start * self.src[axis],
                    (len(part), *sizes),
                )
                for (to, at, sizes), part in product(parts, chunks(counts[axis], tile[axis]))
            ]
        return parts
