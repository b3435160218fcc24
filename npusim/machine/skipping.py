"""Skipping ahead in loops that have become steady.

The simulation's clock never jumps. A core leaves turns out, and counts the cycles that they would
have taken as `skipped`. Cores share the memory's bandwidth, so none skips past the time for which
all the others are steady too.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import inf
from typing import NamedTuple

from .work import Loop, Piece, Steps

LEAST_SIZE = 1000  # the instructions in a loop that may be cut short
_LEAST_WINDOW = 100  # the instructions over which a period is measured, twice
_TOLERANCE = 0.004  # between the two measurements
_TAIL = 1  # turns that are always played at the end


class Pace:
    """Until when the cores of a kernel are all steady."""

    def __init__(self, cores: int) -> None:
        self.until = 0.0
        self.changes = 0  # a period that was measured before one does not hold after it
        self._running = cores
        self._steady: dict[object, float] = {}

    def steady(self, core: object, until: float) -> None:
        self._steady[core] = max(until, self._steady.get(core, 0))
        if len(self._steady) == self._running:
            self.until = max(self.until, min(self._steady.values()))

    def change(self, cores: int) -> None:
        """So many more cores are running."""
        self._running += cores
        self.changes += 1
        self._steady.clear()


class _Skip(NamedTuple):
    turns: int
    cycles: int
    window: int  # the turns before it that stand for those left out


class _Visit:
    """One pass of a core through a loop. The pipe that first reaches a turn decides for all."""

    def __init__(self, loop: Loop, pace: Pace, core: object) -> None:
        self._loop, self._pace, self._core = loop, pace, core
        self.starts: dict[int, dict[int, int]] = defaultdict(dict)  # by pipe, then by turn
        self.skips: dict[int, _Skip] = {}  # by the turn that they replace first
        self.skipped: int | None = None  # cycles, in inner loops too, once a pipe is through
        self.idle: list[Callable[[], None]] = []  # wake the pipes that wait to know that
        self._least = -(-_LEAST_WINDOW * loop.turns // loop.size)
        self._front, self._changes = -1, pace.changes
        self._forget(0)

    def _forget(self, turn: int) -> None:
        self._since, self._due = turn, turn + 2 * self._least
        self._period, self._window = inf, 0

    def reach(self, pipe: int, turn: int, now: int) -> None:
        self.starts[pipe][turn] = now
        if turn <= self._front:
            return
        self._front, pace, left = turn, self._pace, self._loop.turns - turn - _TAIL
        if turn >= self._due and self._changes == pace.changes and left > 0:
            self._due = turn + 1 + (turn - self._since) // 8
            if self._measure():
                pace.steady(self._core, now + left * self._period)
        turns = min(left, int((pace.until - now) / self._period + 1e-6))
        if turns > 0:
            self.skips[turn] = _Skip(turns, round(turns * self._period), self._window)
            self._front = turn + turns
            self._forget(turn + turns)
        elif self._changes != pace.changes:
            self._forget(turn)
        self._changes = pace.changes

    def _measure(self) -> bool:
        """The slowest pipe counts: those before it are faster only until its queue is full."""
        measured = []
        for starts in self.starts.values():
            last = next(reversed(starts))
            half = (last - self._since - (last - self._since) // 4) // 2
            if half > 0:
                first, middle, end = (starts[last - n * half] for n in (2, 1, 0))
                measured.append(((end - first) / (2 * half), middle - first, end - middle, half))
        period, before, after, half = max(measured)
        if not period or abs(after - before) > _TOLERANCE * after:
            return False
        self._period, self._window = period, 2 * half
        return True


Visits = dict[Loop, list[_Visit]]


class Lane:
    """One pipe's way through a phase. Its times are on the simulation's clock."""

    def __init__(
        self,
        pipe: int,
        start: int,
        skipped: int,
        spent: list[int],
        pace: Pace | None,
        visits: Visits,
        wake: Callable[[], None],
    ) -> None:
        self.pipe, self.now, self.skipped = pipe, start, skipped
        self.origin = start  # when the scalar unit starts on the current stretch
        self.spent = spent  # the cycles that only playing tells, by what they went to
        self._pace, self._visits, self._wake = pace, visits, wake
        self._entered: Counter[Loop] = Counter()

    def walk(self, pieces: Sequence[Piece]) -> Iterator[Steps | None]:
        """The steps to play, stretch by stretch. None means: wait to be woken."""
        pipe = self.pipe
        for piece in pieces:
            if not isinstance(piece, Loop):
                if steps := piece.steps[pipe]:
                    yield steps
                self.origin += piece.issue
            elif self._pace and piece.size >= LEAST_SIZE:
                visit = self._visit(piece, self._pace)
                yield from (self._turns if pipe in piece.pipes else self._pass)(piece, visit)
            elif pipe in piece.pipes:
                for _ in range(piece.turns):
                    yield from self.walk(piece.body)
            else:
                self.origin += piece.issue

    def _visit(self, loop: Loop, pace: Pace) -> _Visit:
        visits, number = self._visits.setdefault(loop, []), self._entered[loop]
        self._entered[loop] += 1
        if number == len(visits):
            visits.append(_Visit(loop, pace, id(self._visits)))
        return visits[number]

    def _turns(self, loop: Loop, visit: _Visit) -> Iterator[Steps | None]:
        turn, before, history = 0, self.skipped, list[list[int]]()
        while turn < loop.turns:
            visit.reach(self.pipe, turn, self.now + self.skipped)
            if skip := visit.skips.get(turn):
                window = min(skip.window, len(history))
                for cause, earlier in enumerate(history[-window]):
                    self.spent[cause] += (self.spent[cause] - earlier) * skip.turns // window
                self.skipped += skip.cycles
                self.origin += loop.issue // loop.turns * skip.turns - skip.cycles
                turn, history = turn + skip.turns, []
                visit.starts[self.pipe][turn] = self.now + self.skipped
            history.append(self.spent.copy())
            yield from self.walk(loop.body)
            turn += 1
        visit.skipped = self.skipped - before
        while visit.idle:
            visit.idle.pop()()

    def _pass(self, loop: Loop, visit: _Visit) -> Iterator[None]:
        """The pipe has no work in the loop, so its own time stands still."""
        while visit.skipped is None:
            visit.idle.append(self._wake)
            yield None
        self.now -= visit.skipped
        self.skipped += visit.skipped
        self.origin += loop.issue - visit.skipped
