"""One way to lay a formula's tiles out in UB, with the largest tile that fits and what it costs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from math import gcd, inf, prod

from npusim.base.caches import cached
from npusim.base.frozen import ByArguments
from npusim.isa.chip import Chip, per_cycle
from npusim.isa.core import Core
from npusim.isa.memory import Address
from npusim.isa.spec import N0, ceil_div, round_up

from ..legalise import legalised, needs_scratch, scratch_bytes
from ..loops import balanced
from ..strides import Sizes
from ..usage import usage
from .body import Body
from .buffers import Buffers
from .emit import Emitter
from .forms import WORDS, Geometry
from .formula import stages
from .outline import Outline, outline_of
from .schedule import Routine, Schedule
from .space import Space

Fullness = Callable[[Sizes], float]  # how much of the room a tile takes; over 1 does not fit
_FULL_ENOUGH = 0.97
_LONG_BURST = 4  # L2 lines


def streamed(space: Space, part: int = 4) -> list[int]:
    """The operands that have at least that `part` of the largest one's size, the largest first."""
    indices = {operand.chooser for operand in space.formula.operands}
    sizes = {
        number: prod(space.radices[digit] for digit in digits)
        for number, digits in enumerate(space.varying)
        if number not in indices
    }
    largest = sorted(sizes, key=lambda number: -sizes[number])
    return [number for number in largest if part * sizes[number] >= sizes[largest[0]]]


