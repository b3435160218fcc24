"""A formula's domain as loops: axes merged where the layouts allow, and split where they block.

A dim is one loop. Its index may have several digits, as a channel has C1 and C0. A tile holds
some of the top digit and all of the others; what is left at the end comes in smaller pieces.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

from npusim.base.frozen import ByArguments
from npusim.isa.dtypes import SIZES

from ..loops import DoesNotFit
from ..strides import Sizes
from .formula import Formula


class Piece(NamedTuple):
    """A stretch of one dim."""

    extents: Sizes  # of each digit
    room: Sizes = ()  # at a ragged end: how far each digit could go on, into a fractal's padding


class Dim(NamedTuple):
    size: int
    reduced: bool
    units: Sizes  # what one of each digit stands for, the top first
    strides: tuple[Sizes, ...]  # by digit, then by operand, in bytes
    blocks: Sizes = ()  # by operand, the multiple that it is padded to

    @property
    def radices(self) -> Sizes:
        return (-(-self.size // self.units[0]), *(a // b for a, b in pairwise(self.units)))

    @property
    def is_ragged(self) -> bool:
        """Whether its end may come in further pieces."""
        return len(self.units) > 1 and self.size > 1

    def digits(self, index: int) -> Sizes:
        return (index // self.units[0], *(index % a // b for a, b in pairwise(self.units)))

    def offsets(self, index: int) -> list[int]:
        """The bytes from each operand's start to `index`."""
        digits = self.digits(index)
        return [sum(map(int.__mul__, digits, own)) for own in zip(*self.strides, strict=True)]

    def pieces(self, part: range, tile: int) -> Iterator[tuple[int, int, Piece]]:
        """(start, iterations, piece): tiles of `tile` top digits, then the rest digit by digit."""
        start, radices = part.start, self.radices
        if iterations := len(part) // (tile * self.units[0]):
            yield start, iterations, Piece((tile, *radices[1:]))
            start += iterations * tile * self.units[0]
        for place, unit in enumerate(self.units):
            if count := (part.stop - start) // unit:
                extents = (*[1] * place, count, *radices[place + 1 :])
                ends = start + count * unit == self.size and self.blocks
                room = tuple(map(int.__sub__, radices, self.digits(start))) if ends else ()
                yield start, 1, Piece(extents, room)
                start += count * unit

    def moved(self, piece: Piece, operand: int) -> Sizes:
        """The extents that an operand loads or stores, which take in its padding."""
        if not piece.room or not self.size % (self.blocks[operand] or 1):
            return piece.extents
        spans = zip(self.units, piece.room, piece.extents, strict=True)
        return tuple(room if unit < self.blocks[operand] else n for unit, room, n in spans)


class Tile(NamedTuple):
    """The extent of every digit: as laid out in UB, as real elements, and as each operand moves."""

    shape: Sizes
    valid: Sizes
    moved: tuple[Sizes, ...]


