"""A kernel's loops and transfers, from one trace for each kind of item, with symbolic indices."""

import sys
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from npusim.base.errors import whole
from npusim.isa.chip import Chip
from npusim.isa.dtypes import SIZES
from npusim.isa.instructions import Copy
from npusim.isa.memory import Address
from npusim.isa.spec import ceil_div
from npusim.isa.stream import Item, Repeat

from .counting import Iterations, agree, python_state
from .indices import Index, Scope, values_of
from .slices import Slice
from .tracing import Load, Selection, Store, TileCore, dealt, run_kernel

_MOST_LISTED = 8192  # iterations of a core whose transfers are listed


class _Move(NamedTuple):
    part: Slice
    how: Load | Store


class _TracedLoop(NamedTuple):
    number: int
    body: list[Any]


class _Surveyor(TileCore):
    """It traces one item of the grid, and one iteration of each loop, which it then tries again."""

    def __init__(self, chip: Chip, index: int, count: int, has_cube: bool, item: int) -> None:
        super().__init__(chip, index, count, has_cube, Selection())
        self.scope = Scope(item)
        self.around: list[Any] = []  # the moves and loops outside the grid
        self.of_item: list[Any] = []
        self.grid_items = 0
        self.item_iterations = 0  # but for those of its loops
        self.is_uniform = True  # whether each loop's iterations differ only in its index
        self._body, self._depth = self.around, 0

    def _grid_items(self, sizes: Sequence[int]) -> Iterator[Sequence[Any]]:
        self.grid_items, outer, before = prod(sizes), self._body, len(self._starts)
        if self.grid_items:
            self._body = self.of_item
            digits = np.unravel_index(np.arange(self.grid_items), sizes)
            yield [Index(self.scope, values) for values in digits]
            self._body, self.item_iterations = outer, 1 + len(self._starts) - before

    def loop(self, count: Any) -> Iterator[Any]:
        return Iterations(self._loop(count), self._counted)

    def _counted(self) -> None:
        self.is_uniform = False

    def _loop(self, count: Any) -> Iterator[Any]:
        # Only the loops right inside an item may differ between the items of one kind.
        varies = isinstance(count, Index) and self._body is self.of_item
        counts = values_of(count) if varies and count >= 0 else whole("count", count, 0)
        loop, outer = _TracedLoop(len(self.scope.counts), []), self._body
        self.scope.counts.append(counts)
        outer.append(loop)
        if self.scope.fix(counts > 0):
            self._body = loop.body
            index = Index(self.scope, 0, {loop.number: 1})
            yield index
            if self.is_uniform and np.any(counts > 1):
                # A second iteration, which is not recorded, must leave Python as the first did.
                before = python_state(sys._getframe(1))
                self._body, loops, starts = [], len(self.scope.counts), len(self._starts)
                yield index
                self.is_uniform &= agree(before, python_state(sys._getframe(1)))
                del self.scope.counts[loops:], self._starts[starts:]
            self._body = outer

    def _moved(self, part: Slice, how: Load | Store) -> None:
        self._body.append(_Move(part, how))

    def counts(self, item: int) -> tuple[int, ...]:
        loops = (entry for entry in self.of_item if isinstance(entry, _TracedLoop))
        return tuple(_at(self.scope.counts[loop.number], item) for loop in loops)


class Work(NamedTuple):
    """An item of the grid."""

    item: int
    kind: int  # items of one kind differ only in addresses, and in `counts`
    counts: tuple[int, ...]  # of its loops
    iterations: int  # beside theirs


