"""The tiled matmul that every cube kernel is: GM to L1 to L0, mmad, and out of L0C."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from math import prod
from operator import getitem, itemgetter
from typing import Any, cast

import numpy as np

from npusim.base.caches import cached
from npusim.isa.chip import Chip
from npusim.isa.code import Code
from npusim.isa.core import Core, Queue, finished, repeat
from npusim.isa.dtypes import CUBE_SIZES, SIZES
from npusim.isa.instructions import Barrier, Clear, Instruction, LoadBias, Mmad
from npusim.isa.memory import BIAS_TABLE, Address
from npusim.isa.plan import Plan
from npusim.isa.spec import BLOCK, N0, ceil_div, round_up
from npusim.isa.stream import LEAST_ITERATIONS, Item, Offsets, Steady

from ..legalise import legalised
from ..loops import chunk, chunks, unravel
from .bias import Bias
from .equivalence import Equivalence, core_signatures, distance_between
from .gemm import InL1, Segment
from .tiling import Tiling, staging_queue
from .walk import Level, Walk

Loads = Callable[[Address, Address], Sequence[Instruction]]  # of an mmad, into L0A and L0B
Blocks = dict[Hashable, tuple[list[Instruction], int]]
_LONG_RUN = 64  # equal mmads in one stage


@dataclass(frozen=True)
class CubePlan(Plan):
    chip: Chip
    dtype: str
    tiling: Tiling
    bias: Bias | None

    def items(self, core: int) -> list[Item]:
        return legalised(self.emit(core), self.chip)

    def sample(self, core: int) -> list[Item]:
        return legalised(self.emit(core, is_sample=True), self.chip)

    def emit(self, core: int, is_sample: bool = False) -> list[Item]:
        """Before the pass for the chip's limits. A sample has only the ends of a run of mmads."""
        return _CoreProgram(self, self._axes, is_sample).emit(self._walk, self._ranges(core))

    def signatures(self) -> Sequence[Hashable]:
        return core_signatures(self._axes, self._shares)

    def offsets(self, first: int, core: int) -> Offsets | None:
        return distance_between(self._axes, self._ranges(first), self._ranges(core))

    def _ranges(self, core: int) -> list[range]:
        return list(map(getitem, self._shares, unravel(core, self.tiling.parts)))

    @cached_property
    def _shares(self) -> list[list[range]]:
        """For each axis, the tiles of each of its parts."""
        pairs = zip(self.tiling.gemm.axes, self.tiling.parts, strict=True)
        return [chunks(axis.tiles, ceil_div(axis.tiles, parts)) for axis, parts in pairs]

    @cached_property
    def _axes(self) -> list[Equivalence]:
        """Each column has its own place in the bias, which is on the chip."""
        gemm = self.tiling.gemm
        return [
            own._replace(steps=None) if self.bias and axis.varies == "b" else own
            for axis, own in zip(gemm.axes, gemm.equivalence(), strict=True)
        ]

    @cached_property
    def _walk(self) -> Walk:
        tiling = self.tiling
        return Walk(self.chip, tiling.gemm, np.array(tiling.parts)[:, None], tiling.resident)


@cached(2)
def _blocks(plan: CubePlan, is_sample: bool) -> Blocks:
    """What its cores have emitted on the chip. A plan lives long, and so does not hold them."""
    return {}


def cube_code(
    name: str, chip: Chip, dtype: str, tiling: Tiling, macs: int, bias: Bias | None = None
) -> Code:
    tiles, mmads = tiling.counts
    loaded = {view.name: view.dtype for view in tiling.gemm.operands}
    loaded |= {"bias": bias.dtype} if bias else {}
    return Code(
        name,
        "cube",
        prod(tiling.parts),
        CubePlan(chip, dtype, tiling._replace(parts=tuple(tiling.parts)), bias),
        macs=macs,
        tiling=tiling.describe(dtype),
        tiles=tiles,
        mmads=mmads,
        halves=tuple(loaded) if set(loaded.values()) == {"float16"} else (),
    )


