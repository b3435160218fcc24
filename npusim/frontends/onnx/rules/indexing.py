"""ONNX's ops that read or write by index."""

from collections.abc import Callable
from math import inf, prod
from typing import Any

import numpy as np

from npusim import ops
from npusim.base.errors import ArgumentError
from npusim.isa.dtypes import FLOATS
from npusim.ops.operators.basic import cast_to
from npusim.ops.operators.checks import CheckIndex
from npusim.ops.operators.op import Value

from ...shaping import Indexing, expand, positions, product_over, reshape, source
from ..site import Invalid, Rule, Site

_MOST_PAIRS = 2**26  # of a place and an update, in a scatter that the chip has no instruction for


def _index(n: Site, size: int) -> Any:
    """The second input. A constant one is checked at once."""
    if n.is_constant(1):
        try:
            CheckIndex(size, -size).verify(n.raw(1))
        except ArgumentError as error:
            raise Invalid(str(error)) from None
    return n.x(1)


def _from_start(index: Value, size: int) -> Any:
    CheckIndex(size, -size)(index)
    return ops.Where()(ops.Compare("lt")(index, 0), ops.Add()(index, size), index)


def _gather(n: Site) -> Any:
    axis, shape = n.axis(0), n.raw(0).shape
    if n.is_constant(1) and not n.raw(1).ndim:
        start = n.within("the index", int(n.raw(1)), shape[axis])
        return reshape(ops.Slice(axis, start, start + 1)(n.x()), np.delete(shape, axis).tolist())
    index = _index(n, shape[axis])
    if axis or len(shape) != 2:
        return ops.IndexSelect(axis)(n.x(), index)
    # As under autocast, a step does not cast the table.
    table = n.x() if n.context.mode == "inference" else n.x(0, "float32")
    return cast_to(ops.Embedding(from_end=True)(table, index), n.context.type_of(n.raw(0)))


def _element_index(n: Site) -> Any:
    size = n.raw(0).shape[n.axis(0)]
    index = _index(n, size)
    return index if n.is_constant(1) and (n.raw(1) >= 0).all() else _from_start(index, size)


def _indexing(n: Site, x: Value) -> Indexing:
    """For GatherND and ScatterND, whose indices have a last axis of coordinates."""
    index = n.x(1)
    shape, depth = index.shape[:-1], index.shape[-1]
    batch = [positions(n.draft, shape, axis) for axis in range(n.get("batch_dims", 0))]
    coordinates = [reshape(part, shape) for part in ops.Split([1] * depth, -1)(index)]
    return Indexing(x, [*batch, *coordinates])


def _scattered(
    n: Site, put: Callable[[Value, Value, bool], Any], combined: Callable[[], Any]
) -> Any:
    """`put` takes a base, updates and whether to add them. `combined` does the other reductions."""
    x, how = n.x(), _reduction(n)
    updates = n.like(2, x)
    if how != "mean":
        return put(x, updates, how == "add") if how in ("none", "add") else combined()
    wide = "float32" if x.dtype in FLOATS else "int64"
    totals = put(cast_to(x, wide), cast_to(updates, wide), True)
    ones = (source(n.draft, ops.Fill(value.shape, 1, wide)) for value in (x, updates))
    counts = put(next(ones), next(ones), True)
    return cast_to((ops.Div() if x.dtype in FLOATS else ops.FloorDiv())(totals, counts), x.dtype)


def _reduction(n: Site) -> str:
    return n.choice("reduction", ("none", "add", "mul", "max", "min", "mean"))


def _scatter_elements(n: Site) -> Any:
    x, axis, index = n.x(), n.axis(0), _element_index(n)

    def combined() -> Any:
        places: Any = 0
        for other, size in enumerate(x.shape):
            at = index if other == axis else positions(n.draft, index.shape, other)
            places = ops.Add(size)(at, places)
        return reshape(_combined(n, reshape(x, (prod(x.shape), 1)), places), x.shape)

    return _scattered(
        n, lambda base, new, adds: ops.Scatter(axis, adds)(base, index, new), combined
    )


def _scatter_slices(n: Site) -> Any:
    def combined() -> Any:
        found = _indexing(n, n.x())
        count, *rest = found.rows.shape
        rows = reshape(found.rows, (count, prod(rest)))
        return reshape(_combined(n, rows, _from_start(found.index, count)), n.raw(0).shape)

    return _scattered(n, lambda base, new, adds: _indexing(n, base).put(new, adds), combined)


def _combined(n: Site, rows: Value, places: Value) -> Any:
    """The chip scatters only copies and sums, so each update is held against every row."""
    (count, width), updates, how = rows.shape, prod(places.shape), _reduction(n)
    if count * updates * width > _MOST_PAIRS:
        raise ArgumentError(f"the chip scatters only copies and sums, and its reduction is {how}")
    if not updates:
        return rows
    every = positions(n.draft, (count, 1, 1), 0)
    hit = ops.Compare("eq")(every, reshape(places, (1, updates, 1)))
    given = reshape(n.like(2, rows), (1, updates, width))
    own = reshape(rows, (count, 1, width))
    if how == "mul":
        y = ops.Mul()(own, product_over(ops.Where()(hit, given, 1), 1))
    else:
        neutral = (-inf if how == "max" else inf) if rows.dtype in FLOATS else own
        reduce, join = (
            (ops.ReduceMax, ops.Maximum) if how == "max" else (ops.ReduceMin, ops.Minimum)
        )
        y = join()(own, reduce(1, True)(ops.Where()(hit, given, neutral)))
    return reshape(y, rows.shape)


def _one_hot(n: Site) -> Any:
    index, depth = cast_to(n.x(), "int64"), int(n.numbers(1)[0])
    axis = n.within("axis", n.get("axis", -1), len(index.shape) + 1)
    index = ops.Where()(ops.Compare("lt")(index, 0), ops.Add()(index, depth), index)
    before, after = index.shape[:axis], index.shape[axis:]
    classes = positions(n.draft, (depth, *[1] * len(after)), 0)
    hot = ops.Compare("eq")(reshape(index, (*before, 1, *after)), classes)
    off, on = (reshape(part, ()) for part in ops.Split((1, 1))(n.x(2)))
    return ops.Where()(hot, on, off)


def _reverse_sequences(n: Site) -> Any:
    x, time, batch = n.x(), n.get("time_axis", 0), n.get("batch_axis", 1)
    at, lengths = (
        reshape(line, [size if a == axis else 1 for a, size in enumerate(x.shape)])
        for line, axis in ((positions(n.draft, (x.shape[time],), 0), time), (n.x(1), batch))
    )
    mirrored = ops.Sub()(ops.Sub()(lengths, 1), at)
    places = ops.Where()(ops.Compare("lt")(at, lengths), mirrored, at)
    return ops.Gather(time)(x, expand(places, x.shape))


RULES: dict[str, Rule] = {
    "Gather": _gather,
    "GatherElements": lambda n: ops.Gather(n.axis(0))(n.x(), _element_index(n)),
    "GatherND": lambda n: _indexing(n, n.x()).get(),
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_slices,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequences,
}
