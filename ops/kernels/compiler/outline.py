"""All that a schedule needs to know of a formula, its layout and its tile. It has no sizes."""

from typing import NamedTuple

from ..strides import Sizes
from .formula import Term
from .space import Space

# A burst takes in the elements between those wanted, up to so many: a fractal's diagonal.
_WIDEST_GAP = 33


class OperandOutline(NamedTuple):
    dtype: str
    term: int | None  # that is written to it
    varying: frozenset[int]
    burst: tuple[Sizes, int]  # the digits along which a tile is one run in GM, and the run's gap
    is_padded: bool


class Outline(NamedTuple):
    terms: tuple[Term, ...]
    operands: tuple[OperandOutline, ...]
    reduced: frozenset[int]
    lane: int
    order: Sizes  # the other digits that a tile has more than one of, the outermost first
    inner: Sizes  # dims of the inner loops
    inner_digits: frozenset[int]


def outline_of(space: Space, lane: int, order: Sizes, whole: Sizes, inner: Sizes) -> Outline:
    """`whole` has the dims that a tile holds all of."""
    padded = [dim.blocks for dim in space.dims if dim.blocks]
    operands = tuple(
        OperandOutline(
            operand.dtype,
            operand.term,
            space.varying[number],
            _burst(space, number, lane, order, whole),
            is_padded=bool(padded) and any(blocks[number] for blocks in padded),
        )
        for number, operand in enumerate(space.formula.operands)
    )
    digits = frozenset(digit for digit, dim in enumerate(space.dim_of) if dim in inner)
    return Outline(space.formula.terms, operands, space.reduced, lane, order, inner, digits)


def _burst(space: Space, operand: int, lane: int, order: Sizes, whole: Sizes) -> tuple[Sizes, int]:
    strides, size = space.strides[operand], space.sizes[operand]
    digits = [digit for digit in space.by_stride[operand] if digit in order or digit == lane]
    if lane in digits and strides[lane] == size:
        return (lane,), 1
    stored = space.formula.operands[operand].term is not None
    if not digits or digits[0] == lane or strides[digits[0]] > size * (stored or _WIDEST_GAP):
        return (), 1
    run = digits[:1]
    for digit in digits[1:]:
        last, dim = run[0], space.dim_of[run[0]]
        if digit == lane or strides[digit] != strides[last] * space.radices[last]:
            break
        if last == space.top[dim]:
            unbroken = dim in whole and len(space.dims[dim].units) == 1
        else:
            unbroken = digit == last - 1 or space.is_whole(last, operand)
        if not unbroken:
            break
        run.insert(0, digit)
    return tuple(run), strides[digits[0]] // size
