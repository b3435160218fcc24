"""Scatters within short rows. The vector unit has none, so each place looks through the indices."""

from math import prod

from npusim.isa.chip import Chip
from npusim.isa.dtypes import FLOATS, SIZES

from ..tensor import Tensor
from . import maths
from .expr import Expr, identity, where

_PASSES = 6  # of the vector unit over each pair of an index and a place, with their start-ups
_FEW_INDICES = 64  # whose bursts take less than those start-ups


def selects_exactly(chip: Chip, dtype: str) -> bool:
    """A select is in 32 bits, from which a saturating chip would not cast an infinity back."""
    return SIZES[dtype] == 4 or SIZES[dtype] < 4 and not (dtype in FLOATS and chip.has("saturate"))


def is_quicker(chip: Chip, base: Tensor, axis: int, index: Tensor) -> bool:
    """Whether comparing an index with every place of its row takes less than its burst."""
    others = [n for a, n in enumerate(base.shape) if a != axis]
    if index.spec.is_fractal or others != [n for a, n in enumerate(index.shape) if a != axis]:
        return False
    # An index that stands for several elements moves them in one burst.
    run = prod(n for n, step in zip(index.shape, index.steps, strict=True) if not step)
    cycles = run * base.shape[axis] * 4 * _PASSES / chip.vector.binary_rate
    cycles *= 1 + (index.shape[axis] > 1 and index.steps[axis] != 1)
    is_worth = 0 < cycles < chip.mte.ragged_burst_cycles and prod(index.shape) >= _FEW_INDICES * run
    return is_worth and selects_exactly(chip, base.dtype)


def scattered(base: Expr, axis: int, index: Expr, source: Expr, adds: bool) -> Expr:
    """Of the elements with one index, the last stays."""
    size, count = base.shape[axis], index.shape[axis]
    lead, trail = base.shape[:axis], base.shape[axis + 1 :]
    listed, placed = (*lead, count, 1, *trail), (*lead, 1, size, *trail)
    places = index.to("float32")
    places = where(places < 0, places + size, places).reshape(listed)
    hits = places.eq(maths.positions(placed, axis + 1).to("float32"))
    values, old = source.to(base.dtype).reshape(listed), base.reshape(placed)
    if adds:
        found = old + where(hits, values, 0).sum(axis)
    elif count == 1:
        found = where(hits, values, old)
    else:
        numbers = maths.positions(listed, axis).to("float32")
        last = where(hits, numbers, -1.0).max(axis)
        if prod(trail) == 1:
            last = last.to("int32")
            new = values.take(axis, last, checked=True)
        else:
            new = chosen(numbers.eq(last), values, axis)
        found = where(last < 0, old, new)
    return found.to(base.dtype).reshape(base.shape)


def chosen(hits: Expr, values: Expr, axis: int) -> Expr:
    """The one value along the axis that is hit. Unlike a sum, a maximum keeps the sign of a 0."""
    return where(hits, values, identity("max", values.wide().dtype)).max(axis)
