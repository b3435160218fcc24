"""One core in time: in-order pipes that run ahead until a flag or a GM transfer holds them."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from operator import is_
from typing import NamedTuple

import simpy

from npusim.isa.code import Code
from npusim.isa.instructions import PIPES, Cost

from .bandwidth import Flow, SharedMemory
from .prices import CROSS_SET, GATE, RUN, SET, WAIT
from .skipping import Lane, Pace, Visits
from .work import CoreWork, Loop, Phase

Demand = Callable[[Cost], tuple[int, float, float]]  # cycles alone, share of HBM, share of L2
_MOVING, _UNISSUED = -2, -1  # where a pipe's `spent` has those, after its wait for each flag


class CrossFlags:
    """When each core of a kernel set each cross-core flag. One core stands for its like."""

    def __init__(self, code: Code, env: simpy.Environment) -> None:
        self._code, self._env = code, env
        self._stands_for = code.first_alike()
        self._times: dict[tuple[int, object], list[int]] = defaultdict(list)
        self._waiting: dict[tuple[int, object], list[Callable[[], None]]] = defaultdict(list)

    def set(self, core: int, flag: object, time: int) -> None:
        self._times[core, flag].append(time)
        for resume in self._waiting.pop((core, flag), ()):
            self._env.timeout(0).callbacks.append(lambda _, resume=resume: resume())  # type: ignore[misc]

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
    repeats: int  # of the phase that it has just played, which it would like to leave out
    leave: Callable[[int, int, int], None]  # takes those three, as the cores have agreed them


class Meeting:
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
            repeats = min(core.repeats for core in cores)
            for core in cores:
                core.leave(time, time - clock, repeats)


class Shared(NamedTuple):
    """What the cores of a running kernel have in common."""

    memory: SharedMemory
    demand: Demand
    meeting: Meeting
    cross: CrossFlags
    pace: Pace | None  # without one, every turn is played


class CoreRun:
    """Plays a CoreWork, standing for a group of like cores on the shared bandwidth."""

    def __init__(self, work: CoreWork, group: Sequence[int], shared: Shared, record: bool) -> None:
        self.work, self.core, self.cores, self._shared = work, group[0], len(group), shared
        self._cross_waits: dict[object, int] = defaultdict(int)
        # For each cross-core wait of the phase: when it ended, and the scalar unit's origin then.
        self._gates: list[tuple[int, int]] = []
        self._at_gates: list[Iterator[None]] = []
        self.end: int | None = None
        self.busy = dict(work.busy)
        # By pipe, the start and end of each step, if they are recorded.
        self.times: list[list[tuple[int, int]]] = [[] for _ in PIPES]
        self.issuing: list[tuple[int, int]] = []  # the start and cycles of each stretch of issuing
        self._record = record
        self.waiting: dict[str, dict[str, int]] = {pipe: defaultdict(int) for pipe in PIPES}
        flags = work.prices.flags
        self._set: list[deque[int]] = [deque() for _ in flags]
        self._held: list[Iterator[None] | None] = [None] * len(flags)
        self._phases = deque(work.phases)
        self._phase: Phase | None = None
        self._met = 0, self._tallies()  # the time of the last meeting, and the cycles until then
        self._ready: list[Iterator[None]] = []
        self._pipes: dict[int, Iterator[None]] = {}
        self._ends: dict[int, int] = {}
        self._time = self._skipped = 0  # the simulation's clock is the one less the other
        self._advance()

    def _advance(self) -> None:
        ready = self._ready
        while True:
            while ready:
                next(ready.pop(), None)
            if self._pipes:
                return
            self._time = max([self._time, *self._ends.values(), *map(sum, self.issuing[-1:])])
            if self._phases and self._phases[0].meeting is None:
                self._wait_at_barrier()
                self._begin()
                continue
            if pace := self._shared.pace:
                pace.change(-1)
            if self._phases:
                same = takewhile(partial(is_, self._phase), self._phases)
                repeats = len(list(same)) if pace else 0
                self._shared.meeting.arrive(
                    Arrival(self._time, self._skipped, repeats, self._leave)
                )
            else:
                self.end = self._time
            return

    def _leave(self, met: int, skipped: int, repeats: int) -> None:
        self._time, self._skipped = met + (self._phases[0].meeting or 0), skipped
        self._wait_at_barrier()
        if repeats:
            self._leave_out(repeats)
        self._met = self._time, self._tallies()
        if self._shared.pace:
            self._shared.pace.change(1)
        self._begin()
        self._advance()

    def _tallies(self) -> list[dict[str, int]]:
        return [dict(cycles) for cycles in (self.busy, *self.waiting.values())]

    def _leave_out(self, repeats: int) -> None:
        """From meeting to meeting, the same phases take the same cycles each time."""
        since, before = self._met
        cycles = (self._time - since) * repeats
        self._time += cycles
        self._skipped += cycles
        for tally, earlier in zip((self.busy, *self.waiting.values()), before, strict=True):
            for key, count in tally.items():
                tally[key] += (count - earlier.get(key, 0)) * repeats
        for _ in range(repeats):
            self._phases.popleft()

    def _wait_at_barrier(self) -> None:
        for pipe, end in self._ends.items():
            self.waiting[PIPES[pipe]]["barrier"] += self._time - end
        self._ends.clear()

    def _begin(self) -> None:
        self._phase = self._phases.popleft()
        phase = self._phase.whole
        self._gates = []
        if self._record and self.issuing:
            self.times[0].append((self._time, self._time))  # the barrier
        setup = 0 if self.issuing else self.work.setup
        self.issuing.append((self._time, setup + phase.issue))
        visits: Visits = {}
        for pipe in sorted(phase.pipes):
            spent = [0] * (len(self._set) + 2)
            wake = partial(self._wake, pipe)
            start = self._time - self._skipped
            lane = Lane(pipe, start, self._skipped, spent, self._shared.pace, visits, wake)
            lane.origin += setup
            self._pipes[pipe] = (self._play if pipe else self._wait_for_others)(lane, phase)
        self._ready.extend(self._pipes.values())

    def _wake(self, pipe: int) -> None:
        self._ready.append(self._pipes[pipe])

    def _resume(self, pipe: Iterator[None]) -> None:
        self._ready.append(pipe)
        self._advance()

    def _wait_for_others(self, lane: Lane, phase: Loop) -> Iterator[None]:
        """The scalar unit, from one cross-core wait to the next. Such a phase has no loop."""
        resume, now, cross = partial(self._resume, self._pipes[0]), lane.now, self._shared.cross
        for steps in lane.walk(phase.body):
            for (_, (flag, latency)), issued in steps or ():
                number = self._cross_waits[flag]
                while (at := cross.set_at(self.core, flag, number, resume)) is None:
                    yield
                self._cross_waits[flag] += 1
                came = lane.origin + issued
                now = max(came, at + latency)
                lane.origin += now - came
                self._stall(came + lane.skipped, now + lane.skipped)
                self._gates.append((now, lane.origin))
                self._ready += self._at_gates
                self._at_gates.clear()
        self._ends[0] = now + lane.skipped
        del self._pipes[0]

    def _stall(self, start: int, end: int) -> None:
        """The scalar unit stands still in between."""
        self.waiting["scalar"]["other cores"] += end - start
        began, cycles = self.issuing.pop()
        self.issuing += [(began, start - began), (end, cycles - (start - began))]
        if self._record:
            self.times[0].append((start, end))

    def _play(self, lane: Lane, phase: Loop) -> Iterator[None]:
        me, spent, cores = self._pipes[lane.pipe], lane.spent, self.cores
        posted, held, ready = self._set, self._held, self._ready
        memory, demand = self._shared.memory, self._shared.demand
        log = self.times[lane.pipe] if self._record else None
        resume = partial(self._resume, me)
        for steps in lane.walk(phase.body):
            if steps is None:
                yield
                continue
            now, origin = lane.now, lane.origin
            for (kind, what), issued in steps:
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
                    while len(self._gates) <= what:
                        self._at_gates.append(me)
                        yield
                    opened, origin = self._gates[what]
                    self.waiting[PIPES[lane.pipe]]["other cores"] += max(opened - now, 0)
                    now = max(now, opened)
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
            lane.now = now
        self._end(lane)

    def _end(self, lane: Lane) -> None:
        name, spent = PIPES[lane.pipe], lane.spent
        for (src, _, _), cycles in zip(self.work.prices.flags, spent, strict=False):
            if cycles:
                self.waiting[name][src] += cycles
        self.waiting[name]["scalar"] += spent[_UNISSUED]
        self.busy[name] += spent[_MOVING]
        self._ends[lane.pipe], self._skipped = lane.now + lane.skipped, lane.skipped
        del self._pipes[lane.pipe]
