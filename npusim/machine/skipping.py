"""Skipping ahead in loops that have become steady.

The simulation's clock never jumps. A core leaves turns out, and counts the cycles that they would
have taken as `skipped`. Cores share the memory's bandwidth, so they skip only when all are
steady, and all by the same cycles, to the nearest turn.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from math import inf
from typing import NamedTuple

from .work import Loop, Piece, Steps

LEAST_SIZE = 1000  # the instructions in a loop that may be cut short
_LEAST_WINDOW = 100  # the instructions over which a period is measured, twice
_TOLERANCE = 0.004  # between the two measurements
# If those differ at all, cores may be drifting out of each other's way, so more turns are watched.
_LEAST_UNEVEN_TURNS = 16
_LITTLE_DRIFT = 0.01  # of a turn
_LONG_WINDOW = 50_000  # instructions, in which the cores' transfers meet in every way


class _Offer(NamedTuple):
    skipped: float  # by the core, if it leaves out the rest of its loop
    period: float
    watched: float  # the cycles over which that was measured, or inf if they are plenty


class Pace:
    """The cycles that the cores of a kernel have agreed to skip."""

    def __init__(self, cores: int) -> None:
        self.skipped = 0
        self.changes = 0  # a period that was measured before one does not hold after it
        self._running = cores
        self._offers: dict[object, dict[Loop, _Offer]] = defaultdict(dict)  # by core

    def offer(self, core: object, loop: Loop, offer: _Offer) -> None:
        self._offers[core][loop] = offer
        if offer.skipped <= self.skipped or len(self._offers) < self._running:
            return
        best = [max(own.values()) for own in self._offers.values()]
        agreed = int(min(best).skipped)
        more = agreed - self.skipped
        if more > 0 and not any(_may_collide(*pair, more) for pair in combinations(best, 2)):
            self.skipped = agreed

    def change(self, cores: int) -> None:
        """So many more cores are running."""
        self._running += cores
        self.changes += 1
        self._offers.clear()


def _may_collide(one: _Offer, other: _Offer, cycles: int) -> bool:
    """Whether in so many cycles two cores drift to where their transfers meet in a new way."""
    drift = abs(1 / one.period - 1 / other.period)  # in turns a cycle
    return drift * cycles > _LITTLE_DRIFT and drift * min(one.watched, other.watched) < 1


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
        self._period, self._window, self._is_steady = inf, 0, False

    def reach(self, pipe: int, turn: int, now: int, skipped: int) -> None:
        self.starts[pipe][turn] = now + skipped
        if turn <= self._front:
            return
        self._front, pace, left = turn, self._pace, self._loop.turns - turn - 1
        changed, self._changes = self._changes != pace.changes, pace.changes
        if turn >= self._due and left > 1 and not changed:
            self._due = turn + 1 + (turn - self._since) // 8
            self._is_steady = self._measure()
        if self._window and not changed:
            # The others may agree only when this core is a turn further on.
            offer = skipped + (left - 1) * self._period if self._is_steady else 0
            is_long = self._window * self._loop.size >= _LONG_WINDOW * self._loop.turns
            watched = inf if is_long else self._window * self._period
            pace.offer(self._core, self._loop, _Offer(offer, self._period, watched))
        turns = min(left, round((pace.skipped - skipped) / self._period))
        if turns > 0:
            self.skips[turn] = _Skip(turns, round(turns * self._period), self._window)
            self._front = turn + turns
        if turns > 0 or changed:
            self._forget(self._front)

    def _measure(self) -> bool:
        """Whether every pipe took equally long over two stretches, unlike while a queue fills."""
        periods, window = [], 0
        for pipe in self._loop.pipes:
            starts = self.starts[pipe]
            last = next(reversed(starts), 0)
            half = (last - self._since - (last - self._since) // 4) // 2
            if half <= 0:
                return False
            first, middle, end = (starts[last - n * half] for n in (2, 1, 0))
            periods += [(middle - first) / half, (end - middle) / half]
            window = max(window, 2 * half)
        spread, period = max(periods) - min(periods), sum(periods) / len(periods)
        if spread >= _TOLERANCE * period or (spread and window < _LEAST_UNEVEN_TURNS):
            return False
        if self._loop.issue / self._loop.turns > period:  # the scalar unit is using up its lead
            return False
        self._period, self._window = period, window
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
        self._entered: dict[Loop, int] = defaultdict(int)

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
            visit.reach(self.pipe, turn, self.now, self.skipped)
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
