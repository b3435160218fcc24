"""Tasks as the streams of a core, or of a cube core and its vector cores."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from npusim.isa.chip import Chip
from npusim.isa.instructions import Instruction
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK

from ..loops import DoesNotFit
from .flags import Flags
from .placing import Placed, place
from .tasks import MOST_LAG, Buffer, Task, in_order
from .vector_work import VectorWork


class Streams(NamedTuple):
    """The cube core's first, if there are several."""

    instructions: list[list[Instruction]]
    origins: list[list[str]]


class Schedule:
    """The order of some tasks, and where their buffers lie."""

    def __init__(
        self, work: VectorWork, chip: Chip, lag: int = MOST_LAG, taken: Mapping[str, int] = {}
    ) -> None:
        """`taken` are the bytes at the start of each memory that are not ours."""
        self.work, self.chip, self._taken = work, chip, taken
        self.sides = {task.side for task in work.tasks}
        try:
            self.placed = self._place(lag)
        except DoesNotFit:
            if len(self.sides) < 2 or not lag:
                raise
            self.placed = self._place(0)._replace(overlaps=False)

    def _place(self, lag: int) -> Placed:
        self.batches, cleared = in_order(self.work.tasks, lag), None
        if self.work.has_gaps:
            cleared = Buffer("ub", 0, "")
        placed = place(self.batches, self.chip, self._taken, cleared)
        if cleared:
            self.batches.insert(0, [Task("vector", "vector", self._clear, (), [cleared], 0, 0, "")])
        return placed

    def _clear(self, _: int) -> Sequence[Instruction]:
        """Instructions work on whole rows, with the gap after their last element."""
        start = self._taken.get("ub", 0)
        loops = [((self.placed.used["ub"] - start) // BLOCK, (BLOCK,))]
        return self.work.code.emit.fill(Address("ub", start), 0, "float32", loops)

    def streams(self, is_mixed: bool, taken: Mapping[tuple[str, str], int] = {}) -> Streams:
        """`taken` are the flags between two pipes that are not ours."""
        flags = Flags(self.batches, self.chip, is_mixed, taken)
        count = 1 + self.work.cores if is_mixed else 1
        streams = Streams([[] for _ in range(count)], [[] for _ in range(count)])
        cores = {"cube": [0], "vector": list(range(1, count)) or [0]}

        def add(core: int, instructions: Sequence[Instruction], origin: str) -> None:
            streams.instructions[core] += instructions
            streams.origins[core] += [origin] * len(instructions)

        def add_flags(own: Sequence[tuple[str, Instruction]], origin: str) -> None:
            for side, flag in own:
                for core in cores[side]:
                    add(core, (flag,), origin)

        for now, batch in enumerate(self.batches):
            add_flags(flags.before.get(now, ()), batch[0].origin)
            for task in batch:
                for member, core in enumerate(cores[task.side]):
                    add(core, task.emit(member), task.origin)
            add_flags(flags.after.get(now, ()), batch[-1].origin)
        return streams
