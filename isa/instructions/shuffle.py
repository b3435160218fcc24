"""Vector instructions that change the size or the place of elements, UB to UB."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ..chip import Chip
from ..dtypes import SIZES, narrow, widen
from ..memory import Address, Memories, Region, blocks
from ..spec import BLOCK, N0, ceil_div
from .base import Cost, Recurring, require_dtype
from .vector import VECTOR, VectorInstruction, bank_conflicts


@dataclass(slots=True, eq=False)
class Vcast(VectorInstruction):
    """dst[i] = src[i] rounded to `dtype`, for i in count"""

    mnemonic: ClassVar[str] = "vcast"
    src: Address
    dtype: str
    src_dtype: str
    count: int

    def reads(self) -> tuple[Region, ...]:
        return (blocks(self.src, self.count * SIZES[self.src_dtype]),)

    def writes(self) -> tuple[Region, ...]:
        return (blocks(self.dst, self.count * SIZES[self.dtype]),)

    def execute(self, memories: Memories) -> None:
        bits = memories.view(self.src, f"u{SIZES[self.src_dtype]}", (self.count,))
        result = narrow(widen(bits, self.src_dtype), self.dtype, memories.saturate)
        memories.write(self.writes()[0], result)

    def cost(self, chip: Chip) -> Cost:
        return Cost(max(chip.vector.least_cycles, self.count / chip.vector.cast_elements))

    def check_operands(self, chip: Chip) -> None:
        require_dtype(self.src_dtype, "src_dtype")
        VectorInstruction.check_operands(self, chip)


@dataclass(slots=True, eq=False)
class Vsum(VectorInstruction):
    """dst[i] = the sum of the `cols` elements at src + i*src_stride, for i in rows"""

    mnemonic: ClassVar[str] = "vsum"
    src: Address
    dtype: str
    cols: int
    rows: int = 1
    src_stride: int = 0

    def reads(self) -> tuple[Region, ...]:
        return (blocks(self.src, self.cols * SIZES[self.dtype], ((self.rows, self.src_stride),)),)

    def writes(self) -> tuple[Region, ...]:
        return (blocks(self.dst, self.rows * SIZES[self.dtype]),)

    def execute(self, memories: Memories) -> None:
        bits = memories.region(self.reads()[0], SIZES[self.dtype])[:, : self.cols]
        sums = widen(bits, self.dtype).sum(axis=1)
        memories.write(self.writes()[0], narrow(sums, self.dtype, memories.saturate))

    def cost(self, chip: Chip) -> Cost:
        size, vector = SIZES[self.dtype], chip.vector
        each = vector.sum_cycles_fp32 if size == 4 else vector.sum_cycles_16bit
        vectors = ceil_div(self.cols * size, VECTOR)
        return Cost(max(vector.least_cycles, self.rows * vectors * each), min(self.rows, vectors))


@dataclass(slots=True, eq=False)
class Vtranspose(VectorInstruction, Recurring):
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
        turned = source[..., : self.cols].swapaxes(1, 2)

        def turn() -> None:
            target[..., : self.rows] = turned
            target[..., self.rows :] = 0

        return turn

    def cost(self, chip: Chip) -> Cost:
        # A pass turns 16 rows of one block, or for 32-bit types just as well 8 rows of two.
        c0 = BLOCK // SIZES[self.dtype]
        down, across = min(
            (ceil_div(self.rows, N0), ceil_div(self.cols, c0)),
            (ceil_div(self.rows, c0), ceil_div(self.cols, N0)),
            key=lambda grid: grid[0] * grid[1],
        )
        passes = down * across * self.repeats
        stall = max(
            bank_conflicts(chip, self.src_stride, min(self.rows, N0)),
            bank_conflicts(chip, self.dst_stride, min(self.cols, N0)),
        )
        cycles = passes * max(chip.vector.transpose_cycles, stall)
        return Cost(
            max(chip.vector.least_cycles, cycles), passes // max(down, across, self.repeats)
        )


@dataclass(slots=True, eq=False)
class Vgather(VectorInstruction):
    """dst[i] = src[index[i]], for i in count

    `index` holds float32 element numbers; one outside the `length` elements of src gives 0.
    """

    mnemonic: ClassVar[str] = "vgather"
    src: Address
    index: Address
    dtype: str
    count: int
    length: int

    def reads(self) -> tuple[Region, ...]:
        return blocks(self.src, self.length * SIZES[self.dtype]), blocks(self.index, self.count * 4)

    def writes(self) -> tuple[Region, ...]:
        return (blocks(self.dst, self.count * SIZES[self.dtype]),)

    def execute(self, memories: Memories) -> None:
        table = memories.view(self.src, f"u{SIZES[self.dtype]}", (self.length,))
        index = memories.view(self.index, np.float32, (self.count,))
        inside = (index >= 0) & (index < self.length)
        memories.write(self.writes()[0], table[np.where(inside, index, 0).astype(np.intp)] * inside)

    def cost(self, chip: Chip) -> Cost:
        return Cost(ceil_div(self.count * SIZES[self.dtype], VECTOR) * chip.vector.gather_cycles)
