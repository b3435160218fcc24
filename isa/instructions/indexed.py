"""Copies whose GM address the scalar unit computes from data: it reads an index for each repeat.

Time never depends on values, so their cost assumes scattered rows, and the checker takes the whole
table as touched.
"""

from dataclasses import dataclass
from math import gcd
from typing import ClassVar

import numpy as np

from npusim.base.errors import ArgumentError, OutOfRangeError

from ..chip import Chip
from ..dtypes import SIZES, Array, narrow, widen
from ..memory import Address, Memories, Region, blocks
from .arithmetic import require_type
from .base import Cost, Instruction, Path, gm_cost, require_dtype, require_memory
from .transfer import by_scalar_unit, require_tail

INDEX_TYPES = ("int32", "int64")


@dataclass(slots=True, eq=False)
class _Indexed(Instruction):
    reaches_gm = True
    dst: Address
    src: Address
    index: Address
    index_dtype: str
    rows: int
    row_stride: int
    nbytes: int
    count: int = 1
    dst_stride: int = 0
    src_stride: int = 0
    repeats: int = 1
    dst_step: int = 0
    src_step: int = 0
    index_step: int = 0

    def _side(self, name: str) -> Region:
        """The dst or the src, as it is if every index is 0."""
        step, stride = getattr(self, f"{name}_step"), getattr(self, f"{name}_stride")
        loops = (self.repeats, step), (self.count, stride)
        return blocks(getattr(self, name), self.nbytes, loops)

    def _indices(self) -> Region:
        return Region(self.index, SIZES[self.index_dtype], ((self.repeats, self.index_step),))

    def _table(self, name: str) -> Region:
        start, nbytes, loops = self._side(name)
        low, high = Region(start, nbytes, (*loops, (self.rows, self.row_stride))).span
        return Region(Address(start.space, low), high - low)

    def _chosen(
        self, memories: Memories, name: str, itemsize: int, least: int
    ) -> tuple[Array, Array]:
        """The table as [row][repeat][count][run], and each repeat's row."""
        size = SIZES[self.index_dtype]
        chosen = widen(memories.region(self._indices(), size), self.index_dtype)[:, 0]
        wrong = chosen[(chosen < least) | (chosen >= self.rows)]
        if wrong.size:
            raise OutOfRangeError(
                f"an index is {wrong[0]}, but must be from {least} to {self.rows - 1}"
            )
        start, nbytes, loops = self._side(name)
        table = Region(start, nbytes, ((self.rows, self.row_stride), *loops))
        return memories.region(table, itemsize), chosen

    def _cost(self, chip: Chip, link: str, path: Path, name: str, atomic: bool) -> Cost:
        start, nbytes, (_, runs) = self._side(name)
        # Far enough apart to share no line, and aligned no better than the rows are.
        apart = 2**40 * chip.l2.line + gcd(self.row_stride, chip.l2.line)
        scattered = Region(start, nbytes, ((self.repeats, apart), runs))
        cost = gm_cost(chip, link, path, scattered, self.repeats, atomic)
        return cost._replace(indices=self.repeats)

    def traffic(self) -> list[tuple[str, int]]:
        moved = self.repeats * self.count * self.nbytes
        indices = self.repeats * SIZES[self.index_dtype]
        return [("gm", moved), ("ub", moved), (self.index.memory, indices)]

    def _check(self, table: Address, tile: Address) -> None:
        require_memory("the table", table, "gm")
        require_memory("the tile", tile, "ub")
        require_memory("index", self.index, "gm")
        require_type(f"the index of {self.mnemonic}", self.index_dtype, INDEX_TYPES)


@dataclass(slots=True, eq=False)
class Gather(_Indexed):
    """As copy from GM to UB, with index[r*index_step] * row_stride added to the src of repeat r.

    The table has `rows` rows; with `from_end`, a negative index counts from its end.
    """

    mnemonic: ClassVar[str] = "gather"
    from_end: bool = True

    @property
    def pipe(self) -> str:
        return "mte2"

    def reads(self) -> tuple[Region, ...]:
        return self._table("src"), self._indices()

    def writes(self) -> tuple[Region, ...]:
        return (self._side("dst"),)

    def execute(self, memories: Memories) -> None:
        table, chosen = self._chosen(memories, "src", 1, -self.rows if self.from_end else 0)
        memories.write(self._side("dst"), table[chosen, np.arange(self.repeats)])

    def cost(self, chip: Chip) -> Cost:
        return self._cost(chip, "gm_to_ub", Path("gm", "ub"), "src", False)

    def check_operands(self, chip: Chip) -> None:
        self._check(self.src, self.dst)


@dataclass(slots=True, eq=False)
class Scatter(_Indexed):
    """As gather, from UB to GM, with the index added to dst. `atomic` adds elements of that type.

    Without it, which of two repeats with the same index lands last is not defined.
    """

    mnemonic: ClassVar[str] = "scatter"
    atomic: str = ""

    @property
    def pipe(self) -> str:
        return "mte3"

    @property
    def update(self) -> str:
        return f"add {self.atomic}" if self.atomic else "scatter"

    def reads(self) -> tuple[Region, ...]:
        return self._side("src"), self._indices()

    def writes(self) -> tuple[Region, ...]:
        return (self._table("dst"),)

    def execute(self, memories: Memories) -> None:
        size, dtype = SIZES.get(self.atomic, 1), self.atomic
        table, chosen = self._chosen(memories, "dst", size, -self.rows)
        runs = memories.region(self._side("src"), size)[..., : self.nbytes // size]
        if not dtype:
            table[chosen, np.arange(self.repeats)] = runs
            return
        for repeat, row in enumerate(chosen):
            total = widen(table[row, repeat], dtype) + widen(runs[repeat], dtype)
            table[row, repeat] = narrow(total, dtype, memories.saturate)

    def cost(self, chip: Chip) -> Cost:
        return self._cost(chip, "ub_to_gm", Path("ub", "gm"), "dst", bool(self.atomic))

    def check_operands(self, chip: Chip) -> None:
        self._check(self.dst, self.src)
        if self.atomic:
            require_dtype(self.atomic, "atomic")
            if self.nbytes % SIZES[self.atomic]:
                raise ArgumentError(f"nbytes is {self.nbytes}, not whole {self.atomic} elements")


class GatherTail(Gather):
    """As gather, for runs of less than a block, which the scalar unit moves one by one."""

    mnemonic = "gather_tail"

    def cost(self, chip: Chip) -> Cost:
        return by_scalar_unit(Gather.cost(self, chip), self.count * self.repeats)

    def check_operands(self, chip: Chip) -> None:
        Gather.check_operands(self, chip)
        require_tail(self.nbytes)


class ScatterTail(Scatter):
    """As scatter, for runs of less than a block, which the scalar unit moves one by one."""

    mnemonic = "scatter_tail"

    def cost(self, chip: Chip) -> Cost:
        return by_scalar_unit(Scatter.cost(self, chip), self.count * self.repeats)

    def check_operands(self, chip: Chip) -> None:
        Scatter.check_operands(self, chip)
        require_tail(self.nbytes)
