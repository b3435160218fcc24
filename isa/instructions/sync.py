"""Flags and barriers: all that orders one pipe, or one core, against another."""

from dataclasses import dataclass
from typing import ClassVar

from npusim.base.errors import ArgumentError, unknown

from ..chip import Chip
from .base import Cost, Instruction, Seat, require_pipe

CROSS_FLAGS = 16
CROSS_COUNT = 15  # the most that a cross-core flag's counter holds
_SCOPES = ("group", "vectors", "all")


@dataclass(slots=True, eq=False)
class Flag(Instruction):
    signed: ClassVar[tuple[str, ...]] = ("id",)
    src: str
    dst: str
    id: int = 0

    @property
    def key(self) -> tuple[str, str, int]:
        return self.src, self.dst, self.id

    def cost(self, chip: Chip) -> Cost:
        return Cost(0, 0)

    def validate(self, chip: Chip, seat: Seat, sizes: dict[str, int]) -> None:
        for pipe in (self.src, self.dst):
            require_pipe(pipe, chip, seat)
        if self.src == self.dst:
            raise ArgumentError(f"a flag joins two pipes, but src and dst are both {self.src}")
        if "scalar" in (self.src, self.dst):
            raise ArgumentError("the scalar pipe takes no flags; use a barrier")
        if not 0 <= self.id < chip.scalar.flags:
            raise ArgumentError(
                f"id is {self.id}, but {chip.name} has 0 to {chip.scalar.flags - 1}"
            )


class SetFlag(Flag):
    """Set flag `id` from pipe `src` to pipe `dst`, once all before it on `src` has finished."""

    mnemonic = "set_flag"

    @property
    def pipe(self) -> str:
        return self.src


class WaitFlag(Flag):
    """Hold pipe `dst` until that flag is set, then clear it."""

    mnemonic = "wait_flag"

    @property
    def pipe(self) -> str:
        return self.dst


class CrossFlag(Instruction):
    """A counter between cores. `scope` says whose sets a wait needs, one from each:

    "group": in a mix kernel, the cube core needs all its vector cores', and each of them its;
    "vectors": a group's vector cores need each other's; "all": all the cores of one kind do.
    """

    id: int
    scope: str

    @property
    def key(self) -> tuple[str, int]:
        return self.scope, self.id

    def validate(self, chip: Chip, seat: Seat, sizes: dict[str, int]) -> None:
        require_pipe(self.pipe, chip, seat)
        if self.scope not in _SCOPES:
            raise unknown("scope", self.scope, _SCOPES)
        if self.scope != "all" and not seat.vectors:
            raise ArgumentError(f'scope is {self.scope}, which needs a "mix" kernel; use "all"')
        if self.scope == "vectors" and seat.unit == "cube":
            raise ArgumentError('scope is vectors, but a cube core takes "group" or "all"')
        if not 0 <= self.id < CROSS_FLAGS:
            raise ArgumentError(f"id is {self.id}, but must be 0 to {CROSS_FLAGS - 1}")


@dataclass(slots=True, eq=False)
class SetCrossFlag(CrossFlag):
    """Count up flag `id` for the other cores of `scope`, once all before it on `src` is done."""

    mnemonic: ClassVar[str] = "set_cross_flag"
    src: str
    id: int = 0
    scope: str = "group"

    @property
    def pipe(self) -> str:
        return self.src

    def cost(self, chip: Chip) -> Cost:
        return Cost(0, 0)

    def validate(self, chip: Chip, seat: Seat, sizes: dict[str, int]) -> None:
        if self.src == "scalar":
            raise ArgumentError("src is scalar, but the flag rides on a pipe that does the work")
        CrossFlag.validate(self, chip, seat, sizes)


@dataclass(slots=True, eq=False)
class WaitCrossFlag(CrossFlag):
    """Issue nothing more until the other cores of `scope` have set flag `id`; count it down."""

    mnemonic: ClassVar[str] = "wait_cross_flag"
    id: int = 0
    scope: str = "group"

    @property
    def pipe(self) -> str:
        return "scalar"

    def cost(self, chip: Chip) -> Cost:
        return Cost(chip.scalar.cross_flag_cycles, 0)


@dataclass(slots=True, eq=False)
class Barrier(Instruction):
    """Issue nothing more until every pipe of the core has finished."""

    mnemonic: ClassVar[str] = "barrier"

    @property
    def pipe(self) -> str:
        return "scalar"

    def cost(self, chip: Chip) -> Cost:
        return Cost(0, 0)


class SyncAll(Barrier):
    """A barrier that also holds the core until every core of the kernel has come to its own."""

    mnemonic = "sync_all"

    def cost(self, chip: Chip) -> Cost:
        # No measurement is public. The least it can take is a word to GM and a word back.
        return Cost(chip.ub_to_gm.startup + chip.gm_to_ub.startup, 0)
