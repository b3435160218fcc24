"""The tiled matmul that every cube kernel is: GM to L1 to L0, mmad, and out of L0C."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import product
from math import prod
from typing import Any

import numpy as np

from npusim.isa.chip import Chip
from npusim.isa.code import Code
from npusim.isa.core import Core, Queue, finished
from npusim.isa.dtypes import CUBE_SIZES, SIZES
from npusim.isa.instructions import Barrier, Clear, Instruction, LoadBias, Mmad
from npusim.isa.memory import BIAS_TABLE, Address
from npusim.isa.spec import BLOCK, N0, ceil_div, round_up

from ..loops import chunk, chunks, like_cores, unravel
from .bias import Bias
from .gemm import Held, Segment
from .plan import Plan, staging_queue
from .walk import Walk

Blocks = dict[Hashable, tuple[list[Instruction], int]]


def cube_code(
    name: str, chip: Chip, dtype: str, plan: Plan, macs: int, bias: Bias | None = None
) -> Code:
    axes, cores = plan.gemm.axes, prod(plan.parts)
    shares = [ceil_div(axis.tiles, parts) for axis, parts in zip(axes, plan.parts, strict=True)]
    blocks: Blocks = {}
    walk = Walk(chip, plan.gemm, np.array(plan.parts)[:, None], plan.resident)

    def ranges(index: int) -> list[range]:
        return list(map(chunk, [axis.tiles for axis in axes], shares, unravel(index, plan.parts)))

    def stream(index: int) -> list[Instruction]:
        return _CoreProgram(chip, dtype, plan, bias, blocks).emit(walk, ranges(index))

    @cache
    def groups() -> list[list[int]]:
        kinds = []
        for axis, share in zip(axes, shares, strict=True):
            seen: dict[Hashable, int] = {}
            keys = (
                tuple(map(axis.signature, p)) if axis.signature else len(p)
                for p in chunks(axis.tiles, share)
            )
            kinds.append([seen.setdefault(key, len(seen)) for key in keys])
        return like_cores(product(*kinds))

    return Code(name, "cube", cores, stream, groups, macs, plan.describe(dtype), *plan.counts)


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

    def held(self, start: int) -> Held:
        return Held(self.address, start - self.part.start, len(self.part))


class _CoreProgram:
    def __init__(
        self, chip: Chip, dtype: str, plan: Plan, bias: Bias | None, blocks: Blocks
    ) -> None:
        self.dtype, self.plan, self.gemm, self.blocks = dtype, plan, plan.gemm, blocks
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

        self.bias, self.bias_row = bias, Address("l1")
        self.table: Queue | None = None
        if bias:  # MTE2 runs in order, so the flag of the first operands covers this load too
            self.biases = bias.load(core)
            self.table = core.queue(BIAS_TABLE, n * 4, "mte1", "cube", 1)
            self.table.prime()

    def emit(self, walk: Walk, ranges: Sequence[range]) -> list[Instruction]:
        for place in walk.places(ranges):
            m, n = self.gemm.extent(place)
            if not m or not n:
                continue
            if self.bias:
                row, column = self.gemm.bias_place(place)
                self.bias_row = (
                    self.biases + row * self.bias.pitch + column * SIZES[self.bias.dtype]
                )
            with self.l0c.write() as acc:
                started = False
                for turn in product(*ranges[len(place) :]):
                    for segment in self.gemm.segments((*place, *turn)):
                        self._multiply(segment, acc, m, n, started)
                        started = True
                if not started:
                    self._zero(acc, m, n)
            with self.l0c.read() as acc:
                self.gemm.store(self.core, self.staging, acc, place, self.plan.split_k > 1)
        if self.table:
            self.table.drain()
        return finished(self.core)

    def _fetch(self, segment: Segment, start: int) -> None:
        new_a = self.a.fetch(segment.a, segment.length, start)
        new_b = self.b.fetch(segment.b, segment.length, start)
        if new_a and new_b:  # MTE2 runs in order, so B's flag covers A too
            self.a.queue.pushed += 1
        if new_a or new_b:
            last = self.b.queue if new_b else self.a.queue
            last.push()
            last.pop()

    def _multiply(self, segment: Segment, acc: Address, m: int, n: int, started: bool) -> None:
        stage, l0, stream = min(self.a.length, self.b.length), self.l0, self.core.stream
        for start in range(0, segment.length, stage):
            self._fetch(segment, start)
            a, b = self.a.held(start), self.b.held(start)
            size, accumulate = min(stage, segment.length - start), started or start > 0
            # What follows stays on the chip, so it repeats to the byte from tile to tile.
            turn = l0.pushed if l0.pushed < l0.depth else l0.depth + l0.pushed % l0.depth
            key = (
                segment.shape,
                a.address.offset,
                a[1:],
                b.address.offset,
                b[1:],
                size,
                acc.offset,
                m,
                n,
                accumulate or -1 - self.bias_row.offset,
                turn,
            )
            if known := self.blocks.get(key):
                stream += known[0]
                l0.pushed = l0.freed = l0.pushed + known[1]
                continue
            first, pushed = len(stream), l0.pushed
            for k, loads in self.gemm.steps(
                segment.shape, a, b, size, self.plan.step(self.core.chip)
            ):
                self._step(loads, acc, m, n, k, accumulate)
                accumulate = True
            self.blocks[key] = stream[first:], l0.pushed - pushed

    def _step(
        self,
        loads: Callable[[Address, Address], Sequence[Instruction]],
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
        self._step(lambda l0a, l0b: (Clear(l0a, a), Clear(l0b, b)), acc, m, n, k, False)
