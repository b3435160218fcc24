"""Expressions over tensors: element-wise maths, broadcasts, reductions and views.

Arithmetic is done in float32 if a float takes part, else in int64 if one does, else in int32. `to`
rounds to a stored type.
"""

import builtins
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from math import inf, prod
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from npusim.base.errors import ArgumentError, shown, whole
from npusim.isa.dtypes import FLOATS, SIZES, canonical

from ..strides import Sizes
from . import int64
from .access import Access

Like: TypeAlias = "Expr | float"
Axes = int | Sequence[int] | None
BIRTHS = count()  # numbers the nodes as they are made, which is a tile kernel's program order
_WITH_SCALAR = ("add", "mul", "max", "min")
_IDENTITIES: dict[str, dict[str, float]] = {
    "float32": {"sum": 0.0, "prod": 1.0, "max": -inf, "min": inf},
    "int32": {"sum": 0, "max": -(2**31), "min": 2**31 - 1},
    "int64": {"sum": 0, "max": -(2**63), "min": 2**63 - 1},
}
_NATIVE = ("float32", "int32")  # the types that the vector unit computes in


@dataclass(frozen=True)
class Permuted:
    order: Sizes

    def __call__(self, old: Access) -> Access | None:
        return old.permute(self.order)


@dataclass(frozen=True)
class Sliced:
    axis: int
    part: range

    def __call__(self, old: Access) -> Access | None:
        return old.slice(self.axis, self.part)


