"""The frame of an element-wise vector instruction, and those that only fill or move.

Each works on `repeats` x `blocks` blocks of 32 bytes in UB. Block i of repeat r of an operand lies
at r*step + i*stride bytes from its address. A `mask` limits each repeat to its first elements, and
leaves the others as they were.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd
from typing import ClassVar

import numpy as np

from npusim.base.errors import ArgumentError

from ..chip import Chip
from ..dtypes import SIZES, Array, narrow
from ..memory import Address, Memories, Region
from ..spec import BLOCK, ceil_div
from .base import Cost, Instruction, Recurring, require_dtype, require_memory

VECTOR = 256  # bytes that the unit takes at a time
MAX_REPEATS = 255


def bank_conflicts(chip: Chip, stride: int, count: int) -> int:
    """The most of `count` blocks, `stride` bytes apart, that fall in one bank group."""
    groups = chip.ub.bank_groups
    return ceil_div(count * gcd(stride // BLOCK, groups), groups) if stride else 1


@dataclass(slots=True, eq=False)
class VectorInstruction(Recurring):
    signed: ClassVar[tuple[str, ...]] = (*Instruction.signed, "mask", "skip", "value")
    dst: Address

    @property
    def pipe(self) -> str:
        return "vector"

    def operations(self) -> tuple[str, int]:
        dtype = getattr(self, "dtype", "float32")
        elements = max(region.runs * region.nbytes for region in (*self.reads(), *self.writes()))
        return dtype, elements // SIZES[dtype]

    def check_operands(self, chip: Chip) -> None:
        require_dtype(getattr(self, "dtype", "float32"))
        for region in (*self.writes(), *self.reads()):
            require_memory("an operand", region.start, "ub")


def operand(start: Address, blocks: int, stride: int, repeats: int, step: int) -> Region:
    return Region(start, BLOCK, ((repeats, step), (blocks, stride)))


def repeat_cost(instruction: Instruction, chip: Chip, cycles_each: float) -> Cost:
    """The cost of an instruction that takes `cycles_each` for 256 bytes without conflicts."""
    regions = [region for region in (*instruction.writes(), *instruction.reads()) if region.loops]
    (repeats, _), (blocks, _) = regions[0].loops
    lanes = VECTOR // BLOCK
    stall = max(bank_conflicts(chip, region.loops[1][1], min(blocks, lanes)) for region in regions)
    vectors = ceil_div(blocks, lanes)
    # The hardware repeats over one loop; a second one costs the scalar unit an issue each time.
    cycles = repeats * vectors * cycles_each * stall
    return Cost(max(chip.vector.least_cycles, cycles), min(repeats, vectors))


def require_mask(mask: int, blocks: int, dtype: str, name: str = "mask") -> None:
    most = min(blocks * BLOCK, VECTOR) // SIZES[dtype]
    if not 0 <= mask <= most:
        raise ArgumentError(f"{name} is {mask}, but a repeat has 0 to {most} elements of {dtype}")
    if mask and blocks * BLOCK > VECTOR:
        raise ArgumentError(f"blocks is {blocks}, but a repeat with a {name} has at most 8")


def active(target: Array, mask: int, skip: int = 0) -> Array | bool:
    """Which elements of a repeat of `target` are written."""
    if not mask and not skip:
        return True
    place = np.arange(target[0].size).reshape(target.shape[1:])
    return (place >= skip) & (place < (mask or place.size))


@dataclass(slots=True, eq=False)
class Vdup(VectorInstruction):
    """dst = value, but for the first `skip` elements of each repeat"""

    mnemonic: ClassVar[str] = "vdup"
    value: float
    dtype: str
    blocks: int
    repeats: int = 1
    dst_stride: int = BLOCK
    dst_step: int = 0
    mask: int = 0
    skip: int = 0

    def writes(self) -> tuple[Region, ...]:
        return (operand(self.dst, self.blocks, self.dst_stride, self.repeats, self.dst_step),)

    def prepare(self, memories: Memories) -> Callable[[], object]:
        # An infinity is a stored pattern, which even a saturating chip can hold.
        saturate = memories.saturate and not np.isinf(self.value)
        bits = narrow(np.array([self.value]), self.dtype, saturate)
        target = memories.region(self.writes()[0], bits.itemsize)
        where = active(target, self.mask, self.skip)
        return lambda: np.copyto(target, bits[0], where=where)

    def cost(self, chip: Chip) -> Cost:
        return repeat_cost(self, chip, VECTOR / chip.vector.unary_rate)

    def operations(self) -> tuple[str, int]:
        return self.dtype, 0

    def check_operands(self, chip: Chip) -> None:
        VectorInstruction.check_operands(self, chip)
        require_mask(self.mask, self.blocks, self.dtype)
        require_mask(self.skip, self.blocks, self.dtype, "skip")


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
        return (operand(self.src, self.blocks, self.src_stride, self.repeats, self.src_step),)

    def writes(self) -> tuple[Region, ...]:
        return (operand(self.dst, self.blocks, self.dst_stride, self.repeats, self.dst_step),)

    def prepare(self, memories: Memories) -> Callable[[], object]:
        source = memories.region(self.reads()[0]).view("V32")
        target = memories.region(self.writes()[0]).view("V32")
        return lambda: np.copyto(target, source)

    def cost(self, chip: Chip) -> Cost:
        return repeat_cost(self, chip, VECTOR / chip.vector.unary_rate)

    def operations(self) -> tuple[str, int]:
        return "float32", 0
