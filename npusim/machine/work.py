"""A core's stream reduced to what timing needs: each pipe's actions, in loops, and the totals."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from npusim.isa.instructions import PIPES, Barrier, Control, CrossFlag, SyncAll
from npusim.isa.instructions.base import Path
from npusim.isa.stream import NESTS, Item, Repeat, Steady, Weighted, unrolled, written

from .prices import GATE, RUN, Action, Prices, Spans
from .steady import period_of

Actions = list[tuple[Action, int]]  # each with the cycle of its stretch at which it is issued
_HOLDING = CrossFlag, Control  # with these, the scalar unit can be held up
_NOTHING = (0, 0)  # a span of no bytes


class Stretch(NamedTuple):
    """Instructions with no loop among them."""

    actions: Sequence[Actions]  # by pipe
    issue: int  # the scalar unit's cycles
    size: int  # in instructions
    weight: int = 0  # in a sample, how many such it stands for


@dataclass(slots=True, eq=False)
class TimedLoop:
    """`issue` and `size` are those of all the iterations."""

    body: Sequence["Stretch | TimedLoop"]
    count: int
    issue: int
    size: int
    pipes: set[int]
    shared: int | None = None  # with cross-core flags: its number, as on the group's other cores


Part = Stretch | TimedLoop


class Phase(NamedTuple):
    """From barrier to barrier."""

    whole: TimedLoop  # of one iteration
    sync_cycles: int | None  # those of the barrier that starts it, if all the cores wait there
    crosses: bool  # whether it has cross-core flags, or reads of the scalar unit


def _loop(body: Sequence[Part], count: int, shared: int | None = None) -> TimedLoop:
    pipes: set[int] = set()
    for part in body:
        if isinstance(part, TimedLoop):
            pipes |= part.pipes
        else:
            pipes.update(pipe for pipe, actions in enumerate(part.actions) if actions)
    issue, size = sum(part.issue for part in body), sum(part.size for part in body)
    return TimedLoop(body, count, issue * count, size * count, pipes, shared)


class CoreWork:
    def __init__(self, items: Sequence[Item], prices: Prices) -> None:
        self.items, self.prices = items, prices
        self.counts: dict[int, int] = defaultdict(int)  # of each price
        self.waits: Counter[tuple[int, int]] = Counter()  # in steady loops, by pipe and flag
        self.shared: list[TimedLoop] = []
        self.is_sample = False  # whether some of its instructions stand for more
        self._written = _NOTHING  # by the last vector instruction
        self._crosses = False
        kinds = _kinds(items)
        self.phases = [
            self._phase(barrier, part, _has(kinds, _HOLDING) and _has(_kinds(part), _HOLDING))
            for barrier, part in (
                _between_barriers(items) if _has(kinds, Barrier) else [(None, items)]
            )
        ]
        self.busy = dict.fromkeys(PIPES, 0)  # GM transfers are added as they finish
        self.setup = self.busy["scalar"] = prices.setup_cycles(self.counts)
        self.moved: Counter[tuple[Path, str]] = Counter()  # bytes by (path, tensor)
        self.macs = self.useful_macs = 0
        for place, count in self.counts.items():
            pipe, (kind, cycles), issue, _, shape = prices.list[place]
            cost = shape.cost
            if not cost.issues:
                continue
            self.busy["scalar"] += issue * count
            self.busy[PIPES[pipe]] += cycles * count if kind == RUN and pipe else 0
            self.macs += cost.macs * count
            self.useful_macs += cost.useful_macs * count
            if cost.path:
                self.moved[cost.path, cost.tensor] += cost.nbytes * count

    def _phase(self, barrier: Barrier | None, items: Sequence[Item], crosses: bool) -> Phase:
        self._written, self._crosses = _NOTHING, crosses
        if barrier is None:
            return Phase(_loop(self._parts(items, 1), 1), None, crosses)
        price, *_ = self.prices.of(barrier)
        self.counts[price.place] += 1
        issuing = Stretch([[] for _ in PIPES], price.issue, 1)
        whole = _loop([issuing, *self._parts(items, 1)], 1)
        return Phase(whole, price.action[1] if isinstance(barrier, SyncAll) else None, crosses)

    def _parts(self, items: Sequence[Any], times: int) -> list[Part]:
        parts: list[Part] = []
        start = 0
        nests = not set(map(type, items)).isdisjoint(NESTS)
        for place in [at for at, item in enumerate(items) if type(item) in NESTS] if nests else ():
            if place > start:
                parts.append(self._stretch(items[start:place], times))
            item, start = items[place], place + 1
            self.is_sample |= type(item) is not Repeat
            if type(item) is Weighted:
                parts.append(self._stretch(item.body, item.weight)._replace(weight=item.weight))
            elif type(item) is Steady:
                parts.append(self._steady(item, times))
            else:
                parts += self._iterations(item, times)
        if start < len(items):
            parts.append(self._stretch(items[start:], times))
        return parts

    def _steady(self, loop: Steady, times: int) -> Stretch:
        """Each of its pipes is held for so many periods."""
        one = self._stretch(loop.body, times * loop.count)
        period = period_of([self.prices.known[x][0] for x in written(loop.body)])
        for cause, cycles in period.waits.items():
            self.waits[cause] += cycles * times * loop.count
        held: Actions = [((RUN, period.cycles * loop.count), 0)]
        return Stretch([own and held for own in one.actions], one.issue * loop.count, one.size)

    def _iterations(self, loop: Repeat, times: int) -> list[Part]:
        """The first is apart if its first vector instruction waits unlike the others'."""
        if self._crosses and _has(_kinds(loop.body), CrossFlag):
            return self._shared_loop(loop, times)
        before = self._written
        parts = self._parts(loop.body, times * loop.count)
        first = None if self._written == before else self._first_spans(loop.body)
        if not first or _needs(first, before) == _needs(first, self._written):
            return [_loop(parts, loop.count)]
        after, self._written, later = self._written, before, loop.count - 1
        self._parts(loop.body, -times * later)  # those were counted like the first
        self._written = after
        return [*parts, _loop(self._parts(loop.body, times * later), later)]

    def _shared_loop(self, loop: Repeat, times: int) -> list[Part]:
        """Each core of the group has it, so it is never split: all its iterations are the later."""
        known = self.prices.known.get
        spans = ((known(x) or self.prices.of(x))[1] for x in reversed(list(written(loop.body))))
        self._written = next((own.written for own in spans if own), self._written)
        parts = self._parts(loop.body, times * loop.count)
        self.shared.append(_loop(parts, loop.count, len(self.shared)))
        return [self.shared[-1]]

    def _first_spans(self, items: Sequence[Item]) -> Spans | None:
        return next(filter(None, (self.prices.known[x][1] for x in written(items))), None)

    def _stretch(self, stream: Sequence[Any], times: int) -> Stretch:
        known, price_of, waiting = self.prices.known.get, self.prices.of, self.prices.waiting
        actions: list[Actions] = [[] for _ in PIPES]
        counts, issued, crosses = self.counts, 0, self._crosses
        # What follows a cross-core wait is issued only once that has ended: each pipe has a gate.
        waits, passed, (low, high) = actions[0], [-1] * len(PIPES), self._written
        for instruction in stream:
            price, spans, flag = known(instruction) or price_of(instruction)
            if flag and not crosses:
                actions[price[0]].append(flag)
                continue
            if spans:
                for first, stop in spans[1]:
                    if first < high and low < stop:
                        price = waiting(price)
                        break
                low, high = spans[0]
            pipe, action, issue, place, _ = price
            if crosses and pipe and passed[pipe] < len(waits):
                passed[pipe] = len(waits)
                actions[pipe].append(((GATE, len(waits)), 0))
            issued += issue
            actions[pipe].append((action, issued))
            counts[place] += times
        self._written = low, high
        return Stretch(actions, issued, len(stream))


def _needs(spans: Spans, written: tuple[int, int]) -> bool:
    return any(first < written[1] and written[0] < stop for first, stop in spans.read)


def _kinds(items: Sequence[Any]) -> set[type]:
    """Of the instructions, in loops or not."""
    kinds = set(map(type, items))
    if kinds.isdisjoint(NESTS):
        return kinds
    return kinds.union(*(_kinds(item.body) for item in items if type(item) in NESTS))


def _has(kinds: set[type], kind: type | tuple[type, ...]) -> bool:
    return any(issubclass(own, kind) for own in kinds)


def _between_barriers(items: Sequence[Any]) -> Iterator[tuple[Barrier | None, Sequence[Item]]]:
    """Each phase's barrier and its instructions. A loop that has a barrier is written out."""
    barrier, part = None, list[Item]()
    for item in items:
        has_barrier = type(item) is Repeat and _has(_kinds(item.body), Barrier)
        for x in unrolled([item]) if has_barrier else [item]:
            if isinstance(x, Barrier):
                yield barrier, part
                barrier, part = x, []
            else:
                part.append(x)
    yield barrier, part
