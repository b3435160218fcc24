"""Views, and the copies that are their gradients.

A view launches nothing, unless the strides cannot give it or the tensor is fractal.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any

from npusim.base.errors import ArgumentError, shown, whole
from npusim.isa.spec import TensorSpec, logical_shape

from ..kernels import library
from ..kernels.compiler import maths
from ..kernels.compiler.expr import Expr, broadcast, full, where
from ..kernels.compiler.joining import assemble, concatenate, copy
from ..kernels.compiler.partition import Target, read, write
from ..kernels.compiler.shuffling import Piece, shuffled
from ..kernels.lowering import Lowering
from ..kernels.strides import inverse, ordered_strides, reshaped_strides
from ..kernels.tensor import Tensor
from .arguments import (
    Ints,
    Padding,
    as_tuple,
    axes_of,
    ints,
    number,
    pad_pairs,
    padding,
    permutation,
    sliced,
)
from .basic import Fill, cast_like
from .op import Call, Op, Recorder, Value
from .reductions import ReduceSum
from .vector_op import result_type


class View(Op):
    _takes = "views"

    def views(self, a: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError

    def infer(self, spec: TensorSpec) -> Sequence[TensorSpec | None]:
        dense = Tensor("", TensorSpec(logical_shape(spec), spec.dtype))
        return [view.spec for view in self.views(dense)]

    def _lower(self, lowering: Lowering, a: Tensor) -> Sequence[Tensor]:
        return self.views(library.plain(lowering, a))


@dataclass(frozen=True)
class Reshape(View):
    """One size may be -1."""

    shape: Ints

    def __post_init__(self) -> None:
        self._set(shape=as_tuple(ints("shape", self.shape, -1)))

    def sizes(self, old: Sequence[int]) -> list[int]:
        given, total = as_tuple(self.shape), prod(old)
        known = abs(prod(given))
        sizes = [total // known if n == -1 and known else n for n in given]
        if prod(sizes) != total or given.count(-1) > 1 or -1 in sizes:
            raise ArgumentError(f"shape is {given}, but must hold the {total} elements of {old}")
        return sizes

    def views(self, a: Tensor) -> Sequence[Tensor]:
        sizes = self.sizes(a.shape)
        strides = reshaped_strides(a.shape, a.steps, sizes)
        return [] if strides is None else [a.strided(sizes, strides)]

    def _lower(self, lowering: Lowering, a: Tensor) -> Sequence[Tensor]:
        if tuple(self.sizes(a.shape)) == a.shape:
            return [a]
        a = library.plain(lowering, a)
        return self.views(a) or self.views(library.dense(lowering, a))

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return [Reshape(call.x[0].shape)(call.dy[0])]


@dataclass(frozen=True)
class Permute(View):
    order: Sequence[int]

    def __post_init__(self) -> None:
        self._set(order=as_tuple(ints("order", self.order, None)))

    def views(self, a: Tensor) -> Sequence[Tensor]:
        return [a.permuted(permutation("order", self.order, a.shape))]

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return [Permute(inverse(permutation("order", self.order, call.x[0].shape)))(call.dy[0])]


@dataclass(frozen=True)
class Expand(View):
    """Broadcast to a shape."""

    shape: Ints

    def __post_init__(self) -> None:
        self._set(shape=as_tuple(ints("shape", self.shape, 0)))

    def views(self, a: Tensor) -> Sequence[Tensor]:
        shape = broadcast(a.shape, as_tuple(self.shape))
        strides = [step if size != 1 else 0 for size, step in zip(a.shape, a.steps, strict=True)]
        return [a.strided(shape, [0] * (len(shape) - len(strides)) + strides)]

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return [summed_to(call.dy[0], call.x[0].shape)]


@dataclass(frozen=True)
class Slice(View):
    """As a[start:stop:step] along one axis, with a step of 1 or more."""

    axis: int
    start: int | None = None
    stop: int | None = None
    step: int = 1

    def __post_init__(self) -> None:
        self._set(**sliced(self.axis, self.start, self.stop, self.step))

    def views(self, a: Tensor) -> Sequence[Tensor]:
        (axis,) = axes_of("axis", self.axis, a.shape)
        return [a.sliced(axis, range(a.shape[axis])[self.start : self.stop : self.step])]

    def gradient(self, call: Call) -> Sequence[Value | None]:
        scatter = SliceScatter(self.axis, self.start, self.stop, self.step)
        return [scatter(zeros_like(call.x[0]), call.dy[0])]


@dataclass(frozen=True)
class Split(View):
    """Consecutive parts of these sizes."""

    outputs = ("first", "part")
    sizes: Sequence[int]
    axis: int = 0

    def __post_init__(self) -> None:
        self._set(sizes=as_tuple(ints("sizes", self.sizes, 0)), axis=whole("axis", self.axis, None))

    def views(self, a: Tensor) -> Sequence[Tensor]:
        (axis,) = axes_of("axis", self.axis, a.shape)
        if sum(self.sizes) != a.shape[axis]:
            raise ArgumentError(f"sizes is {shown(self.sizes)}, but must add up to {a.shape[axis]}")
        ends = zip(self.sizes, accumulate(self.sizes), strict=True)
        return [a.sliced(axis, range(end - size, end)) for size, end in ends]

    def gradient(self, call: Call) -> Sequence[Value | None]:
        parts = (zeros_like(y) if dy is None else dy for y, dy in zip(call.y, call.dy, strict=True))
        return [Concat(self.axis)(*parts)]


@dataclass(frozen=True)
class Strided(View):
    """Any view of a dense tensor, by strides and an offset in elements."""

    _takes = "dense"
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int = 0

    def views(self, a: Tensor) -> Sequence[Tensor]:
        last = self.offset + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))
        if prod(self.shape) and (min((self.offset, *self.strides)) < 0 or last >= prod(a.shape)):
            raise ArgumentError(f"strides {self.strides} reach outside a tensor of {a.shape}")
        return [a.strided(self.shape, self.strides, self.offset)]


@dataclass(frozen=True)
class Roll(Op):
    """As numpy.roll along one axis."""

    shift: int
    axis: int

    def __post_init__(self) -> None:
        self._set(shift=whole("shift", self.shift, None), axis=whole("axis", self.axis, None))

    def expand(self, a: Value) -> Any:
        size = a.shape[axes_of("axis", self.axis, a.shape)[0]]
        moved = self.shift % max(size, 1)
        return Concat(self.axis)(*reversed(Split((size - moved, moved), self.axis)(a)))

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return [Roll(-self.shift, self.axis)(call.dy[0])]


def summed_to(gradient: Value, shape: Sequence[int]) -> Any:
    """Undo a broadcast from `shape`."""
    if gradient.shape == tuple(shape):
        return gradient
    sizes = (1,) * (len(gradient.shape) - len(shape)) + tuple(shape)
    axes = [axis for axis, size in enumerate(sizes) if size != gradient.shape[axis]]
    return Reshape(shape)(ReduceSum(axes)(gradient) if axes else gradient)


def zeros(draft: Recorder, spec: TensorSpec) -> Any:
    """As a view of one, so that no kernel writes them only for another to read."""
    return Expand(spec.shape)(*draft.apply(Fill((), 0, spec.dtype)))


def zeros_like(model: Value) -> Any:
    return zeros(model.draft, model.spec)


def _ordered_like(lowering: Lowering, spec: TensorSpec, model: Tensor) -> Tensor:
    """A new tensor: channels last if the model is."""
    last = model.strides is not None and len(model.shape) in (4, 5) and model.steps[1] == 1
    return _in_order(lowering, spec, (0, *range(2, len(spec.shape)), 1) if last else None)


def _in_order(lowering: Lowering, spec: TensorSpec, order: Sequence[int] | None) -> Tensor:
    if order is None:
        return lowering.new(spec)
    return lowering.new(spec).strided(spec.shape, ordered_strides(spec.shape, order))


@dataclass(frozen=True)
class Contiguous(Op):
    """A dense copy, with its axes in `order` in memory, the outermost first."""

    _takes = "views"
    order: Sequence[int] | None = None

    def __post_init__(self) -> None:
        self._set(order=None if self.order is None else as_tuple(ints("order", self.order, 0)))

    def infer(self, spec: TensorSpec) -> Sequence[TensorSpec | None]:
        return [TensorSpec(logical_shape(spec), spec.dtype)]

    def _lower(self, lowering: Lowering, a: Tensor) -> Sequence[Tensor]:
        if a.spec.is_fractal and lowering.fractal:  # a graph compiler would drop the copy
            return [a]
        order = None if self.order is None else permutation("order", self.order, a.shape)
        result = _in_order(lowering, TensorSpec(a.shape, a.dtype), order)
        copy(lowering, self.label, a, result)
        return [result]

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return call.dy


@dataclass(frozen=True)
class Concat(Op):
    variadic = True
    _takes = "views"
    axis: int = 0

    def __post_init__(self) -> None:
        self._set(axis=whole("axis", self.axis, None))

    def infer(self, *specs: TensorSpec) -> Sequence[TensorSpec]:
        shapes = [logical_shape(spec) for spec in specs]
        (axis,) = axes_of("axis", self.axis, shapes[0])
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
            raise ArgumentError(
                f"the shapes {shown(shapes)} must be equal but for axis {self.axis}"
            )
        joined = (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])
        return [TensorSpec(joined, result_type(*specs))]

    def _lower(self, lowering: Lowering, *parts: Tensor) -> Sequence[Tensor]:
        (spec,) = self.infer(*(part.spec for part in parts))
        joined, axis = _ordered_like(lowering, spec, parts[0]), self.axis % len(spec.shape)
        concatenate(lowering, self.label, [read(p).to(spec.dtype) for p in parts], axis, joined)
        return [joined]

    def gradient(self, call: Call) -> Sequence[Value | None]:
        parts = Split([x.shape[self.axis] for x in call.x], self.axis)(call.dy[0])
        return list(map(cast_like, parts, call.x))


@dataclass(frozen=True)
class Pad(Op):
    """`pads` has the begin and the end of every axis. Negative ones crop."""

    _takes = "views"
    pads: Padding
    value: float = 0

    def __post_init__(self) -> None:
        self._set(pads=padding("pads", self.pads, None), value=number("value", self.value))

    def infer(self, spec: TensorSpec) -> Sequence[TensorSpec]:
        old = logical_shape(spec)
        shape = tuple(map(sum, zip(old, *pad_pairs("pads", self.pads, len(old)), strict=True)))
        if min(shape, default=0) < 0:
            raise ArgumentError(f"pads is {self.pads}, which crops {old} to {shape}; crop less")
        return [TensorSpec(shape, spec.dtype)]

    def _lower(self, lowering: Lowering, a: Tensor) -> Sequence[Tensor]:
        (spec,), pairs = self.infer(a.spec), pad_pairs("pads", self.pads, len(a.shape))
        padded = _ordered_like(lowering, spec, a)

        def pieces(rest: Tensor) -> Iterator[Piece]:
            inside = read(a)
            for axis, before in enumerate(pairs[0]):
                size = spec.shape[axis]
                low, high = (min(max(at, 0), size) for at in (before, before + a.shape[axis]))
                for border in (rest.sliced(axis, part) for part in (range(low), range(high, size))):
                    yield full(border.shape, self.value, a.dtype), border
                rest = rest.sliced(axis, range(low, high))
                inside = inside.slice(axis, low - before, high - before)
            yield inside, rest

        borders = [border for side in pairs for border in enumerate(side)]
        assemble(lowering, self.label, padded, pieces, borders)
        return [padded]

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return [Pad([-pad for pad in as_tuple(self.pads)])(call.dy[0])]  # type: ignore[arg-type]


@dataclass(frozen=True)
class SliceScatter(Op):
    """`base`, with `part` in the place of its slice."""

    inputs = ("base", "part")
    _takes = "views"
    _updates = True
    axis: int
    start: int | None = None
    stop: int | None = None
    step: int = 1

    def __post_init__(self) -> None:
        self._set(**sliced(self.axis, self.start, self.stop, self.step))

    def infer(self, base: TensorSpec, part: TensorSpec) -> Sequence[TensorSpec]:
        (wanted,) = Slice(self.axis, self.start, self.stop, self.step).infer(base)
        assert wanted is not None
        if logical_shape(part) != wanted.shape:
            raise ArgumentError(f"part has shape {part.shape}, but the slice has {wanted.shape}")
        return [TensorSpec(logical_shape(base), base.dtype)]

    def _lower(self, lowering: Lowering, base: Tensor, part: Tensor) -> Sequence[Tensor]:
        self.infer(base.spec, part.spec)
        axis, places = self._places(base)
        if reused := _overwritten(lowering, base, part, axis, places):
            new = read(part).to(base.dtype)
            write(lowering, self.label, new, Target(reused.sliced(axis, places)))
            return [reused]
        return [self._copied(lowering, base, part)]

    def _places(self, base: Tensor) -> tuple[int, range]:
        axis = self.axis % len(base.shape)
        return axis, range(base.shape[axis])[self.start : self.stop : self.step]

    def _copied(self, lowering: Lowering, base: Tensor, part: Tensor) -> Tensor:
        (spec,), old, new = self.infer(base.spec, part.spec), read(base), read(part).to(base.dtype)
        axis, places = self._places(base)
        size, result = spec.shape[axis], lowering.new(spec)
        if self.step == 1 or len(places) < 2:
            start = min(places.start, size)
            parts = old.slice(axis, 0, start), new, old.slice(axis, start + len(places), size)
            concatenate(lowering, self.label, parts, axis, result)
        else:
            self._weave(lowering, old, new, axis, places, result)
        return result

    def _weave(
        self, lowering: Lowering, old: Expr, new: Expr, axis: int, places: range, result: Tensor
    ) -> None:
        """Each element of the part leads `step` of the result, but perhaps for the last."""
        size, start = old.shape[axis], places.start
        woven = min(len(places), (size - start) // self.step)
        middle = start + woven * self.step
        end = middle + len(places) - woven

        def pieces(target: Tensor) -> Iterator[Piece]:
            for low, high, values in (
                (0, start, old.slice(axis, 0, start)),
                (middle, end, new.slice(axis, woven, len(places))),
                (end, size, old.slice(axis, end, size)),
            ):
                yield values, target.sliced(axis, range(low, high))
            stretch = target.sliced(axis, range(start, middle))
            values = self._woven(old.slice(axis, start, middle), new.slice(axis, 0, woven), axis)
            yield values, stretch.split(axis, self.step)

        ends = [(axis, width) for width in (start, end - middle, size - end)]
        layers = [(old, result), (new, result.sliced(axis, places))]
        others = shuffled(lowering.chip, self.label, layers, result)
        assemble(lowering, self.label, result, pieces, ends, others)

    def _woven(self, old: Expr, new: Expr, axis: int) -> Expr:
        lead, trail = new.shape[: axis + 1], new.shape[axis + 1 :]
        old = old.reshape((*lead, self.step, *trail))
        leads = maths.positions(old.shape, axis + 1).eq(0)
        return where(leads, new.reshape((*lead, 1, *trail)), old).to(old.dtype)

    def gradient(self, call: Call) -> Sequence[Value | None]:
        taken = Slice(self.axis, self.start, self.stop, self.step)(call.dy[0])
        return [self(call.dy[0], zeros_like(taken)), cast_like(taken, call.x[1])]


def _overwritten(
    lowering: Lowering, base: Tensor, part: Tensor, axis: int, places: range
) -> Tensor | None:
    """The base, if the part should be written into it. `axis` is the last that is sliced."""
    itemsize, is_dense = base.spec.itemsize, places.step == 1 or len(places) < 2
    row = prod(base.shape[axis + 1 :]) * itemsize * (len(places) if is_dense else 1)
    # Short bursts repay themselves only if they are a small part of the base.
    is_cheap = max(row, lowering.chip.l2.line) * prod(part.shape) <= row * prod(base.shape)
    return lowering.overwritten(base) if is_cheap else None


@dataclass(frozen=True)
class BoxScatter(Op):
    """A SliceScatter along several axes. `box` has a start, a stop and a step for every axis."""

    inputs = ("base", "part")
    _takes = "views"
    _updates = True
    box: Sequence[Sequence[int]]

    def __post_init__(self) -> None:
        rows = self.box if isinstance(self.box, list | tuple) else [self.box]
        box = tuple(as_tuple(ints("box", row, 0)) for row in rows)
        if any(len(row) != 3 or not row[2] for row in box):
            raise ArgumentError(f"box is {shown(self.box)}, but must have a slice for each axis")
        self._set(box=box)

    @property
    def label(self) -> str:
        return "SliceScatter"

    def infer(self, base: TensorSpec, part: TensorSpec) -> Sequence[TensorSpec]:
        shape = logical_shape(base)
        kept = tuple(len(range(n)[slice(*row)]) for n, row in zip(shape, self.box, strict=False))
        if len(shape) != len(self.box) or logical_shape(part) != kept:
            raise ArgumentError(f"box is {self.box}, but base is {shape} and part {part.shape}")
        return [TensorSpec(shape, base.dtype)]

    def _lower(self, lowering: Lowering, base: Tensor, part: Tensor) -> Sequence[Tensor]:
        box = [range(n)[slice(*row)] for n, row in zip(base.shape, self.box, strict=True)]
        axes = [axis for axis, places in enumerate(box) if len(places) < base.shape[axis]] or [0]
        views = list(accumulate(axes, lambda x, axis: x.sliced(axis, box[axis]), initial=base))
        if _overwritten(lowering, base, part, axes[-1], box[axes[-1]]):
            write(lowering, self.label, read(part).to(base.dtype), Target(views[-1]))
            return [base]
        for axis, view in zip(axes[::-1], views[-2::-1], strict=True):
            part = SliceScatter(axis, *self.box[axis])._copied(lowering, view, part)
        return [part]