class Outline:
    """As core `index` traces it. Unless it `is_individual`, that holds for every core."""

    def __init__(
        self, kernel: Callable[[TileCore], object], chip: Chip, index: int, cores: int, cube: bool
    ) -> None:
        self._cores, self._kinds = cores, list[_Surveyor]()
        self._kind_of = np.full(1, -1)
        while (unknown := np.flatnonzero(self._kind_of < 0)).size:
            core = _Surveyor(chip, index, cores, cube, int(unknown[0]))
            run_kernel(kernel, core)
            if not self._kinds:
                self._kind_of = np.full(core.grid_items, -1)
            self._kind_of[(self._kind_of < 0) & core.scope.equivalent] = len(self._kinds)
            self._kinds.append(core)
        self.is_individual = any(core._is_individual for core in self._kinds)
        self.is_uniform = all(core.is_uniform for core in self._kinds)

    def work(self, core: int) -> list[Work]:
        items = list(dealt(len(self._kind_of), core, self._cores))
        kinds = [(int(kind), self._kinds[kind]) for kind in self._kind_of[items]]
        return [
            Work(item, kind, own.counts(item), own.item_iterations)
            for item, (kind, own) in zip(items, kinds, strict=True)
        ]

    @property
    def other_iterations(self) -> int:
        """Of the loops that lie outside the grid, or inside another loop."""
        own = self._kinds[0]
        outer = {entry.number for entry in own.of_item if isinstance(entry, _TracedLoop)}
        return sum(int(n) for at, n in enumerate(own.scope.counts) if at not in outer)

    def _parts(self, core: int) -> Iterator[tuple[_Surveyor, Sequence[Any], int]]:
        yield self._kinds[0], self._kinds[0].around, 0
        for item, kind, *_ in self.work(core):
            yield self._kinds[kind], self._kinds[kind].of_item, item

    def transfers(self, core: int) -> list[Item]:
        """As copies with the tiles' places and bytes, which is what L2 sees of them.

        In a long kernel, one copy stands for those of several iterations.
        """
        total = sum(sum(item.counts) for item in self.work(core)) + self.other_iterations
        together = ceil_div(total, _MOST_LISTED) or 1

        def listed(own: _Surveyor, entry: Any, item: int, loops: tuple[int, ...]) -> Item:
            if isinstance(entry, _TracedLoop):
                body = tuple(listed(own, x, item, (entry.number, *loops)) for x in entry.body)
                count = _at(own.scope.counts[entry.number], item)
                return Repeat(body, count if loops else ceil_div(count, together))
            part, window, size = entry.part, entry.how.window, SIZES[entry.how.window.dtype]
            offset, steps = window.offset, [0] * len(loops)
            for move, stride in zip(part.moves, part.whole.steps, strict=True):
                if isinstance(move, Index):
                    offset += _at(move.values, item) * stride
                    steps = [
                        n + move.slopes.get(at, 0) * stride * size
                        for n, at in zip(steps, loops, strict=True)
                    ]
            nbytes = window.rows * window.cols * size
            if loops and steps[-1]:
                steps[-1], nbytes = steps[-1] * together, nbytes * together
            return Copy(Address("ub"), Address(window.name, offset * size, tuple(steps)), nbytes)

        return [listed(own, x, item, ()) for own, body, item in self._parts(core) for x in body]

    def stores(self, core: int) -> Iterator[Store]:
        """All that is stored, with a loop's adjacent tiles as one. Of sums, the first parts."""

        def listed(
            own: _Surveyor, body: Sequence[Any], item: int, counts: dict[int, int]
        ) -> Iterator[Store]:
            for entry in body:
                if isinstance(entry, _TracedLoop):
                    if count := _at(own.scope.counts[entry.number], item):
                        yield from listed(own, entry.body, item, counts | {entry.number: count})
                elif isinstance(entry.how, Store):
                    for target in _placed(
                        entry.part, item, {} if entry.how.adds or entry.how.picks else counts
                    ):
                        yield entry.how._replace(target=target)

        for own, body, item in self._parts(core):
            yield from listed(own, body, item, {})


def _at(values: Any, item: int) -> int:
    return int(values[item] if isinstance(values, np.ndarray) else values)


def _placed(part: Slice, item: int, counts: dict[int, int]) -> Iterator[Slice]:
    """What a slice covers in loops of these counts."""
    starts = [_at(move.values, item) if isinstance(move, Index) else 0 for move in part.moves]
    boxes = [_shifted(part.box, starts, 1)]
    slopes = {
        loop: [move.slopes.get(loop, 0) if isinstance(move, Index) else 0 for move in part.moves]
        for loop in counts
    }
    for loop in sorted(counts, key=lambda loop: sum(map(abs, slopes[loop]))):
        boxes = [new for box in boxes for new in _swept(box, slopes[loop], counts[loop])]
    return (Slice(part.whole, part.is_output, box, range(len(box))) for box in boxes)


def _swept(box: list[range], slopes: Sequence[int], count: int) -> list[list[range]]:
    """The box in each iteration; or one for all, if each touches the next."""
    moving = [(abs(slope), len(own)) for slope, own in zip(slopes, box, strict=True) if slope]
    if len(moving) == 1 and moving[0][0] == moving[0][1]:
        ends = zip(box, _shifted(box, slopes, count - 1), strict=True)
        return [[range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in ends]]
    return [_shifted(box, slopes, number) for number in range(count if moving else min(count, 2))]


def _shifted(box: Sequence[range], slopes: Sequence[int], times: int) -> list[range]:
    pairs = zip(box, slopes, strict=True)
    return [range(own.start + slope * times, own.stop + slope * times) for own, slope in pairs]
