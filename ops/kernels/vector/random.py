"""A dropout mask from the engine for random numbers. One core starts it, and waits."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from npusim.isa.code import Code
from npusim.isa.instructions import RandomMask
from npusim.isa.memory import Address
from npusim.isa.plan import Plan
from npusim.isa.stream import Item


@dataclass(frozen=True)
class MaskPlan(Plan):
    count: int
    keep: float
    seed: int

    def items(self, core: int) -> list[Item]:
        return [RandomMask(Address("mask"), self.count, self.keep, self.seed)]

    def signatures(self) -> Sequence[Hashable]:
        return [None]


def random_mask(name: str, count: int, keep: float, seed: int) -> Code:
    return Code(name, "vector", 1, MaskPlan(count, keep, seed))
