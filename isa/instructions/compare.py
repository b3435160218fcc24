"""Comparing into bits, and selecting by them.

The bits are dense: one for each element, block after block and repeat after repeat, the first in
the lowest bit of the first byte.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from npusim.base.errors import unknown

from ..chip import Chip
from ..dtypes import SIZES, widen
from ..memory import Address, Memories, Region, blocks
from ..spec import BLOCK
from .arithmetic import NUMBERS, require_type
from .base import Cost
from .vector import VECTOR, VectorInstruction, active, operand, repeat_cost, require_mask

MODES = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _bits(start: Address, dtype: str, count: int) -> Region:
    """The bits of `count` blocks."""
    return blocks(start, count * BLOCK // SIZES[dtype] // 8)


@dataclass(slots=True, eq=False)
class Vcmp(VectorInstruction):
    """A bit of dst = a `mode` b. As in IEEE 754, a NaN is only ever unequal."""

    mnemonic: ClassVar[str] = "vcmp"
    a: Address
    b: Address
    mode: str
    dtype: str
    blocks: int
    repeats: int = 1
    a_stride: int = BLOCK
    b_stride: int = BLOCK
    a_step: int = 0
    b_step: int = 0

    def reads(self) -> tuple[Region, ...]:
        return (
            operand(self.a, self.blocks, self.a_stride, self.repeats, self.a_step),
            operand(self.b, self.blocks, self.b_stride, self.repeats, self.b_step),
        )

    def writes(self) -> tuple[Region, ...]:
        return (_bits(self.dst, self.dtype, self.blocks * self.repeats),)

    def prepare(self, memories: Memories) -> Callable[[], object]:
        a, b = (memories.region(region, SIZES[self.dtype]) for region in self.reads())
        compare, dtype, (target,) = MODES[self.mode], self.dtype, self.writes()

        def effect() -> None:
            holds = compare(widen(a, dtype), widen(b, dtype))
            memories.write(target, np.packbits(holds, bitorder="little"))

        return effect

    def cost(self, chip: Chip) -> Cost:
        return repeat_cost(self, chip, VECTOR / chip.vector.binary_rate)

    def check_operands(self, chip: Chip) -> None:
        VectorInstruction.check_operands(self, chip)
        require_type(self.mnemonic, self.dtype, NUMBERS)
        if self.mode not in MODES:
            raise unknown("mode", self.mode, MODES)


@dataclass(slots=True, eq=False)
class Vselect(VectorInstruction):
    """dst = a where the bit is set, else b"""

    mnemonic: ClassVar[str] = "vselect"
    bits: Address
    a: Address
    b: Address
    dtype: str
    blocks: int
    repeats: int = 1
    dst_stride: int = BLOCK
    a_stride: int = BLOCK
    b_stride: int = BLOCK
    dst_step: int = 0
    a_step: int = 0
    b_step: int = 0
    mask: int = 0

    def reads(self) -> tuple[Region, ...]:
        return (
            operand(self.a, self.blocks, self.a_stride, self.repeats, self.a_step),
            operand(self.b, self.blocks, self.b_stride, self.repeats, self.b_step),
            _bits(self.bits, self.dtype, self.blocks * self.repeats),
        )

    def writes(self) -> tuple[Region, ...]:
        return (operand(self.dst, self.blocks, self.dst_stride, self.repeats, self.dst_step),)

    def prepare(self, memories: Memories) -> Callable[[], object]:
        *sources, packed = self.reads()
        target, a, b = (memories.region(r, SIZES[self.dtype]) for r in (*self.writes(), *sources))
        bits, where = memories.region(packed), active(target, self.mask)

        def effect() -> None:
            chosen = np.unpackbits(bits, count=a.size, bitorder="little").reshape(a.shape)
            # Arithmetic on the bit patterns has no branch to mispredict, which np.where does.
            np.add(b, (a - b) * chosen, out=target, where=where)

        return effect

    def cost(self, chip: Chip) -> Cost:
        each = VECTOR / chip.vector.binary_rate
        if not chip.has("full_vector"):  # it holds the bits of one repeat, so each is started alone
            each = max(each, chip.vector.least_cycles)
        return repeat_cost(self, chip, each)

    def check_operands(self, chip: Chip) -> None:
        VectorInstruction.check_operands(self, chip)
        require_type(self.mnemonic, self.dtype, NUMBERS)
        require_mask(self.mask, self.blocks, self.dtype)
