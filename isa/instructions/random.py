"""The engine for random numbers, which stands beside the cores and writes to GM."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from npusim.base.errors import ArgumentError

from ..chip import Chip, per_cycle
from ..dtypes import Array
from ..memory import Address, Memories, Region
from .base import Cost, Instruction, Path, require_feature, require_memory

# The multipliers of MurmurHash3's finaliser (Appleby, public domain), and 2**32 / the golden ratio.
FIRST, SECOND, GOLDEN = (n - 2**32 for n in (0x85EBCA6B, 0xC2B2AE35, 0x9E3779B9))
ROW = 256  # draws that share a key
BITS = 24  # of a draw: those that a float32 holds exactly


def _mixed(x: Array) -> Array:
    for shift, multiplier in ((16, FIRST), (13, SECOND)):
        x = (x ^ (x >> shift & (1 << 32 - shift) - 1)) * np.int32(multiplier)
    return x


@dataclass(slots=True, eq=False)
class RandomMask(Instruction):
    """dst[i] = a bool that is true with probability `keep`, for i in count

    The vendor's generator is not published. This one draws what the vector unit's kernel does.
    """

    mnemonic: ClassVar[str] = "random_mask"
    reaches_gm: ClassVar[bool] = True
    signed: ClassVar[tuple[str, ...]] = ("keep", "seed")
    dst: Address
    count: int
    keep: float
    seed: int = 0

    @property
    def pipe(self) -> str:
        return "mte3"

    def writes(self) -> tuple[Region, ...]:
        return (Region(self.dst, self.count),)

    def execute(self, memories: Memories) -> None:
        rows = np.arange(1, self.count // ROW + 2, dtype=np.int32)[:, None]
        keys = _mixed(_mixed(rows) + np.int32(self.seed))
        draws = _mixed(keys + np.arange(ROW, dtype=np.int32) * np.int32(GOLDEN)) >> 32 - BITS
        uniform = draws.reshape(-1)[: self.count].astype(np.float32) * 2.0**-BITS + 0.5
        memories.view(self.dst, np.uint8, (self.count,))[...] = uniform < np.float32(self.keep)

    def cost(self, chip: Chip) -> Cost:
        cycles = self.count / 8 / per_cycle(chip, chip.random.bandwidth)
        return Cost(cycles, 1, Path("random", "gm"), self.count, self.dst.space, self.count)

    def check_operands(self, chip: Chip) -> None:
        require_feature(chip, "random_engine", "engine for random numbers")
        require_memory("dst", self.dst, "gm")
        if not 0 <= self.seed < 2**31:
            raise ArgumentError(f"seed is {self.seed}, but must be from 0 to {2**31 - 1:,}")
