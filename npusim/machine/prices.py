"""What a kernel's instructions cost on a chip, worked out once for each shape."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import groupby
from math import ceil
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from npusim.isa.chip import Chip
from npusim.isa.dtypes import Array
from npusim.isa.instructions import (
    PIPES,
    Copy,
    Cost,
    CrossFlag,
    Fixpipe,
    Flag,
    Gather,
    Instruction,
    Nd2Nz,
    Scatter,
    SetCrossFlag,
    SetFlag,
)
from npusim.isa.memory import Address
from npusim.isa.operands import operands
from npusim.isa.stream import Item, Repeat

# A cross-core wait holds the scalar unit: each other pipe has a gate there, which it opens.
RUN, WAIT, SET, MOVE, CROSS_SET, CROSS_WAIT, GATE = range(7)
Step = tuple[int, Any]  # its kind, and its cycles, flag or cost
_VECTOR = PIPES.index("vector")
_MOST_SOURCES = 3

_UB_PATHS = ("gm>ub", "ub>gm")


class Price(NamedTuple):
    pipe: int
    step: Step
    issue: int  # the scalar unit's cycles
    cost: Cost


@cache
def _shape_of(mnemonic: str) -> Callable[[Instruction], Hashable]:
    """Gets all that an instruction's cost may depend on: everything but its offsets."""
    fields = operands(mnemonic).values()
    return attrgetter(
        "mnemonic", *(f"{f.name}.space" if f.type is Address else f.name for f in fields)
    )


class Prices:
    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.flags: dict[tuple[str, str, int], int] = {}
        self.list: list[Price] = []
        self.samples: list[Instruction] = []  # an instruction of each shape
        self._places: dict[Hashable, int] = {}
        # Each entry is a price's place, then the bytes of UB written and those read, as spans.
        self._entries: dict[tuple[int, ...], int] = {}
        self._entry_of: dict[Instruction, int] = {}  # of the vector instructions

    def place(self, instruction: Instruction) -> int:
        shape = _shape_of(instruction.mnemonic)(instruction)
        place = self._places.get(shape)
        if place is None:
            place = self._places[shape] = len(self.list)
            self.list.append(self._price(instruction))
            self.samples.append(instruction)
        return place

    def transfer(self, instruction: Instruction) -> Cost | None:
        """Its cost, if it moves bytes to or from GM."""
        if not isinstance(instruction, Copy | Nd2Nz | Fixpipe | Gather | Scatter):
            return None
        cost = self.list[self.place(instruction)].cost
        return cost if cost.tensor else None

    def places(self, items: Sequence[Item]) -> Array:
        """Each instruction's price, in the order of the stream. A loop is priced once."""
        numbers = self._numbers(items)
        table = np.zeros((len(self._entries), 3 + 2 * _MOST_SOURCES), np.int64)
        for entry, number in self._entries.items():
            table[number, : len(entry)] = entry
        places: Array = table[:, 0].astype(np.int32)[numbers]
        vector = np.flatnonzero(table[:, 2][numbers])
        if len(vector) > 1:
            pairs, which = np.unique(
                numbers[vector[:-1]].astype(np.int64) << 32 | numbers[vector[1:]],
                return_inverse=True,
            )
            before, after = table[pairs >> 32], table[pairs & 0xFFFFFFFF]
            needs = ((after[:, 3::2] < before[:, 2:3]) & (before[:, 1:2] < after[:, 4::2])).any(
                axis=1
            )
            chosen = [
                self._waiting(p) if n else p
                for p, n in zip(after[:, 0].tolist(), needs, strict=True)
            ]
            places[vector[1:]] = np.array(chosen)[which]
        return places

    def _numbers(self, items: Sequence[Item]) -> Array:
        parts = [np.zeros(0, np.int32)]
        for loops, run in groupby(list[Any](items), lambda item: type(item) is Repeat):
            if loops:
                parts += [np.tile(self._numbers(loop.body), loop.turns) for loop in run]
            else:
                stream = list(run)
                distinct = {x: self._entry(x) for x in dict.fromkeys(stream)}
                parts.append(np.fromiter(map(distinct.__getitem__, stream), np.int32, len(stream)))
        return np.concatenate(parts)

    def _entry(self, x: Instruction) -> int:
        if x in self._entry_of:
            return self._entry_of[x]
        place = self.place(x)
        pipe, (kind, _), *_ = self.list[place]
        if pipe != _VECTOR or kind != RUN or not self.chip.vector.dependent_cycles:
            return self._entries.setdefault((place,), len(self._entries))
        regions = (*x.writes(), *(r for r in x.reads() if r.start.memory == "ub"))
        entry = (place, *(end for region in regions for end in region.span))
        self._entry_of[x] = self._entries.setdefault(entry, len(self._entries))
        return self._entry_of[x]

    def _waiting(self, place: int) -> int:
        """The price of a vector instruction that needs the result of the one before it."""
        if place not in self._places:
            price, self._places[place] = self.list[place], len(self.list)
            cycles = price.step[1] + ceil(self.chip.vector.dependent_cycles)
            self.list.append(price._replace(step=(RUN, cycles)))
            self.samples.append(self.samples[place])
        return self._places[place]

    def _price(self, instruction: Instruction) -> Price:
        pipe, cost = PIPES.index(instruction.pipe), instruction.cost(self.chip)
        if isinstance(instruction, Flag):
            flag = self.flags.setdefault(instruction.key, len(self.flags))
            return Price(pipe, (SET if isinstance(instruction, SetFlag) else WAIT, flag), 0, cost)
        if isinstance(instruction, CrossFlag):
            kind = CROSS_SET if isinstance(instruction, SetCrossFlag) else CROSS_WAIT
            return Price(pipe, (kind, (instruction.key, ceil(cost.cycles))), 0, cost)
        step = (MOVE, cost) if cost.tensor else (RUN, ceil(cost.cycles))
        return Price(pipe, step, round(cost.issues * self.chip.scalar.issue_cycles), cost)

    def setup_cycles(self, counts: Sequence[int]) -> int:
        """Before its first instruction, a core works out its place in each tensor.

        Unless all its work on UB is flat, it also works out the tiles' counts and strides.
        """
        own = zip(self.samples, self.list, counts, strict=False)
        issued = [(x, price.cost) for x, price, count in own if count and price.cost.issues]
        tensors = {cost.tensor for _, cost in issued if cost.tensor}
        strided = any(
            _is_strided(x) for x, cost in issued if x.pipe == "vector" or cost.path in _UB_PATHS
        )
        scalar = self.chip.scalar
        return round(len(tensors) * scalar.setup_cycles + strided * scalar.tiling_cycles)


def _is_strided(x: Instruction) -> bool:
    """A loop that stays in place, as over a constant, needs no working out."""
    regions = (region.merged() for region in (*x.writes(), *x.reads()))
    return any(stride for region in regions for _, stride in region.loops)
