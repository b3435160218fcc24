"""What 4-bit and MX operands need beside `mmad`, and the fixpipe's scales."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from npusim.base.errors import ArgumentError, unknown

from ..chip import Chip
from ..dtypes import FLOATS, SIZES, WIDE_FLOATS, Array, narrow, round_hf32, widen
from ..memory import Address, Memories, Region, blocks, scales_of
from ..packing import MX_BIAS, packed, unpacked
from ..spec import BLOCK, N0, ceil_div, round_up
from .arithmetic import require_type
from .base import Cost, Instruction, Path, require_feature, require_memory
from .cube import Fixpipe
from .vector import VectorInstruction

_SCALE_MANTISSA = 10  # bits


@dataclass(slots=True, eq=False)
class LoadScales(Instruction):
    """Load the MX scales of the tile at `dst` in L0A or L0B: `cols` for each of its rows.

    They are the columns from `first_col` on of a matrix of bytes in L1, in column blocks.
    """

    mnemonic: ClassVar[str] = "load_scales"
    signed: ClassVar[tuple[str, ...]] = (*Instruction.signed, "first_col")
    dst: Address
    src: Address
    rows: int
    cols: int
    src_pitch: int
    first_col: int = 0

    @property
    def pipe(self) -> str:
        return "mte1"

    def reads(self) -> tuple[Region, ...]:
        first, skipped = divmod(self.first_col, BLOCK)
        loop = ceil_div(skipped + self.cols, BLOCK), self.src_pitch
        return (Region(self.src + first * self.src_pitch, self.rows * BLOCK, (loop,)),)

    def writes(self) -> tuple[Region, ...]:
        return (blocks(scales_of(self.dst), round_up(self.rows, N0) * self.cols),)

    def execute(self, memories: Memories) -> None:
        source = memories.region(self.reads()[0], 1).reshape(-1, self.rows, BLOCK)
        table = np.full((round_up(self.rows, N0), self.cols), MX_BIAS, np.uint8)
        table[: self.rows] = np.hstack(list(source))[:, self.first_col % BLOCK :][:, : self.cols]
        memories.write(self.writes()[0], table.reshape(-1))

    def cost(self, chip: Chip) -> Cost:
        nbytes = self.rows * self.cols
        link = chip.l1_to_l0a if self.dst.memory == "l0a" else chip.l1_to_l0b
        path = Path("l1", self.dst.memory)
        return Cost(link.startup + nbytes / chip.cube.scale_rate, 1, path, nbytes)

    def check_operands(self, chip: Chip) -> None:
        require_feature(chip, "mx", "MX types")
        require_memory("dst", self.dst, "l0a", "l0b")
        require_memory("src", self.src, "l1")
        if self.first_col < 0:
            raise ArgumentError(f"first_col is {self.first_col}, but must be at least 0")


@dataclass(slots=True, eq=False)
class FixpipeScaled(Fixpipe):
    """As fixpipe, but each sum is first multiplied by a float32 scale from `scales` in L1.

    There is one for all, or with `by_column` one for each column. Each keeps 10 mantissa bits.
    An int8 result is rounded to nearest, and saturates.
    """

    mnemonic: ClassVar[str] = "fixpipe_scaled"
    scales: Address = Address("l1")
    by_column: bool = False

    @property
    def _count(self) -> int:
        return self.cols if self.by_column else 1

    def reads(self) -> tuple[Region, ...]:
        return *Fixpipe.reads(self), blocks(self.scales, 4 * self._count)

    def _converted(self, sums: Array, memories: Memories) -> Array:
        scales = round_hf32(memories.view(self.scales, np.float32, (self._count,)), _SCALE_MANTISSA)
        values = sums.astype(np.float32) * scales
        if self.dtype == "int8":
            values = np.rint(values).clip(-128, 127)
        return narrow(values, self.dtype, memories.saturate)

    def _check_types(self, chip: Chip) -> None:
        require_memory("scales", self.scales, "l1")
        require_type("src_dtype", self.src_dtype, ("float32", "int32"))
        makes_all = self.src_dtype == "float32" or chip.has("vector_bf16")
        results = (*FLOATS, "int8") if makes_all else ("float16", "int8")
        require_type(f"the dtype that {chip.name} makes of {self.src_dtype}", self.dtype, results)


@dataclass(slots=True, eq=False)
class _Nibbles(VectorInstruction):
    src: Address
    dtype: str
    kind: str
    count: int

    @property
    def _wide_bytes(self) -> int:
        return self.count * SIZES[self.dtype]

    def cost(self, chip: Chip) -> Cost:
        return Cost(max(chip.vector.least_cycles, self.count / chip.vector.cast_elements))

    def operations(self) -> tuple[str, int]:
        return self.dtype, self.count

    def check_operands(self, chip: Chip) -> None:
        if self.kind not in ("int4", "mxfp4"):
            raise unknown("kind", self.kind, ("int4", "mxfp4"))
        if self.count % 2:
            raise ArgumentError(f"count is {self.count}, but must be even: a byte holds two")
        if self.kind == "mxfp4":
            require_feature(chip, "mx", "MX types")
        floats = ("float16",) if self.kind == "int4" else WIDE_FLOATS
        require_type(f"the dtype beside {self.kind}", self.dtype, floats)
        VectorInstruction.check_operands(self, chip)


class Vunpack(_Nibbles):
    """dst[i] = the 4-bit element i of src, in `dtype`."""

    mnemonic: ClassVar[str] = "vunpack"

    def reads(self) -> tuple[Region, ...]:
        return (blocks(self.src, self.count // 2),)

    def writes(self) -> tuple[Region, ...]:
        return (blocks(self.dst, self._wide_bytes),)

    def execute(self, memories: Memories) -> None:
        values = unpacked(memories.view(self.src, np.uint8, (self.count // 2,)), self.kind)
        memories.write(self.writes()[0], narrow(values, self.dtype, False))


class Vpack(_Nibbles):
    """The reverse. It rounds to nearest with ties to even, and saturates."""

    mnemonic: ClassVar[str] = "vpack"

    def reads(self) -> tuple[Region, ...]:
        return (blocks(self.src, self._wide_bytes),)

    def writes(self) -> tuple[Region, ...]:
        return (blocks(self.dst, self.count // 2),)

    def execute(self, memories: Memories) -> None:
        bits = memories.view(self.src, f"u{SIZES[self.dtype]}", (self.count,))
        memories.write(self.writes()[0], packed(widen(bits, self.dtype), self.kind))
