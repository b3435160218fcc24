"""The flags that tasks need: one for each dependence that no earlier flag already implies."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from npusim.isa.chip import Chip
from npusim.isa.instructions import (
    PIPES,
    Instruction,
    SetCrossFlag,
    SetFlag,
    WaitCrossFlag,
    WaitFlag,
)
from npusim.isa.instructions.sync import CROSS_COUNT

from .tasks import Buffer, Task

CorePipe = tuple[str, str]  # a core and a pipe
Clock = dict[CorePipe, int]  # the last batch of each pipe that is known to have finished


class Flags:
    """`before` and `after` each batch, by the side whose stream they go into.

    A flag holds one bit, or across cores a small count. So a set may need to know that an earlier
    one was taken: half of the ids answer the other half, where nothing else says so.
    """

    def __init__(self, batches: Sequence[Sequence[Task]], chip: Chip, is_mixed: bool) -> None:
        self.chip = chip
        self._sides = [batch[0].side for batch in batches]
        self.before: dict[int, list[tuple[str, Instruction]]] = defaultdict(list)
        self.after: dict[int, list[tuple[str, Instruction]]] = defaultdict(list)
        self._pipes = [(b[0].side if is_mixed else "", b[0].pipe) for b in batches]
        self._of_core: dict[str, set[CorePipe]] = {
            core: {x for x in self._pipes if x[0] == core} for core in {*self._sides}
        }
        self._known: dict[CorePipe, Clock] = defaultdict(dict)
        self._clocks: list[Clock] = []  # what each batch knew as it ran
        self._waits: dict[tuple[CorePipe, object], list[int]] = defaultdict(list)
        writers: dict[Buffer, int] = {}
        users: dict[Buffer, Clock] = defaultdict(dict)
        for now, batch in enumerate(batches):
            core_pipe, needs = self._pipes[now], []
            for task in batch:
                needs += [writers[b.owner] for b in task.reads if b.owner in writers]
                for buffer in task.writes:
                    for earlier in (buffer.owner,) if buffer.owner in writers else buffer.follows:
                        needs += users[earlier].values()
                    writers[buffer.owner] = now
                for buffer in (*task.reads, *task.writes):
                    users[buffer.owner][core_pipe] = now
            for source in sorted(set(needs), reverse=True):
                other = self._pipes[source]
                if other != core_pipe and self._known[core_pipe].get(other, -1) < source:
                    self._join(source, now)
            self._clocks.append(self._known[core_pipe])

    def _join(self, source: int, now: int) -> None:
        src, dst = self._pipes[source], self._pipes[now]
        crosses = src[0] != dst[0]
        waits = self._waits[src, dst[0] if crosses else dst]
        room = CROSS_COUNT if crosses else self.chip.scalar.flags // 2
        id = 0 if crosses else len(waits) % room  # and answers take ids from the highest down
        send, receive, answer, answered = (
            _across(src[1], self._pipes[waits[-room]][1] if len(waits) >= room else dst[1])
            if crosses
            else _within(src[1], dst[1], id, self.chip.scalar.flags - 1 - id)
        )
        place = self.after[source]
        if len(waits) >= room:
            cleared = waits[-room]
            if self._clocks[source].get(self._pipes[cleared], -1) < cleared:
                self.before[cleared].append((self._sides[cleared], answer))
                place = self.before[cleared] if cleared > source else place
                place.append((self._sides[source], answered))
        place.append((self._sides[source], send))
        self.before[now].append((self._sides[now], receive))
        waits.append(now)
        learnt = self._clocks[source] | {src: source}
        for core_pipe in self._of_core[dst[0]] if crosses else [dst]:
            known = self._known[core_pipe]
            self._known[core_pipe] = known | {
                k: n for k, n in learnt.items() if n > known.get(k, -1)
            }


@cache
def _within(src: str, dst: str, id: int, answer: int) -> tuple[Instruction, ...]:
    there, back = (src, dst, id), (dst, src, answer)
    return SetFlag(*there), WaitFlag(*there), SetFlag(*back), WaitFlag(*back)


@cache
def _across(src: str, dst: str) -> tuple[Instruction, ...]:
    """Each pipe sets its own id, so that the sets of an id are in order."""
    id = PIPES.index(src) - 1
    answer = len(PIPES) + id
    return (
        SetCrossFlag(src, id),
        WaitCrossFlag(id),
        SetCrossFlag(dst, answer),
        WaitCrossFlag(answer),
    )
