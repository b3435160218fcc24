"""Max pools beyond the 2-D kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from ..kernels.compiler import maths
from ..kernels.compiler.expr import Expr, identity, where
from ..kernels.strides import Sizes
from .basic import Fill
from .copies import Reshape
from .indexing import Scatter
from .op import Call, Value
from .pooling import MaxPool
from .vector_op import VectorOp


@dataclass(frozen=True)
class WindowMax(VectorOp):
    """A max pool of any rank and dilation, with each maximum's place in its plane, by gathers."""

    inputs = ("x",)
    outputs = ("y", "places")
    size: Sizes
    kernel_size: Sizes
    stride: Sizes
    before: Sizes
    dilation: Sizes

    def compute(self, x: Expr) -> Any:
        rank, sizes = len(self.size), x.shape[x.rank - len(self.size) :]
        places: Any = 0
        inside: Any = 1.0
        for axis, n in enumerate(sizes):
            shape = (*self.size, *self.kernel_size)
            at = maths.positions(shape, axis) * self.stride[axis] - self.before[axis]
            at = at + maths.positions(shape, rank + axis) * self.dilation[axis]
            places, inside = at + places * n, where(at.eq(maths.clamp(at, 0, n - 1)), inside, 0.0)
        # With the planes innermost, each index fetches a long row.
        count, grid = prod(x.shape[:-rank]), (prod(self.size), prod(self.kernel_size), 1)
        rows = x.reshape((count, 1, prod(sizes))).permute((2, 1, 0)).dense()
        places = where(inside.ne(0), places, -1).reshape(grid)
        taps = where(places < 0, identity("max", x.wide().dtype), rows.take(0, places))
        largest = taps.max(1)
        found = where((taps.eq(largest) | taps.ne(taps)) & (places >= 0), places, 2**31 - 1).min(1)
        results = (largest.to(x.dtype), found.to("int64"))
        shape = (*x.shape[:-rank], *self.size)
        return [result.permute((2, 1, 0)).reshape(shape) for result in results]

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return [unpool(call.dy[0], call.y[1], call.x[0].shape, len(self.size))]


def unpool(dy: Value, places: Value, shape: Sizes, rank: int) -> Any:
    """Add each gradient at its place in its plane."""
    planes = prod(shape[:-rank])
    flat = Reshape((planes, prod(dy.shape[-rank:])))
    (zeros,) = dy.draft.apply(Fill((planes, prod(shape[-rank:])), 0, dy.dtype))
    return Reshape(shape)(Scatter(1, True)(zeros, flat(places), flat(dy)))


def pool_by_planes(x: Value, kernel: Sizes, stride: Sizes, pads: Sizes) -> Any:
    """An undilated max pool on the 2-D kernel: a 3-D one pools each slice, and then the depth.

    x has a batch and channels. `pads` has the begin and the end of each axis.
    """
    (batch, channels, *sizes), rank = x.shape, len(kernel)
    if rank == 2 and batch > 1 and 0 < 2 * channels <= x.spec.c0:
        # The lanes go along the channels, so the batch's planes fill those that would be padding.
        y = pool_by_planes(Reshape((1, batch * channels, *sizes))(x), kernel, stride, pads)
        return Reshape((batch, channels, *y.shape[2:]))(y)
    if rank == 2:
        return MaxPool(kernel, stride, pads)(x)[0]
    if rank == 1:
        row = Reshape((batch, channels, 1, *sizes))(x)
        y = pool_by_planes(row, (1, *kernel), (1, *stride), (0, 0, *pads))
        return Reshape((batch, channels, y.shape[3]))(y)
    slices = Reshape((batch, channels * sizes[0], *sizes[1:]))(x)
    y = pool_by_planes(slices, kernel[1:], stride[1:], pads[2:])
    columns = Reshape((batch, channels, sizes[0], prod(y.shape[2:])))(y)
    deep = pool_by_planes(columns, (kernel[0], 1), (stride[0], 1), (*pads[:2], 0, 0))
    return Reshape((*deep.shape[:3], *y.shape[2:]))(deep)