class _Operand:
    """An operand's buffers in L1. A tile that is asked for twice running is loaded once."""

    def __init__(
        self,
        core: Core,
        queue: Queue,
        load: Callable[[Core, Address, Any, range], None],
        length: int,
    ) -> None:
        self.core, self.queue, self.load, self.length = core, queue, load, length
        self.key: Hashable = None
        self.address, self.part = Address("l1"), range(0)

    def fetch(self, what: Any, total: int, start: int) -> bool:
        """Load the part of a segment that has element `start`, unless it is there."""
        part = chunk(total, self.length, start // self.length)
        if (what, part) == self.key:
            return False
        if self.key:
            self.queue.free()
        self.key, self.part, self.address = (what, part), part, self.queue.alloc()
        self.load(self.core, self.address, what, part)
        return True

    def held(self, start: int) -> InL1:
        return InL1(self.address, start - self.part.start, len(self.part))


class _CoreProgram:
    def __init__(self, whole: CubePlan, equivalence: Sequence[Equivalence], is_sample: bool):
        chip, plan, bias = whole.chip, whole.tiling, whole.bias
        self.dtype, self.plan, self.gemm = whole.dtype, plan, plan.gemm
        self.is_sample, self.blocks = is_sample, _blocks(whole, is_sample)
        self.equivalence, self.step = equivalence, plan.step(chip)
        core = self.core = Core(chip)
        gemm, m, n = plan.gemm, round_up(plan.gemm.m, N0), round_up(plan.gemm.n, N0)
        self.a, self.b = (
            _Operand(
                core,
                core.queue("l1", units * nbytes, "mte2", "mte1", depth),
                load,
                units * gemm.unit,
            )
            for (units, depth), nbytes, load in (
                (plan.a, gemm.a_bytes, gemm.load_a),
                (plan.b, gemm.b_bytes, gemm.load_b),
            )
        )
        # L0A and L0B are filled and used together, so one queue's flags serve both.
        self.l0 = core.queue("l0a", m * plan.blocks * BLOCK, "mte1", "cube", plan.l0_depth)
        self.l0b = [core.alloc("l0b", n * plan.blocks * BLOCK) for _ in range(plan.l0_depth)]
        self.staging = staging_queue(core, gemm)
        self.l0c = core.queue(
            "l0c", m * n * 4, "cube", "vector" if self.staging else "fixpipe", plan.l0c_depth
        )

        self.sums = [Level(number) for number, axis in enumerate(gemm.axes) if axis.varies == "k"]
        self.started = False  # whether the tile in L0C has had an mmad
        self.bias, self.bias_row = bias, Address("l1")
        self.table: Queue | None = None
        if bias:  # MTE2 runs in order, so the flag of the first operands covers this load too
            self.biases = bias.load(core)
            self.table = core.queue(BIAS_TABLE, n * 4, "mte1", "cube", 1)
            self.table.prime()

    def emit(self, walk: Walk, ranges: Sequence[range]) -> list[Item]:
        self._nest(walk.levels(ranges), list(ranges), self._tile)
        if self.table:
            self.table.drain()
        return finished(self.core)

    def _nest(
        self, levels: Sequence[Level], ranges: list[range], body: Callable[[list[range]], None]
    ) -> None:
        """Call `body` with the ranges cut down to one iteration of each level."""
        if not levels:
            body(ranges)
            return
        (number, size), axis = levels[0], self.equivalence[levels[0].axis]
        whole = ranges[number]

        def iteration(first: int, count: int) -> None:
            start = (first + count) * size
            cut = [*ranges[:number], whole[start : start + size], *ranges[number + 1 :]]
            self._nest(levels[1:], cut, body)

        if axis.steps is None or len(whole) <= size * LEAST_ITERATIONS:
            for count in range(ceil_div(len(whole), size)):
                iteration(0, count)
            return
        for run in axis.iterations(whole, size):
            self._repeat(len(run), axis.distance(size), partial(iteration, run.start))

    def _repeat(self, iterations: int, steps: Offsets, iteration: Callable[[int], None]) -> None:
        """The first iteration is apart: it starts the sum, and loads what the others find in L1."""
        iteration(0)
        repeat(self.core, iterations - 1, steps, lambda count: iteration(count + 1))

    def _tile(self, ranges: list[range]) -> None:
        place = [part.start for part in ranges[: len(ranges) - len(self.sums)]]
        m, n = self.gemm.extent(place)
        if not m or not n:
            return
        if self.bias:
            row, column = self.gemm.bias_place(place)
            self.bias_row = self.biases + row * self.bias.pitch + column * SIZES[self.bias.dtype]
        acc, self.started = self.l0c.alloc(), False

        def add(ranges: list[range]) -> None:
            for segment in self.gemm.segments([part.start for part in ranges]):
                self._multiply(segment, acc, m, n)

        self._nest(self.sums, ranges, add)
        if not self.started:
            self._zero(acc, m, n)
        self.l0c.push()
        self.gemm.store(self.core, self.staging, self.l0c.pop(), place, self.plan.split_k > 1)
        self.l0c.free()

    def _fetch(self, segment: Segment, start: int) -> None:
        new_a = self.a.fetch(segment.a, segment.length, start)
        new_b = self.b.fetch(segment.b, segment.length, start)
        if new_a and new_b:  # MTE2 runs in order, so B's flag covers A too
            self.a.queue.pushed += 1
        if new_a or new_b:
            last = self.b.queue if new_b else self.a.queue
            last.push()
            last.pop()

    def _multiply(self, segment: Segment, acc: Address, m: int, n: int) -> None:
        stage, longer = sorted((self.a.length, self.b.length))
        iterations = 0 if longer % stage else segment.length // longer
        steps = self.gemm.steps_in_sum(longer) if iterations > LEAST_ITERATIONS else None

        def stages(first: int, stop: int) -> None:
            for start in range(first, stop, stage):
                self._stage(segment, range(start, min(start + stage, stop)), acc, m, n)

        if steps:
            self._repeat(
                iterations,
                steps,
                lambda iteration: stages(iteration * longer, (iteration + 1) * longer),
            )
        stages(iterations * longer if steps else 0, segment.length)

    def _stage(self, segment: Segment, part: range, acc: Address, m: int, n: int) -> None:
        """As much of the sum as both operands have in L1."""
        self._fetch(segment, part.start)
        l0, stream, size = self.l0, self.core.stream, len(part)
        a, b = self.a.held(part.start), self.b.held(part.start)
        accumulate, self.started = self.started, True
        # What follows stays on the chip, so it repeats to the byte from tile to tile.
        operands = a.address.offset, a.start, a.size, b.address.offset, b.start, b.size
        first_added = accumulate or -1 - self.bias_row.offset
        key = segment.shape, operands, size, acc.offset, m, n, first_added, l0.phase
        if known := self.blocks.get(key):
            stream += known[0]
            l0.pushed = l0.freed = l0.pushed + known[1]
            return
        first, pushed = len(stream), l0.pushed
        mmads = self.gemm.mmads(segment.shape, a, b, size, self.step)
        for k, run in groupby(mmads, itemgetter(0)):
            self._run([loads for _, loads in run], (acc, m, n, k), accumulate)
            accumulate = True
        self.blocks[key] = stream[first:], l0.pushed - pushed

    def _run(self, run: Sequence[Loads], tile: tuple[Address, int, int, int], adds: bool) -> None:
        """Mmads of one size. Of a long run, a sample has two periods and the last mmads."""
        depth, stream = self.l0.depth, cast(list[Item], self.core.stream)
        is_long = self.is_sample and len(run) >= _LONG_RUN and self._cost_the_same(run[0], run[-1])
        periods = len(run) // depth - 3 if is_long else 0
        for number, loads in enumerate([*run[: 2 * depth], *run[(2 + periods) * depth :]]):
            if number == depth:
                start = len(stream)
            if number == 2 * depth and periods:
                stream.append(Steady(tuple(stream[start:]), periods))
            self._mmad(loads, *tile, adds or number > 0)

    def _cost_the_same(self, *ends: Loads) -> bool:
        somewhere = Address("l0a"), Address("l0b")
        return len({tuple(x.cost(self.core.chip) for x in own(*somewhere)) for own in ends}) == 1

    def _mmad(
        self,
        loads: Loads,
        acc: Address,
        m: int,
        n: int,
        k: int,
        accumulate: bool,
    ) -> None:
        l0 = self.l0
        l0b, l0a = self.l0b[l0.pushed % l0.depth], l0.alloc()
        self.core.stream += loads(l0a, l0b)
        table = None if accumulate else self.table
        if table and self.bias:
            table.alloc()
            self.core.emit(LoadBias(self.bias_row, self.bias.dtype, n))
            table.push()
            table.pop()
        l0.push()
        self.core.emit(Mmad(acc, l0.pop(), l0b, self.dtype, m, n, k, accumulate, bool(table)))
        l0.free()
        if table:
            table.free()

    def _zero(self, acc: Address, m: int, n: int) -> None:
        """No product lands on this tile, and only an mmad can write L0C."""
        a, b = (round_up(rows, N0) * BLOCK for rows in (m, n))
        k = BLOCK // CUBE_SIZES[self.dtype]
        if self.bias:  # no load of operands may have come yet to order that of the bias
            self.core.emit(Barrier())
        self._mmad(lambda l0a, l0b: (Clear(l0a, a), Clear(l0b, b)), acc, m, n, k, False)
