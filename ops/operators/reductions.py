"""Reductions over any axes, and running sums. 16-bit values are summed in float32."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, ClassVar, NamedTuple

from npusim.base.errors import ArgumentError, whole
from npusim.isa.dtypes import canonical
from npusim.isa.spec import ceil_div

from ..kernels.compiler import int64, maths
from ..kernels.compiler.expr import Expr, identity, where
from ..kernels.strides import Sizes
from .arguments import Ints, axes_of, flag, ints, number
from .op import Call, Value
from .vector_op import VectorOp

_SCAN_ROW = 64  # elements after the axis that are worth a burst
_SCAN_BLOCK = 8  # a running sum is one masked reduction up to this length, and in blocks beyond
_MANY_SCANS = 32  # that are worth transposing, to run side by side


class Moments(NamedTuple):
    mean: Expr
    centred: Expr
    squares: Expr  # the sum of those of `centred`


def moments(x: Expr, axes: Sizes) -> Moments:
    """In two passes. A float32 mean is no more exact than x, so the second also takes its error."""
    mean = x.mean(axes)
    centred = x - mean
    squares = (centred * centred).sum(axes)
    if x.dtype != "float32":
        return Moments(mean, centred, squares)
    error = centred.mean(axes)
    squares = maths.maximum(squares - error * error * x.count(axes), 0.0)
    return Moments(mean + error, centred - error, squares)


@dataclass(frozen=True)
class Reduction(VectorOp):
    """Over `axes`, or over all for None."""

    axes: Ints | None = None
    keepdims: bool = False

    def __post_init__(self) -> None:
        axes = None if self.axes is None else ints("axes", self.axes, None)
        self._set(axes=axes, keepdims=flag("keepdims", self.keepdims))

    def over(self, x: Expr) -> Sizes:
        return tuple(range(x.rank)) if self.axes is None else axes_of("axes", self.axes, x.shape)

    def reduce(self, x: Expr, axes: Sizes) -> Expr:
        raise NotImplementedError

    def compute(self, x: Expr) -> Expr:
        axes = self.over(x)
        result = self.reduce(x, axes)
        kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
        return result if self.keepdims else result.reshape(kept)

    def beside(self, result: Expr, x: Expr) -> Expr:
        """A result, with the reduced axes back so that it broadcasts against x."""
        axes = self.over(x)
        return result.reshape([1 if axis in axes else n for axis, n in enumerate(x.shape)])

    def _require_elements(self, x: Expr, axes: Sizes) -> None:
        if not x.count(axes):
            raise ArgumentError(
                f"axes {axes} of shape {x.shape} are empty, so {self.label} has none"
            )


@dataclass(frozen=True)
class ReduceSum(Reduction):
    """As numpy.sum, on the axes as the spec has them. The result is plain."""

    _takes = "as stored"
    dtype: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(dtype=None if self.dtype is None else canonical(self.dtype))

    def reduce(self, x: Expr, axes: Sizes) -> Expr:
        dtype = self.dtype or (x.dtype if x.is_float else "int64")
        if "float" in dtype:
            return x.to("float32").sum(axes).to(dtype)
        return x.to(dtype).sum(axes).to(dtype)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return self.beside(dy, x)


@dataclass(frozen=True)
class ReduceMean(Reduction):
    def reduce(self, x: Expr, axes: Sizes) -> Expr:
        return x.mean(axes).to(x.dtype if x.is_float else "float32")

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return self.beside(dy, x) / x.count(self.over(x))


@dataclass(frozen=True)
class ReduceProduct(Reduction):
    """Of floats."""

    def reduce(self, x: Expr, axes: Sizes) -> Expr:
        return x._reduce("prod", axes).to(x.dtype)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        axes, is_zero = self.over(x), x.eq(0).to("float32")
        factors = x + is_zero
        others = factors._reduce("prod", axes) / factors
        return where(is_zero.sum(axes) > is_zero, 0.0, others) * self.beside(dy, x)


@dataclass(frozen=True)
class ReduceVariance(Reduction):
    """The squared deviations, over their count less `correction`."""

    correction: float = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(correction=number("correction", self.correction))

    def reduce(self, x: Expr, axes: Sizes) -> Expr:
        variance = moments(x, axes).squares / max(x.count(axes) - self.correction, 0)
        return variance.to(x.dtype if x.is_float else "float32")

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        axes = self.over(x)
        scale = self.beside(dy, x) * 2.0 / max(x.count(axes) - self.correction, 0)
        return moments(x, axes).centred * scale


@dataclass(frozen=True)
class ReduceMax(Reduction):
    """Ties share the gradient evenly."""

    def reduce(self, x: Expr, axes: Sizes) -> Expr:
        self._require_elements(x, axes)
        return x.max(axes).to(x.dtype)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        chosen = x.eq(self.beside(y, x)).to("float32")
        return chosen * (self.beside(dy, x) / chosen.sum(self.over(x)))


@dataclass(frozen=True)
class ReduceMin(ReduceMax):
    def reduce(self, x: Expr, axes: Sizes) -> Expr:
        self._require_elements(x, axes)
        return x.min(axes).to(x.dtype)


@dataclass(frozen=True)
class ReduceAny(Reduction):
    def reduce(self, x: Expr, axes: Sizes) -> Expr:
        return x.to("bool").to("float32").max(axes) > 0


@dataclass(frozen=True)
class ReduceAll(Reduction):
    def reduce(self, x: Expr, axes: Sizes) -> Expr:
        return x.to("bool").to("float32").min(axes) > 0


@dataclass(frozen=True)
class ArgMax(Reduction):
    """The place of the first largest element or NaN, counted through the reduced axes."""

    def extreme(self, x: Expr, axes: Sizes) -> Expr:
        return x.max(axes)

    def reduce(self, x: Expr, axes: Sizes) -> Expr:
        self._require_elements(x, axes)
        count = x.count(axes)
        places = maths.iota(count).reshape([n if a in axes else 1 for a, n in enumerate(x.shape)])
        unless_nan = where(x.ne(x), places, count) if x.is_float else count
        return where(x.eq(self.extreme(x, axes)), places, unless_nan).min(axes).to("int64")


@dataclass(frozen=True)
class ArgMin(ArgMax):
    def extreme(self, x: Expr, axes: Sizes) -> Expr:
        return x.min(axes)


@dataclass(frozen=True)
class IntegerMatMul(VectorOp):
    """As sums of products on the vector unit, since the cube takes no integers."""

    inputs = ("a", "b")
    outputs = ("c",)

    def compute(self, a: Expr, b: Expr) -> Expr:
        rows, columns = a.reshape((*a.shape, 1)), b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
        sums = (rows * columns).sum(-2)
        return sums.to(a.dtype).reshape((*sums.shape[:-2], b.shape[-1]))


@dataclass(frozen=True)
class CumSum(VectorOp):
    """Running sums along an axis; from its end if `reverse`. Integers give int64.

    With `wraps` they give int32, which takes a fraction of the instructions.
    """

    axis: int
    reverse: bool = False
    wraps: bool = False
    _fold: ClassVar[str] = "sum"

    def __post_init__(self) -> None:
        self._set(axis=whole("axis", self.axis, None), reverse=flag("reverse", self.reverse))
        self._set(wraps=flag("wraps", self.wraps))

    def compute(self, x: Expr) -> Expr:
        dtype, shape = (
            x.dtype if x.is_float else "int32" if self.wraps else "int64",
            x.shape or (1,),
        )
        (axis,) = axes_of("axis", self.axis, shape)
        if not x.size:
            return x.to(dtype)
        rows = x.reshape((prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])))
        is_narrow = x.is_float or not self.wraps and int64.magnitude(x) * shape[axis] < 2**31
        before, length, after = rows.shape
        # With the axis outermost, the rows that are gathered and added are long.
        turns = after < _SCAN_ROW and before >= _MANY_SCANS
        if turns:
            rows = rows.permute((1, 0, 2)).dense().reshape((1, length, before * after))
        sums = self._scan(rows if is_narrow else rows.to(dtype), True, dtype)
        if turns:
            sums = sums.reshape((length, before, after)).permute((1, 0, 2)).dense()
        return sums.reshape(x.shape)

    def _scan(self, x: Expr, inclusive: bool, dtype: str) -> Expr:
        """Along the middle of three axes."""
        (before, length, after), fold = x.shape, self._fold
        neutral = identity(fold, x.wide().dtype)
        blocks = ceil_div(length, _SCAN_BLOCK)
        width = ceil_div(length, blocks)
        if blocks * width > length:
            places = maths.iota(blocks * width).reshape((1, blocks * width, 1))
            x = where(places < length, x.take(1, maths.minimum(places, length - 1)), neutral)
        terms = x.reshape((before, blocks, 1, width, after))
        at, source = (maths.positions((1, 1, width, width, 1), axis) for axis in (2, 3))
        source, at = (at, source) if self.reverse else (source, at)
        sums = where(source <= at if inclusive else source < at, terms, neutral)._reduce(fold, 3)
        if blocks > 1:
            totals = terms._reduce(fold, 3).reshape((before, blocks, after))
            earlier = self._scan(totals, False, totals.dtype).reshape((before, blocks, 1, 1, after))
            sums = sums + earlier if fold == "sum" else sums * earlier
        return sums.to(dtype).reshape((before, blocks * width, after)).slice(1, 0, length)

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return [replace(self, reverse=not self.reverse)(call.dy[0])]


@dataclass(frozen=True)
class CumProduct(CumSum):
    """Running products of floats. It has no gradient: PyTorch's is made of other ops."""

    _fold = "prod"

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return VectorOp.gradient(self, call)