class Expr:
    """A node. `==` compares elements, so tell nodes apart with `is`, or in a set or a dict."""

    __array_ufunc__ = None  # NumPy leaves `array * expr` to us

    __slots__ = ("args", "born", "detail", "dtype", "op", "shape")

    def __init__(
        self, op: str, args: tuple["Expr", ...], shape: Sizes, dtype: str, detail: Any = None
    ) -> None:
        self.op = op
        self.args = args
        self.shape = shape
        self.dtype = dtype
        self.detail = detail
        self.born = next(BIRTHS)

    def __repr__(self) -> str:
        return f"<{self.dtype} expression of shape {self.shape}>"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    def wide(self) -> "Expr":
        """In the type that arithmetic on it is done in."""
        return self if self.dtype == "int64" else self.to("float32" if self.is_float else "int32")

    def to(self, dtype: str) -> "Expr":
        if dtype == self.dtype:
            return self
        if not isinstance(dtype, str) or dtype not in SIZES:
            return self.to(canonical(dtype, "the type"))
        if self.dtype == "int64":
            return int64.converted(self, dtype)
        if self.op == "const" and dtype in _NATIVE:
            return constant(self.detail, dtype)
        if self.op == "compare":
            kind = "int32" if dtype in ("int32", "int64") else "float32"
            return where(self, constant(1, kind), constant(0, kind)).to(dtype)
        if dtype == "bool":
            return self.ne(0)
        source = self
        if self.dtype not in _NATIVE and dtype not in _NATIVE:
            source = self.wide()
        if source.dtype == "int32" and dtype in FLOATS and dtype != "float32":
            source = source.to("float32")
        if source.is_float and self.dtype != "float16" and dtype in ("int8", "uint8"):
            source = source.to("int32")  # on its way through float16 it would be rounded
        if source.dtype == "int32" and dtype in ("int8", "uint8"):
            source = source & 0xFF  # on its way through float16 it could not wrap
        if source.is_float and dtype == "int32":
            source = source.to("float32")
        return Expr("cast", (source,), self.shape, dtype, "")

    def narrowed(self, dtype: str) -> "Expr":
        """One cast from float16 to an 8-bit integer, for whole numbers that it holds."""
        return Expr("cast", (self.to("float16"),), self.shape, dtype, "")

    def __add__(self, other: Like) -> "Expr":
        return binary("add", self, other)

    def __sub__(self, other: Like) -> "Expr":
        negates = not isinstance(other, Expr) and other != -(2**63)
        return self + -other if negates else binary("sub", self, other)

    def __rsub__(self, other: float) -> "Expr":
        return binary("sub", other, self)

    def __mul__(self, other: Like) -> "Expr":
        return binary("mul", self, other)

    def __truediv__(self, other: Like) -> "Expr":
        return binary("div", self.to("float32"), other)

    def __rtruediv__(self, other: float) -> "Expr":
        return binary("div", other, self.to("float32"))

    def __pow__(self, _: Like) -> "Expr":
        raise ArgumentError("an expression has no **; use maths.power(x, y)")

    def __mod__(self, _: Like) -> "Expr":
        raise ArgumentError(
            "an expression has no % or //; use maths.remainder or maths.floor_divide"
        )

    __rpow__, __floordiv__ = __pow__, __mod__

    def __neg__(self) -> "Expr":
        return 0 - self if self.dtype == "int64" else self * -1

    def __abs__(self) -> "Expr":
        if self.dtype == "int64":
            return where(self < 0, -self, self)
        return unary("abs", self.wide())

    def __round__(self, digits: int | None = None) -> "Expr":
        """Ties go to the even number."""
        scale = 10.0 ** (digits or 0)
        return rounded(self * scale, "nearest") / scale if digits else rounded(self, "nearest")

    __radd__, __rmul__ = __add__, __mul__

    def __and__(self, other: Like) -> "Expr":
        if self.dtype == "bool" and isinstance(other, Expr) and other.dtype == "bool":
            return (self.to("float32") * other).ne(0)
        return binary("and", self, other)

    def __or__(self, other: Like) -> "Expr":
        if self.dtype == "bool" and isinstance(other, Expr) and other.dtype == "bool":
            return (self.to("float32") + other).ne(0)
        return binary("or", self, other)

    def __xor__(self, other: Like) -> "Expr":
        if self.dtype == "bool" and isinstance(other, Expr) and other.dtype == "bool":
            return self.ne(other)
        return (self | other) - (self & other)

    def __invert__(self) -> "Expr":
        if self.dtype == "int64":
            return -1 - self
        return self.eq(0) if self.dtype == "bool" else unary("not", self.wide())

    def __lshift__(self, bits: int) -> "Expr":
        if self.dtype == "int64":
            return int64.shifted(self, bits, left=True)
        return unary("shl", self.wide(), bits)

    def __rshift__(self, bits: int) -> "Expr":
        if self.dtype == "int64":
            return int64.shifted(self, bits, left=False)
        return unary("shr", self.wide(), bits)

    def eq(self, other: Like) -> "Expr":
        return compare("eq", self, other)

    def ne(self, other: Like) -> "Expr":
        return compare("ne", self, other)

    def __eq__(self, other: object) -> Any:
        return self.eq(other) if isinstance(other, Expr | int | float) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return self.ne(other) if isinstance(other, Expr | int | float) else NotImplemented

    __hash__ = object.__hash__

    def __lt__(self, other: Like) -> "Expr":
        return compare("lt", self, other)

    def __le__(self, other: Like) -> "Expr":
        return compare("le", self, other)

    def __gt__(self, other: Like) -> "Expr":
        return compare("gt", self, other)

    def __ge__(self, other: Like) -> "Expr":
        return compare("ge", self, other)

    def __bool__(self) -> bool:
        raise ArgumentError("an expression has no value until it runs; use where(...), not if")

    def sum(self, axis: Axes = None) -> "Expr":
        """Over an axis, several, or all. They stay, with size 1."""
        return self._reduce("sum", axis)

    def max(self, axis: Axes = None) -> "Expr":
        return self._reduce("max", axis)

    def min(self, axis: Axes = None) -> "Expr":
        return self._reduce("min", axis)

    def argmax(self, axis: int) -> "Expr":
        """The place of the first largest element, or of the first NaN, in int32."""
        return self._place_of(self.max(axis), axis)

    def argmin(self, axis: int) -> "Expr":
        return self._place_of(self.min(axis), axis)

    def _place_of(self, extreme: "Expr", axis: int) -> "Expr":
        (own,), size = self._axes(whole("axis", axis, None)), self.shape[axis]
        shape = tuple(size if n == own else 1 for n in range(self.rank))
        places = Expr("table", (), shape, "int32", np.arange(size, dtype=np.int32).reshape(shape))
        places = places.to("float32") if size <= 2**24 else places  # floats compare on every chip
        found = where(self.eq(extreme), places, size)
        if self.is_float:
            found = where(self.eq(self), found, places)
        return found.min(axis).to("int32")

    def mean(self, axis: Axes = None) -> "Expr":
        return self.to("float32").sum(axis) / self.count(axis)

    def count(self, axes: Axes = None) -> int:
        return prod(self.shape[axis] for axis in self._axes(axes))

    def _axes(self, axes: Axes) -> Sizes:
        given = range(self.rank) if axes is None else (axes,) if isinstance(axes, int) else axes
        if self.rank and not all(-self.rank <= axis < self.rank for axis in given):
            raise ArgumentError(f"axis is {axes}, but shape {self.shape} has {self.rank} axes")
        return tuple(sorted(axis % self.rank for axis in given)) if self.rank else ()

    def _reduce(self, op: str, axes: Axes) -> "Expr":
        """Also "prod", of floats, which tile kernels lack."""
        source, over = self.wide(), self._axes(axes)
        shape = tuple(1 if axis in over else size for axis, size in enumerate(self.shape))
        if shape == self.shape:
            return source
        if not self.size:
            return constant(identity(op, source.dtype), source.dtype).expand(shape)
        if source.dtype == "int64":
            return int64.reduced(op, source, over)
        return Expr("reduce", (source,), shape, source.dtype, op)

    def expand(self, shape: Sequence[int]) -> "Expr":
        if tuple(shape) == self.shape:
            return self
        return Expr("expand", (self,), broadcast(self.shape, tuple(shape)), self.dtype)

    def reshape(self, shape: Sequence[int]) -> "Expr":
        if tuple(shape) == self.shape:
            return self
        if squeezed(shape) == squeezed(self.shape):
            source = self.args[0] if self.op == "squeeze" else self
            if source.shape == tuple(shape):
                return source
            return Expr("squeeze", (source,), tuple(shape), self.dtype)
        return self._view(shape, lambda old: old.reshape(shape))

    def permute(self, order: Sequence[int]) -> "Expr":
        if list(order) == sorted(order):
            return self
        return self._view([self.shape[axis] for axis in order], Permuted(tuple(order)))

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> "Expr":
        part, place = range(start, stop, step), axis % self.rank
        if part == range(self.shape[place]):
            return self
        shape = (*self.shape[:place], len(part), *self.shape[place + 1 :])
        return self._view(shape, Sliced(place, part))

    def dense(self) -> "Expr":
        """The same values, stored in the order of the axes."""
        return self._view(self.shape, Access.dense)

    def _view(self, shape: Sequence[int], change: Callable[[Access], Access | None]) -> "Expr":
        """Only what is in GM can be seen another way, so anything else is stored first."""
        return Expr("view", (self,), tuple(shape), self.dtype, change)

    @property
    def T(self) -> "Expr":
        if self.op == "compare":  # it is bits until something selects by it
            return self.to("float32").T.ne(0)
        return self.permute(range(self.rank)[::-1])

    def __getitem__(self, key: Any) -> "Expr":
        """By slices, ranges and whole numbers. Every axis stays."""
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) > self.rank:
            raise ArgumentError(f"{self} is given {len(keys)} indices")
        if self.op == "compare":
            return self.to("float32")[key].ne(0)
        found = self
        for axis, index in enumerate(keys):
            part = self._part(axis, index)
            is_rows = not axis and part.step == 1 and len(part) < self.shape[0]
            ends = part.start, part.stop, part.step
            found = found._rows(part) if is_rows else found.slice(axis, *ends)
        return found

    def _part(self, axis: int, index: Any) -> range:
        every = range(self.shape[axis])
        if isinstance(index, range | builtins.slice) and (index.step is None or index.step > 0):
            part = every[index.start : index.stop : index.step]
        elif hasattr(index, "__index__"):
            part = every[int(index) : int(index) + 1 or None]
        else:
            raise ArgumentError(
                f"an index of {self} is {shown(index)}, but must be a whole number, or a range or "
                "a slice that counts up"
            )
        if not part:
            raise ArgumentError(f"the index {index} leaves nothing of axis {axis} of {self}")
        return part

    def _rows(self, part: range) -> "Expr":
        """Those of a tile kernel's matmul leave L0C alone, as all of it may not fit UB."""
        if self.op == "cast" and self.args[0].op == "matmul" and not self.detail:
            return self.args[0]._rows(part).to(self.dtype)
        if self.op == "matmul":
            return Expr("rows", (self,), (len(part), self.shape[1]), self.dtype, part)
        return self.slice(0, part.start, part.stop)

    __iter__ = None

    def take(
        self, axis: int, index: "Expr", from_end: bool = True, checked: bool = False
    ) -> "Expr":
        """The elements at `index` along an axis. The index has the same rank, and broadcasts.

        A negative one counts from the end, or without `from_end` is an error. Indices that
        are `checked` are known to be in range, so short rows may be gathered from in UB.
        """
        place = axis % self.rank
        shape = broadcast((*self.shape[:place], 1, *self.shape[place + 1 :]), index.shape)
        if prod(shape) and not self.shape[place]:
            raise ArgumentError(f"axis {axis} of shape {self.shape} is empty, so no index fits it")
        return Expr("take", (self, as_index(index)), shape, self.dtype, (place, from_end, checked))


