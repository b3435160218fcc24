"""One core in time: in-order pipes that run ahead until a flag or a GM transfer holds them."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import simpy

from npusim.isa.code import Code
from npusim.isa.instructions import PIPES, Cost

from .bandwidth import Flow, SharedMemory
from .cursor import Cursor, Team
from .prices import CROSS_SET, GATE, READ, RUN, SET, WAIT
from .skipping import Pace
from .work import CoreWork, Stretch, TimedLoop

Demand = Callable[[Cost], tuple[int, float, float]]  # cycles alone, share of HBM, share of L2
# Where a pipe's `spent` has those, after its wait for each flag.
_OTHER_CORES, _MOVING, _UNISSUED = -3, -2, -1


class CrossFlags:
    """When each core of a kernel set each cross-core flag. One core stands for its equivalents."""

    def __init__(self, code: Code, stands_for: Mapping[int, int], env: simpy.Environment) -> None:
        self._code, self._stands_for, self._env = code, stands_for, env
        self._times: dict[tuple[int, object], list[int]] = defaultdict(list)
        self._waiting: dict[tuple[int, object], list[Callable[[], None]]] = defaultdict(list)

    def set(self, core: int, flag: object, time: int) -> None:
        self._times[core, flag].append(time)
        for resume in self._waiting.pop((core, flag), ()):
            self.soon(resume)

    def soon(self, resume: Callable[[], None]) -> None:
        self._env.timeout(0).callbacks.append(lambda _: resume())

    def set_at(
        self, core: int, flag: tuple[str, int], number: int, resume: Callable[[], None]
    ) -> int | None:
        """When the last sender set it for that wait. If one has yet to, `resume` is called then."""
        latest = 0
        for sender in self._code.senders(core, flag[0]):
            key = self._stands_for[sender], flag
            if len(self._times[key]) <= number:
                self._waiting[key].append(resume)
                return None
            latest = max(latest, self._times[key][number])
        return latest


class Arrival(NamedTuple):
    time: int
    skipped: int
    leave: Callable[[int, int], None]  # takes those two, as the cores have agreed them


class SyncBarrier:
    """Where the cores of a kernel wait for each other. They leave with the same cycles skipped."""

    def __init__(self, expected: int) -> None:
        self._expected = expected
        self._waiting: list[Arrival] = []

    def arrive(self, arrival: Arrival) -> None:
        self._waiting.append(arrival)
        if len(self._waiting) == self._expected:
            cores, self._waiting = self._waiting, []
            time = max(core.time for core in cores)
            clock = max(core.time - core.skipped for core in cores)
            for core in cores:
                core.leave(time, time - clock)


class Shared(NamedTuple):
    """What the cores of a running kernel have in common."""

    memory: SharedMemory
    demand: Demand
    barrier: SyncBarrier
    cross: CrossFlags
    pace: Pace | None  # without one, every iteration is timed


class CoreRun:
    """Times a CoreWork, standing for a group of equivalent cores on the shared bandwidth."""

    def __init__(
        self, work: CoreWork, group: Sequence[int], team: Team, shared: Shared, record: bool
    ) -> None:
        self.work, self.core, self.cores = work, group[0], len(group)
        self._team, self._shared = team, shared
        team.shared[self.core] = work.shared
        self._cross_waits: dict[object, int] = defaultdict(int)
        # At the phase's start and after each hold-up: the time, the stall so far, and its cause.
        self._gates: list[tuple[int, int, int]] = []
        self._at_gates: list[Iterator[None]] = []
        self.end: int | None = None
        self.busy = dict(work.busy)
        # By pipe, the start and end of each action, if they are recorded.
        self.times: list[list[tuple[int, int]]] = [[] for _ in PIPES]
        self.issuing: list[tuple[int, int]] = []  # the start and cycles of each stretch of issuing
        self._record = record
        self.waiting: dict[str, dict[str, int]] = {pipe: defaultdict(int) for pipe in PIPES}
        flags = work.prices.flags
        for (pipe, flag), cycles in work.waits.items():
            self.waiting[PIPES[pipe]][list(flags)[flag][0]] += cycles
        self._set: list[deque[int]] = [deque() for _ in flags]
        self._held: list[Iterator[None] | None] = [None] * len(flags)
        self._phases = deque(work.phases)
        self._weights: list[int] = []  # of the phase's stretches, if it is a sample
        self._marks: list[list[int]] = []
        self._ready: list[Iterator[None]] = []
        self._pipes: dict[int, Iterator[None]] = {}
        self._ends: dict[int, int] = {}
        self._issued = 0  # when the scalar unit is through with the phase
        self._time = self._skipped = 0  # the simulation's clock is the one less the other

    def start(self) -> None:
        self._advance()

    def _advance(self) -> None:
        ready = self._ready
        while True:
            while ready:
                next(ready.pop(), None)
            if self._pipes:
                return
            self._end_phase()
            if self._phases and self._phases[0].sync_cycles is None:
                self._wait_at_barrier()
                self._begin()
                continue
            if pace := self._shared.pace:
                pace.change(-1)
            if self._phases:
                self._shared.barrier.arrive(Arrival(self._time, self._skipped, self._leave))
            else:
                self.end = self._time
            return

    def _end_phase(self) -> None:
        """A sample's stretch lasts from when all pipes are through the one before to the same."""
        through = [self._time - self._skipped, *map(max, zip(*self._marks, strict=True))]
        spans = zip(self._weights, pairwise(accumulate(through, max)), strict=False)
        left_out = sum((weight - 1) * (end - start) for weight, (start, end) in spans)
        self._time = max([self._time, self._issued, *self._ends.values()]) + left_out
        self._skipped += left_out
        self._ends = {pipe: end + left_out for pipe, end in self._ends.items()}

    def _leave(self, time: int, skipped: int) -> None:
        self._time, self._skipped = time + (self._phases[0].sync_cycles or 0), skipped
        self._wait_at_barrier()
        if self._shared.pace:
            self._shared.pace.change(1)
        self._begin()
        self._advance()

    def _wait_at_barrier(self) -> None:
        for pipe, end in self._ends.items():
            self.waiting[PIPES[pipe]]["barrier"] += self._time - end
        self._ends.clear()

    def _begin(self) -> None:
        phase, _, crosses = self._phases.popleft()
        if self._record and self.issuing:
            self.times[0].append((self._time, self._time))  # the barrier
        setup, start = 0 if self.issuing else self.work.setup, self._time - self._skipped
        self.issuing.append((self._time, setup + phase.issue))
        self._issued = 0 if 0 in phase.pipes else self._time + setup + phase.issue
        self._gates, self._marks = [(0, 0, _UNISSUED)], []
        stretches = (p for p in phase.body if isinstance(p, Stretch) and not self._record)
        self._weights = [stretch.weight for stretch in stretches if stretch.weight]
        for pipe in sorted(phase.pipes):
            cursor = Cursor(
                (self.core, pipe),
                start,
                self._skipped,
                spent=[0] * (len(self._set) + 3),
                pace=self._shared.pace,
                team=self._team,
                crosses=crosses,
                wake=partial(self._wake, pipe),
            )
            cursor.origin += setup
            self._marks.append(cursor.marks)
            self._pipes[pipe] = (self._run if pipe else self._run_scalar)(cursor, phase)
        self._ready.extend(self._pipes.values())

    def _wake(self, pipe: int) -> None:
        """Another core's pipe may call it, so it goes through the clock's queue."""
        resume = partial(self._resume, self._pipes[pipe])
        if self._team.shared[self.core]:
            self._shared.cross.soon(resume)
        else:
            self._ready.append(self._pipes[pipe])

    def _resume(self, pipe: Iterator[None]) -> None:
        self._ready.append(pipe)
        self._advance()

    def _run_scalar(self, cursor: Cursor, phase: TimedLoop) -> Iterator[None]:
        """The scalar unit, from one cross-core wait or read from GM to the next."""
        resume, cross, stall = partial(self._resume, self._pipes[0]), self._shared.cross, 0
        for actions in cursor.walk(phase.body):
            if actions is None:
                yield
                continue
            for (kind, (flag, latency)), issued in actions:
                came = cursor.origin + stall + issued
                if kind == READ:
                    cursor.now = came + latency
                else:
                    number = self._cross_waits[flag]
                    while (at := cross.set_at(self.core, flag, number, resume)) is None:
                        yield
                    self._cross_waits[flag] += 1
                    cursor.now = max(came, at + latency)
                stall += cursor.now - came
                cursor.spent[_MOVING if kind == READ else _OTHER_CORES] += cursor.now - came
                if self._record:
                    self._record_stall(came, cursor.now)
                cause = _UNISSUED if kind == READ else _OTHER_CORES
                self._gates.append((cursor.now, stall, cause))
                self._ready += self._at_gates
                self._at_gates.clear()
        self._issued = cursor.origin + stall + cursor.skipped
        self._end(cursor)

    def _record_stall(self, start: int, end: int) -> None:
        began, cycles = self.issuing.pop()
        self.issuing += [(began, start - began), (end, cycles - (start - began))]
        self.times[0].append((start, end))

    def _run(self, cursor: Cursor, phase: TimedLoop) -> Iterator[None]:
        me, spent, cores = self._pipes[cursor.pipe], cursor.spent, self.cores
        posted, held, ready, gates = self._set, self._held, self._ready, self._gates
        memory, demand = self._shared.memory, self._shared.demand
        log = self.times[cursor.pipe] if self._record else None
        resume = partial(self._resume, me)
        for actions in cursor.walk(phase.body):
            if actions is None:
                yield
                continue
            now, origin = cursor.now, cursor.origin
            for (kind, what), issued in actions:
                start = now
                if kind == WAIT:
                    while not posted[what]:
                        held[what] = me
                        yield
                    at = posted[what].popleft()
                    if at > now:
                        spent[what] += at - now
                        now = at
                elif kind == SET:
                    posted[what].append(now)
                    if waiter := held[what]:
                        held[what] = None
                        ready.append(waiter)
                elif kind == GATE:
                    while len(gates) <= cursor.waits + what:
                        self._at_gates.append(me)
                        yield
                    opened, stall, cause = gates[cursor.waits + what]
                    origin = cursor.origin + stall
                    if opened > now:
                        spent[cause] += opened - now
                        now = opened
                    continue
                elif kind == CROSS_SET:
                    self._shared.cross.set(self.core, what[0], now)
                else:
                    if origin + issued > now:
                        start = origin + issued
                        spent[_UNISSUED] += start - now
                    if kind == RUN:
                        now = start + what
                    else:
                        memory.start(start, Flow(demand(what), cores, resume))
                        yield
                        now = memory.now
                        spent[_MOVING] += now - start
                if log is not None:
                    log.append((start, now))
            cursor.now = now
        self._end(cursor)

    def _end(self, cursor: Cursor) -> None:
        name, spent = PIPES[cursor.pipe], cursor.spent
        for (src, _, _), cycles in zip(self.work.prices.flags, spent, strict=False):
            if cycles:
                self.waiting[name][src] += cycles
        self.waiting[name]["other cores"] += spent[_OTHER_CORES]
        self.waiting[name]["scalar"] += spent[_UNISSUED]
        self.busy[name] += spent[_MOVING]
        self._ends[cursor.pipe], self._skipped = cursor.now + cursor.skipped, cursor.skipped
        del self._pipes[cursor.pipe]
