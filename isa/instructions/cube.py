"""The cube's multiply-accumulate, and the two ways that its results leave L0C.

L0C holds float32 or int32 row by row, with rows and columns padded to 16. Only these instructions
touch it, so its fractal order on silicon would change neither a number nor a cycle.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from npusim.base.errors import ArgumentError, shown, unknown

from ..chip import Chip, cube_sides, cube_types, macs_per_cycle
from ..dtypes import CUBE_SIZES, SIZES, Array, narrow, round_hf32, widen
from ..memory import BIAS_TABLE, Address, Memories, Region, blocks, scales_of
from ..packing import BITS, MX_BLOCK, MX_EXPONENTS, mx_factors, unpacked
from ..spec import BLOCK, N0, ceil_div, round_up
from .base import (
    Cost,
    Instruction,
    Path,
    Recurring,
    Seat,
    gm_cost,
    require_dtype,
    require_feature,
    require_memory,
)


def _order_follows_layout(m: int, n: int, k: int) -> bool:
    """Whether the order in which BLAS sums may depend on how the operands lie in memory.

    OpenBLAS has kernels of their own for up to a million MACs. They sum as its others do, but for
    a result of up to 1,200 elements, or a sum so long that the others cut it.
    """
    return m == 1 or m * n * k <= 10**6 and (m * n <= 1200 or k > 256)


@dataclass(slots=True, eq=False)
class Mmad(Recurring):
    """dst[i][j] (+)= sum over p of a[i][p] * b[j][p], multiplied exactly and summed in float32.

    `a` is m x k in L0A and `b` is n x k in L0B. A new sum zeroes the rows of dst past m. With
    `bias`, it starts each row from the bias table. int8 and int4 are summed in int32. An MX
    type's elements count times their scales, which `load_scales` has loaded.
    """

    mnemonic: ClassVar[str] = "mmad"
    dst: Address
    a: Address
    b: Address
    dtype: str
    m: int
    n: int
    k: int
    accumulate: bool = False
    bias: bool = False

    @property
    def pipe(self) -> str:
        return "cube"

    @property
    def sum_type(self) -> str:
        return "int32" if self.dtype in ("int8", "int4") else "float32"

    @property
    def _bits(self) -> int:
        return BITS.get(self.dtype) or 8 * CUBE_SIZES[self.dtype]

    def _padded(self) -> tuple[int, int, int]:
        k1 = ceil_div(self.k * self._bits, 8 * BLOCK)
        return round_up(self.m, N0), round_up(self.n, N0), k1

    def reads(self) -> tuple[Region, ...]:
        m, n, k1 = self._padded()
        operands: tuple[Region, ...]
        operands = Region(self.a, m * k1 * BLOCK), Region(self.b, n * k1 * BLOCK)
        if self.dtype in MX_EXPONENTS:
            sides = (self.a, m), (self.b, n)
            operands += tuple(
                blocks(scales_of(at), rows * self.k // MX_BLOCK) for at, rows in sides
            )
        if self.bias:
            return (*operands, Region(Address(BIAS_TABLE), n * 4))
        return operands + self.writes() if self.accumulate else operands

    def writes(self) -> tuple[Region, ...]:
        m, n, _ = self._padded()
        return (Region(self.dst, m * n * 4),)

    def _operand(self, memories: Memories, at: Address, rows: int) -> Callable[[], Array]:
        """Gets the values of a padded operand of integers or of an MX type, exactly."""
        k, used = self.k, (rows, ceil_div(self.k * self._bits, 8))
        element = memories.element(1)
        read = memories.tiles[at.space].reader(at.offset, rows, self._padded()[2], element, used)

        def values() -> Array:
            raw = read()
            own = raw.view(np.int8) if self.dtype == "int8" else unpacked(raw, self.dtype)[:, :k]
            if self.dtype not in MX_EXPONENTS:
                return own.astype(np.float64)
            scales = memories.view(scales_of(at), np.uint8, (rows, k // MX_BLOCK))
            scaled: Array = own * mx_factors(scales).repeat(MX_BLOCK, axis=1)
            return scaled

        return values

    def _prepare_quantised(self, memories: Memories) -> Callable[[], object]:
        m, n, _ = self._padded()
        padded = memories.view(self.dst, self.sum_type, (m, n))
        read_a, read_b = self._operand(memories, self.a, m), self._operand(memories, self.b, n)
        whole = np.int64 if self.sum_type == "int32" else np.float32  # int32 sums wrap
        result = padded[: self.m]

        def multiply() -> None:
            if not self.accumulate:
                padded.fill(0)
            if self.bias:
                result[...] = memories.view(Address(BIAS_TABLE), np.float32, (n,))
            sums = (read_a()[: self.m] @ read_b().T).astype(whole)
            np.add(result, sums.astype(self.sum_type), result)

        return multiply

    def prepare(self, memories: Memories) -> Callable[[], object]:
        if self.dtype in ("int8", *BITS):
            return self._prepare_quantised(memories)
        (m, n, k1), dtype, k = self._padded(), self.dtype, self.k
        padded = memories.view(self.dst, self.sum_type, (m, n))
        result, spare = padded[: self.m], padded[self.m :]
        element = memories.element(CUBE_SIZES[dtype])
        mantissa = memories.chip.cube.hf32_mantissa_bits
        read_a = memories.tiles["l0a"].reader(self.a.offset, m, k1, element, (self.m, k))
        read_b = memories.tiles["l0b"].reader(self.b.offset, n, k1, element, (n, k))
        product = np.ndarray(result.shape, np.float32, memories.scratch)
        needs_rows = _order_follows_layout(self.m, n, k)
        is_ready = memories.wide and not needs_rows

        def values(tile: Array) -> Array:
            is_transposed = tile.strides[0] < tile.strides[1]
            if is_transposed and needs_rows:
                tile, is_transposed = tile.copy(), False
            if dtype == "hf32":
                return round_hf32(tile.view(np.float32), mantissa)
            return widen(tile.T, dtype).T if is_transposed else widen(tile, dtype)

        def multiply() -> None:
            a, b = read_a(), read_b()
            a, b = (a, b.T) if is_ready else (values(a), values(b).T)
            if self.accumulate:
                np.add(result, np.matmul(a, b, product), result)
                return
            np.matmul(a, b, out=result)
            spare.fill(0)
            if self.bias:
                np.add(result, memories.view(Address(BIAS_TABLE), np.float32, (n,)), out=result)

        return multiply

    def cost(self, chip: Chip) -> Cost:
        (m, n, k), bits = cube_sides(chip), self._bits
        macs = round_up(self.m, m) * round_up(self.n, n) * round_up(self.k * bits, 16 * k) // bits
        cycles = chip.cube.startup + macs / macs_per_cycle(chip, self.dtype)
        return Cost(cycles, macs=macs, useful_macs=self.m * self.n * self.k)

    def operations(self) -> tuple[str, int]:
        return self.dtype, 0  # its MACs depend on the cube's shape, so they are in its cost

    def check_operands(self, chip: Chip) -> None:
        if self.bias and self.accumulate:
            raise ArgumentError("a sum starts from the bias or from dst, not from both")
        if self.bias and self.sum_type == "int32":
            raise ArgumentError(
                f"the bias table holds floats, so a sum of {self.dtype} cannot start from it"
            )
        if self.dtype in MX_EXPONENTS and self.k % MX_BLOCK:
            raise ArgumentError(f"k is {self.k}, but {self.dtype} needs a multiple of {MX_BLOCK}")
        require_memory("dst", self.dst, "l0c")
        require_memory("a", self.a, "l0a")
        require_memory("b", self.b, "l0b")
        if self.dtype not in cube_types(chip):
            raise ArgumentError(
                f"dtype is {shown(self.dtype)}, but the cube of {chip.name} takes "
                f"{', '.join(cube_types(chip))}"
            )


@dataclass(slots=True, eq=False)
class LoadBias(Instruction):
    """Fill the bias table from `count` elements in L1: as float32, with zeros up to a whole 16."""

    mnemonic: ClassVar[str] = "load_bias"
    src: Address
    dtype: str
    count: int

    @property
    def pipe(self) -> str:
        return "mte1"

    def reads(self) -> tuple[Region, ...]:
        return (blocks(self.src, self.count * SIZES[self.dtype]),)

    def writes(self) -> tuple[Region, ...]:
        return (Region(Address(BIAS_TABLE), round_up(self.count, N0) * 4),)

    def execute(self, memories: Memories) -> None:
        bits = memories.view(self.src, f"u{SIZES[self.dtype]}", (self.count,))
        memories.write(self.writes()[0], narrow(widen(bits, self.dtype), "float32", False))

    def cost(self, chip: Chip) -> Cost:
        nbytes = self.count * SIZES[self.dtype]
        return Cost(
            chip.l1_to_l0b.startup + nbytes / chip.cube.bias_rate, 1, Path("l1", "bias"), nbytes
        )

    def check_operands(self, chip: Chip) -> None:
        require_memory("src", self.src, "l1")
        require_dtype(self.dtype)


@dataclass(slots=True, eq=False)
class Fixpipe(Instruction):
    """Move a rows x cols matrix out of L0C, rounding it to `dtype`; `atomic` adds it to GM.

    Element (i, j) of repeat r is src[r*src_step + i*src_stride][j].
    From dst + r*dst_step it goes to
      layout nd:  [i*dst_stride][j]
      layout nz:  [j//c0*dst_pitch + i*dst_stride][j%c0]
      layout dn:  [j*dst_pitch][i]
    In a mix kernel, a dst in UB is that of the group's vector core number `vector_core`.
    The int32 sums of int8 need `src_dtype`, and leave as they are.
    """

    mnemonic: ClassVar[str] = "fixpipe"
    reaches_gm: ClassVar[bool] = True
    signed: ClassVar[tuple[str, ...]] = (*Instruction.signed, "vector_core")
    dst: Address
    src: Address
    dtype: str
    rows: int
    cols: int
    src_stride: int
    dst_stride: int = 0
    layout: str = "nd"
    dst_pitch: int = 0
    c0: int = 16
    repeats: int = 1
    dst_step: int = 0
    src_step: int = 0
    atomic: bool = False
    vector_core: int = 0
    src_dtype: str = "float32"

    @property
    def pipe(self) -> str:
        return "fixpipe"

    @property
    def update(self) -> str:
        return f"add {self.dtype}" if self.atomic else "write"

    def reads(self) -> tuple[Region, ...]:
        loops = (self.repeats, self.src_step), (self.rows, self.src_stride)
        return (blocks(self.src, self.cols * 4, loops),)

    def writes(self) -> tuple[Region, ...]:
        size = SIZES[self.dtype]
        repeats, rows = (self.repeats, self.dst_step), (self.rows, self.dst_stride)
        if self.layout == "nd":
            return (blocks(self.dst, self.cols * size, (repeats, rows)),)
        if self.layout == "dn":
            return (blocks(self.dst, self.rows * size, (repeats, (self.cols, self.dst_pitch))),)
        c1 = (self.cols // self.c0, self.dst_pitch)
        return (blocks(self.dst, self.c0 * size, (repeats, rows, c1)),)

    def _converted(self, sums: Array, memories: Memories) -> Array:
        return narrow(sums, self.dtype, memories.saturate)

    def _check_types(self, chip: Chip) -> None:
        if self.src_dtype != "float32" and (self.src_dtype, self.dtype) != ("int32", "int32"):
            raise ArgumentError(
                f"src_dtype is {self.src_dtype} and dtype is {self.dtype}, but L0C holds float32, "
                "or int32 that leaves as int32 unless fixpipe_scaled scales it"
            )

    def execute(self, memories: Memories) -> None:
        shape, strides = (self.repeats, self.rows, self.cols), (self.src_step, self.src_stride, 4)
        values, (target,) = memories.view(self.src, self.src_dtype, shape, strides), self.writes()
        bits = self._converted(values, memories)
        if self.layout == "dn":
            bits = bits.swapaxes(1, 2)
        elif self.layout == "nz":
            bits = bits.reshape(self.repeats, self.rows, -1, self.c0)
        if self.atomic:
            before = widen(memories.region(target, bits.itemsize), self.dtype)
            bits = narrow(before + widen(bits, self.dtype), self.dtype, memories.saturate)
        (memories.partners[self.vector_core] if self.vector_core else memories).write(target, bits)

    def validate(self, chip: Chip, seat: Seat, sizes: dict[str, int]) -> None:
        Instruction.validate(self, chip, seat, sizes)
        most = max(seat.vectors, 1) - 1 if self.dst.memory == "ub" else 0
        if not 0 <= self.vector_core <= most:
            raise ArgumentError(f"vector_core is {self.vector_core}, but here must be 0 to {most}")

    def cost(self, chip: Chip) -> Cost:
        (target,), memory = self.writes(), self.dst.memory
        if memory == "gm":
            return gm_cost(chip, "l0c_to_gm", Path("l0c", "gm"), target, 1, self.atomic)
        link = chip.l0c_to_ub if memory == "ub" else chip.l0c_to_gm
        nbytes = target.runs * target.nbytes
        return Cost(link.startup + nbytes / link.rate, 1, Path("l0c", memory), nbytes)

    def check_operands(self, chip: Chip) -> None:
        require_memory("src", self.src, "l0c")
        require_memory("dst", self.dst, *(("gm",) if self.atomic else ("gm", "l1", "ub")))
        require_dtype(self.dtype)
        self._check_types(chip)
        if self.pipe == "fixpipe":
            require_feature(chip, "fixpipe", "fixpipe; use vdrain and copy")
        if self.dst.memory == "ub":
            require_feature(chip, "l0c_to_ub", "path from L0C to UB")
        if self.layout not in ("nd", "nz", "dn"):
            raise unknown("layout", self.layout, ("nd", "nz", "dn"))
        if self.layout == "dn":
            require_feature(chip, "dn2nz", "transposing store")
        if self.layout == "nz" and self.cols % self.c0:
            raise ArgumentError(f"cols is {self.cols}, but layout nz needs a multiple of {self.c0}")


@dataclass(slots=True, eq=False)
class Vdrain(Fixpipe):
    """As fixpipe, on the vector pipe and into UB: the way out of L0C on coupled cores."""

    mnemonic: ClassVar[str] = "vdrain"

    @property
    def pipe(self) -> str:
        return "vector"

    def check_operands(self, chip: Chip) -> None:
        require_memory("dst", self.dst, "ub")
        Fixpipe.check_operands(self, chip)
