"""One core in time: in-order pipes that run ahead until a flag or a GM transfer holds them."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import simpy

from npusim.isa.code import Code
from npusim.isa.instructions import (
    PIPES,
    Barrier,
    Cost,
    SyncAll,
)
from npusim.isa.stream import Item

from .bandwidth import Flow, SharedMemory
from .prices import CROSS_SET, GATE, RUN, SET, WAIT, Prices, Step

Steps = Iterable[tuple[Step, int]]  # each with the cycle at which it is issued
Demand = Callable[[Cost], tuple[int, float, float]]  # cycles alone, share of HBM, share of L2


class CoreWork:
    """A stream reduced to what timing needs: each instruction's price, and the totals."""

    def __init__(self, items: Sequence[Item], prices: Prices) -> None:
        self.prices, self.flags, self.samples = prices.list, prices.flags, prices.samples
        self.places = prices.places(items)
        self.counts = np.bincount(self.places).tolist()  # of each price
        self.busy = dict.fromkeys(PIPES, 0)  # GM transfers are added as they finish
        self.setup = self.busy["scalar"] = prices.setup_cycles(self.counts)
        self.moved: Counter[tuple[str, str]] = Counter()  # bytes by (path, tensor)
        self.macs = self.useful_macs = 0
        for (pipe, (kind, cycles), issue, cost), count in zip(
            self.prices, self.counts, strict=False
        ):
            self.busy["scalar"] += issue * count
            self.busy[PIPES[pipe]] += cycles * count if kind == RUN and pipe else 0
            self.macs += cost.macs * count
            self.useful_macs += cost.useful_macs * count
            if cost.path and count:
                self.moved[cost.path, cost.tensor] += cost.nbytes * count

    def phases(self) -> Iterator[tuple[dict[int, Steps], int, int | None]]:
        """From barrier to barrier: each pipe's steps, and the cycles that issuing them takes.

        If the barrier is a meeting of all the cores, the last is what that costs.
        """
        pipe_of, issue_of = (np.array([price[i] for price in self.prices], int) for i in (0, 2))
        step_of = [price[1] for price in self.prices].__getitem__
        is_barrier = np.array([isinstance(x, Barrier) for x in self.samples], bool)
        setup = self.setup
        for places in np.split(self.places, np.flatnonzero(is_barrier[self.places])):
            pipes, issued = pipe_of[places], issue_of[places].cumsum() + setup
            gates = (pipes == 0) & ~is_barrier[places]
            steps: dict[int, Steps] = {}
            if gates.any():
                steps[0] = zip(map(step_of, places[gates].data), issued[gates].data, strict=True)
            for pipe in range(1, len(PIPES)):
                mine = pipes == pipe
                if mine.any():
                    own = zip(map(step_of, places[mine].data), issued[mine].data, strict=True)
                    steps[pipe] = _gated(own, gates.cumsum()[mine].data) if 0 in steps else own
            meets = places.size and isinstance(self.samples[places[0]], SyncAll)
            yield steps, int(issued.max(initial=setup)), step_of(places[0])[1] if meets else None
            setup = 0


def _gated(steps: Steps, waits_before: Iterable[int]) -> Steps:
    passed = 0
    for step, waits in zip(steps, waits_before, strict=True):
        if waits > passed:
            passed = waits
            yield (GATE, waits - 1), 0
        yield step


class CrossFlags:
    """When each core of a kernel set each cross-core flag. One core stands for its like."""

    def __init__(self, code: Code, env: simpy.Environment) -> None:
        self._code, self._env = code, env
        self._stands_for = {core: group[0] for group in code.groups() for core in group}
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


class Meeting:
    """Where the cores of a kernel wait for each other."""

    def __init__(self, expected: int) -> None:
        self._expected = expected
        self._waiting: list[tuple[int, Callable[[int], None]]] = []

    def arrive(self, time: int, leave: Callable[[int], None]) -> None:
        self._waiting.append((time, leave))
        if len(self._waiting) == self._expected:
            waiting, self._waiting = self._waiting, []
            last = max(time for time, _ in waiting)
            for _, go_on in waiting:
                go_on(last)


