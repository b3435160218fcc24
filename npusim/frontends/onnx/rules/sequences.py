"""ONNX's sequences of tensors. The reader holds one as a list, so it is no work for the chip."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npusim import ops
from npusim.ops.operators.op import Value

from ...shaping import reshape
from ..site import Rule, Site


def stacked(n: Site, parts: Sequence[Any], axis: int) -> Any:
    """Joined along a new axis."""
    values = [n.context.value(part) for part in parts]
    axis = n.within("axis", axis, len(values[0].shape) + 1)
    return ops.Concat(axis)(*(reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in values))


def unstacked(x: Value, axis: int) -> list[Any]:
    shape = np.delete(x.shape, axis).tolist()
    return [reshape(part, shape) for part in ops.Split([1] * x.shape[axis], axis)(x)]


def _split(n: Site) -> Any:
    x, given = n.x(), n.raw(1)
    axis = n.axis(0)
    if given is None and not n.get("keepdims", 1):
        return [unstacked(x, axis)]
    sizes, length = n.numbers(1) or [1], x.shape[axis]
    if given is None or not given.shape:
        sizes = [min(sizes[0], length - start) for start in range(0, length, sizes[0])]
    return [list(ops.Split(sizes, axis)(x))]


def _join(n: Site) -> Any:
    if n.get("new_axis"):
        return stacked(n, n.raw(0), n.get("axis"))
    return ops.Concat(n.get("axis"))(*map(n.context.value, n.raw(0)))


def _position(n: Site) -> int:
    return n.within("the position", n.numbers(1, default=-1)[0], len(n.raw(0)))


def _insert(n: Site) -> Any:
    parts = list(n.raw(0))
    parts.insert(n.numbers(2, default=len(parts))[0], n.raw(1))
    return [parts]


def _erase(n: Site) -> Any:
    return [[part for place, part in enumerate(n.raw(0)) if place != _position(n)]]


RULES: dict[str, Rule] = {
    "SplitToSequence": _split,
    "ConcatFromSequence": _join,
    "SequenceEmpty": lambda n: [[]],
    "SequenceConstruct": lambda n: [list(n.inputs)],
    "SequenceAt": lambda n: [n.raw(0)[_position(n)]],
    "SequenceLength": lambda n: [np.array(len(n.raw(0)), np.int64)],
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
}
