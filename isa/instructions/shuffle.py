"""Vector instructions that change the size or the place of elements, UB to UB."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from npusim.base.errors import unknown

from ..chip import Chip
from ..dtypes import SIZES, narrow, widen
from ..memory import Address, Memories, Region, blocks
from ..spec import BLOCK, N0, ceil_div
from .base import Cost, require_dtype
from .vector import VECTOR, VectorInstruction, bank_conflicts

_ROUNDINGS = {"nearest": np.rint, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc}


@dataclass(slots=True, eq=False)
class Vcast(VectorInstruction):
    """dst[i] = src[i] in `dtype`, for i in count. `rounding` first makes it a whole number."""

    mnemonic: ClassVar[str] = "vcast"
    src: Address
    dtype: str
    src_dtype: str
    count: int
    rounding: str = ""

    def reads(self) -> tuple[Region, ...]:
        return (blocks(self.src, self.count * SIZES[self.src_dtype]),)

    def writes(self) -> tuple[Region, ...]:
        return (blocks(self.dst, self.count * SIZES[self.dtype]),)

    def prepare(self, memories: Memories) -> Callable[[], object]:
        bits = memories.view(self.src, f"u{SIZES[self.src_dtype]}", (self.count,))
        padded = memories.region(self.writes()[0], SIZES[self.dtype])
        target, spare = padded[: self.count], padded[self.count :]

        def effect() -> None:
            values = widen(bits, self.src_dtype)
            values = _ROUNDINGS[self.rounding](values) if self.rounding else values
            target[...] = narrow(values, self.dtype, memories.saturate)
            spare.fill(0)

        return effect

    def cost(self, chip: Chip) -> Cost:
        return Cost(max(chip.vector.least_cycles, self.count / chip.vector.cast_elements))

    def operations(self) -> tuple[str, int]:
        return self.dtype, self.count

    def check_operands(self, chip: Chip) -> None:
        require_dtype(self.src_dtype, "src_dtype")
        if self.rounding and self.rounding not in _ROUNDINGS:
            raise unknown("rounding", self.rounding, _ROUNDINGS)
        VectorInstruction.check_operands(self, chip)


@dataclass(slots=True, eq=False)
class Vtranspose(VectorInstruction):
    """dst[r*dst_step + j*dst_stride][i] = src[r*src_step + i*src_stride][j], 16 blocks at a time"""

    mnemonic: ClassVar[str] = "vtranspose"
    src: Address
    dtype: str
    rows: int
    cols: int
    dst_stride: int
    src_stride: int
    repeats: int = 1
    dst_step: int = 0
    src_step: int = 0

    def reads(self) -> tuple[Region, ...]:
        loops = (self.repeats, self.src_step), (self.rows, self.src_stride)
        return (blocks(self.src, self.cols * SIZES[self.dtype], loops),)

    def writes(self) -> tuple[Region, ...]:
        loops = (self.repeats, self.dst_step), (self.cols, self.dst_stride)
        return (blocks(self.dst, self.rows * SIZES[self.dtype], loops),)

    def prepare(self, memories: Memories) -> Callable[[], object]:
        source, target = (
            memories.region(r, SIZES[self.dtype]) for r in self.reads() + self.writes()
        )
        transposed = source[..., : self.cols].swapaxes(1, 2)
        rows, spare = target[..., : self.rows], target[..., self.rows :]

        def transpose() -> None:
            rows[...] = transposed
            if spare.size:
                spare.fill(0)

        return transpose

    @property
    def square(self) -> tuple[int, int]:
        """The rows and columns of a pass: 16 rows of one block, or just as well 8 of two."""
        c0 = BLOCK // SIZES[self.dtype]
        if c0 > N0:  # bytes fill a block only as 32 rows
            return c0, c0

        def effort(sides: tuple[int, int]) -> tuple[bool, int]:
            down, across = map(ceil_div, (self.rows, self.cols), sides)
            return min(down, across) > 1, down * across

        return min((N0, c0), (c0, N0), key=effort)

    def cost(self, chip: Chip) -> Cost:
        down, across = map(ceil_div, (self.rows, self.cols), self.square)
        passes = down * across * self.repeats
        stall = max(
            bank_conflicts(chip, self.src_stride, min(self.rows, N0)),
            bank_conflicts(chip, self.dst_stride, min(self.cols, N0)),
        )
        halves = 2 if SIZES[self.dtype] == 1 and min(self.rows, self.cols) > N0 else 1
        cycles = passes * halves * max(chip.vector.transpose_cycles, stall)
        issues = passes // max(down, across, self.repeats)
        return Cost(max(chip.vector.least_cycles, cycles), issues, address_lists=issues)

    def operations(self) -> tuple[str, int]:
        return self.dtype, 0


class ScalarTranspose(Vtranspose):
    """As vtranspose, of any type, by the scalar unit: a load and a store for each element."""

    mnemonic = "scalar_transpose"

    def cost(self, chip: Chip) -> Cost:
        return Cost(chip.vector.least_cycles, self.repeats * self.rows * self.cols)


@dataclass(slots=True, eq=False)
class Vgather(VectorInstruction):
    """dst[i] = src[index[i]], for i in count

    `index` holds float32 element numbers, or with `offsets` int32 byte offsets. One outside the
    `length` elements of src gives 0.
    """

    mnemonic: ClassVar[str] = "vgather"
    src: Address
    index: Address
    dtype: str
    count: int
    length: int
    offsets: bool = False

    def reads(self) -> tuple[Region, ...]:
        return blocks(self.src, self.length * SIZES[self.dtype]), blocks(self.index, self.count * 4)

    def writes(self) -> tuple[Region, ...]:
        return (blocks(self.dst, self.count * SIZES[self.dtype]),)

    def execute(self, memories: Memories) -> None:
        table = memories.view(self.src, f"u{SIZES[self.dtype]}", (self.length,))
        index = memories.view(self.index, np.int32 if self.offsets else np.float32, (self.count,))
        index = index // SIZES[self.dtype] if self.offsets else index
        inside = (index >= 0) & (index < self.length)
        memories.write(self.writes()[0], table[np.where(inside, index, 0).astype(np.intp)] * inside)

    def cost(self, chip: Chip) -> Cost:
        return Cost(ceil_div(self.count * SIZES[self.dtype], VECTOR) * chip.vector.gather_cycles)
