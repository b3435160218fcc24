"""Loop nests: cutting them into tiles, over cores, and down to what one instruction takes."""

from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np

from npusim.base.caches import cached
from npusim.base.errors import ArgumentError
from npusim.isa.core import Core
from npusim.isa.dtypes import Array
from npusim.isa.instructions import Copy
from npusim.isa.memory import Address
from npusim.isa.spec import BLOCK, ceil_div, round_up

CopyLoop = tuple[int, int, int]  # count, destination stride, source stride
ONCE: CopyLoop = (1, 0, 0)


class DoesNotFit(ArgumentError):
    """Not even the smallest tile of a kernel fits the chip's buffers."""


def balanced(total: int, most: int, multiple: int = 1) -> int:
    """The least tile size that cuts `total` into as few tiles as a size of `most` does."""
    most = max(most // multiple * multiple, multiple)
    return min(round_up(ceil_div(total, ceil_div(total, most)), multiple), total)


def chunk(total: int, size: int, index: int) -> range:
    stop = (index + 1) * size
    return range(index * size, stop if stop < total else total)


def chunks(total: int, size: int) -> list[range]:
    return [range(start, min(total, start + size)) for start in range(0, total, size)]


def landing(count: int, stride: int, offset: int, within: range) -> range:
    """Those i of range(count) for which i * stride + offset lies `within`."""
    first = max(0, ceil_div(within.start - offset, stride))
    return range(first, max(first, min(count, ceil_div(within.stop - offset, stride))))


def unravel(index: int, counts: Sequence[int]) -> list[int]:
    digits = []
    for count in reversed(counts):
        index, digit = divmod(index, count)
        digits.append(digit)
    return digits[::-1]


def ravel(digits: Iterable[int], counts: Iterable[int]) -> int:
    index = 0
    for digit, count in zip(digits, counts, strict=True):
        index = index * count + digit
    return index


def middle(counts: Sequence[int]) -> int:
    """The index of the tile in the middle of a grid."""
    return ravel([(count - 1) // 2 for count in counts], counts)


def splits(counts: tuple[int, ...], cores: int) -> Array:
    """Every useful way to cut a grid over at most `cores` cores: the parts, as [axis][way]."""
    return _splits(tuple([_useful_parts(count, cores) for count in counts]), cores)


@cached(1024)
def _useful_parts(count: int, cores: int) -> tuple[int, ...]:
    """The numbers of parts that each make the largest part smaller."""
    tried = range(1, min(count, cores) + 1)
    return tuple(sorted({ceil_div(count, ceil_div(count, n)) for n in tried}))


@cached(1024)
def _splits(choices: tuple[tuple[int, ...], ...], cores: int) -> Array:
    if not choices:
        return np.ones((0, 1))
    earlier, useful = _splits(choices[:-1], cores), np.array(choices[-1], float)
    way, part = np.nonzero(np.multiply.outer(earlier.prod(axis=0), useful) <= cores)
    return np.concatenate((earlier[:, way], useful[None, part]))


@cached(4096)
def fuse(loops: tuple[CopyLoop, ...]) -> tuple[CopyLoop, ...]:
    """The same nest in the fewest loops, the longest first."""
    fused: list[CopyLoop] = []
    for count, dst, src in sorted((x for x in loops if x[0] > 1), key=lambda x: abs(x[1])):
        if fused and (dst, src) == (fused[-1][0] * fused[-1][1], fused[-1][0] * fused[-1][2]):
            fused[-1] = (fused[-1][0] * count, *fused[-1][1:])
        else:
            fused.append((count, dst, src))
    return tuple(sorted(fused, key=lambda loop: -loop[0]))


def offsets(loops: Sequence[CopyLoop]) -> list[tuple[int, int]]:
    """The destination and source offset of every iteration."""
    places = product(*([(i * dst, i * src) for i in range(count)] for count, dst, src in loops))
    return [(sum(dst for dst, _ in place), sum(src for _, src in place)) for place in places]


class CopyPlan:
    """Copies runs of `nbytes` over any nest of loops, in as few instructions as it takes."""

    def __init__(self, nbytes: int, loops: tuple[CopyLoop, ...]) -> None:
        rest = list(fuse(loops))
        for loop in rest:
            if loop[1] == loop[2] == nbytes:
                nbytes *= loop[0]
                rest.remove(loop)
                break
        inner, outer = [*rest, ONCE, ONCE][:2]
        self._ragged = bool(nbytes % BLOCK)
        self._operands, self._offsets = (nbytes, *inner, *outer), offsets(rest[2:])

    def instructions(self, dst: Address, src: Address, atomic: str = "") -> list[Copy]:
        pad = self._ragged and dst.memory == "ub"
        return [
            Copy(dst + to, src + at, *self._operands, atomic, pad=pad) for to, at in self._offsets
        ]

    def emit(self, core: Core, dst: Address, src: Address, atomic: str = "") -> None:
        core.stream += self.instructions(dst, src, atomic)


copy_plan = cached(4096)(CopyPlan)


def strided_copy(
    core: Core,
    dst: Address,
    src: Address,
    nbytes: int,
    loops: tuple[CopyLoop, ...],
    atomic: str = "",
) -> None:
    copy_plan(nbytes, loops).emit(core, dst, src, atomic)
