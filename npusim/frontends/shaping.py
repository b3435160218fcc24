"""Small compositions of ops that PyTorch's and ONNX's operators both come down to."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any

from npusim import ops
from npusim.isa.dtypes import FLOATS
from npusim.ops.kernels.strides import Sizes, inverse
from npusim.ops.operators.basic import cast_to
from npusim.ops.operators.checks import CheckIndex
from npusim.ops.operators.indexing import index_update
from npusim.ops.operators.op import Value
from npusim.ops.operators.reductions import ReduceProduct
from npusim.ops.operators.sorting import Sort


def reshape(x: Value, shape: Sequence[int]) -> Any:
    return x if x.shape == tuple(shape) else ops.Reshape(shape)(x)


def expand(x: Value, shape: Sequence[int]) -> Any:
    return x if x.shape == tuple(shape) else ops.Expand(shape)(x)


def swap(x: Value, first: int, second: int) -> Any:
    order = list(range(len(x.shape)))
    if not order or order[first] == order[second]:
        return x
    order[first], order[second] = order[second], order[first]
    return ops.Permute(order)(x)


def clamp(x: Value, low: Any = None, high: Any = None) -> Any:
    if not isinstance(low, Value) and not isinstance(high, Value):
        return ops.Clamp(low, high)(x)
    x = x if low is None else ops.Maximum()(x, low)
    return x if high is None else ops.Minimum()(x, high)


def source(draft: Any, op: ops.Op) -> Any:
    """The result of an op that has no inputs."""
    return draft.apply(op)[0]


def positions(draft: Any, shape: Sizes, axis: int, dtype: str = "int64") -> Any:
    """Each element's place along an axis, as a view."""
    line = source(draft, ops.Arange(0, shape[axis], dtype=dtype))
    return expand(
        reshape(line, [n if a == axis % len(shape) else 1 for a, n in enumerate(shape)]), shape
    )


def triangle(x: Value, offset: int, upper: bool) -> Any:
    rows, cols = (positions(x.draft, x.shape[-2:], axis, "int32") for axis in (0, 1))
    keep = ops.Compare("ge" if upper else "le")(ops.Sub()(cols, rows), offset)
    return ops.Where()(keep, x, False)


def tile(x: Value, reps: Sequence[int]) -> Any:
    shape = (1,) * (len(reps) - len(x.shape)) + x.shape
    if len(shape) > 4:
        return ops.Tile(reps)(x)
    spaced = reshape(x, [n for size in shape for n in (1, size)])
    spread = expand(spaced, [n for pair in zip(reps, shape, strict=True) for n in pair])
    return reshape(spread, [r * n for r, n in zip(reps, shape, strict=True)])


def product_over(x: Value, axis: int) -> Any:
    """The axis stays, with size 1. Integers are multiplied half by half."""
    if x.dtype in FLOATS:
        return ReduceProduct(axis, keepdims=True)(x)
    if not x.shape[axis]:
        shape = [1 if a == axis % len(x.shape) else n for a, n in enumerate(x.shape)]
        return source(x.draft, ops.Fill(shape, 1, x.dtype))
    spare: list[Value] = []
    while (size := x.shape[axis]) > 1:
        first, second, odd = ops.Split((size // 2, size // 2, size % 2), axis)(x)
        x, spare = ops.Mul()(first, second), spare + [odd] * (size % 2)
    return reduce(ops.Mul(), spare, x)


def sort(x: Value, axis: int, descending: bool, count: int | None = None) -> tuple[Any, Any]:
    """The first `count` values, and where they were."""
    rows = swap(x, axis, -1)
    found = Sort(descending, rows.shape[-1] if count is None else min(count, rows.shape[-1]))(rows)
    return swap(found[0], axis, -1), swap(found[1], axis, -1)


class Indexing:
    """NumPy's advanced indexing of a tensor, with an index or None for each leading axis."""

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        axes = [axis for axis, index in enumerate(indices) if index is not None]
        others = [axis for axis in range(len(x.shape)) if axis not in axes]
        together = axes == list(range(axes[0], axes[-1] + 1))
        self.order = list(range(len(x.shape))) if together else axes + others
        self.axis = axes[0] if together else 0
        self.permuted = x if together else ops.Permute(self.order)(x)
        sizes, rest = [x.shape[axis] for axis in axes], [x.shape[axis] for axis in others]
        self.rows = reshape(self.permuted, [*rest[: self.axis], prod(sizes), *rest[self.axis :]])
        self.index: Any = None
        for index, size in zip(filter(None, indices), sizes, strict=True):
            if len(axes) > 1:  # joined into one, an index can no longer count from its own end
                x.draft.apply(CheckIndex(size, -size), index)
                index = ops.Where()(ops.Compare("lt")(index, 0), ops.Add()(index, size), index)
            self.index = index if self.index is None else ops.Add(size)(index, self.index)
        self.shape = (*rest[: self.axis], *self.index.shape, *rest[self.axis :])

    def get(self) -> Any:
        return ops.IndexSelect(self.axis)(self.rows, self.index)

    def put(self, values: Value, adds: bool) -> Any:
        extra = max(len(values.shape) - len(self.shape), 0)
        values = expand(reshape(cast_to(values, self.rows.dtype), values.shape[extra:]), self.shape)
        rows = index_update(self.rows, self.axis, self.index, values, adds)
        return ops.Permute(inverse(self.order))(reshape(rows, self.permuted.shape))
