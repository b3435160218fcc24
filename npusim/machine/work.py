"""A core's stream reduced to what timing needs: each pipe's steps, in loops, and the totals."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from npusim.isa.instructions import PIPES, Barrier, CrossFlag, SyncAll
from npusim.isa.instructions.base import Path
from npusim.isa.stream import Item, Repeat, unrolled, written

from .prices import GATE, RUN, Prices, Spans, Step

Steps = list[tuple[Step, int]]  # each with the cycle of its stretch at which it is issued
_NOTHING = (0, 0)  # a span of no bytes


class Stretch(NamedTuple):
    """Instructions with no loop among them."""

    steps: Sequence[Steps]  # by pipe
    issue: int  # the scalar unit's cycles
    size: int  # in instructions


@dataclass(slots=True, eq=False)
class Loop:
    """`issue` and `size` are those of all the turns."""

    body: Sequence["Piece"]
    turns: int
    issue: int
    size: int
    pipes: set[int]


Piece = Stretch | Loop


class Phase(NamedTuple):
    """From barrier to barrier."""

    whole: Loop  # of one turn
    meeting: int | None  # the cycles of the barrier that starts it, if all the cores meet there


def _loop(body: Sequence[Piece], turns: int) -> Loop:
    pipes: set[int] = set()
    for piece in body:
        if isinstance(piece, Loop):
            pipes |= piece.pipes
        else:
            pipes.update(pipe for pipe, steps in enumerate(piece.steps) if steps)
    issue, size = sum(piece.issue for piece in body), sum(piece.size for piece in body)
    return Loop(body, turns, issue * turns, size * turns, pipes)


class CoreWork:
    def __init__(self, items: Sequence[Item], prices: Prices) -> None:
        self.prices = prices
        self.counts: dict[int, int] = defaultdict(int)  # of each price
        self._written = _NOTHING  # by the last vector instruction
        self.phases: list[Phase] = []  # one that repeats is there as many times
        for barrier, part, times in _between_barriers(items):
            self.phases += [self._phase(barrier, part, times)] * times
        self.busy = dict.fromkeys(PIPES, 0)  # GM transfers are added as they finish
        self.setup = self.busy["scalar"] = prices.setup_cycles(self.counts)
        self.moved: Counter[tuple[Path, str]] = Counter()  # bytes by (path, tensor)
        self.macs = self.useful_macs = 0
        for place, count in self.counts.items():
            pipe, (kind, cycles), issue, _, cost = prices.list[place]
            if not cost.issues:
                continue
            self.busy["scalar"] += issue * count
            self.busy[PIPES[pipe]] += cycles * count if kind == RUN and pipe else 0
            self.macs += cost.macs * count
            self.useful_macs += cost.useful_macs * count
            if cost.path:
                self.moved[cost.path, cost.tensor] += cost.nbytes * count

    def _phase(self, barrier: Barrier | None, items: Sequence[Item], times: int) -> Phase:
        self._written = _NOTHING
        if barrier is None:
            return Phase(_loop(self._pieces(items, times), 1), None)
        price, *_ = self.prices.of(barrier)
        self.counts[price.place] += times
        issuing = Stretch([[] for _ in PIPES], price.issue, 1)
        whole = _loop([issuing, *self._pieces(items, times)], 1)
        return Phase(whole, price.step[1] if isinstance(barrier, SyncAll) else None)

    def _pieces(self, items: Sequence[Any], times: int) -> list[Piece]:
        pieces: list[Piece] = []
        kinds, start = list(map(type, items)), 0
        for _ in range(kinds.count(Repeat)):
            place = kinds.index(Repeat, start)
            if place > start:
                pieces.append(self._stretch(items[start:place], times))
            pieces += self._turns(items[place], times)
            start = place + 1
        if start < len(items):
            pieces.append(self._stretch(items[start:], times))
        return pieces

    def _turns(self, loop: Repeat, times: int) -> list[Piece]:
        """The first turn is apart if its first vector instruction waits unlike the others'."""
        before = self._written
        pieces = self._pieces(loop.body, times * loop.turns)
        first = None if self._written == before else self._first_spans(loop.body)
        if not first or _needs(first, before) == _needs(first, self._written):
            return [_loop(pieces, loop.turns)]
        after, self._written, later = self._written, before, loop.turns - 1
        self._pieces(loop.body, -times * later)  # those turns were counted like the first
        self._written = after
        return [*pieces, _loop(self._pieces(loop.body, times * later), later)]

    def _first_spans(self, items: Sequence[Item]) -> Spans | None:
        return next(filter(None, (self.prices.known[x][1] for x in written(items))), None)

    def _stretch(self, stream: Sequence[Any], times: int) -> Stretch:
        known, price_of, waiting = self.prices.known.get, self.prices.of, self.prices.waiting
        steps: list[Steps] = [[] for _ in PIPES]
        counts, issued, passed = self.counts, 0, [0] * len(PIPES)
        gates, (low, high) = steps[0], self._written
        for instruction in stream:
            price, spans, flag = known(instruction) or price_of(instruction)
            if flag and not gates:
                steps[price[0]].append(flag)
                continue
            if spans:
                for first, stop in spans[1]:
                    if first < high and low < stop:
                        price = waiting(price)
                        break
                low, high = spans[0]
            pipe, step, issue, place, _ = price
            if gates and pipe and passed[pipe] < len(gates):
                passed[pipe] = len(gates)
                steps[pipe].append(((GATE, len(gates) - 1), 0))
            issued += issue
            steps[pipe].append((step, issued))
            counts[place] += times
        self._written = low, high
        return Stretch(steps, issued, len(stream))


def _needs(spans: Spans, written: tuple[int, int]) -> bool:
    return any(first < written[1] and written[0] < stop for first, stop in spans.read)


def _has(items: Sequence[Any], kind: Any) -> bool:
    """Whether there is such an instruction, in a loop or not."""
    kinds = set(map(type, items))
    loops = [item for item in items if type(item) is Repeat] if Repeat in kinds else ()
    return any(issubclass(own, kind) for own in kinds) or any(_has(x.body, kind) for x in loops)


def _between_barriers(items: Sequence[Any]) -> Iterator[tuple[Barrier | None, Sequence[Item], int]]:
    """Each phase's barrier, its instructions, and the times that it is played.

    Other loops are written out where other cores or a barrier have a say in them.
    """
    if not _has(items, Barrier | CrossFlag):
        yield None, items, 1
        return
    barrier, part = None, list[Item]()
    for item in items:
        if type(item) is not Repeat and not isinstance(item, Barrier):
            part.append(item)
        elif rounds := _rounds(item):
            yield barrier, _playable(part), 1
            barrier, *part = rounds.body
            if rounds.turns > 1:  # the last goes on into what follows
                yield barrier, _playable(part), rounds.turns - 1
        else:
            for x in unrolled([item]) if _has([item], Barrier) else [item]:
                if isinstance(x, Barrier):
                    yield barrier, _playable(part), 1
                    barrier, part = x, []
                else:
                    part.append(x)
    yield barrier, _playable(part), 1


def _rounds(item: Any) -> Any:
    """As one loop, if it is a nest whose every turn starts with a sync_all and has no other."""
    turns = 1
    while type(item) is Repeat:
        turns *= item.turns
        if type(item.body[0]) is SyncAll and not _has(item.body[1:], Barrier):
            return item._replace(turns=turns)
        item = item.body[0] if len(item.body) == 1 else None
    return None


def _playable(part: list[Item]) -> Sequence[Item]:
    return unrolled(part) if _has(part, Repeat) and _has(part, CrossFlag) else part
