"""Reading and writing by index. The scalar unit reads each index and starts a burst for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil, prod
from typing import Any

from npusim.base.errors import ArgumentError, whole
from npusim.isa.dtypes import FLOATS, canonical
from npusim.isa.spec import TensorSpec, logical_shape

from ..kernels.compiler import maths, one_hot
from ..kernels.compiler.access import access
from ..kernels.compiler.expr import Expr, as_index, full, load, where
from ..kernels.compiler.partition import Target, evaluate, in_gm, read, write
from ..kernels.compiler.row_padding import row_padding
from ..kernels.lowering import Lowering
from ..kernels.tensor import Tensor
from .arguments import axes_of, flag, number
from .basic import cast_like
from .checks import CheckIndex
from .copies import Expand, Reshape, zeros_like
from .op import Call, Check, Op, Value
from .vector_op import VectorOp


def _require_index(dtype: str) -> None:
    if dtype in FLOATS or dtype == "bool":
        raise ArgumentError(f"index is {dtype}, but must be an integer type")


def _in_range(x: TensorSpec, axis: int, from_end: bool = True) -> Mapping[int, Check]:
    """For an op whose second input indexes an axis of x."""
    shape = logical_shape(x)
    size = shape[axes_of("axis", axis, shape)[0]]
    return {1: CheckIndex(size, -size * from_end)}


def _within(shape: Sequence[int], index: Sequence[int], axis: int) -> None:
    if len(index) != len(shape) or any(
        n > most for place, (n, most) in enumerate(zip(index, shape, strict=True)) if place != axis
    ):
        raise ArgumentError(
            f"index has shape {tuple(index)}, but must have the axes of {tuple(shape)}, and be no "
            f"larger but for axis {axis}"
        )


@dataclass(frozen=True)
class Gather(VectorOp):
    """As torch.gather."""

    inputs = ("x", "index")
    outputs = ("y",)
    axis: int

    def __post_init__(self) -> None:
        self._set(axis=whole("axis", self.axis, None))

    def compute(self, x: Expr, index: Expr) -> Expr:
        (axis,) = axes_of("axis", self.axis, x.shape)
        _require_index(index.dtype)
        _within(x.shape, index.shape, axis)
        for other, size in enumerate(index.shape):
            x = x if other == axis else x.slice(other, 0, size)
        return x.take(axis, index, checked=True)

    def requires(self, x: TensorSpec, index: TensorSpec) -> Mapping[int, Check]:
        return _in_range(x, self.axis)

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return [Scatter(self.axis, True)(zeros_like(call.x[0]), call.x[1], call.dy[0]), None]


@dataclass(frozen=True)
class IndexSelect(VectorOp):
    """As numpy.take: the index's axes take the place of `axis`."""

    inputs = ("x", "index")
    outputs = ("y",)
    axis: int = 0

    def __post_init__(self) -> None:
        self._set(axis=whole("axis", self.axis, None))

    def compute(self, x: Expr, index: Expr) -> Expr:
        return _slices(x, self.axis, index, from_end=True)

    def requires(self, x: TensorSpec, index: TensorSpec) -> Mapping[int, Check]:
        return _in_range(x, self.axis)

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return [index_update(zeros_like(call.x[0]), self.axis, call.x[1], call.dy[0], True), None]


def _slices(x: Expr, axis: int, index: Expr, from_end: bool) -> Expr:
    (axis,) = axes_of("axis", axis, x.shape)
    _require_index(index.dtype)
    before, after, rank = x.shape[:axis], x.shape[axis + 1 :], max(index.rank, 1)
    rows = x.reshape((*before, x.shape[axis], *[1] * (rank - 1), *after))
    places = index.reshape((*[1] * axis, *(index.shape or (1,)), *[1] * len(after)))
    return rows.take(axis, places, from_end, checked=True).reshape((*before, *index.shape, *after))


def index_update(base: Value, axis: int, index: Value, source: Value, adds: bool) -> Any:
    """Put or add the slices of `source` where IndexSelect would have taken them from."""
    axis, count = axis % len(base.shape), prod(index.shape)
    shape = (*base.shape[:axis], count, *base.shape[axis + 1 :])
    places = Reshape([count if a == axis else 1 for a in range(len(shape))])(index)
    return Scatter(axis, adds)(base, Expand(shape)(places), Reshape(shape)(source))


@dataclass(frozen=True)
class Embedding(VectorOp):
    """Rows of a table. That of `padding_idx` gets no gradient.

    A negative index is an error, as in PyTorch; with `from_end` it counts back, as in ONNX.
    """

    inputs = ("weight", "index")
    outputs = ("y",)
    padding_idx: int | None = None
    from_end: bool = False

    def __post_init__(self) -> None:
        self._set(from_end=flag("from_end", self.from_end))

    def compute(self, weight: Expr, index: Expr) -> Expr:
        return _slices(weight, 0, index, self.from_end)

    def requires(self, weight: TensorSpec, index: TensorSpec) -> Mapping[int, Check]:
        return _in_range(weight, 0, self.from_end)

    def gradient(self, call: Call) -> Sequence[Value | None]:
        weight, index = call.x
        return [EmbeddingGrad(weight.shape[0], self.padding_idx)(call.dy[0], index), None]


