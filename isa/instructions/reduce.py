"""Vector instructions that fold elements together, and the one that spreads them out again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from npusim.base.errors import ArgumentError, unknown

from ..chip import Chip
from ..dtypes import SIZES, Array, narrow, widen
from ..memory import Address, Memories, Region, blocks
from ..spec import BLOCK, ceil_div
from .arithmetic import NUMBERS, require_type
from .base import Cost
from .vector import VECTOR, VectorInstruction

_FOLDS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}
_SPANS = ("pair", "block", "repeat")


@dataclass(slots=True, eq=False)
class Vreduce(VectorInstruction):
    """The sum, max or min of each pair, block or repeat (256 bytes) of `count` elements.

    There are `repeats` such runs, `src_step` bytes apart. Their results lie side by side in dst.
    With `index`, each is followed by the place of the first such element in its repeat, as an
    unsigned integer of the same size.
    """

    mnemonic: ClassVar[str] = "vreduce"
    src: Address
    op: str
    span: str
    dtype: str
    count: int
    repeats: int = 1
    src_step: int = 0
    index: bool = False

    @property
    def _width(self) -> int:
        size = SIZES[self.dtype]
        return {"pair": 2, "block": BLOCK // size, "repeat": VECTOR // size}[self.span]

    def reads(self) -> tuple[Region, ...]:
        nbytes = self.count * SIZES[self.dtype]
        return (blocks(self.src, nbytes, ((self.repeats, self.src_step),)),)

    def writes(self) -> tuple[Region, ...]:
        results = self.repeats * ceil_div(self.count, self._width) * (1 + self.index)
        return (blocks(self.dst, results * SIZES[self.dtype]),)

    def prepare(self, memories: Memories) -> Callable[[], object]:
        dtype, width, (target,) = self.dtype, self._width, self.writes()
        source = memories.region(self.reads()[0], SIZES[dtype])[:, : self.count]
        starts, saturate = np.arange(0, self.count, width), memories.saturate and self.op == "sum"

        def effect() -> None:
            values = widen(source, dtype)
            folded = _FOLDS[self.op].reduceat(values, starts, axis=1, dtype=values.dtype)
            bits = narrow(folded, dtype, saturate)
            if self.index:
                bits = np.stack([bits, self._places(values, starts).astype(bits.dtype)], -1)
            memories.write(target, bits.reshape(-1))

        return effect

    def _places(self, values: Array, starts: Array) -> Array:
        find = np.argmax if self.op == "max" else np.argmin
        return np.stack([find(values[:, at : at + self._width], axis=1) for at in starts], 1)

    def cost(self, chip: Chip) -> Cost:
        vector, wide = chip.vector, SIZES[self.dtype] == 4
        if self.span == "pair":
            each = VECTOR / vector.unary_rate
        elif self.span == "block":
            each = vector.block_cycles_fp32 if wide else vector.block_cycles_16bit
        elif self.op == "sum":
            each = vector.sum_cycles_fp32 if wide else vector.sum_cycles_16bit
        else:
            each = vector.max_cycles
        vectors = ceil_div(self.count * SIZES[self.dtype], VECTOR)
        cycles = max(vector.least_cycles, self.repeats * vectors * each)
        return Cost(cycles, min(self.repeats, vectors))

    def check_operands(self, chip: Chip) -> None:
        if self.op not in _FOLDS:
            raise unknown("op", self.op, _FOLDS)
        if self.span not in _SPANS:
            raise unknown("span", self.span, _SPANS)
        if self.span == "pair" and self.op != "sum":
            raise ArgumentError(f"op is {self.op}, but pairs can only be summed")
        if self.index and (self.span != "repeat" or self.op == "sum"):
            raise ArgumentError("only the max or min of a repeat has an index")
        require_type(self.mnemonic, self.dtype, NUMBERS)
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
class Vbrcb(VectorInstruction):
    """Block i of repeat r of dst is filled with element i of src + r*src_step, for i in count."""

    mnemonic: ClassVar[str] = "vbrcb"
    src: Address
    dtype: str
    count: int
    repeats: int = 1
    dst_step: int = 0
    src_step: int = 0

    def reads(self) -> tuple[Region, ...]:
        nbytes = self.count * SIZES[self.dtype]
        return (blocks(self.src, nbytes, ((self.repeats, self.src_step),)),)

    def writes(self) -> tuple[Region, ...]:
        return (Region(self.dst, BLOCK, ((self.repeats, self.dst_step), (self.count, BLOCK))),)

    def prepare(self, memories: Memories) -> Callable[[], object]:
        source = memories.region(self.reads()[0], SIZES[self.dtype])[:, : self.count, None]
        target = memories.region(self.writes()[0], SIZES[self.dtype])
        return lambda: np.copyto(target, source)

    def cost(self, chip: Chip) -> Cost:
        vectors = ceil_div(self.count, VECTOR // BLOCK)
        cycles = self.repeats * vectors * chip.vector.broadcast_cycles
        return Cost(max(chip.vector.least_cycles, cycles), min(self.repeats, vectors))

    def operations(self) -> tuple[str, int]:
        return self.dtype, 0
