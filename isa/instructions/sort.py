"""Sorting in UB. A pair is a float32 score and an int32 index, in 8 bytes.

Pairs go by falling score, and equal scores by rising index. A NaN lies past the infinity of its
sign.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from npusim.base.errors import ArgumentError

from ..chip import Chip
from ..dtypes import Array
from ..memory import Address, Memories, Region, blocks
from .base import Cost
from .vector import VectorInstruction

PAIR = 8  # bytes
SORTED_AT_ONCE = 32
MOST_LISTS, LONGEST_LIST = 4, 4095


def _in_order(scores: Array, indices: Array) -> Array:
    """Of int32 bits as [list][element]; gives [list][element][score and index]."""
    rising = np.where(scores < 0, -(scores & 0x7FFFFFFF), scores).astype(np.int64)
    order = np.argsort((-rising << 32) + indices, axis=1)
    return np.stack([np.take_along_axis(part, order, 1) for part in (scores, indices)], -1)


@dataclass(slots=True, eq=False)
class Vsort(VectorInstruction):
    """dst = the pairs of 32 scores of src and 32 indices, sorted; for each of `repeats` such"""

    mnemonic: ClassVar[str] = "vsort"
    src: Address
    index: Address
    repeats: int = 1

    def reads(self) -> tuple[Region, ...]:
        nbytes = self.repeats * SORTED_AT_ONCE * 4
        return blocks(self.src, nbytes), blocks(self.index, nbytes)

    def writes(self) -> tuple[Region, ...]:
        return (blocks(self.dst, self.repeats * SORTED_AT_ONCE * PAIR),)

    def prepare(self, memories: Memories) -> Callable[[], object]:
        shape = self.repeats, SORTED_AT_ONCE
        scores, indices = (memories.view(at, np.int32, shape) for at in (self.src, self.index))
        target = memories.view(self.dst, np.int32, (*shape, 2))
        return lambda: np.copyto(target, _in_order(scores, indices))

    def cost(self, chip: Chip) -> Cost:
        return Cost(self.repeats * SORTED_AT_ONCE / chip.vector.sort_elements)

    def operations(self) -> tuple[str, int]:
        return "float32", self.repeats * SORTED_AT_ONCE


@dataclass(slots=True, eq=False)
class Vmerge(VectorInstruction):
    """dst = `lists` sorted lists of `length` pairs, side by side in src, merged; `repeats` times"""

    mnemonic: ClassVar[str] = "vmerge"
    src: Address
    length: int
    lists: int = MOST_LISTS
    repeats: int = 1

    @property
    def _pairs(self) -> int:
        return self.repeats * self.lists * self.length

    def reads(self) -> tuple[Region, ...]:
        return (blocks(self.src, self._pairs * PAIR),)

    def writes(self) -> tuple[Region, ...]:
        return (blocks(self.dst, self._pairs * PAIR),)

    def prepare(self, memories: Memories) -> Callable[[], object]:
        source = memories.view(self.src, np.int32, (self.repeats, self.lists * self.length, 2))
        (target,) = self.writes()
        return lambda: memories.write(target, _in_order(*source.transpose(2, 0, 1)).reshape(-1))

    def cost(self, chip: Chip) -> Cost:
        return Cost(self._pairs / chip.vector.sort_elements)

    def operations(self) -> tuple[str, int]:
        return "float32", self._pairs

    def check_operands(self, chip: Chip) -> None:
        if not 2 <= self.lists <= MOST_LISTS or self.length > LONGEST_LIST:
            raise ArgumentError(
                f"lists is {self.lists} and length {self.length}, but vmerge takes 2 to "
                f"{MOST_LISTS} lists of at most {LONGEST_LIST:,} pairs"
            )
        VectorInstruction.check_operands(self, chip)
