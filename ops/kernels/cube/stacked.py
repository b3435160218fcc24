"""A batch of small matrix products, several to a tile.

Their operands are stacked, so that one instruction loads them all. The cube multiplies each by
each, and only the products on the diagonal are stored: its time is not what such a batch lacks.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from npusim.isa.chip import Chip
from npusim.isa.core import Core, Queue
from npusim.isa.instructions import Clear
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, N0, ceil_div, round_up

from ..loops import balanced, chunk
from .equivalence import Equivalence, last_differs
from .gemm import Axis, Gemm, Segment
from .matrix import Matrix, MatrixGemm
from .tiler import fits_l0

_STACKS = (32, 16, 8, 4, 2)
_LONGEST_SIDE = 128  # of a product that is worth stacking


def stacked(chip: Chip, a: Matrix, b: Matrix, c: Matrix) -> Iterator[Gemm]:
    if max(a.side, b.side) > _LONGEST_SIDE or (run := _evenly_spaced(a, b, c)) == 1:
        return
    for stack in sorted({balanced(run, most) for most in _STACKS} - {1}, reverse=True):
        gemm = _Stacked(a, b, c, run, stack)
        if fits_l0(chip, gemm.m, gemm.n):
            yield gemm


def _evenly_spaced(*matrices: Matrix) -> int:
    """How many items, from the batch's last axis on, lie a fixed distance apart in each."""
    run = 1
    for size in reversed(matrices[0].batch):
        if size > 1 and any(x.between(run) != run * x.between(1) for x in matrices):
            break
        run *= size
    return run


class _Stacked(MatrixGemm):
    """The batch is runs of evenly spaced items, and a tile has `stack` of one run."""

    def __init__(self, a: Matrix, b: Matrix, c: Matrix, run: int, stack: int) -> None:
        self.a, self.b, self.out, self.run, self.stack = a, b, c, run, stack
        self.operands = a, b
        # Each item's rows and columns in the tile. Its result must start on a block of L0C.
        least = N0 if c.blocked else 1
        self.rows = round_up(_loaded(a), least)
        self.cols = round_up(_loaded(b), max(least, BLOCK // 4))
        self.m, self.n = stack * self.rows, stack * self.cols
        self.axes = [Axis(prod(c.batch) // run, "ab"), Axis(ceil_div(run, stack), "ab")]
        self.segments_per_tile, self.length, self.unit, self.unit_blocks = 1, a.k, a.c0, 1
        self.a_bytes, self.b_bytes = a.unit_bytes(self.m), b.unit_bytes(self.n)

    def equivalence(self) -> Sequence[Equivalence]:
        matrices, sizes = (self.a, self.b, self.out), [n for n in self.out.batch if n > 1]
        outer = next((n for at, n in enumerate(sizes) if prod(sizes[at + 1 :]) == self.run), 1)
        stacks = {x.name: self.stack * x.between(1) for x in matrices}
        return [
            Equivalence(steps={x.name: x.between(self.run) for x in matrices}, stretch=outer),
            Equivalence(last_differs(self.run, self.stack), stacks),
        ]

    def _items(self, place: Sequence[int]) -> tuple[int, int]:
        """The first, and how many."""
        own = chunk(self.run, self.stack, place[1])
        return place[0] * self.run + own.start, len(own)

    def extent(self, place: Sequence[int]) -> tuple[int, int]:
        count = self._items(place)[1]
        return count * self.rows, count * self.cols

    def segments(self, place: Sequence[int]) -> Iterator[Segment]:
        yield Segment(self._items(place), self._items(place), self.extent(place), self.length)

    def load_a(self, core: Core, dst: Address, what: Any, part: range) -> None:
        _load(self.a, self.rows, core, dst, what, part)

    def load_b(self, core: Core, dst: Address, what: Any, part: range) -> None:
        _load(self.b, self.cols, core, dst, what, part)

    def store(
        self, core: Core, staging: Queue | None, src: Address, place: Sequence[int], atomic: bool
    ) -> None:
        (first, count), out = self._items(place), self.out
        pitch = round_up(count * self.cols, N0) * 4
        rows = self.rows if out.blocked else self.a.side, out.row, pitch
        items = count, out.between(1), self.rows * pitch + self.cols * 4
        if not staging:
            out.store(core, None, out.at(first, 0, 0), src, self.b.side, (rows, items), atomic)
            return
        for item in range(count):  # the way through UB takes rows one pitch apart
            dst = out.at(first + item, 0, 0)
            out.store(core, staging, dst, src + item * items[2], self.b.side, (rows,), atomic)


def _loaded(x: Matrix) -> int:
    """The side of one item, with the zeros that its load brings."""
    return round_up(x.side, x.c0 if x.transposed else N0 if x.blocked else 1)


def _load(x: Matrix, side: int, core: Core, dst: Address, items: Any, part: range) -> None:
    """Each item takes `side` of the stack."""
    (first, count), step = items, x.between(1)
    if x.transposed:
        pitch, blocks = len(part) * BLOCK, side // x.c0
        src, columns, nbytes = x.at(first, part.start, 0), x.side, count * blocks * pitch
        loops = (len(part), BLOCK, x.row), (count, blocks * pitch, step)
    else:
        pitch, blocks = count * side * BLOCK, ceil_div(len(part), x.c0)
        src, columns, nbytes = x.at(first, 0, part.start), len(part), blocks * pitch
        loops = (_loaded(x), BLOCK, x.row), (count, side * BLOCK, step)
    if _loaded(x) < side:
        core.emit(Clear(dst, nbytes))
    x.load(core, dst, src, columns, pitch, loops)
