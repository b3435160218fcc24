"""What a kernel's instructions cost on a chip, worked out once for each shape."""

from collections.abc import Hashable, Mapping
from math import ceil
from typing import Any, NamedTuple

from npusim.isa.chip import Chip
from npusim.isa.instructions import (
    PIPES,
    Control,
    Cost,
    CrossFlag,
    Flag,
    Instruction,
    SetCrossFlag,
    SetFlag,
)
from npusim.isa.instructions.base import Path
from npusim.isa.operands import shape_of

# A cross-core wait or a read holds the scalar unit, and each other pipe at a gate there.
RUN, WAIT, SET, MOVE, CROSS_SET, CROSS_WAIT, READ, GATE = range(8)
Action = tuple[int, Any]  # its kind, and its cycles, flag or cost
_VECTOR = PIPES.index("vector")
_UB_PATHS = (Path("gm", "ub"), Path("ub", "gm"))


class Price(NamedTuple):
    pipe: int
    action: Action
    issue: int  # the scalar unit's cycles
    place: int  # in the list of prices
    cost: Cost


class Spans(NamedTuple):
    """The bytes of UB that a vector instruction touches."""

    written: tuple[int, int]
    read: tuple[tuple[int, int], ...]


# For a flag, the last is its entry among a pipe's actions, which is the same wherever it stands.
Priced = tuple[Price, Spans | None, tuple[Action, int] | None]


class Prices:
    def __init__(self, chip: Chip, tensors: Mapping[str, int]) -> None:
        """`tensors` has the same number for the code's names of one tensor."""
        self.chip, self._tensors = chip, tensors
        self.flags: dict[tuple[str, str, int], int] = {}
        self.list: list[Price] = []
        self.samples: list[Instruction] = []  # an instruction of each shape
        self.known: dict[Instruction, Priced] = {}  # streams use the same objects again and again
        self._by_shape: dict[Hashable, Price] = {}
        self._waiting: dict[int, Price] = {}

    def of(self, x: Instruction) -> Priced:
        shape = shape_of(x.mnemonic)(x)
        price = self._by_shape.get(shape)
        if price is None:
            price = self._by_shape[shape] = self._add(self._price(x), x)
        spans = None
        if price.pipe == _VECTOR and price.action[0] == RUN and self.chip.vector.dependent_cycles:
            read = [region.span for region in x.reads() if region.start.memory == "ub"]
            spans = Spans(x.writes()[0].span, tuple(read))
        self.known[x] = priced = price, spans, (price.action, 0) if isinstance(x, Flag) else None
        return priced

    def waiting(self, price: Price) -> Price:
        """That of a vector instruction that needs the result of the one before it."""
        if price.place not in self._waiting:
            cycles = price.action[1] + ceil(self.chip.vector.dependent_cycles)
            longer = price._replace(action=(RUN, cycles), place=len(self.list))
            self._waiting[price.place] = self._add(longer, self.samples[price.place])
        return self._waiting[price.place]

    def _add(self, price: Price, sample: Instruction) -> Price:
        self.list.append(price)
        self.samples.append(sample)
        return price

    def _price(self, instruction: Instruction) -> Price:
        pipe, cost = PIPES.index(instruction.pipe), instruction.cost(self.chip)
        action: Action = (MOVE, cost) if cost.tensor else (RUN, ceil(cost.cycles))
        issue = round(cost.issues * self.chip.scalar.issue_cycles)
        if isinstance(instruction, Flag):
            flag = self.flags.setdefault(instruction.key, len(self.flags))
            action, issue = (SET if isinstance(instruction, SetFlag) else WAIT, flag), 0
        elif isinstance(instruction, CrossFlag):
            kind = CROSS_SET if isinstance(instruction, SetCrossFlag) else CROSS_WAIT
            action, issue = (kind, (instruction.key, ceil(cost.cycles))), 0
        elif isinstance(instruction, Control):
            action = READ, (None, ceil(cost.cycles))
        return Price(pipe, action, issue, len(self.list), cost)

    def setup_cycles(self, counts: Mapping[int, int]) -> int:
        """Before its first instruction, a core works out its place in each tensor.

        Unless all its work on UB is flat, it also works out the tiles' counts and strides.
        """
        own = ((self.samples[place], self.list[place].cost) for place in counts)
        issued = [(x, cost) for x, cost in own if cost.issues]
        tensors = {self._tensors[cost.tensor] for _, cost in issued if cost.tensor}
        strided = any(
            _is_strided(x) for x, cost in issued if x.pipe == "vector" or cost.path in _UB_PATHS
        )
        scalar = self.chip.scalar
        return round(len(tensors) * scalar.setup_cycles + strided * scalar.tiling_cycles)


def _is_strided(x: Instruction) -> bool:
    """A loop that leaves no gap, as over a constant, needs no working out."""
    regions = (region.merged() for region in (*x.writes(), *x.reads()))
    return any(stride > region.nbytes for region in regions for _, stride in region.loops)
