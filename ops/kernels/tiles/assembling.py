"""Tasks as the streams of a core, or of a cube core and its vector cores."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from npusim.isa.chip import Chip
from npusim.isa.instructions import Instruction
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK
from npusim.isa.stream import Item, Weighted

from ..legalise import legaliser, scratch_bytes
from ..loops import DoesNotFit
from .flags import Flags
from .placing import Placed, place
from .rolling import rolled
from .tasks import MOST_LAG, Buffer, Task, in_order
from .vector_work import VectorWork


class Streams(NamedTuple):
    """The cube core's first, if there are several."""

    items: Sequence[Sequence[Item]]
    origins: list[list[str]]


class Schedule:
    """The order of some tasks, and where their buffers lie."""

    def __init__(self, work: VectorWork, chip: Chip, sizes: Mapping[str, int] = {}) -> None:
        """`sizes` are those of the workspaces, once they are fixed."""
        self.work, self.chip = work, chip
        self.sides = {task.side for task in work.tasks}
        self.scratch = scratch_bytes(chip) * work.needs_scratch
        self._sizes = {**sizes, "ub": chip.ub.size - self.scratch}
        try:
            self.placed = self._place(MOST_LAG)
        except DoesNotFit:
            if len(self.sides) < 2:
                raise
            self.placed = self._place(0)._replace(overlaps=False)

    def _place(self, lag: int) -> Placed:
        self.batches, cleared = in_order(self.work.tasks, lag), None
        if self.work.has_gaps:
            cleared = Buffer("ub", 0, "")
        placed = place(self.batches, self.chip, self._sizes, cleared)
        if cleared:
            self.batches.insert(0, [Task("vector", "vector", self._clear, (), [cleared], 0, 0, "")])
        return placed

    def _clear(self, _: int) -> Sequence[Instruction]:
        """Instructions work on whole rows, with the gap after their last element."""
        loops = [(self.placed.used["ub"] // BLOCK, (BLOCK,))]
        return self.work.code.emit.fill(Address("ub"), 0, "float32", loops)

    def streams(self, is_mixed: bool, weights: Sequence[int], is_even: bool = False) -> Streams:
        """`weights` are those of the iterations. If the split `is_even`, a sample has one vector
        core's stream for all."""
        legalised = legaliser(self.chip, self.scratch)
        flags = Flags(self.batches, self.chip, is_mixed)
        spare = (self.work.cores - 1) * (is_mixed and is_even and max(weights) > 1)
        count = 1 + self.work.cores - spare if is_mixed else 1
        cores = {"cube": [0], "vector": list(range(1, count)) or [0]}
        origins: list[list[str]] = [[] for _ in range(count)]
        blocks: list[list[list[Instruction]]] = []  # by the last iteration that has begun

        def add(core: int, instructions: Sequence[Instruction], origin: str) -> None:
            blocks[-1][core] += instructions
            origins[core] += [origin] * len(instructions)

        def add_flags(own: Sequence[tuple[str, Instruction]], origin: str) -> None:
            for side, flag in own:
                for core in cores[side]:
                    add(core, (flag,), origin)

        for now, batch in enumerate(self.batches):
            while len(blocks) <= batch[0].iteration:
                blocks.append([[] for _ in range(count)])
            add_flags(flags.before.get(now, ()), batch[0].origin)
            for task in batch:
                for member, core in enumerate(cores[task.side]):
                    add(core, legalised(task.emit(member)), task.origin)
            add_flags(flags.after.get(now, ()), batch[-1].origin)
        if max(weights) == 1:
            return Streams(rolled(blocks or [[[]] * count]), origins)
        pairs = list(zip(blocks, weights, strict=False))
        sample = [[Weighted(tuple(own[core]), n) for own, n in pairs] for core in range(count)]
        return Streams(sample + sample[-1:] * spare, origins + origins[-1:] * spare)
