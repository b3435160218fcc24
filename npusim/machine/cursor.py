"""One pipe's way through a phase: its stretches and loops, less the iterations that are skipped."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from .skipping import LEAST_SIZE, Pace, Passage, Visit
from .work import Actions, Part, Stretch, TimedLoop


class Team(NamedTuple):
    """A core, or a mix kernel's group. They go through the loops with cross-core flags together."""

    shared: dict[int, Sequence[TimedLoop]]  # by core
    visits: dict[Hashable, list[Visit]]


class Cursor:
    """Its times are on the simulation's clock. Without a `pace`, it skips nothing."""

    def __init__(
        self,
        seat: tuple[int, int],
        start: int,
        skipped: int,
        spent: list[int],
        pace: Pace | None,
        team: Team,
        crosses: bool,
        wake: Callable[[], None],
    ) -> None:
        """`seat` is the core and the pipe. With `crosses`, the phase has cross-core flags."""
        self._seat, (self._core, self.pipe) = seat, seat
        self.now, self.skipped = start, skipped
        self.origin = start  # when the scalar unit starts on this stretch, had it never waited
        self.waits = 0  # for other cores, before this stretch
        self.spent = spent  # the cycles that only timing tells, by what they went to
        self.marks: list[int] = []  # in a sample, its time after each stretch
        self._pace, self._team, self._crosses, self._wake = pace, team, crosses, wake
        self._entered: dict[TimedLoop, int] = defaultdict(int)

    def walk(self, parts: Sequence[Part]) -> Iterator[Actions | None]:
        """The actions to time, stretch by stretch. None means: wait to be woken."""
        pipe = self.pipe
        for part in parts:
            if isinstance(part, Stretch):
                if part.weight:
                    yield from self._weighted(part)
                elif actions := part.actions[pipe]:
                    yield actions
                self.origin += part.issue
                self.waits += len(part.actions[0])
            elif visit := self._visit(part):
                yield from (self._iterate if pipe in part.pipes else self._pass)(part, visit)
            elif pipe in part.pipes or part.shared is not None:
                for _ in range(part.count):
                    yield from self.walk(part.body)
            else:
                self.origin += part.issue

    def _weighted(self, stretch: Stretch) -> Iterator[Actions]:
        if actions := stretch.actions[self.pipe]:
            before = self.spent.copy()
            yield actions
            for cause, earlier in enumerate(before if stretch.weight > 1 else ()):
                self.spent[cause] += (self.spent[cause] - earlier) * (stretch.weight - 1)
        self.marks.append(self.now)

    def _visit(self, loop: TimedLoop) -> Visit | None:
        """If it may be cut short. A core that others wait for skips only where they do too."""
        if self._pace is None or self._crosses and loop.shared is None:
            return None
        loops: Mapping[int, TimedLoop] = {self._core: loop}
        if loop.shared is not None:
            loops = {core: own[loop.shared] for core, own in self._team.shared.items() if own}
        if sum(own.size for own in loops.values()) < LEAST_SIZE:
            return None
        visits = self._team.visits.setdefault(loop if loop.shared is None else loop.shared, [])
        number, self._entered[loop] = self._entered[loop], self._entered[loop] + 1
        if number == len(visits):
            visits.append(Visit(loops, self._pace))
        return visits[number]

    def _iterate(self, loop: TimedLoop, visit: Visit) -> Iterator[Actions | None]:
        number, history = 0, list[list[int]]()
        before = self.skipped, self.origin, self.waits
        while number < loop.count:
            visit.reach(self._seat, number, self.now, self.skipped)
            if skip := visit.skips.get(number):
                window = min(skip.window, len(history))
                for cause, earlier in enumerate(history[-window]):
                    self.spent[cause] += (self.spent[cause] - earlier) * skip.iterations // window
                self.skipped += skip.cycles
                if 0 not in loop.pipes:  # a scalar unit that waits for no core gains on the pipes
                    self.origin += loop.issue // loop.count * skip.iterations - skip.cycles
                number, history = number + skip.iterations, []
                visit.starts[self._seat][number] = self.now + self.skipped
            history.append(self.spent.copy())
            yield from self.walk(loop.body)
            number += 1
        after = self.skipped, self.origin, self.waits
        visit.passages[self._core] = Passage(*map(int.__sub__, after, before))
        while visit.idle:
            visit.idle.pop()()

    def _pass(self, _: TimedLoop, visit: Visit) -> Iterator[None]:
        """The pipe has no work in the loop, so its own time stands still."""
        while self._core not in visit.passages:
            visit.idle.append(self._wake)
            yield None
        skipped, issue, waits = visit.passages[self._core]
        self.now -= skipped
        self.skipped += skipped
        self.origin += issue
        self.waits += waits