def as_index(index: Expr) -> Expr:
    """In a type that the scalar unit reads."""
    narrow = None if index.is_float else int64.narrowed(index)
    return narrow if narrow is not None else index.to("int32") if index.is_float else index


def load(source: Access) -> Expr:
    return Expr("load", (), source.shape, source.dtype, source)


def constant(value: float, dtype: str | None = None) -> Expr:
    if not isinstance(value, Real):
        raise ArgumentError(f"an operand is {shown(value)}, but must be an expression or a number")
    kind = dtype or _type_of(value)
    if kind == "int64":
        return int64.constant(int(min(max(value, -(2**63)), 2**63 - 1)))
    if kind == "int32":
        value = int(min(max(value, -(2**31)), 2**31 - 1))
    return Expr("const", (), (), kind, float(value))


def _type_of(value: Any) -> str:
    if not isinstance(value, Integral):
        return "float32"
    return "int32" if -(2**31) <= int(value) < 2**31 else "int64"


def full(shape: Sequence[int], value: float, dtype: str) -> Expr:
    kind = "float32" if dtype in FLOATS or dtype == "bool" else "int64"
    return constant(value, kind).to(dtype).expand(shape)


def identity(op: str, dtype: str) -> float:
    return _IDENTITIES[dtype][op]


def squeezed(shape: Sequence[int]) -> Sizes:
    return tuple(size for size in shape if size != 1)


