"""ReduceSum: sums in float32, rounded once."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from itertools import groupby, product
from math import prod

from npusim.isa.chip import Chip
from npusim.isa.core import Core
from npusim.isa.dtypes import SIZES
from npusim.isa.instructions import Copy, Vadd, Vcast, Vdup, Vsum
from npusim.isa.memory import Address
from npusim.isa.program import Code
from npusim.isa.spec import BLOCK, ceil_div, round_up

from ..loops import balanced, chunk, chunks, offsets, strided_copy, unravel
from ..strides import dense_strides
from .tiled import TiledKernel, fit_ub, overlap_bytes, transfer_cycles, worthwhile_cores

Axis = tuple[int, int]  # size, stride


@lru_cache(maxsize=512)
def reduce_sum(
    chip: Chip, dtype: str, shape: tuple[int, ...], axes: tuple[int, ...], keep: int
) -> Code:
    """Sum over `axes`, and store the first `keep` sums: the rest is a fractal's padding."""
    kernel = _ReduceSum(chip, dtype, shape, axes, keep)
    return kernel.code(sums=kernel.width, rows=kernel.height, run=kernel.run)


class _ReduceSum(TiledKernel):
    """A tile is `width` sums.

    It loads `height` rows at a time, of `run` adjacent terms for each sum.
    """

    name = "ReduceSum"

    def __init__(
        self, chip: Chip, dtype: str, shape: tuple[int, ...], axes: tuple[int, ...], keep: int
    ) -> None:
        self.chip, self.dtype, self.size, self.keep = chip, dtype, SIZES[dtype], keep
        runs = groupby(((a in axes, n) for a, n in enumerate(shape) if n > 1), lambda item: item[0])
        merged = [(summed, prod(n for _, n in items)) for summed, items in runs] or [(False, 1)]
        strides = dense_strides([n for _, n in merged], self.size)
        sides: dict[bool, list[Axis]] = {True: [], False: []}
        for (summed, size), stride in zip(merged, strides, strict=True):
            sides[summed].append((size, stride))
        self.adjacent = sides[True].pop()[0] if merged[-1][0] else 1
        *self.outer_rows, self.rows = sides[True] or [(1, 0)]
        *self.outer_sums, self.sums = sides[False] or [(1, 0)]
        nbytes, outer = prod(shape) * self.size, prod(n for n, _ in self.outer_sums)
        self.cores = worthwhile_cores(chip, transfer_cycles(chip, nbytes, 0))
        width = ceil_div(self.sums[0], ceil_div(self.cores, outer))
        width = width if self.adjacent > 1 else min(round_up(width, BLOCK), self.sums[0])
        height = int(overlap_bytes(chip, nbytes / self.cores)) // (
            width * self.adjacent * self.size
        )
        wish = [balanced(self.rows[0], height), width, self.adjacent]
        (self.height, self.width, self.run), self.depth = fit_ub(
            self.name, chip, wish, self._footprint
        )
        self.grid = [outer, ceil_div(self.sums[0], self.width)]
        self.steps = prod(n for n, _ in self.outer_rows) * ceil_div(self.rows[0], self.height)
        self.steps *= ceil_div(self.adjacent, self.run)

    def _elements(self, height: int, width: int, run: int) -> int:
        c0 = BLOCK // self.size
        return height * (width * round_up(run, c0) if self.adjacent > 1 else round_up(width, c0))

    def _footprint(self, tile: Sequence[int], depth: int) -> int:
        sums = round_up(tile[1], BLOCK)
        return self._elements(*tile) * (depth * self.size + 4) + sums * (8 + self.size)

    def _place(self, outer: int, index: int) -> tuple[range, int]:
        """The tile's sums, and how many of them are stored."""
        part = chunk(self.sums[0], self.width, index)
        return part, max(0, min(len(part), self.keep - outer * self.sums[0] - part.start))

    def signature(self, *place: int) -> Hashable:
        part, stored = self._place(*place)
        return len(part), stored

    def start(self, core: Core) -> Callable[..., None]:
        elements, sums = (
            self._elements(self.height, self.width, self.run),
            round_up(self.width, BLOCK),
        )
        loads = core.queue("ub", elements * self.size, "mte2", "vector", self.depth)
        stores = core.queue("ub", sums * self.size, "vector", "mte3", 1)
        wide, partial, total = (core.alloc("ub", n * 4) for n in (elements, sums, sums))

        def emit(outer: int, index: int) -> None:
            part, stored = self._place(outer, index)
            if not stored:
                return
            digits = unravel(outer, [n for n, _ in self.outer_sums])
            first = part.start * self.sums[1] + sum(
                i * s for i, (_, s) in zip(digits, self.outer_sums, strict=True)
            )
            blocks = ceil_div(len(part) * 4, BLOCK)
            core.emit(Vdup(total, 0.0, "float32", blocks))
            bases = offsets([(n, 0, stride) for n, stride in self.outer_rows])
            for (_, base), rows, run in product(
                bases, chunks(self.rows[0], self.height), chunks(self.adjacent, self.run)
            ):
                source = Address(
                    "src", first + base + rows.start * self.rows[1] + run.start * self.size
                )
                with loads.write() as buffer:
                    self._load(core, buffer, source, len(rows), len(part), len(run))
                with loads.read() as terms:
                    if self.dtype != "float32":
                        count = self._elements(len(rows), len(part), len(run))
                        core.emit(Vcast(wide, terms, "float32", self.dtype, count))
                    summed = self._sum(
                        core,
                        terms if self.dtype == "float32" else wide,
                        partial,
                        len(rows),
                        len(part),
                        len(run),
                    )
                    core.emit(Vadd(total, total, summed, "float32", blocks))
            with stores.write() as buffer:
                core.emit(Vcast(buffer, total, self.dtype, "float32", stored))
            with stores.read() as buffer:
                target = Address("dst", (outer * self.sums[0] + part.start) * self.size)
                core.emit(Copy(target, buffer, stored * self.size))

        return emit

    def _load(
        self, core: Core, dst: Address, src: Address, height: int, width: int, run: int
    ) -> None:
        if self.adjacent > 1:  # each sum's terms lie together, with zeros between the runs
            pitch = round_up(run * self.size, BLOCK)
            loops = ((width, height * pitch, self.sums[1]), (height, pitch, self.rows[1]))
            strided_copy(core, dst, src, run * self.size, loops)
        else:
            pitch = round_up(width * self.size, BLOCK)
            strided_copy(core, dst, src, width * self.size, ((height, pitch, self.rows[1]),))

    def _sum(
        self, core: Core, terms: Address, spare: Address, height: int, width: int, run: int
    ) -> Address:
        if self.adjacent > 1:
            length = self._elements(height, 1, run)
            core.emit(Vsum(spare, terms, "float32", length, width, length * 4))
            return spare
        pitch = self._elements(1, width, 1) * 4
        while height > 1:  # fold the last rows onto the first
            half = height // 2
            height -= half
            core.emit(Vadd(terms, terms, terms + height * pitch, "float32", half * pitch // BLOCK))
        return terms
