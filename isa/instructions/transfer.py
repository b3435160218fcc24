"""Moves between GM, L1 and UB."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from npusim.base.caches import cached
from npusim.base.errors import ArgumentError, unknown

from ..chip import Chip
from ..dtypes import SIZES, narrow, widen
from ..memory import Address, Memories, Region, blocks
from ..spec import BLOCK, ceil_div, round_up
from .base import Cost, Instruction, Path, gm_cost, require_dtype, require_feature, require_memory

_ATOMICS = {"add": np.add, "max": np.maximum, "min": np.minimum}
# (from, to): the pipe, the chip's link, and the feature that the path needs
_PATHS = {
    ("gm", "l1"): ("mte2", "gm_to_l1", None),
    ("gm", "l0a"): ("mte2", "gm_to_l1", None),
    ("gm", "l0b"): ("mte2", "gm_to_l1", None),
    ("gm", "ub"): ("mte2", "gm_to_ub", None),
    ("ub", "gm"): ("mte3", "ub_to_gm", None),
    ("ub", "l1"): ("mte3", "ub_to_l1", "ub_to_l1"),
    ("l1", "ub"): ("mte1", "ub_to_l1", "ub_to_l1"),
}


@cached(1024)
def _run(nbytes: int) -> np.dtype:
    """A run as one byte string, which NumPy copies whole and pads with zeros."""
    return np.dtype(f"S{nbytes}")


@dataclass(slots=True, eq=False)
class Copy(Instruction):
    """dst[r*dst_step + i*dst_stride] = `nbytes` bytes at src[r*src_step + i*src_stride]

    for r in repeats and i in count. With `atomic` set to a dtype, the elements are joined with
    those in GM by `atomic_op`: add, max or min. On the chip, the rest of a run's last block becomes
    zero; the hardware does that only when `pad` asks for it.
    """

    mnemonic: ClassVar[str] = "copy"
    reaches_gm: ClassVar[bool] = True
    dst: Address
    src: Address
    nbytes: int
    count: int = 1
    dst_stride: int = 0
    src_stride: int = 0
    repeats: int = 1
    dst_step: int = 0
    src_step: int = 0
    atomic: str = ""
    atomic_op: str = "add"
    pad: bool = False

    @property
    def pipe(self) -> str:
        return _PATHS[self.src.memory, self.dst.memory][0]

    @property
    def update(self) -> str:
        return f"{self.atomic_op} {self.atomic}" if self.atomic else "write"

    def reads(self) -> tuple[Region, ...]:
        loops = (self.repeats, self.src_step), (self.count, self.src_stride)
        return (blocks(self.src, self.nbytes, loops),)

    def writes(self) -> tuple[Region, ...]:
        loops = (self.repeats, self.dst_step), (self.count, self.dst_stride)
        return (blocks(self.dst, self.nbytes, loops),)

    def execute(self, memories: Memories) -> None:
        shape, run = (self.repeats, self.count), _run(self.nbytes)
        is_padded = self.nbytes % BLOCK and self.dst.memory != "gm"
        padded = _run(round_up(self.nbytes, BLOCK)) if is_padded else run
        memories.settle(self.dst)
        source = memories.view(self.src, run, shape, (self.src_step, self.src_stride))
        target = memories.view(self.dst, padded, shape, (self.dst_step, self.dst_stride))
        if self.atomic:
            source, target = (
                runs[..., None].view(f"u{SIZES[self.atomic]}") for runs in (source, target)
            )
            source = narrow(
                _ATOMICS[self.atomic_op](widen(source, self.atomic), widen(target, self.atomic)),
                self.atomic,
                memories.saturate,
            )
        target[...] = source

    def cost(self, chip: Chip) -> Cost:
        source, target = self.src.memory, self.dst.memory
        link, path = _PATHS[source, target][1], Path(source, target)
        if "gm" in (source, target):
            (region,) = self.reads() if source == "gm" else self.writes()
            return gm_cost(chip, link, path, region, self.repeats, bool(self.atomic))
        nbytes = self.repeats * self.count * self.nbytes
        return Cost(chip.ub_to_l1.startup + nbytes / chip.ub_to_l1.rate, self.repeats, path, nbytes)

    def check_operands(self, chip: Chip) -> None:
        ends = self.src.memory, self.dst.memory
        if ends not in _PATHS:
            allowed = ", ".join(" to ".join(pair) for pair in _PATHS)
            raise ArgumentError(f"copy has no path from {' to '.join(ends)}; it has {allowed}")
        if feature := _PATHS[ends][2]:
            require_feature(chip, feature, "path between UB and L1")
        if self.atomic:
            require_dtype(self.atomic, "atomic")
            if self.atomic_op not in _ATOMICS:
                raise unknown("atomic_op", self.atomic_op, _ATOMICS)
            require_memory("an atomic copy's dst", self.dst, "gm")
            if self.nbytes % SIZES[self.atomic]:
                raise ArgumentError(f"nbytes is {self.nbytes}, not whole {self.atomic} elements")


class CopyTail(Copy):
    """As copy, for runs of less than a block, which the scalar unit moves one by one."""

    mnemonic = "copy_tail"

    def cost(self, chip: Chip) -> Cost:
        return by_scalar_unit(Copy.cost(self, chip), self.count * self.repeats)

    def check_operands(self, chip: Chip) -> None:
        Copy.check_operands(self, chip)
        require_tail(self.nbytes)


def by_scalar_unit(cost: Cost, runs: int) -> Cost:
    return cost._replace(issues=runs)


def require_tail(nbytes: int) -> None:
    if nbytes >= BLOCK:
        raise ArgumentError(f"nbytes is {nbytes}, but a tail has at most {BLOCK - 1}")


@dataclass(slots=True, eq=False)
class Nd2Nz(Instruction):
    """Load a row-major matrix from GM into L1 as column blocks, padding the last with zeros.

    dst[r*dst_step + j//C0*dst_pitch + i*dst_stride][j%C0] = src[r*src_step + i*src_stride][j]
    """

    mnemonic: ClassVar[str] = "nd2nz"
    reaches_gm: ClassVar[bool] = True
    dst: Address
    src: Address
    dtype: str
    rows: int
    cols: int
    src_stride: int
    dst_pitch: int
    dst_stride: int = BLOCK
    repeats: int = 1
    dst_step: int = 0
    src_step: int = 0

    @property
    def pipe(self) -> str:
        return "mte2"

    def reads(self) -> tuple[Region, ...]:
        loops = (self.repeats, self.src_step), (self.rows, self.src_stride)
        return (Region(self.src, self.cols * SIZES[self.dtype], loops),)

    def writes(self) -> tuple[Region, ...]:
        c1 = ceil_div(self.cols * SIZES[self.dtype], BLOCK)
        loops = (self.repeats, self.dst_step), (self.rows, self.dst_stride), (c1, self.dst_pitch)
        return (Region(self.dst, BLOCK, loops),)

    def execute(self, memories: Memories) -> None:
        size = SIZES[self.dtype]
        source = memories.region(self.reads()[0], size)
        target = memories.region(self.writes()[0], size)
        matrix = np.zeros(target.shape, target.dtype)
        rows = matrix.reshape(self.repeats, self.rows, -1)
        rows[..., : self.cols] = source.swapaxes(1, 2) if self.mnemonic == "dn2nz" else source
        target.view("V32")[...] = matrix.view("V32")

    def cost(self, chip: Chip) -> Cost:
        return gm_cost(chip, "nd2nz", Path("gm", "l1"), self.reads()[0], 1)

    def check_operands(self, chip: Chip) -> None:
        require_feature(chip, self.mnemonic, f"{self.mnemonic} load")
        require_memory("dst", self.dst, "l1")
        require_memory("src", self.src, "gm")
        require_dtype(self.dtype)


@dataclass(slots=True, eq=False)
class Dn2Nz(Nd2Nz):
    """As nd2nz, from a column-major matrix: element (i, j) is src[r*src_step + j*src_stride][i]."""

    mnemonic: ClassVar[str] = "dn2nz"

    def reads(self) -> tuple[Region, ...]:
        loops = (self.repeats, self.src_step), (self.cols, self.src_stride)
        return (Region(self.src, self.rows * SIZES[self.dtype], loops),)


@dataclass(slots=True, eq=False)
class Clear(Instruction):
    """Set `nbytes` bytes of L1, L0A or L0B to zero."""

    mnemonic: ClassVar[str] = "clear"
    dst: Address
    nbytes: int

    @property
    def pipe(self) -> str:
        return "mte2" if self.dst.memory == "l1" else "mte1"

    def writes(self) -> tuple[Region, ...]:
        return (blocks(self.dst, self.nbytes),)

    def execute(self, memories: Memories) -> None:
        memories.settle(self.dst)
        memories.region(self.writes()[0])[...] = 0

    def cost(self, chip: Chip) -> Cost:
        link = chip.l1_to_l0b if self.dst.memory == "l0b" else chip.l1_to_l0a
        return Cost(link.startup + self.nbytes / link.rate)

    def check_operands(self, chip: Chip) -> None:
        require_memory("dst", self.dst, "l1", "l0a", "l0b")
