"""Element-wise vector instructions, UB to UB.

Each works on `repeats` x `blocks` blocks of 32 bytes. Block i of repeat r of an operand lies at
r*step + i*stride bytes from its address. Arithmetic is done in float32 and rounded once.
"""

from dataclasses import dataclass
from math import gcd
from typing import ClassVar

import numpy as np

from ..chip import Chip
from ..dtypes import SIZES, Array, narrow, widen
from ..memory import Address, Memories, Region
from ..spec import BLOCK, ceil_div
from .base import Cost, Instruction, require_dtype, require_memory

VECTOR = 256  # bytes that the unit takes at a time


def bank_conflicts(chip: Chip, stride: int, count: int) -> int:
    """The most of `count` blocks, `stride` bytes apart, that fall in one bank group."""
    groups = chip.ub.bank_groups
    return ceil_div(count * gcd(stride // BLOCK, groups), groups) if stride else 1


@dataclass(slots=True, eq=False)
class VectorInstruction(Instruction):
    dst: Address

    @property
    def pipe(self) -> str:
        return "vector"

    def check_operands(self, chip: Chip) -> None:
        require_dtype(getattr(self, "dtype", "float32"))
        for region in (*self.writes(), *self.reads()):
            require_memory("an operand", region.start, "ub")


def _operand(start: Address, blocks: int, stride: int, repeats: int, step: int) -> Region:
    return Region(start, BLOCK, ((repeats, step), (blocks, stride)))


def _cost(instruction: Instruction, chip: Chip, rate: float) -> Cost:
    regions = (*instruction.writes(), *instruction.reads())
    (repeats, _), (blocks, _) = regions[0].loops
    lanes = VECTOR // BLOCK
    stall = max(bank_conflicts(chip, region.loops[1][1], min(blocks, lanes)) for region in regions)
    vectors = ceil_div(blocks, lanes)
    # The hardware repeats over one loop; a second one costs the scalar unit an issue a turn.
    cycles = repeats * vectors * VECTOR / rate * stall
    return Cost(max(chip.vector.least_cycles, cycles), min(repeats, vectors))


@dataclass(slots=True, eq=False)
class Vdup(VectorInstruction):
    """dst = value"""

    mnemonic: ClassVar[str] = "vdup"
    value: float
    dtype: str
    blocks: int
    repeats: int = 1
    dst_stride: int = BLOCK
    dst_step: int = 0

    def writes(self) -> tuple[Region, ...]:
        return (_operand(self.dst, self.blocks, self.dst_stride, self.repeats, self.dst_step),)

    def execute(self, memories: Memories) -> None:
        bits = narrow(np.array([self.value], np.float32), self.dtype, memories.saturate)
        if np.isinf(self.value):  # a stored pattern, which even a saturating chip can hold
            bits = narrow(np.array([self.value], np.float32), self.dtype, False)
        memories.region(self.writes()[0], bits.itemsize)[...] = bits[0]

    def cost(self, chip: Chip) -> Cost:
        return _cost(self, chip, chip.vector.unary_rate)


@dataclass(slots=True, eq=False)
class Vcopy(VectorInstruction):
    """dst = src"""

    mnemonic: ClassVar[str] = "vcopy"
    src: Address
    blocks: int
    repeats: int = 1
    dst_stride: int = BLOCK
    src_stride: int = BLOCK
    dst_step: int = 0
    src_step: int = 0

    def reads(self) -> tuple[Region, ...]:
        return (_operand(self.src, self.blocks, self.src_stride, self.repeats, self.src_step),)

    def writes(self) -> tuple[Region, ...]:
        return (_operand(self.dst, self.blocks, self.dst_stride, self.repeats, self.dst_step),)

    def execute(self, memories: Memories) -> None:
        source = memories.region(self.reads()[0]).view("V32")
        memories.region(self.writes()[0]).view("V32")[...] = source

    def cost(self, chip: Chip) -> Cost:
        return _cost(self, chip, chip.vector.unary_rate)


@dataclass(slots=True, eq=False)
class Binary(VectorInstruction):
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

    def apply(self, a: Array, b: Array) -> Array:
        raise NotImplementedError

    def reads(self) -> tuple[Region, ...]:
        return (
            _operand(self.a, self.blocks, self.a_stride, self.repeats, self.a_step),
            _operand(self.b, self.blocks, self.b_stride, self.repeats, self.b_step),
        )

    def writes(self) -> tuple[Region, ...]:
        return (_operand(self.dst, self.blocks, self.dst_stride, self.repeats, self.dst_step),)

    def execute(self, memories: Memories) -> None:
        size = SIZES[self.dtype]
        a, b = (widen(memories.region(region, size), self.dtype) for region in self.reads())
        saturate = memories.saturate and self.mnemonic in ("vadd", "vsub", "vmul")
        memories.write(self.writes()[0], narrow(self.apply(a, b), self.dtype, saturate))

    def cost(self, chip: Chip) -> Cost:
        return _cost(self, chip, chip.vector.binary_rate)


class Vadd(Binary):
    """dst = a + b"""

    mnemonic = "vadd"

    def apply(self, a: Array, b: Array) -> Array:
        return a + b


class Vsub(Binary):
    """dst = a - b"""

    mnemonic = "vsub"

    def apply(self, a: Array, b: Array) -> Array:
        return a - b


class Vmul(Binary):
    """dst = a * b"""

    mnemonic = "vmul"

    def apply(self, a: Array, b: Array) -> Array:
        return a * b


class Vmax(Binary):
    """dst = the larger of a and b; NaN if either is"""

    mnemonic = "vmax"

    def apply(self, a: Array, b: Array) -> Array:
        return np.maximum(a, b)


class Vmin(Binary):
    """dst = the smaller of a and b; NaN if either is"""

    mnemonic = "vmin"

    def apply(self, a: Array, b: Array) -> Array:
        return np.minimum(a, b)


class Veq(Binary):
    """dst = 1 where a equals b or both are NaN, else 0"""

    mnemonic = "veq"

    def apply(self, a: Array, b: Array) -> Array:
        return np.array((a == b) | (np.isnan(a) & np.isnan(b)), np.float32)


class Vgt(Binary):
    """dst = 1 where a > b, else 0"""

    mnemonic = "vgt"

    def apply(self, a: Array, b: Array) -> Array:
        return (a > b).astype(np.float32)


class Vsel(Binary):
    """dst = b where a is not zero, else 0"""

    mnemonic = "vsel"

    def apply(self, a: Array, b: Array) -> Array:
        return np.where(a != 0, b, np.float32(0))