class Layout(ByArguments):
    """`order` has the digits other than the lanes', the outermost first.

    A tile, and a core's share, are counts of each dim's top digit.
    """

    def __init__(self, chip: Chip, space: Space, lane: int, order: Sizes, geometry: Geometry):
        self.chip, self.space, self.lane, self.order = chip, space, lane, order
        self.geometry = geometry
        self.everything = tuple(dim.radices[0] for dim in space.dims)
        self.streamed = streamed(space)
        self.multiples = [self._multiple(digit) for digit in space.top]
        self.stages = stages(space.formula.terms)
        # How often a row is gone through if it does not fit UB.
        self.passes = max(
            self.stages[operand.term] + bool(varying & space.reduced)
            for operand, varying in zip(space.formula.operands, space.varying, strict=True)
            if operand.term is not None
        )
        self.depth = 2
        self._schedules: dict[tuple[Sizes, Sizes, Sizes], tuple[Schedule, Buffers]] = {}
        self._footprints: dict[tuple[Sizes, Sizes], tuple[int, int]] = {}
        least = (1,) * len(space.dims)
        if not self.fits(least, self.everything):
            self.depth = 1

    def could_skew(self) -> bool:
        """Whether padding the rows would change the tile."""
        units = ceil_div(self.space.largest(self.largest)[self.lane], self.geometry.align)
        return bool(self.order) and not self.geometry.skew and units % 2 == 0

    def skewed(self) -> "Layout":
        geometry = self.geometry._replace(skew=True)
        return Layout(self.chip, self.space, self.lane, self.order, geometry)

    def _multiple(self, digit: int) -> int:
        """Tiles of a multiple of this keep bursts in whole blocks."""
        align, space = self.geometry.align, self.space
        if digit == self.lane:
            return align
        if self.geometry.skew and digit == self.order[-1]:
            return WORDS  # the rows that an instruction takes across
        strides = [space.strides[n][digit] // space.sizes[n] for n in self.streamed]
        return max(align // gcd(align, s) if 0 < s < align else 1 for s in strides)

    def _inner(self, looped: Sizes) -> Sizes:
        """The loops that go inside: a reduction's, or those in which some inputs do not change."""
        space = self.space
        if reduced := tuple(dim for dim in looped if space.dims[dim].reduced):
            return reduced
        still = Counter(
            tuple(dim for dim in looped if space.top[dim] not in space.varying[number])
            for number in range(len(space.varying))
            if number not in self.streamed or space.formula.operands[number].term is None
        )
        return next((dims for dims, _ in still.most_common() if dims), ())

    def schedule(self, tile: Sizes, share: Sizes) -> tuple[Schedule, Buffers]:
        space, dims = self.space, range(len(tile))
        single = tuple(space.top[dim] for dim in dims if tile[dim] == 1)
        whole = tuple(dim for dim in dims if tile[dim] == self.everything[dim])
        looped = tuple(d for d in dims if tile[d] < share[d] or space.dims[d].is_ragged)
        if (single, whole, looped) not in self._schedules:
            order = tuple(digit for digit in self.order if digit not in single)
            outline = outline_of(space, self.lane, order, whole, self._inner(looped))
            self._schedules[single, whole, looped] = _scheduled(outline)
        return self._schedules[single, whole, looped]

    def scratch(self, schedule: Schedule) -> int:
        """The bytes of UB that it leaves to the pass for the chip's limits."""
        needed = any(needs_scratch(self.chip, *work) for work in schedule.work)
        return scratch_bytes(self.chip) * needed

    def fullness(self, tile: Sizes, share: Sizes, most_moved: float = inf) -> float:
        """Of UB, or of the most bytes that a tile is to move."""
        if (tile, share) not in self._footprints:
            schedule, buffers = self.schedule(tile, share)
            moved, other = buffers.footprint(self.geometry, self.space.largest(tile))
            self._footprints[tile, share] = moved, other + self.scratch(schedule)
        moved, other = self._footprints[tile, share]
        return max((self.depth * moved + other) / self.chip.ub.size, moved / most_moved)

    def fits(self, tile: Sizes, share: Sizes) -> bool:
        return self.fullness(tile, share) <= 1

    def grain(self, share: Sizes, fullness: Fullness) -> Sizes:
        """The least tile that fills a block of lanes and moves whole L2 lines."""
        return _mostly_fitting(partial(self._grain, share), fullness)

    def _grain(self, share: Sizes, fullness: Fullness) -> Sizes:
        tile, dim = (1,) * len(share), self.space.dim_of[self.lane]
        if self.lane == self.space.top[dim]:
            tile = self._grown(tile, dim, min(share[dim], self.geometry.align), fullness)
        return self._lengthened(streamed(self.space, N0), tile, share, self.chip.l2.line, fullness)

    def tile(self, share: Sizes, most_moved: float = inf) -> Sizes:
        fullness = partial(self.fullness, share=share, most_moved=most_moved)
        space, tile = self.space, self.grain(share, partial(self.fullness, share=share))
        inward = list(dict.fromkeys(space.dim_of[d] for d in (self.lane, *reversed(self.order))))
        reduced = [dim for dim in inward if space.dims[dim].reduced]
        if self.passes > 1:
            rows = tuple(share[dim] if dim in reduced else n for dim, n in enumerate(tile))
            tile = rows if self.fits(rows, share) else tile  # one pass is worth any size of tile
        burst = _LONG_BURST * self.chip.l2.line
        tile = _mostly_fitting(
            partial(self._lengthened, self.streamed, tile, share, burst), fullness
        )
        for dim in dict.fromkeys((*reduced, *inward)):
            tile = self._grown(tile, dim, share[dim], fullness)
        even = tuple(map(self._even, range(len(tile)), tile, share))
        return even if self.fits(even, share) else tile

    def _even(self, dim: int, extent: int, total: int) -> int:
        multiple = self.multiples[dim]
        return balanced(total, extent, 1 if extent % multiple else multiple)

    def _grown(self, tile: Sizes, dim: int, most: int, fullness: Fullness) -> Sizes:
        """With as much of a dim as fits, up to `most`."""

        def sized(extent: int) -> Sizes:
            return (*tile[:dim], extent, *tile[dim + 1 :])

        low, high = tile[dim], most
        if high <= low or fullness(sized(high)) <= 1:
            return sized(max(low, high))
        # The room that a tile takes is near enough a straight line in each extent.
        while high - low > 1 and (start := fullness(sized(low))) < _FULL_ENOUGH:
            guess = low + int((high - low) * (1 - start) / (fullness(sized(high)) - start))
            guess -= guess % self.multiples[dim] if guess > self.multiples[dim] else 0
            if guess <= low:
                break
            low, high = (guess, high) if fullness(sized(guess)) <= 1 else (low, guess)
        return sized(low)

    def _lengthened(
        self, operands: Sequence[int], tile: Sizes, share: Sizes, nbytes: int, fullness: Fullness
    ) -> Sizes:
        """Grow the shortest burst, until every one has `nbytes` or can grow no more."""
        operands = list(operands)
        while operands:
            (length, dim), operand = min((self._burst(n, tile, share), n) for n in operands)
            if length >= nbytes:
                break
            wanted = tile[dim] * (2 if len(operands) > 1 else ceil_div(nbytes, int(length)))
            grown = self._grown(tile, dim, min(share[dim], wanted), fullness)
            if grown == tile:
                operands.remove(operand)
            tile = grown
        return tile

    def _burst(self, operand: int, tile: Sizes, share: Sizes) -> tuple[float, int]:
        """The bytes that a tile spans in one run, and the dim that would make it longer."""
        space, shape = self.space, self.space.largest(tile)
        strides, length = space.strides[operand], 0
        for digit in space.by_stride[operand]:
            if strides[digit] > (length or self.chip.l2.line):
                break
            length, dim = strides[digit] * shape[digit], space.dim_of[digit]
            if digit == space.top[dim] and tile[dim] < share[dim]:
                return length, dim
        return inf, 0

    @cached_property
    def largest(self) -> Sizes:
        """The tile if one core did it all."""
        return self.tile(self.everything)

    def cycles(self) -> tuple[float, str]:
        """What all of it takes on one core, from one tile's instructions; and the busiest pipe."""
        space, chip, tile = self.space, self.chip, self.largest
        schedule = self.schedule(tile, self.everything)[0]
        pieces = (
            next(d.pieces(range(d.size), n))[2] for d, n in zip(space.dims, tile, strict=True)
        )
        first = space.tile(tuple(pieces))
        body = Body(Emitter(chip), space, self.geometry, first, first)
        counts = list(map(ceil_div, self.everything, tile))
        outer = prod(n for dim, n in enumerate(counts) if dim not in schedule.outline.inner)
        pipes: dict[str, float] = defaultdict(float)
        for pair in schedule.passes:
            for routine, count in zip(pair, (outer, prod(counts)), strict=True):
                for pipe, cycles in _routine_cycles(chip, body, routine).items():
                    pipes[pipe] += cycles * count
        busiest = max(pipes.values())
        overlap = 1 / prod(counts) if self.depth > 1 else 1
        return busiest + (sum(pipes.values()) - busiest) * overlap, max(
            pipes, key=pipes.__getitem__
        )


@cached(2048)
def _scheduled(outline: Outline) -> tuple[Schedule, Buffers]:
    """A network has the same formula in many sizes."""
    schedule = Schedule(outline)
    return schedule, Buffers(schedule)


def _mostly_fitting(grow: Callable[[Fullness], Sizes], fullness: Fullness) -> Sizes:
    """Each tile on the way takes a schedule to measure, so first see if the last one fits."""
    unhindered = grow(lambda tile: 0.0)
    return unhindered if fullness(unhindered) <= 1 else grow(fullness)


def l2_rate(chip: Chip) -> float:
    """The bytes a cycle that each core gets from L2 when all draw on it."""
    return per_cycle(chip, chip.l2.read_bandwidth) / chip.vector.cores


def _routine_cycles(chip: Chip, body: Body, routine: Routine) -> dict[str, float]:
    core, offsets = Core(chip), [0] * len(body.space.sizes)
    for number, value in (*routine.loads, *routine.stores):
        body.transfer(
            core, number, value.form, Address("ub"), offsets, body.space.ends[number] and inf
        )
    places: dict[object, int] = {}
    computed = body.compute(
        routine, lambda v: Address("ub", places.setdefault(v, len(places) << 24))
    )
    used = usage(legalised([*core.stream, *computed], chip, scratch_bytes(chip)), chip)
    return used.pipes | {"scalar": used.issue, "l2": used.wire_bytes / l2_rate(chip)}


def element_counts(space: Space) -> list[int]:
    """How many elements each operand moves, with its padding."""
    return [
        prod(
            round_up(dim.size, dim.blocks and dim.blocks[number] or 1)
            for dim, top in zip(space.dims, space.top, strict=True)
            if top in varying
        )
        for number, varying in enumerate(space.varying)
    ]