class Space(ByArguments):
    """Digits are numbered through all the dims."""

    def __init__(self, formula: Formula, dims: Sequence[Dim]) -> None:
        self.formula, self.dims = formula, tuple(dims)
        self.dim_of = [number for number, dim in enumerate(dims) for _ in dim.units]
        self.top = [self.dim_of.index(number) for number in range(len(dims))]
        self.radices = [radix for dim in dims for radix in dim.radices]
        self.strides = list(zip(*(own for dim in dims for own in dim.strides), strict=True))
        self.reduced = frozenset(d for d, dim in enumerate(self.dim_of) if dims[dim].reduced)
        self.sizes = [SIZES[operand.dtype] for operand in formula.operands]
        self.varying = [self._varying(number) for number in range(len(formula.operands))]
        self.by_stride = [self._by_stride(number) for number in range(len(formula.operands))]
        self.ends = [self._end(number) for number in range(len(formula.operands))]
        self._tiles: dict[tuple[Piece, ...], Tile] = {}

    def is_gapped(self, operand: int, digit: int) -> bool:
        """Whether the operand's nearest elements lie along the digit, yet not side by side."""
        nearest = self.by_stride[operand][:1] == [digit]
        return nearest and self.strides[operand][digit] > self.sizes[operand]

    def _end(self, operand: int) -> int:
        """How far a load may read past what it needs; 0 if that is not simply its last byte."""
        own = self.formula.operands[operand]
        if (
            own.term is not None
            or own.chooser is not None
            or any(a.block or a.stride < 0 for a in own.axes)
        ):
            return 0
        return (own.offset + 1 + sum((a.size - 1) * a.stride for a in own.axes)) * self.sizes[
            operand
        ]

    def _varying(self, operand: int) -> frozenset[int]:
        index = self.formula.operands[operand].chooser
        strides = self.strides[operand], self.strides[operand if index is None else index]
        return frozenset(digit for own in strides for digit, step in enumerate(own) if step)

    def _by_stride(self, operand: int) -> list[int]:
        """The digits that a burst could run along, the nearest first."""
        index, strides = self.formula.operands[operand].chooser, self.strides[operand]
        digits = (d for d, step in enumerate(strides) if step > 0)
        return sorted(
            (d for d in digits if index is None or not self.strides[index][d]),
            key=strides.__getitem__,
        )

    def tile(self, pieces: tuple[Piece, ...]) -> Tile:
        if pieces not in self._tiles:
            valid = tuple(chain.from_iterable(piece.extents for piece in pieces))
            moved = tuple(
                tuple(chain(*(d.moved(p, number) for d, p in zip(self.dims, pieces, strict=True))))
                for number in range(len(self.sizes))
            )
            self._tiles[pieces] = Tile(tuple(map(max, valid, *moved)), valid, moved)
        return self._tiles[pieces]

    def largest(self, tile: Sequence[int]) -> Sizes:
        """A shape that holds every piece of tiles with these top digits."""
        shape = list(self.radices)
        for digit, extent in zip(self.top, tile, strict=True):
            shape[digit] = extent
        return tuple(shape)

    def is_whole(self, digit: int, operand: int) -> bool:
        """Whether the operand moves all of a lower digit in every piece."""
        dim, place = self.dims[self.dim_of[digit]], digit - self.top[self.dim_of[digit]]
        return all(
            dim.moved(piece, operand)[place] == self.radices[digit]
            for _, _, piece in dim.pieces(range(dim.size), 1)
        )

    def grouped(self, number: int, group: int) -> tuple["Space", int]:
        """With a dim cut into groups, and the digit that counts the groups."""
        dim = self.dims[number]
        (strides,) = dim.strides
        cut = dim._replace(units=(group, 1), strides=(tuple(s * group for s in strides), strides))
        dims = (*self.dims[:number], *_separated(cut), *self.dims[number + 1 :])
        return Space(self.formula, dims), self.top[number]


def space_of(formula: Formula) -> Space:
    operands, dims = formula.operands, []
    for axis, size in enumerate(formula.domain.sizes):
        axes = [operand.axes[axis] for operand in operands]
        units = tuple(sorted({1, *(own.block for own in axes if own.block)}, reverse=True))
        if len(units) > 3 and size % units[0]:  # the padding after the last piece is no rectangle
            raise DoesNotFit(f"one kernel cannot pad fractals of {len(units) - 1} different C0")
        strides = tuple(
            tuple(own.step(unit) * SIZES[o.dtype] for own, o in zip(axes, operands, strict=True))
            for unit in units
        )
        blocks = tuple(own.block for own in axes) if len(units) > 1 else ()
        dims += _separated(Dim(size, axis in formula.domain.reduced, units, strides, blocks))
    dims = _merged([dim for dim in dims if dim.size > 1 or dim.blocks])
    single = Dim(1, False, (1,), (tuple(SIZES[operand.dtype] for operand in operands),))
    return Space(formula, tuple(dims or [single]))


def _separated(dim: Dim) -> list[Dim]:
    """Digits with no ragged end are loops of their own."""
    if dim.size % dim.units[0]:
        return [dim]
    return [
        Dim(radix, dim.reduced, (1,), (strides,))
        for radix, strides in zip(dim.radices, dim.strides, strict=True)
    ]


def _merged(dims: list[Dim]) -> list[Dim]:
    for inner in dims:
        reach = (tuple(inner.size * stride for stride in inner.strides[0]),)
        for outer in dims:
            simple = len(inner.units) == len(outer.units) == 1 and outer is not inner
            if simple and (outer.strides, outer.reduced) == (reach, inner.reduced):
                joined = inner._replace(size=inner.size * outer.size)
                return _merged([joined if d is inner else d for d in dims if d is not outer])
    return dims
