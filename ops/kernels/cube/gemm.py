"""What the tiled matmul asks of a problem: how to load A and B and how to store C."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from npusim.base.frozen import ByArguments
from npusim.isa.chip import Chip
from npusim.isa.core import Core, Queue
from npusim.isa.instructions import Instruction
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, N0, round_up
from npusim.isa.stream import Offsets

from ..loops import balanced
from .equivalence import Equivalence
from .views import View


class Axis(NamedTuple):
    """One loop over tiles. `varies` is what changes along it: "a", "b", "ab", or "k" for a sum."""

    tiles: int
    varies: str
    evenness: float = 1.0  # the mean tile's work over the largest's


class Segment(NamedTuple):
    """A stretch of a tile's sum, `length` elements long, that the skeleton may cut further."""

    a: Any  # what load_a needs; equal values mean equal data
    b: Any
    shape: Any  # what `mmads` needs, free of GM offsets
    length: int


class InL1(NamedTuple):
    """An operand in L1: `size` elements of the sum, of which the stage starts at `start`."""

    address: Address
    start: int
    size: int


class Blocks(NamedTuple):
    """The column blocks of the sum in one mmad."""

    most: int
    deep: int  # that the cube takes at once

    def part(self, size: int, unit: int) -> int:
        """How much of `size` goes into each mmad, where a block has `unit`."""
        return balanced(size, self.most * unit, unit * (self.deep if self.most >= self.deep else 1))


# The elements of the sum in one mmad, and the loads that put them in the given L0A and L0B.
MmadLoads = tuple[int, Callable[[Address, Address], tuple[Instruction, Instruction]]]


class Gemm(ByArguments):
    """A problem cut into tiles of m x n."""

    m: int
    n: int
    axes: Sequence[Axis]  # the sums last
    operands: tuple[View, View]
    out: View
    segments_per_tile: int  # for each iteration of the summed axes
    length: int  # of the longest segment
    unit: int  # elements by which a segment may be cut in L1
    unit_blocks: int  # L0 column blocks that a unit becomes
    a_bytes: int  # L1 bytes for a unit
    b_bytes: int
    must_split = False  # whether `out` is there only for cores that share a sum
    rounded = False  # whether `out` is cast to a narrower type afterwards

    def typical(self) -> Sequence[int]:
        """The place of a full tile, for estimates."""
        return (0,) * len(self.axes)

    def equivalence(self) -> Sequence[Equivalence]:
        """For each axis."""
        raise NotImplementedError

    def feed_cycles(self, chip: Chip, blocks: int) -> float:
        """The least that MTE1 takes for each column block, with at most so many to an mmad."""
        a, b = chip.l1_to_l0a, chip.l1_to_l0b
        moving = round_up(self.m, N0) * BLOCK / a.rate + round_up(self.n, N0) * BLOCK / b.rate
        return moving + (a.startup + b.startup) / blocks

    def steps_in_sum(self, elements: int) -> Offsets | None:
        """How far the operands' addresses move for that much of a segment, if they move evenly."""
        return None

    def bias_place(self, place: Sequence[int]) -> tuple[int, int]:
        """The row of the bias for the tile at a place, and the tile's first column in it."""
        raise NotImplementedError

    def extent(self, place: Sequence[int]) -> tuple[int, int]:
        """The rows and columns of the tile at a place on the axes. 0 if there is none."""
        raise NotImplementedError

    def segments(self, place: Sequence[int]) -> Iterator[Segment]:
        raise NotImplementedError

    def load_a(self, core: Core, dst: Address, what: Any, part: range) -> None:
        raise NotImplementedError

    def load_b(self, core: Core, dst: Address, what: Any, part: range) -> None:
        raise NotImplementedError

    def mmads(self, shape: Any, a: InL1, b: InL1, size: int, blocks: Blocks) -> Iterator[MmadLoads]:
        """Cut `size` elements of the sum into mmads."""
        raise NotImplementedError

    def store(
        self, core: Core, staging: Queue | None, src: Address, place: Sequence[int], atomic: bool
    ) -> None:
        raise NotImplementedError


def side_limits(wish: int | None, smallest: int = N0) -> list[int]:
    """Upper bounds to try for one side of a tile."""
    usual = [n for n in (1024, 512, 256, 128, 64, 32, 16) if n >= smallest]
    return [max(wish, smallest), *(n for n in usual if n < wish)] if wish else usual


def tile_sides(total: int, wish: int | None, multiple: int, side: int) -> list[int]:
    """In `multiple`s, as storage needs; among them, some that fill a cube of that `side`."""
    limits = (*side_limits(None, multiple), 192)  # 3 x 64, since core counts have a factor of 3
    steps = {multiple, max(multiple, side)}
    sides = {balanced(total, n, step) for n in limits for step in steps}
    if wish:
        largest = min(total, max(wish // multiple, 1) * multiple)
        sides = {largest, *(n for n in sides if n < largest)}
    return sorted(sides, reverse=True)