def broadcast(*shapes: Sizes) -> Sizes:
    rank = max(map(len, shapes))
    result = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise ArgumentError(
                    f"the shapes {' and '.join(map(str, shapes))} do not broadcast: from the last "
                    "axis on, sizes must be equal or 1"
                )
    return tuple(result)


def _promoted(*values: Like) -> list[Expr]:
    """The values in the one type that arithmetic on them is done in."""
    exprs = [value if isinstance(value, Expr) else constant(value) for value in values]
    kind = "int64" if any(expr.dtype == "int64" for expr in exprs) else "int32"
    kind = "float32" if any(expr.is_float for expr in exprs) else kind
    return [
        value.to(kind) if isinstance(value, Expr) else constant(value, kind) for value in values
    ]


def unary(op: str, x: Expr, scalar: float | None = None) -> Expr:
    return Expr(op, (x,), x.shape, x.dtype, None if scalar is None else repr(float(scalar)))


def binary(op: str, left: Like, right: Like) -> Expr:
    a, b = _promoted(left, right)
    if op in ("and", "or") and a.is_float:
        raise ArgumentError("bitwise ops take integers and booleans, not floats")
    if a.dtype == "int64":
        return int64.binary(op, a, b)
    if op in _WITH_SCALAR and a.op == "const":
        a, b = b, a
    if op in _WITH_SCALAR and b.op == "const":
        return a if (op, b.detail) == ("mul", 1) else unary(op + "s", a, b.detail)
    return Expr(op, (a, b), broadcast(a.shape, b.shape), a.dtype)


def compare(mode: str, left: Like, right: Like) -> Expr:
    a, b = _promoted(left, right)
    if a.dtype == "int64":
        return int64.compare(mode, a, b)
    return Expr("compare", (a, b), broadcast(a.shape, b.shape), "bool", mode)


def where(condition: Expr, chosen: Like, otherwise: Like) -> Expr:
    condition = condition if isinstance(condition, Expr) else constant(condition)
    test = condition if condition.op == "compare" else condition.to("float32").ne(0)
    x, y = _promoted(chosen, otherwise)
    if x.dtype == "int64":
        return int64.where(test, x, y)
    shape = broadcast(test.shape, x.shape, y.shape)
    return Expr("select", (*test.args, x, y), shape, x.dtype, test.detail)


def rounded(x: Expr, rounding: str) -> Expr:
    """To a whole number: "nearest", "floor", "ceil" or "trunc"."""
    return Expr("cast", (x.wide(),), x.shape, "float32", rounding) if x.is_float else x


def nodes_of(*exprs: Expr) -> set[Expr]:
    seen, waiting = set(exprs), list(exprs)
    while waiting:
        for arg in waiting.pop().args:
            if arg not in seen:
                seen.add(arg)
                waiting.append(arg)
    return seen
