"""Flags and barriers: all that orders one pipe against another."""

from dataclasses import dataclass
from typing import ClassVar

from npusim.base.errors import ArgumentError, unknown

from ..chip import Chip
from .base import PIPES, Cost, Instruction, pipes_of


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

    def validate(self, chip: Chip, unit: str, sizes: dict[str, int]) -> None:
        for pipe in (self.src, self.dst):
            if pipe not in PIPES:
                raise unknown("pipe", pipe, PIPES)
            if pipe not in pipes_of(chip, unit):
                raise ArgumentError(f"a {unit} core of {chip.name} has no {pipe} pipe")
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
