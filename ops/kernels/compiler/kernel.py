"""A planned formula as a kernel: each core's loops, with the queues that overlap their steps."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from math import prod
from operator import getitem
from typing import cast

from npusim.base.caches import cached
from npusim.isa.code import Code
from npusim.isa.core import Core, repeat
from npusim.isa.instructions import Instruction
from npusim.isa.memory import Address
from npusim.isa.plan import Plan
from npusim.isa.spec import BLOCK, ceil_div
from npusim.isa.stream import Item, Offsets

from ..legalise import legalised
from ..loops import chunks, unravel
from ..strides import Sizes
from .body import Body, operand_name
from .emit import Emitter
from .forms import Form
from .layout import Layout
from .schedule import Routine, Value
from .space import Piece, Tile

Place = tuple[Sequence[int], tuple[Piece, ...]]  # each operand's offset in GM; each dim's piece


@dataclass(frozen=True)
class VectorPlan(Plan):
    layout: Layout
    share: Sizes  # of each core
    tile: Sizes

    @cached_property
    def kernel(self) -> "_Kernel":
        return _Kernel(self.layout, self.share, self.tile)

    def items(self, core: int) -> list[Item]:
        kernel = self.kernel
        return legalised(_CoreProgram(kernel, core).items(), self.layout.chip, kernel.scratch)

    def signatures(self) -> Sequence[Hashable]:
        kernel = self.kernel
        lengths = product(*([len(part) for part in parts] for parts in kernel.shares))
        return [(own, kernel.nears_end(core) and core + 1) for core, own in enumerate(lengths)]

    def offsets(self, first: int, core: int) -> Offsets:
        pairs = zip(self.kernel.corner(first), self.kernel.corner(core), strict=True)
        return {operand_name(number): own - other for number, (other, own) in enumerate(pairs)}


def vector_code(name: str, layout: Layout, share: Sizes, tile: Sizes) -> Code:
    plan = VectorPlan(layout, share, tile)
    kernel, space = plan.kernel, layout.space
    shape = space.largest(tile)
    tiling = {
        "lanes": shape[layout.lane],
        "rows": prod(shape) // shape[layout.lane],
        "passes": sum(bool(within.actions) for _, within in kernel.schedule.passes) or 1,
        "split": prod(n for n, dim in zip(kernel.parts, space.dims, strict=True) if dim.reduced),
    }
    tiles = prod(map(ceil_div, share, tile)) * tiling["passes"]
    return Code(name, "vector", prod(kernel.parts), plan, tiling=tiling, tiles=tiles)


class _Kernel:
    """What the cores have in common."""

    def __init__(self, layout: Layout, share: Sizes, tile: Sizes) -> None:
        self.layout, self.share, self.tile, self.space = layout, share, tile, layout.space
        self.parts = list(map(ceil_div, layout.everything, share))
        pairs = zip(self.space.dims, share, strict=True)
        self.shares = [chunks(dim.size, n * dim.units[0]) for dim, n in pairs]  # of each dim
        self.schedule, buffers = layout.schedule(tile, share)
        self.places = buffers.places(layout.geometry, self.space.largest(tile))
        self.emitter, self.scratch = Emitter(layout.chip), layout.scratch(self.schedule)
        # The loads that may be of several runs that are not whole blocks.
        self.ragged = {
            number
            for routine in self.schedule.routines
            for number, value in routine.loads
            if value.form.outer and self.space.ends[number] and self._is_ragged(number, value.form)
        }

    def _is_ragged(self, number: int, form: Form) -> bool:
        shape, radices = self.space.largest(self.tile), self.space.radices
        runs = (prod(extents[digit] for digit in form.inner) for extents in (shape, radices))
        if any(self.space.dims[self.space.dim_of[digit]].is_ragged for digit in form.inner):
            return True
        return form.gap > 1 or any(run * self.space.sizes[number] % BLOCK for run in runs)

    def ranges(self, core: int) -> list[range]:
        return list(map(getitem, self.shares, unravel(core, self.parts)))

    def offsets(self, core: int) -> list[int]:
        """Where each operand starts. Cores that share a reduction each have a part of it."""
        space, part = self.space, 0
        for dim, parts, place in zip(
            space.dims, self.parts, unravel(core, self.parts), strict=True
        ):
            part = part * parts + place if dim.reduced else part
        operands = zip(space.formula.operands, space.sizes, strict=True)
        return [(operand.offset + part * operand.part) * size for operand, size in operands]

    def corner(self, core: int) -> list[int]:
        """The offset of the core's first element in each operand."""
        places = zip(self.space.dims, self.ranges(core), strict=True)
        along = [dim.offsets(part.start) for dim, part in places]
        return list(map(sum, zip(self.offsets(core), *along, strict=True)))

    def nears_end(self, core: int) -> bool:
        """Whether a load of whole blocks could run off the end of a tensor on this core."""
        return any(
            sum(map(getitem, reaches, unravel(core, self.parts))) > room
            for reaches, room in self._reaches
        )

    @cached_property
    def _reaches(self) -> list[tuple[list[list[int]], int]]:
        """For each ragged load: how far into it each share of each dim goes, and may go."""
        space, found = self.space, []
        for number in self.ragged:
            pairs = zip(space.dims, self.shares, strict=True)
            reaches = [[dim.offsets(part[-1])[number] for part in parts] for dim, parts in pairs]
            start = (space.formula.operands[number].offset + 1) * space.sizes[number]
            found.append((reaches, space.ends[number] - BLOCK - start))
        return found

    def body(self, tile: Tile, first: Tile) -> Body:
        return Body(self.emitter, self.space, self.layout.geometry, tile, first)

    def computed(
        self, routine: Routine, tile: Tile, first: Tile, starts: Sizes
    ) -> tuple[list[Instruction], bool]:
        """Its vector instructions, and whether they read gaps. `starts`: in, out, the rest."""
        homes = {"in": starts[0], "out": starts[1]}

        def address(value: Value) -> Address:
            return Address("ub", homes.get(value.home, starts[2]) + self.places.offsets[value])

        body = self.body(tile, first)
        return body.compute(routine, address), body.reads_gaps(routine)


