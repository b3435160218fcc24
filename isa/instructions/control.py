"""The scalar unit's own instructions: an address or a trip count that it reads from GM.

`isa/control_flow.py` gives a stream with these its fixed addresses and its iterations.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar
from zlib import crc32

import numpy as np

from npusim.base.errors import ArgumentError, OutOfRangeError, shown, whole

from ..chip import Chip
from ..dtypes import SIZES
from ..memory import Address, Memories, Region
from .arithmetic import require_type
from .base import Cost, Instruction, require_memory
from .indexed import INDEX_TYPES


@dataclass(slots=True, eq=False)
class Control(Instruction):
    @property
    def pipe(self) -> str:
        return "scalar"

    def cost(self, chip: Chip) -> Cost:
        return Cost(0)


class ScalarRead(Control):
    """Nothing after it is issued until its integer has come from GM."""

    reaches_gm = True
    src: Address
    dtype: str

    def reads(self) -> tuple[Region, ...]:
        return (Region(self.src, SIZES[self.dtype]),)

    def cost(self, chip: Chip) -> Cost:
        # No measurement is public. The least it can take is the start-up of a load.
        return Cost(chip.gm_to_ub.startup)

    def check_operands(self, chip: Chip) -> None:
        require_memory("src", self.src, "gm")
        require_type(f"the integer of {self.mnemonic}", self.dtype, INDEX_TYPES)


@dataclass(slots=True, eq=False)
class SetBase(ScalarRead):
    """Read a row's number at `src`. From here on, this core's addresses in `tensor` count from
    that row. Timing takes the row to be `nominal`.
    """

    mnemonic: ClassVar[str] = "set_base"
    signed: ClassVar[tuple[str, ...]] = ("stride", "nominal")
    tensor: Address
    src: Address
    dtype: str
    row_stride: int
    nominal: int = 0

    def check_operands(self, chip: Chip) -> None:
        ScalarRead.check_operands(self, chip)
        require_memory("tensor", self.tensor, "gm")
        whole("nominal", self.nominal, 0)


@dataclass(slots=True, eq=False)
class AddBase(Control):
    """From here on, this core's addresses in `tensor` lie `step` bytes further on."""

    mnemonic: ClassVar[str] = "add_base"
    reaches_gm = True
    tensor: Address
    step: int

    def check_operands(self, chip: Chip) -> None:
        require_memory("tensor", self.tensor, "gm")


@dataclass(slots=True, eq=False)
class Loop(ScalarRead):
    """Read a count at `src`, and run what stands before `end_loop` once for each `per` of it,
    rounded up. That makes `least` to `most` iterations; timing takes `nominal`.
    """

    mnemonic: ClassVar[str] = "loop"
    signed: ClassVar[tuple[str, ...]] = ("nominal", "least")
    src: Address
    dtype: str
    nominal: int
    most: int
    least: int = 0
    per: int = 1

    def check_operands(self, chip: Chip) -> None:
        ScalarRead.check_operands(self, chip)
        if not 0 <= self.least <= self.nominal <= self.most:
            raise ArgumentError(
                f"least, nominal and most are {self.least}, {self.nominal} and {self.most}, but "
                "must be in that order, from 0 up"
            )


@dataclass(slots=True, eq=False)
class ReadGroups(Control):
    """Read `count` ends of groups, from which the scalar unit works out the instructions after it.

    So those hold only for the ends that have this `digest`; others are an error.
    """

    mnemonic: ClassVar[str] = "read_groups"
    signed: ClassVar[tuple[str, ...]] = ("digest",)
    reaches_gm = True
    src: Address
    dtype: str
    count: int
    digest: int

    @staticmethod
    def digest_of(ends: Sequence[int]) -> int:
        return crc32(np.array(ends, "<i8").tobytes())

    def reads(self) -> tuple[Region, ...]:
        return (Region(self.src, self.count * SIZES[self.dtype]),)

    def execute(self, memories: Memories) -> None:
        ends = memories.view(self.src, self.dtype, (self.count,)).tolist()
        if self.digest_of(ends) != self.digest:
            raise OutOfRangeError(
                f"the groups' ends are {shown(ends)}, but these instructions were written out for "
                "others; run the op or the network itself"
            )

    def cost(self, chip: Chip) -> Cost:
        return Cost(chip.gm_to_ub.startup + self.count * chip.scalar.issue_cycles)

    def check_operands(self, chip: Chip) -> None:
        require_memory("src", self.src, "gm")
        require_type("dtype", self.dtype, INDEX_TYPES)


@dataclass(slots=True, eq=False)
class EndLoop(Control):
    """End the body of the innermost `loop`."""

    mnemonic: ClassVar[str] = "end_loop"
