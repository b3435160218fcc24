"""Skipping ahead in loops that have become steady.

The simulation's clock never jumps. A core leaves iterations out, and counts the cycles that they
would have taken as `skipped`. Cores share the memory's bandwidth, so they skip only when all are
steady, and all by the same cycles, to the nearest iteration. The cores of a mix kernel's group
leave out the same iterations, so that their cross-core flags still match.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from itertools import combinations
from math import inf
from typing import NamedTuple

from .work import TimedLoop

LEAST_SIZE = 1000  # the instructions in a loop that may be cut short
_LEAST_WINDOW = 100  # the instructions over which a period is measured, twice
_TOLERANCE = 0.004  # between the two measurements
# If those differ at all, cores may be drifting out of each other's way, so more are watched.
_LEAST_UNEVEN_ITERATIONS = 16
_LITTLE_DRIFT = 0.01  # of an iteration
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
        self._offers: dict[int, dict[TimedLoop, _Offer]] = defaultdict(dict)  # by core

    def offer(self, loops: Mapping[int, TimedLoop], offer: _Offer) -> None:
        for core, loop in loops.items():
            self._offers[core][loop] = offer
        if offer.skipped <= self.skipped or len(self._offers) < self._running:
            return
        best = {max(own.values()) for own in self._offers.values()}
        agreed = int(min(best).skipped)
        more = agreed - self.skipped
        if more > 0 and not any(_may_collide(*pair, more) for pair in combinations(best, 2)):
            self.skipped = agreed

    def lower(self, loops: Mapping[int, TimedLoop], skipped: int, left: int) -> None:
        """An earlier offer holds only for the iterations that are left."""
        for core, loop in loops.items():
            if offer := self._offers.get(core, {}).get(loop):
                most = min(offer.skipped, skipped + left * offer.period)
                self._offers[core][loop] = offer._replace(skipped=most)

    def change(self, cores: int) -> None:
        """So many more cores are running."""
        self._running += cores
        self.changes += 1
        self._offers.clear()


def _may_collide(one: _Offer, other: _Offer, cycles: int) -> bool:
    """Whether in so many cycles two cores drift to where their transfers meet in a new way."""
    drift = abs(1 / one.period - 1 / other.period)  # in iterations a cycle
    return drift * cycles > _LITTLE_DRIFT and drift * min(one.watched, other.watched) < 1


class Skip(NamedTuple):
    iterations: int
    cycles: int
    window: int  # the iterations before it that stand for those left out


class Passage(NamedTuple):
    """What a core's way through a loop came to, for its pipes that have no work in it."""

    skipped: int  # cycles, in inner loops too
    issue: int  # the scalar unit's cycles on the simulation's clock
    waits: int  # for other cores


class Visit:
    """One pass through a loop, by each core in `loops` through its own.

    The pipe that first reaches an iteration decides for all.
    """

    def __init__(self, loops: Mapping[int, TimedLoop], pace: Pace) -> None:
        self._loops, self._pace = loops, pace
        self._count = next(iter(loops.values())).count
        self._size = sum(loop.size for loop in loops.values())
        self._pipes = [(core, pipe) for core, loop in loops.items() for pipe in loop.pipes]
        self.starts: dict[Hashable, dict[int, int]] = defaultdict(dict)  # by pipe and iteration
        self.skips: dict[int, Skip] = {}  # by the iteration that they replace first
        self.passages: dict[int, Passage] = {}  # by core, once one of its pipes is through
        self.idle: list[Callable[[], None]] = []  # wake the pipes that wait to know that
        self._least = -(-_LEAST_WINDOW * self._count // self._size)
        self._front, self._changes = -1, pace.changes
        self._forget(0)

    def _forget(self, iteration: int) -> None:
        self._since, self._due = iteration, iteration + 2 * self._least
        self._period, self._window, self._is_steady = inf, 0, False

    def reach(self, pipe: Hashable, iteration: int, now: int, skipped: int) -> None:
        self.starts[pipe][iteration] = now + skipped
        if iteration <= self._front:
            return
        self._front, pace, left = iteration, self._pace, self._count - iteration - 1
        changed, self._changes = self._changes != pace.changes, pace.changes
        if iteration >= self._due and left > 1 and not changed:
            self._due = iteration + 1 + (iteration - self._since) // 8
            self._is_steady = self._measure()
        if self._window and not changed:
            # The others may agree only when this core is an iteration further on.
            offer = skipped + (left - 1) * self._period if self._is_steady else 0
            is_long = self._window * self._size >= _LONG_WINDOW * self._count
            watched = inf if is_long else self._window * self._period
            pace.offer(self._loops, _Offer(offer, self._period, watched))
        else:
            pace.lower(self._loops, skipped, left - 1)
        count = min(left, round((pace.skipped - skipped) / self._period))
        if count > 0:
            self.skips[iteration] = Skip(count, round(count * self._period), self._window)
            self._front = iteration + count
        if count > 0 or changed:
            self._forget(self._front)

    def _measure(self) -> bool:
        """Whether every pipe took equally long over two stretches, unlike while a queue fills."""
        periods, window = [], 0
        for pipe in self._pipes:
            starts = self.starts[pipe]
            last = next(reversed(starts), 0)
            half = (last - self._since - (last - self._since) // 4) // 2
            if half <= 0:
                return False
            first, middle, end = (starts[last - n * half] for n in (2, 1, 0))
            periods += [(middle - first) / half, (end - middle) / half]
            window = max(window, 2 * half)
        spread, period = max(periods) - min(periods), sum(periods) / len(periods)
        if spread >= _TOLERANCE * period or (spread and window < _LEAST_UNEVEN_ITERATIONS):
            return False
        # A scalar unit that is slower than the pipes is still using up its lead.
        if any(loop.issue / loop.count > period for loop in self._loops.values()):
            return False
        self._period, self._window = period, window
        return True
