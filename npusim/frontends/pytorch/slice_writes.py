"""A write into a slice of a slice, as `cache[layer, :, :, place] = x`, as one write.

PyTorch traces it as a scatter for each axis, and each of those would copy all of its own slice.
"""

from itertools import islice
from typing import Any

from npusim import ops
from npusim.ops.graph.draft import Draft
from npusim.ops.kernels.compiler.expr import squeezed
from npusim.ops.operators.copies import BoxScatter
from npusim.ops.operators.op import Op, Value

from ..shaping import reshape

_RECENT = 64  # nodes; the views of a write are made just before it


def slice_written(draft: Draft, op: ops.SliceScatter, base: Value, part: Value) -> Any:
    box = _box(op, base)
    if _is_slice(draft, part, base, box):  # as after `x[i] += 1`, which assigns x[i] to itself
        return base
    inner, inputs = _maker(draft, part)
    if not isinstance(inner, ops.SliceScatter | BoxScatter) or 0 in inputs[1].shape:
        return op(base, part)
    view, values = inputs
    if squeezed(view.shape) != squeezed(part.shape) or not _is_slice(draft, view, base, box):
        return op(base, part)
    # The view may lack the axes of size 1, or have others.
    cuts = (cut for size, cut in zip(view.shape, _box(inner, view), strict=True) if size > 1)
    box = [own if len(own) == 1 else _within(own, next(cuts)) for own in box]
    scatter = BoxScatter([(own.start, own.stop, own.step) for own in box])
    return scatter(base, reshape(values, [len(own) for own in box]))


def _within(places: range, cut: range) -> range:
    return places[cut.start : cut.stop : cut.step]


def _box(op: ops.Slice | ops.SliceScatter | BoxScatter, base: Value) -> list[range]:
    """The places that it takes along each axis."""
    if isinstance(op, BoxScatter):
        return [range(*row) for row in op.box]
    box = [range(size) for size in base.shape]
    box[op.axis] = box[op.axis][op.start : op.stop : op.step]
    return box


def _maker(draft: Draft, value: Value) -> tuple[Op | None, list[Value]]:
    """The op that made it, before any reshapes, and that op's inputs."""
    name: Any = value.name
    for node in islice(reversed(draft.nodes), _RECENT):
        if name in node.outputs:
            if not isinstance(node.op, ops.Reshape):
                return node.op, list(map(draft.value, node.inputs))
            name = node.inputs[0]
    return None, []


def _is_slice(draft: Draft, value: Value, base: Value, box: list[range]) -> bool:
    op, inputs = _maker(draft, value)
    return isinstance(op, ops.Slice) and _are_same(draft, inputs[0], base) and _box(op, base) == box


def _are_same(draft: Draft, one: Value, other: Value) -> bool:
    """A view is traced anew for each use."""
    if one.name == other.name:
        return True
    op, inputs = _maker(draft, other)
    if one.shape != other.shape or not isinstance(op, ops.Slice):
        return False
    return _is_slice(draft, one, inputs[0], _box(op, inputs[0]))
