"""One core in time: in-order pipes that run ahead until a flag or a GM transfer holds them."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from math import ceil
from typing import Any

from npusim.isa.chip import Chip
from npusim.isa.instructions import PIPES, Barrier, Cost, Flag, Instruction, SetFlag

from .bandwidth import Flow, SharedMemory

_RUN, _WAIT, _SET, _MOVE = range(4)
Step = tuple[int, Any, int]  # kind; cycles, flag or cost; the cycle at which it is issued
Demand = Callable[[Cost], tuple[int, float, float]]  # cycles alone, share of HBM, share of L2


class CoreWork:
    """A stream reduced to what timing needs: each pipe's steps between barriers, and totals."""

    def __init__(self, stream: Sequence[Instruction], chip: Chip) -> None:
        self.busy = dict.fromkeys(PIPES, 0)  # GM transfers are added as they finish
        self.moved: Counter[tuple[str, str]] = Counter()  # bytes by (path, tensor)
        self.macs = 0
        self.flags: dict[tuple[str, str, int], int] = {}
        self.phases: list[tuple[list[list[Step]], int]] = []
        entries = {x: self._entry(x, count, chip) for x, count in Counter(stream).items()}
        steps: list[list[Step]] = [[] for _ in PIPES]
        clock = 0
        for pipe, step, issue in map(entries.__getitem__, stream):
            if issue is None:
                steps[pipe].append(step)
            elif pipe:
                clock += issue
                steps[pipe].append((step[0], step[1], clock))
            else:
                self.phases.append((steps, clock))
                steps, clock = [[] for _ in PIPES], 0
        self.phases.append((steps, clock))
        self.busy["scalar"] = sum(clock for _, clock in self.phases)

    def _entry(
        self, instruction: Instruction, count: int, chip: Chip
    ) -> tuple[int, Step, int | None]:
        name = instruction.pipe
        pipe = PIPES.index(name)
        if isinstance(instruction, Flag):
            flag = self.flags.setdefault(instruction.key, len(self.flags))
            return pipe, (_SET if isinstance(instruction, SetFlag) else _WAIT, flag, 0), None
        if isinstance(instruction, Barrier):
            return 0, (_RUN, 0, 0), 0
        cost = instruction.cost(chip)
        self.macs += cost.macs * count
        if cost.path:
            self.moved[cost.path, cost.tensor] += cost.nbytes * count
        issue = round(cost.issues * chip.scalar.issue_cycles)
        if cost.tensor:
            return pipe, (_MOVE, cost, 0), issue
        cycles = ceil(cost.cycles)
        self.busy[name] += cycles * count
        return pipe, (_RUN, cycles, 0), issue


class CoreRun:
    """Plays a CoreWork, standing for `cores` cores on the shared bandwidth."""

    def __init__(
        self, work: CoreWork, cores: int, memory: SharedMemory, demand: Demand, record: bool
    ) -> None:
        self.work, self.cores, self._memory, self._demand = work, cores, memory, demand
        self.end: int | None = None
        self.busy = dict(work.busy)
        # By pipe, the start and end of each step, if they are recorded.
        self.times: list[list[tuple[int, int]]] = [[] for _ in PIPES]
        self.issuing: list[tuple[int, int]] = []  # the scalar pipe's start and cycles, by phase
        self._record = record
        self._flag_waits = [0] * len(work.flags)
        self._other_waits: Counter[tuple[str, str]] = Counter()
        self._set: list[deque[int]] = [deque() for _ in work.flags]
        self._held: list[Iterator[None] | None] = [None] * len(work.flags)
        self._phases = iter(work.phases)
        self._ready: list[Iterator[None]] = []
        self._pipes: dict[int, Iterator[None]] = {}
        self._ends: dict[int, int] = {}
        self._time = 0
        self._advance()

    def waiting(self) -> dict[str, Counter[str]]:
        """By pipe, the cycles that it stood still, by what it waited for."""
        waits: dict[str, Counter[str]] = defaultdict(Counter)
        for (src, dst, _), flag in self.work.flags.items():
            waits[dst][src] += self._flag_waits[flag]
        for (pipe, cause), cycles in self._other_waits.items():
            waits[pipe][cause] += cycles
        return waits

    def _advance(self) -> None:
        ready = self._ready
        while True:
            while ready:
                next(ready.pop(), None)
            if self._pipes:
                return
            self._time = max([self._time, *self._ends.values()])
            phase = next(self._phases, None)
            if phase is None:
                self.end = self._time
                return
            for pipe, end in self._ends.items():
                self._other_waits[PIPES[pipe], "barrier"] += self._time - end
            self._ends.clear()
            self.issuing.append((self._time, phase[1]))
            for pipe, steps in enumerate(phase[0]):
                if steps:
                    self._pipes[pipe] = self._play(pipe, steps, self._time)
            ready.extend(self._pipes.values())

    def _play(self, pipe: int, steps: list[Step], origin: int) -> Iterator[None]:
        me, now, unissued = self._pipes[pipe], origin, 0
        posted, held, ready, waits = self._set, self._held, self._ready, self._flag_waits
        log = self.times[pipe] if self._record else None

        def resume() -> None:
            ready.append(me)
            self._advance()

        for kind, what, issued in steps:
            start = now
            if kind == _WAIT:
                while not posted[what]:
                    held[what] = me
                    yield
                at = posted[what].popleft()
                if at > now:
                    waits[what] += at - now
                    now = at
            elif kind == _SET:
                posted[what].append(now)
                if waiter := held[what]:
                    held[what] = None
                    ready.append(waiter)
            else:
                if origin + issued > now:
                    start = origin + issued
                    unissued += start - now
                if kind == _RUN:
                    now = start + what
                else:
                    self._memory.start(start, Flow(*self._demand(what), self.cores, resume))
                    yield
                    now = int(self._memory.env.now)
                    self.busy[PIPES[pipe]] += now - start
            if log is not None:
                log.append((start, now))
        self._other_waits[PIPES[pipe], "scalar"] += unissued
        self._ends[pipe] = now
        del self._pipes[pipe]
