"""What a kernel's instructions cost on a chip, worked out once for each shape."""

from collections.abc import Hashable, Mapping, Sequence
from math import ceil
from typing import Any, NamedTuple

from npusim.base.caches import cached
from npusim.isa.chip import Chip
from npusim.isa.instructions import (
    PIPES,
    Control,
    CrossFlag,
    Flag,
    Instruction,
    SetCrossFlag,
    SetFlag,
)
from npusim.isa.memory import Address
from npusim.isa.operands import address_operands, copied, shape_of

# A cross-core wait or a read holds the scalar unit, and each other pipe at a gate there.
RUN, WAIT, SET, MOVE, CROSS_SET, CROSS_WAIT, READ, GATE = range(8)
Action = tuple[int, Any]  # its kind, and its cycles, flag or cost
_VECTOR = PIPES.index("vector")
_APART = 2**40  # bytes, more than any instruction reaches
_MOST_SHAPES = 20_000


class Price(NamedTuple):
    pipe: int
    action: Action
    issue: int  # the scalar unit's cycles
    place: int  # in the list of prices
    shape: "Shape"


class Spans(NamedTuple):
    """The bytes of UB that a vector instruction touches."""

    written: tuple[int, int]
    read: Sequence[tuple[int, int]]


# For a flag, the last is its entry among a pipe's actions, which is the same wherever it stands.
Priced = tuple[Price, Spans | None, tuple[Action, int] | None]


class Shape:
    """What follows from an instruction's operands but its offsets. Kernels have many in common."""

    __slots__ = ("activity", "cost", "issue", "pipe", "spans")

    def __init__(self, x: Instruction, chip: Chip) -> None:
        self.pipe, self.cost = PIPES.index(x.pipe), x.cost(chip)
        self.issue = round(self.cost.scalar_cycles(chip))
        self.activity: list[tuple[tuple[str, str], int]] = []
        # For a vector instruction: each address, the written one first, and its bytes from there.
        self.spans: list[tuple[str, int, int]] = []
        if not self.cost.issues:
            return
        dtype, operations = x.operations()
        self.activity = [(("bytes", memory), nbytes) for memory, nbytes in x.traffic()]
        self.activity.append(((x.pipe, dtype), self.cost.macs or operations))
        if self.pipe == _VECTOR and chip.vector.dependent_cycles:
            self.spans = _spans(x)


def _spans(x: Instruction) -> list[tuple[str, int, int]]:
    """From a copy whose addresses all differ, to tell which operand each region is of."""
    apart, names = copied(x), address_operands(x.mnemonic)
    for number, name in enumerate(names):
        setattr(apart, name, Address(getattr(x, name).space, number * _APART))
    found = []
    for region in (apart.writes()[0], *(r for r in apart.reads() if r.start.memory == "ub")):
        number = round(region.start.offset / _APART)
        low, high = region.span
        found.append((names[number], low - number * _APART, high - number * _APART))
    return found


@cached(1)
def _shapes(chip: Chip) -> dict[Hashable, Shape]:
    return {}


class Prices:
    def __init__(self, chip: Chip, tensors: Mapping[str, int]) -> None:
        """`tensors` has the same number for the code's names of one tensor."""
        self.chip, self._tensors = chip, tensors
        self.flags: dict[tuple[str, str, int], int] = {}
        self.list: list[Price] = []
        self.known: dict[Instruction, Priced] = {}  # streams use the same objects again and again
        self._by_shape: dict[Hashable, Price] = {}
        self._waiting: dict[int, Price] = {}
        self._shapes = _shapes(chip)
        if len(self._shapes) > _MOST_SHAPES:
            self._shapes.clear()

    def of(self, x: Instruction) -> Priced:
        key = shape_of(x.mnemonic)(x)
        price = self._by_shape.get(key)
        if price is None:
            shape = self._shapes.get(key) or self._shapes.setdefault(key, Shape(x, self.chip))
            price = self._by_shape[key] = self._price(x, shape)
            self.list.append(price)
        spans = []
        for name, low, high in price.shape.spans:
            start = getattr(x, name).offset
            spans.append((start + low, start + high))
        self.known[x] = priced = (
            price,
            Spans(spans[0], spans[1:]) if spans else None,
            (price.action, 0) if price.action[0] in (SET, WAIT) else None,
        )
        return priced

    def waiting(self, price: Price) -> Price:
        """That of a vector instruction that needs the result of the one before it."""
        if price.place not in self._waiting:
            cycles = price.action[1] + ceil(self.chip.vector.dependent_cycles)
            self._waiting[price.place] = price._replace(action=(RUN, cycles), place=len(self.list))
            self.list.append(self._waiting[price.place])
        return self._waiting[price.place]

    def _price(self, instruction: Instruction, shape: Shape) -> Price:
        cost = shape.cost
        action: Action = (MOVE, cost) if cost.tensor else (RUN, ceil(cost.cycles))
        if isinstance(instruction, Flag):
            flag = self.flags.setdefault(instruction.key, len(self.flags))
            action = SET if isinstance(instruction, SetFlag) else WAIT, flag
        elif isinstance(instruction, CrossFlag):
            kind = CROSS_SET if isinstance(instruction, SetCrossFlag) else CROSS_WAIT
            action = kind, (instruction.key, ceil(cost.cycles))
        elif isinstance(instruction, Control):
            action = READ, (None, ceil(cost.cycles))
        return Price(shape.pipe, action, shape.issue, len(self.list), shape)

    def setup_cycles(self, counts: Mapping[int, int]) -> int:
        """Before its first instruction, a core works out its place in each tensor."""
        costs = (self.list[place].shape.cost for place in counts)
        tensors = {self._tensors[cost.tensor] for cost in costs if cost.tensor}
        return round(len(tensors) * self.chip.scalar.setup_cycles)