@cached(2)
def _computed(kernel: _Kernel) -> Callable[..., tuple[list[Instruction], bool]]:
    """Its cores share those instructions. A plan lives long, and so does not hold them."""
    return cache(kernel.computed)


class _CoreProgram:
    def __init__(self, kernel: _Kernel, index: int) -> None:
        self.kernel, self.index, self.ranges = kernel, index, kernel.ranges(index)
        self.core, places, depth = Core(kernel.layout.chip), kernel.places, kernel.layout.depth
        self.stream = cast(list[Item], self.core.stream)
        self.loads = self.core.queue("ub", places.loaded, "mte2", "vector", depth)
        self.stores = self.core.queue("ub", places.stored, "vector", "mte3", depth)
        self.rest = self.core.alloc("ub", places.other)
        self.computed = _computed(kernel)
        self.reads_gaps, self.nears_end = False, kernel.nears_end(index)

    def items(self) -> list[Item]:
        kernel, space = self.kernel, self.kernel.space
        inner = kernel.schedule.outline.inner
        order = dict.fromkeys(space.dim_of[d] for d in (*kernel.layout.order, kernel.layout.lane))
        first = (
            next(d.pieces(r, n))[2]
            for d, r, n in zip(space.dims, self.ranges, kernel.tile, strict=True)
        )
        start: Place = kernel.offsets(self.index), tuple(first)

        def passes(place: Place) -> None:
            self.first = space.tile(place[1])
            for before, within in kernel.schedule.passes:
                self._routine(before, place)
                if within.actions:
                    dims = [dim for dim in order if dim in inner]
                    self._nest(dims, place, lambda at, routine=within: self._routine(routine, at))  # type: ignore[misc]

        self.first = space.tile(start[1])
        self.loads.prime()
        self.stores.prime()
        self._routine(kernel.schedule.setup, start)
        self._nest([dim for dim in order if dim not in inner], start, passes)
        self.loads.drain()
        self.stores.drain()
        return self._cleared() if self.reads_gaps else self.stream

    def _cleared(self) -> list[Item]:
        """With zeros for the gaps between rows. The loads' buffers are released once cleared."""
        places, fill = self.kernel.places, self.kernel.emitter.fill
        loaded, end = self.kernel.layout.depth * places.loaded, self.rest.offset + places.other
        first, second = (
            fill(Address("ub", low), 0, "float32", [((high - low) // BLOCK, (BLOCK,))])
            if high > low
            else []
            for low, high in ((0, loaded), (loaded, end))
        )
        primed = self.loads.depth
        return [*first, *self.stream[:primed], *second, *self.stream[primed:]]

    def _nest(self, dims: Sequence[int], place: Place, body: Callable[[Place], None]) -> None:
        if not dims:
            body(place)
            return
        number, (offsets, pieces) = dims[0], place
        dim, tile = self.kernel.space.dims[number], self.kernel.tile[number]
        for start, iterations, piece in dim.pieces(self.ranges[number], tile):
            chosen = (*pieces[:number], piece, *pieces[number + 1 :])

            def iteration(
                count: int, start: int = start, chosen: tuple[Piece, ...] = chosen
            ) -> None:
                further = dim.offsets(start + count * tile * dim.units[0])
                self._nest(dims[1:], (list(map(int.__add__, offsets, further)), chosen), body)

            # Iterations within a block of a tensor's end differ, and stay out of the loop.
            steps = [tile * stride for stride in dim.strides[0]]
            least = min((steps[n] for n in self.kernel.ragged if steps[n]), default=BLOCK)
            looped = max(iterations - ceil_div(BLOCK, least), 0) if self.nears_end else iterations
            repeat(self.core, looped, {operand_name(n): s for n, s in enumerate(steps)}, iteration)
            for count in range(looped, iterations):
                iteration(count)

    def _routine(self, routine: Routine, place: Place) -> None:
        kernel, (offsets, pieces) = self.kernel, place
        tile = kernel.space.tile(pieces)
        body, within = kernel.body(tile, self.first), kernel.places.offsets
        loaded = stored = self.rest
        if routine.loads:
            with self.loads.write() as buffer:
                for number, value in routine.loads:
                    end = kernel.space.ends[number] if number in kernel.ragged else 0
                    body.transfer(
                        self.core, number, value.form, buffer + within[value], offsets, end
                    )
            loaded = self.loads.pop()
        if routine.stores:
            stored = self.stores.alloc()
        computed, gaps = self.computed(
            routine, tile, self.first, (loaded.offset, stored.offset, self.rest.offset)
        )
        self.stream += computed
        self.reads_gaps |= gaps
        if routine.loads:
            self.loads.free()
        if routine.stores:
            self.stores.push()
            with self.stores.read() as buffer:
                for number, value in routine.stores:
                    body.transfer(self.core, number, value.form, buffer + within[value], offsets)
