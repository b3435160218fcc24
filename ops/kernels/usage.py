"""From instructions to the cycles of each pipe: what every generator's estimate starts from."""

from collections.abc import Iterable
from typing import NamedTuple

from npusim.isa.chip import Chip, per_cycle
from npusim.isa.instructions import Instruction

_NEXT_ROW = 2**16  # bytes; a result that lies further on is another value


class Usage(NamedTuple):
    """With the chip to itself and all in L2."""

    pipes: dict[str, float]  # cycles
    issue: float  # cycles of the scalar unit
    l2: float  # cycles of the whole L2's bandwidth
    wire_bytes: int  # whole lines of L2

    @property
    def busiest(self) -> float:
        return max(self.pipes.values(), default=0)


def usage(instructions: Iterable[Instruction], chip: Chip) -> Usage:
    pipes: dict[str, float] = {}
    issue, read, written = 0.0, 0, 0
    before = None
    for instruction in instructions:
        cost, pipe = instruction.cost(chip), instruction.pipe
        waits = 0.0
        if pipe == "vector" and not cost.path:
            waits = chip.vector.dependent_cycles * _may_wait(instruction, before)
            before = instruction
        pipes[pipe] = pipes.get(pipe, 0) + cost.cycles + waits
        issue += cost.scalar_cycles(chip)
        if pipe == "mte2":
            read += cost.wire_bytes
        else:
            written += cost.wire_bytes
    l2 = read / per_cycle(chip, chip.l2.read_bandwidth)
    l2 += written / per_cycle(chip, chip.l2.write_bandwidth)
    return Usage(pipes, issue, l2, read + written)


def _may_wait(instruction: Instruction, before: Instruction | None) -> bool:
    """For the result of the one before: not if they are one operation on different rows."""
    if before is None or type(instruction) is not type(before) or not before.writes():
        return True
    (start, _), (_, end) = instruction.writes()[0].span, before.writes()[0].span
    return not 0 <= start - end < _NEXT_ROW
