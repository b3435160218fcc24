"""A tensor that is put together from parts, such as a concatenation, when their rows are short.

Written where they belong, such parts would take a burst for each row.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache
from math import gcd, prod

from npusim.isa.spec import BLOCK, TensorSpec

from ..lowering import Lowering
from ..strides import ordered_strides
from ..tensor import Tensor
from . import maths
from .expr import Expr, where
from .partition import Target, read, write
from .sections import join_in_sequence, one_kernel
from .shuffling import Piece, Way, shuffled

MOST_PARTS = 4  # each takes a select on every element
_FEW_ROWS = 64  # whose bursts take less than a transpose's start
_LOADED = ("load", "view", "squeeze", "table", "take", "reduce")
Pieces = Callable[[Tensor], Iterable[Piece]]  # all the parts, with their places in a tensor


def side_by_side(parts: Sequence[Expr], axis: int) -> Expr:
    """Parts of one shape, with a new axis that counts them in front of `axis`."""
    shape, dtype = parts[0].shape, parts[0].dtype
    joined, *others = (part.reshape((*shape[:axis], 1, *shape[axis:])) for part in parts)
    numbers = maths.positions((*shape[:axis], len(parts), *shape[axis:]), axis).to("float32")
    for number, part in enumerate(others, 1):
        joined = where(numbers.eq(number), part, joined)
    return joined.to(dtype)


def by_parts(root: Expr, joined: Expr) -> Expr:
    """The same, computed with its last axis as the two of `joined`, which then is not stored."""
    *_, count, width = joined.shape

    @cache
    def split(node: Expr) -> Expr:
        shape = (*node.shape[:-1], count, width)
        if node.shape[-1:] != (count * width,):
            return node.reshape((*node.shape, 1))
        if node.op == "view" and node.args[0] is joined:
            return joined
        if node.op in _LOADED or node.dtype == "int64":
            return node.reshape(shape)
        return Expr(node.op, tuple(map(split, node.args)), shape, node.dtype, node.detail)

    return split(root).reshape(root.shape)


def concatenate(
    lowering: Lowering, name: str, parts: Sequence[Expr], axis: int, result: Tensor
) -> None:
    parts = [part for part in parts if part.size]

    def in_turn(target: Tensor) -> Iterator[Piece]:
        start = 0
        for part in parts:
            yield part, target.sliced(axis, range(start, start + part.shape[axis]))
            start += part.shape[axis]

    def by_selects(lowering: Lowering) -> None:
        starts = ((part, at) for part in parts for at in range(0, part.shape[axis], width))
        joined = side_by_side([part.slice(axis, at, at + width) for part, at in starts], axis)
        write(lowering, name, joined, Target(result.split(axis, width)))

    if parts:
        width = gcd(*(part.shape[axis] for part in parts))
        # A select is in float32, from which a saturating chip would not cast an infinity back.
        is_exact = result.spec.itemsize >= 4 or not lowering.has("saturate")
        selects = is_exact and 1 < result.shape[axis] // width <= MOST_PARTS
        widths = [(axis, part.shape[axis]) for part in parts]
        assemble(lowering, name, result, in_turn, widths, [by_selects] * selects)


def assemble(
    lowering: Lowering,
    name: str,
    result: Tensor,
    pieces: Pieces,
    parts: Sequence[tuple[int, int]],
    others: Sequence[Way] = (),
) -> None:
    """In the fastest way. `parts` has the axis and the width of each part that is written."""
    shape, steps = result.shape, result.steps
    parts = [
        (axis, width)
        for axis, width in parts
        if 0 < width < shape[axis] and prod(shape) > _FEW_ROWS * shape[axis] * steps[axis]
    ]

    def in_place(lowering: Lowering, target: Tensor = result) -> None:
        with one_kernel(lowering, name):
            for values, place in pieces(target):
                write(lowering, name, values, Target(place))

    def transposed(lowering: Lowering) -> None:
        cut = max(steps[axis] for axis, _ in parts)  # the axes outside it become the rows
        order = sorted(range(len(shape)), key=lambda axis: (steps[axis] > cut, -steps[axis]))
        first, whole = len(lowering.kernels), lowering.new(TensorSpec(shape, result.dtype))
        whole = whole.strided(shape, ordered_strides(shape, order))
        in_place(lowering, whole)
        write(lowering, name, read(whole), Target(result))
        join_in_sequence(lowering, first, name=name)

    ways: list[Way] = [in_place]
    if any(
        _is_short(lowering, width * steps[axis] * result.spec.itemsize) for axis, width in parts
    ):
        ways += [transposed, *others, *shuffled(lowering.chip, name, list(pieces(result)), result)]
    _launch_fastest(lowering, (name, result.spec, steps, tuple(parts)), ways)


def copy(lowering: Lowering, name: str, source: Tensor, result: Tensor) -> None:
    """All of a view, to a tensor of its own."""
    values, run = read(source), 1
    ways: list[Way] = [lambda lowering: write(lowering, name, values, Target(result))]
    if not source.spec.is_fractal and source.spec.shape == result.shape:
        for step, own, size in sorted(zip(result.steps, source.steps, result.shape, strict=True)):
            run *= size if step == own == run else 1
        if values.size > _FEW_ROWS * run and _is_short(lowering, run * result.spec.itemsize):
            ways += shuffled(lowering.chip, name, [(values, result)], result)
    _launch_fastest(lowering, (name, source.spec, source.strides, result.strides), ways)


def _is_short(lowering: Lowering, nbytes: int) -> bool:
    """Whether bursts of this length waste most of their time."""
    return nbytes < lowering.chip.l2.line // (2 if nbytes % BLOCK else 4)


def _launch_fastest(lowering: Lowering, key: Hashable, ways: Sequence[Way]) -> None:
    key = key, len(ways)
    if key not in lowering.chosen:
        lowering.chosen[key] = ways.index(lowering.fastest(ways, lambda trial, way: way(trial)))
    ways[lowering.chosen[key]](lowering)
