"""Which tiles of a cube kernel differ only in their GM addresses, and by how much."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby, product
from typing import NamedTuple

from npusim.isa.spec import ceil_div
from npusim.isa.stream import Offsets

from ..loops import chunk


class Equivalence(NamedTuple):
    """Of the tiles along one axis."""

    signature: Callable[[int], Hashable] | None = None  # equivalent tiles have the same one
    # How far the tensors' addresses move in `period` tiles, if evenly between equivalent ones.
    # With a `stretch`, that holds only among each so many tiles.
    steps: Offsets | None = None
    stretch: int = 0
    period: int = 1

    def distance(self, tiles: int) -> Offsets:
        return {name: step * tiles // self.period for name, step in (self.steps or {}).items()}

    def is_even(self, first: int, last: int) -> bool:
        """Whether `distance` holds among those tiles."""
        apart = self.stretch and first // self.stretch != last // self.stretch
        return self.steps is not None and not apart

    def kind(self, tiles: range) -> Hashable:
        return tuple(map(self.signature, tiles)) if self.signature else len(tiles)

    def iterations(self, tiles: range, size: int) -> Iterator[range]:
        """The iterations of `size` tiles, in runs of equivalent ones."""
        whole, count = len(tiles) // size, ceil_div(len(tiles), size)
        if not self.signature and not self.stretch:
            yield from filter(None, (range(whole), range(whole, count)))
            return

        def kind(iteration: int) -> Hashable:
            own = tiles[iteration * size : (iteration + 1) * size]
            ends = (own[0] // self.stretch, own[-1] // self.stretch) if self.stretch else ()
            return self.kind(own), ends

        for _, run in groupby(range(count), kind):
            first, *others = run
            yield range(first, first + 1 + len(others))


def core_signatures(
    axes: Sequence[Equivalence], shares: Sequence[Sequence[range]]
) -> list[Hashable]:
    """Each core has one of every axis's shares."""
    kinds = []
    for axis, own in zip(axes, shares, strict=True):
        seen: dict[Hashable, int] = {}
        kinds.append([seen.setdefault(axis.kind(tiles), len(seen)) for tiles in own])
    return list(product(*kinds))


def distance_between(
    axes: Sequence[Equivalence], first: Sequence[range], second: Sequence[range]
) -> Offsets | None:
    """From one core's tiles to an equivalent core's."""
    total: Counter[str] = Counter()
    for axis, one, other in zip(axes, first, second, strict=True):
        if one != other:
            if not axis.is_even(min(one[0], other[0]), max(one[-1], other[-1])):
                return None
            total.update(axis.distance(other.start - one.start))
    return total


def last_differs(total: int, size: int) -> Callable[[int], Hashable] | None:
    """The signature of an axis whose last tile may be short."""
    return (lambda index: index == total // size) if total % size else None


def lengths(totals: Sequence[int], size: int, index: int) -> tuple[int, ...]:
    """A signature: how much of each total the tile with that index has."""
    return tuple(len(chunk(total, size, index)) for total in totals)