class CoreRun:
    """Plays a CoreWork, standing for a group of like cores on the shared bandwidth."""

    def __init__(
        self,
        work: CoreWork,
        group: Sequence[int],
        memory: SharedMemory,
        demand: Demand,
        meeting: Meeting,
        cross: CrossFlags,
        record: bool,
    ) -> None:
        self._meeting, self._cross, self.core = meeting, cross, group[0]
        self.work, self.cores, self._memory, self._demand = work, len(group), memory, demand
        self._cross_waits: Counter[object] = Counter()
        # For each cross-core wait of the phase: when it ended, and the scalar unit's origin then.
        self._gates: list[tuple[int, int]] = []
        self._at_gates: list[Iterator[None]] = []
        self.end: int | None = None
        self.busy = dict(work.busy)
        # By pipe, the start and end of each step, if they are recorded.
        self.times: list[list[tuple[int, int]]] = [[] for _ in PIPES]
        self.issuing: list[tuple[int, int]] = []  # the start and cycles of each stretch of issuing
        self._record = record
        self._flag_waits = [0] * len(work.flags)
        self._other_waits: Counter[tuple[str, str]] = Counter()
        self._set: list[deque[int]] = [deque() for _ in work.flags]
        self._held: list[Iterator[None] | None] = [None] * len(work.flags)
        self._phases = work.phases()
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
            self._time = max([self._time, *self._ends.values(), *map(sum, self.issuing[-1:])])
            phase = next(self._phases, None)
            if phase is None:
                self.end = self._time
                return
            steps, issuing, meeting_cycles = phase
            if meeting_cycles is not None:
                self._meeting.arrive(
                    self._time, partial(self._leave, steps, issuing, meeting_cycles)
                )
                return
            self._begin(steps, issuing)

    def _leave(self, steps: dict[int, Steps], issuing: int, cycles: int, met: int) -> None:
        self._time = met + cycles
        self._begin(steps, issuing)
        self._advance()

    def _begin(self, steps: dict[int, Steps], issuing: int) -> None:
        for pipe, end in self._ends.items():
            self._other_waits[PIPES[pipe], "barrier"] += self._time - end
        self._ends.clear()
        self._gates = []
        if self._record and self.issuing:
            self.times[0].append((self._time, self._time))  # the barrier
        self.issuing.append((self._time, issuing))
        for pipe, own in steps.items():
            play = partial(self._play, pipe) if pipe else self._wait_for_others
            self._pipes[pipe] = play(own, self._time)
        self._ready.extend(self._pipes.values())

    def _resume(self, pipe: Iterator[None]) -> None:
        self._ready.append(pipe)
        self._advance()

    def _wait_for_others(self, steps: Steps, origin: int) -> Iterator[None]:
        """The scalar unit, from one cross-core wait to the next."""
        resume, now = partial(self._resume, self._pipes[0]), origin
        for (_, (flag, latency)), issued in steps:
            number = self._cross_waits[flag]
            while (at := self._cross.set_at(self.core, flag, number, resume)) is None:
                yield
            self._cross_waits[flag] += 1
            came = origin + issued
            now = max(came, at + latency)
            origin += now - came
            self._other_waits["scalar", "other cores"] += now - came
            began, cycles = self.issuing.pop()
            self.issuing += [(began, came - began), (now, cycles - (came - began))]
            if self._record:
                self.times[0].append((came, now))
            self._gates.append((now, origin))
            self._ready += self._at_gates
            self._at_gates.clear()
        self._ends[0] = now
        del self._pipes[0]

    def _play(self, pipe: int, steps: Steps, origin: int) -> Iterator[None]:
        me, now, unissued = self._pipes[pipe], origin, 0
        posted, held, ready, waits = self._set, self._held, self._ready, self._flag_waits
        log = self.times[pipe] if self._record else None

        resume = partial(self._resume, me)
        for (kind, what), issued in steps:
            start = now
            if kind == WAIT:
                while not posted[what]:
                    held[what] = me
                    yield
                at = posted[what].popleft()
                if at > now:
                    waits[what] += at - now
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
                self._other_waits[PIPES[pipe], "other cores"] += max(opened - now, 0)
                now = max(now, opened)
                continue
            elif kind == CROSS_SET:
                self._cross.set(self.core, what[0], now)
            else:
                if origin + issued > now:
                    start = origin + issued
                    unissued += start - now
                if kind == RUN:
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
