"""The period of a loop that stays on the chip, where nothing but its own flags holds it up."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from npusim.isa.instructions import PIPES

from .prices import RUN, SET, Price

_WARM_UP = 4  # iterations, after which each takes as long as the one before


class Period(NamedTuple):
    """One iteration. A slower scalar unit makes itself felt at the instructions after the loop."""

    cycles: int
    waits: Counter[tuple[int, int]]  # by pipe and flag


def period_of(body: Sequence[Price]) -> Period:
    """The body is in an order that could run, but for the flags that an earlier one has set."""
    now = [0] * len(PIPES)
    posted: dict[int, deque[int]] = defaultdict(deque)
    for _ in range(_WARM_UP + 1):
        start, waits = max(now), Counter[tuple[int, int]]()
        for pipe, (kind, what) in ((price.pipe, price.action) for price in body):
            if kind == RUN:
                now[pipe] += what
            elif kind == SET:
                posted[what].append(now[pipe])
            elif posted[what]:
                wait = max(posted[what].popleft() - now[pipe], 0)
                waits[pipe, what] += wait
                now[pipe] += wait
    return Period(max(now) - start, waits)
