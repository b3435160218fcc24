"""ONNX's reductions, running sums and sorting."""

from collections.abc import Callable
from functools import reduce
from math import inf
from typing import Any

import numpy as np

from npusim import ops
from npusim.isa.dtypes import FLOATS
from npusim.ops.kernels.strides import Sizes
from npusim.ops.operators.basic import cast_to
from npusim.ops.operators.op import Value

from ...shaping import product_over, reshape, sort, source
from ..site import Invalid, Rule, Site, widened

Reduce = Callable[[Value, Sizes], Any]  # it keeps the axes, with size 1


def _reduced(function: Reduce, wide: bool = False) -> Rule:
    def rule(n: Site) -> Any:
        x, rank = n.x(), len(n.raw(0).shape)
        given = n.numbers(1, "axes") or (() if n.get("noop_with_empty_axes") else range(rank))
        axes = tuple(sorted({n.within("an axis", axis, rank) for axis in given}))
        y = cast_to(function(widened(x) if wide else x, axes), x.dtype)
        kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
        return y if n.get("keepdims", 1) else reshape(y, kept)

    return rule


def _plain(kind: Any) -> Reduce:
    return lambda x, axes: kind(axes, True)(x) if axes else x


_sum = _plain(ops.ReduceSum)


def _extreme(largest: bool) -> Reduce:
    def over(x: Value, axes: Sizes) -> Any:
        if all(x.shape[axis] for axis in axes):
            return _plain(ops.ReduceMax if largest else ops.ReduceMin)(x, axes)
        ends: Any = (-inf, inf) if x.dtype in FLOATS else (0, 1)
        if "int" in x.dtype:
            ends = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return source(x.draft, ops.Fill(shape, ends[not largest], x.dtype))

    return over


def _squares(x: Value, axes: Sizes) -> Any:
    return _sum(ops.Mul()(x, x), axes)


def _log_sum_exp(x: Value, axes: Sizes) -> Any:
    x = cast_to(x, "float32")
    top = _extreme(True)(x, axes)
    top = ops.Where()(ops.Compare("lt")(ops.Abs()(top), inf), top, 0.0)
    return ops.Add()(ops.Log()(_sum(ops.Exp()(ops.Sub()(x, top)), axes)), top)


def _mean(x: Value, axes: Sizes) -> Any:
    if x.dtype in FLOATS or not axes:
        return _plain(ops.ReduceMean)(x, axes)
    return ops.FloorDiv(trunc=True)(_sum(x, axes), int(np.prod([x.shape[a] for a in axes])))


def _place_of(kind: Any) -> Rule:
    def rule(n: Site) -> Any:
        x, axis = n.x(), n.axis(0)
        op = kind((axis,), bool(n.get("keepdims", 1)))
        if n.get("select_last_index"):
            return ops.Sub()(x.shape[axis] - 1, op(ops.Flip((axis,))(x)))
        return op(x)

    return rule


def _shifted(x: Value, axis: int, count: int, fill: int) -> Any:
    """Moved along an axis: towards its end, or for a negative count towards its start."""
    pads = [0] * 2 * len(x.shape)
    pads[2 * axis : 2 * axis + 2] = count, -count
    return ops.Pad(pads, fill)(x)


def _running(n: Site) -> Any:
    x, way, adds = n.x(), -1 if n.get("reverse") else 1, n.kind == "CumSum"
    axis = n.within("axis", n.numbers(1)[0], len(x.shape))
    y = _shifted(x, axis, way, 0 if adds else 1) if n.get("exclusive") and x.shape[axis] else x
    if adds:
        return cast_to(ops.CumSum(axis, way < 0)(y), x.dtype)
    y = widened(y)
    for power in range(max(x.shape[axis] - 1, 0).bit_length()):
        y = ops.Mul()(y, _shifted(y, axis, way * 2**power, 1))
    return cast_to(y, x.dtype)


def _top(n: Site) -> Any:
    x, axis, count = n.x(), n.axis(-1), n.numbers(1, "k")[0]
    if not 0 <= count <= x.shape[axis]:
        raise Invalid(f"k is {count}, but must be from 0 to {x.shape[axis]}")
    return sort(x, axis, bool(n.get("largest", 1)), count)


RULES: dict[str, Rule] = {
    "ReduceSum": _reduced(_sum),
    "ReduceMean": _reduced(_mean),
    "ReduceMax": _reduced(_extreme(True)),
    "ReduceMin": _reduced(_extreme(False)),
    "ReduceProd": _reduced(lambda x, axes: reduce(product_over, axes, x), wide=True),
    "ReduceL1": _reduced(lambda x, axes: _sum(ops.Abs()(x), axes)),
    "ReduceL2": _reduced(lambda x, axes: ops.Sqrt()(_squares(cast_to(x, "float32"), axes))),
    "ReduceSumSquare": _reduced(_squares, wide=True),
    "ReduceLogSum": _reduced(lambda x, axes: ops.Log()(_sum(x, axes)), wide=True),
    "ReduceLogSumExp": _reduced(_log_sum_exp),
    "ArgMax": _place_of(ops.ArgMax),
    "ArgMin": _place_of(ops.ArgMin),
    "CumSum": _running,
    "CumProd": _running,
    "TopK": _top,
}