@dataclass(frozen=True)
class EmbeddingGrad(Op):
    inputs = ("dy", "index")
    outputs = ("dw",)
    _takes = "views"
    rows: int
    padding_idx: int | None = None

    def infer(self, dy: TensorSpec, index: TensorSpec) -> Sequence[TensorSpec]:
        return [TensorSpec((self.rows, *logical_shape(dy)[len(index.shape) :]), dy.dtype)]

    def _lower(self, lowering: Lowering, dy: Tensor, index: Tensor) -> Sequence[Tensor]:
        (spec,), count = self.infer(dy.spec, index.spec), prod(index.shape)
        places = read(index).reshape((count, *[1] * (len(spec.shape) - 1)))
        values = read(dy).reshape((count, *spec.shape[1:]))
        if self.padding_idx is not None:
            values = where(places.eq(self.padding_idx % self.rows), 0.0, values)
        start = full(spec.shape, 0, spec.dtype)
        return [_scattered(lowering, self.label, start, Target(dy, 0, places, True), values)]


@dataclass(frozen=True)
class Scatter(Op):
    """As torch.scatter, or with `adds` as torch.scatter_add. 16-bit sums are kept in float32."""

    inputs = ("base", "index", "source")
    outputs = ("y",)
    _takes = "views"
    _updates = True
    axis: int
    adds: bool = False

    def __post_init__(self) -> None:
        self._set(axis=whole("axis", self.axis, None), adds=flag("adds", self.adds))

    @property
    def label(self) -> str:
        return "ScatterAdd" if self.adds else "Scatter"

    def infer(
        self, base: TensorSpec, index: TensorSpec, source: TensorSpec
    ) -> Sequence[TensorSpec]:
        shape, places = logical_shape(base), logical_shape(index)
        _require_index(index.dtype)
        _within(shape, places, axes_of("axis", self.axis, shape)[0])
        if logical_shape(source) != places:
            raise ArgumentError(f"source has shape {source.shape}, but index has {index.shape}")
        return [TensorSpec(shape, base.dtype)]

    def requires(self, base: TensorSpec, *_: TensorSpec) -> Mapping[int, Check]:
        return _in_range(base, self.axis)

    def _lower(self, lowering: Lowering, base: Tensor, index: Tensor, source: Tensor) -> Any:
        self.infer(base.spec, index.spec, source.spec)
        axis = self.axis % len(base.shape)
        if one_hot.is_quicker(lowering.chip, base, axis, index):
            values = one_hot.scattered(read(base), axis, read(index), read(source), self.adds)
            return evaluate(lowering, self.label, [values])
        target = Target(base, axis, read(index), self.adds)
        return [_scattered(lowering, self.label, read(base), target, read(source))]

    def gradient(self, call: Call) -> Sequence[Value | None]:
        (_, index, source), (dy,) = call.x, call.dy
        by_base = dy if self.adds else self(dy, index, zeros_like(source))
        return [by_base, None, cast_like(Gather(self.axis)(dy, index), source)]


def _scattered(lowering: Lowering, name: str, start: Expr, target: Target, values: Expr) -> Tensor:
    """A tensor that begins as `start`, and takes the values in the way that `target` says."""
    assert target.places is not None
    if found := _in_padded_rows(lowering, name, start, target, values):
        return found
    dtype = start.wide().dtype if target.adds else start.dtype
    reused = lowering.overwritten(target.tensor) if dtype == start.dtype else None
    result = part = reused or lowering.new(TensorSpec(start.shape, dtype))
    if not reused:
        write(lowering, "TensorMove", start.to(dtype), Target(result))
    for axis, size in enumerate(values.shape):
        part = part if axis == target.axis else part.sliced(axis, range(size))
    index = as_index(target.places)
    if dtype == "int64" and target.adds:  # a view that repeats its values would be spread in UB
        values = values.to(dtype).dense()
    if values.size and not start.size:
        raise ArgumentError(f"axis {target.axis} of {start.shape} is empty, so no index fits it")
    write(lowering, name, values.to(dtype), target._replace(tensor=part, places=index))
    if dtype == start.dtype:
        return result
    return evaluate(lowering, "Cast", [read(result).to(start.dtype)])[0]


def _in_padded_rows(
    lowering: Lowering, name: str, start: Expr, target: Target, values: Expr
) -> Tensor | None:
    """The same with rows of whole blocks, if that is quicker."""
    assert target.places is not None
    index, spec = in_gm(target.places), TensorSpec(start.shape, start.dtype)
    if not index or not start.size or not values.size or values.dtype != start.dtype:
        return None
    padding = row_padding(lowering.chip, spec, target.axis, index, values.shape, copies=2)
    if not padding:
        return None

    def padded(rows: Expr) -> Expr:
        source = in_gm(rows)
        if not source or not padding.can_pad(lowering.chip, source):
            source = access(dense := lowering.new(TensorSpec(rows.shape, rows.dtype)))
            write(lowering, "TensorMove", rows, Target(dense))
        return read(padding.padded(lowering, source))

    wide = Target(Tensor("padded", spec), target.axis, load(padding.indices(index)), target.adds)
    result = _scattered(lowering, name, padded(start), wide, padded(values))
    return padding.unpadded(lowering, result, start.shape)


@dataclass(frozen=True)
class Arange(VectorOp):
    inputs = ()
    start: float
    stop: float
    step: float = 1
    dtype: Any = "int64"

    def __post_init__(self) -> None:
        for name in ("start", "stop", "step"):
            self._set(**{name: number(name, getattr(self, name), -(2**63), 2**63)})
        if not self.step:
            raise ArgumentError("step is 0, but must be any other number")
        self._set(dtype=canonical(self.dtype))

    def compute(self) -> Expr:
        exact = isinstance(self.start + self.stop + self.step, int)
        span = self.stop - self.start
        count = -(-span // self.step) if exact else ceil(span / self.step)
        places = maths.iota(whole("the length", max(count, 0), 0, 2**31))
        if exact and max(abs(self.start), abs(self.stop), abs(span)) >= 2**31:
            places = places.to("int64")
        return (places * self.step + self.start).to(self.dtype)
