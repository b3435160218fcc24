"""Arithmetic, comparisons and logic, with PyTorch's broadcasting and type promotion."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from npusim.base.errors import ArgumentError
from npusim.isa.dtypes import FLOATS, narrow, widen
from npusim.isa.instructions.compare import MODES

from ..kernels.compiler import maths
from ..kernels.compiler.expr import Expr, compare, rounded, where
from .arguments import choice, number
from .checks import CheckDivisor
from .op import Check
from .vector_op import Elementwise, VectorOp, as_expr, result_type


class Binary(Elementwise):
    inputs = ("a", "b")


class Function(Elementwise):
    floats = True


@dataclass(frozen=True)
class Add(Binary):
    """a + alpha * b"""

    alpha: float = 1

    def __post_init__(self) -> None:
        self._set(alpha=number("alpha", self.alpha))

    def formula(self, a: Expr, b: Expr) -> Expr:
        return a + (b.detail * self.alpha if b.op == "const" and b.is_float else b * self.alpha)

    def derivative(self, dy: Expr, y: Expr, a: Expr, b: Expr) -> Any:
        return dy, dy if self.alpha == 1 else dy * self.alpha


@dataclass(frozen=True)
class Sub(Binary):
    def formula(self, a: Expr, b: Expr) -> Expr:
        return a - b

    def derivative(self, dy: Expr, y: Expr, a: Expr, b: Expr) -> Any:
        return dy, -dy


@dataclass(frozen=True)
class Mul(Binary):
    def formula(self, a: Expr, b: Expr) -> Expr:
        return a * b

    def derivative(self, dy: Expr, y: Expr, a: Expr, b: Expr) -> Any:
        return dy * b, dy * a


@dataclass(frozen=True)
class Div(Binary):
    floats = True

    def formula(self, a: Expr, b: Expr) -> Expr:
        return a / b

    def derivative(self, dy: Expr, y: Expr, a: Expr, b: Expr) -> Any:
        return dy / b, -dy * (a / b / b)


class _Division(Binary):
    def requires(self, a: Any, b: Any) -> Mapping[int, Check]:
        return {} if result_type(a, b) in FLOATS else {1: CheckDivisor()}


@dataclass(frozen=True)
class FloorDiv(_Division):
    """a / b, rounded down, or with `trunc` towards zero."""

    trunc: bool = False

    def formula(self, a: Expr, b: Expr) -> Expr:
        if not a.is_float and not b.is_float:
            return maths.integer_divide(a, b, self.trunc)
        return rounded(a / b, "trunc") if self.trunc else maths.floor_divide(a, b)

    def derivative(self, dy: Expr, y: Expr, a: Expr, b: Expr) -> Any:
        return (as_expr(0, dy.dtype).expand(dy.shape),) * 2


@dataclass(frozen=True)
class Remainder(_Division):
    """What FloorDiv leaves."""

    trunc: bool = False

    def formula(self, a: Expr, b: Expr) -> Expr:
        return maths.remainder(a, b, self.trunc)

    def derivative(self, dy: Expr, y: Expr, a: Expr, b: Expr) -> Any:
        return dy, -dy * FloorDiv(self.trunc).formula(a, b)


@dataclass(frozen=True)
class Pow(Binary):
    def formula(self, a: Expr, b: Expr) -> Expr:
        return maths.power(a, b)

    def derivative(self, dy: Expr, y: Expr, a: Expr, b: Expr) -> Any:
        lowered = maths.power(a, b.detail - 1 if b.op == "const" else b - 1.0)
        by_exponent = where(a.eq(0) & (b >= 0), 0.0, y * maths.log(a))
        return where(b.eq(0), 0.0, dy * b * lowered), dy * by_exponent


@dataclass(frozen=True)
class Maximum(Binary):
    def formula(self, a: Expr, b: Expr) -> Expr:
        return maths.maximum(a, b)

    def derivative(self, dy: Expr, y: Expr, a: Expr, b: Expr) -> Any:
        share = where(a.eq(b), dy * 0.5, dy)
        return where(a < b, 0.0, share), where(a > b, 0.0, share)


@dataclass(frozen=True)
class Minimum(Binary):
    def formula(self, a: Expr, b: Expr) -> Expr:
        return maths.minimum(a, b)

    def derivative(self, dy: Expr, y: Expr, a: Expr, b: Expr) -> Any:
        return Maximum().derivative(dy, y, b, a)


@dataclass(frozen=True)
class Clamp(Elementwise):
    min: float | None = None
    max: float | None = None

    def __post_init__(self) -> None:
        for name, value in (("min", self.min), ("max", self.max)):
            self._set(**{name: None if value is None else number(name, value)})

    def compute(self, x: Expr) -> Expr:
        dtype = result_type(x, self.min, self.max)
        x = as_expr(x, dtype)
        x = x if self.min is None else maths.maximum(x, self.min)
        return (x if self.max is None else maths.minimum(x, self.max)).to(dtype)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        dy = dy if self.min is None else where(x >= self.min, dy, 0.0)
        return dy if self.max is None else where(x <= self.max, dy, 0.0)


@dataclass(frozen=True)
class Neg(Elementwise):
    def formula(self, x: Expr) -> Expr:
        return -x

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return -dy


@dataclass(frozen=True)
class Abs(Elementwise):
    def formula(self, x: Expr) -> Expr:
        return abs(x)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return dy * maths.sign(x)


class _Steps(Elementwise):
    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return as_expr(0, dy.dtype).expand(dy.shape)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Sign(_Steps):
    def formula(self, x: Expr) -> Expr:
        return maths.sign(x)


@dataclass(frozen=True)
class Round(_Steps):
    """To a whole number: the "nearest" (ties to even), or by "floor", "ceil" or "trunc"."""

    mode: str = "nearest"

    def __post_init__(self) -> None:
        self._set(mode=choice("mode", self.mode, ("nearest", "floor", "ceil", "trunc")))

    @property
    def label(self) -> str:
        return "Round" if self.mode == "nearest" else self.mode.title()

    def formula(self, x: Expr) -> Expr:
        return rounded(x, self.mode)


@dataclass(frozen=True)
class Exp(Function):
    def formula(self, x: Expr) -> Expr:
        return maths.exp(x)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return dy * y


@dataclass(frozen=True)
class Expm1(Function):
    def formula(self, x: Expr) -> Expr:
        return maths.expm1(x)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return dy * (y + 1.0)


@dataclass(frozen=True)
class Log(Function):
    def formula(self, x: Expr) -> Expr:
        return maths.log(x)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return dy / x


@dataclass(frozen=True)
class Log1p(Function):
    def formula(self, x: Expr) -> Expr:
        return maths.log1p(x)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return dy / (x + 1.0)


@dataclass(frozen=True)
class Sqrt(Function):
    def formula(self, x: Expr) -> Expr:
        return maths.sqrt(x)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return dy / (y * 2.0)


@dataclass(frozen=True)
class Rsqrt(Function):
    def formula(self, x: Expr) -> Expr:
        return maths.rsqrt(x)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return dy * -0.5 * (y * y * y)


@dataclass(frozen=True)
class Erf(Function):
    def formula(self, x: Expr) -> Expr:
        return maths.erf(x)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return dy * maths.exp(-(x * x)) * (2 / math.sqrt(math.pi))


@dataclass(frozen=True)
class Sin(Function):
    def formula(self, x: Expr) -> Expr:
        return maths.sin(x)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return dy * maths.cos(x)


@dataclass(frozen=True)
class Cos(Function):
    def formula(self, x: Expr) -> Expr:
        return maths.cos(x)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return -dy * maths.sin(x)


@dataclass(frozen=True)
class Atan(Function):
    def formula(self, x: Expr) -> Expr:
        return maths.atan(x)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return dy / (x * x + 1.0)


@dataclass(frozen=True)
class Compare(VectorOp):
    """`mode` is eq, ne, lt, le, gt or ge."""

    inputs = ("a", "b")
    outputs = ("y",)
    mode: str

    def __post_init__(self) -> None:
        self._set(mode=choice("mode", self.mode, MODES))

    def compute(self, a: Any, b: Any) -> Expr:
        dtype = result_type(a, b)
        return compare(self.mode, _in_type(a, dtype), _in_type(b, dtype))


def _in_type(value: Any, dtype: str) -> Expr:
    """As the instruction's operand would be rounded, if it is a number."""
    if isinstance(value, Expr):
        return value.to(dtype)
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            value = float(widen(narrow(np.array([float(value)]), dtype, False), dtype)[0])
    number: Expr = as_expr(value, dtype)
    return number


@dataclass(frozen=True)
class Bitwise(Binary):
    """`mode` is and, or or xor. On booleans that is logic."""

    mode: str

    def __post_init__(self) -> None:
        self._set(mode=choice("mode", self.mode, ("and", "or", "xor")))

    def formula(self, a: Expr, b: Expr) -> Expr:
        return a & b if self.mode == "and" else a | b if self.mode == "or" else a ^ b


@dataclass(frozen=True)
class Shift(Binary):
    """a << b with `left`, else a >> b, which keeps the sign."""

    left: bool

    def formula(self, a: Expr, b: Expr) -> Expr:
        return maths.shift(a.wide(), b, self.left)


@dataclass(frozen=True)
class Lerp(Elementwise):
    """From start towards end, by the share `weight`."""

    inputs = ("start", "end", "weight")

    def formula(self, start: Expr, end: Expr, weight: Expr) -> Expr:
        gap = end - start
        if weight.op == "const":
            near = abs(weight.detail) < 0.5
            return start + gap * weight if near else end + gap * (weight.detail - 1)
        return where(abs(weight) < 0.5, start + gap * weight, end + gap * (weight - 1.0))


@dataclass(frozen=True)
class Addcmul(Elementwise):
    """x + value * a * b"""

    inputs = ("x", "a", "b", "value")

    def formula(self, x: Expr, a: Expr, b: Expr, value: Expr) -> Expr:
        return x + a * value * b


@dataclass(frozen=True)
class Addcdiv(Addcmul):
    """x + value * a / b"""

    def formula(self, x: Expr, a: Expr, b: Expr, value: Expr) -> Expr:
        return x + a * value / b


@dataclass(frozen=True)
class Axpy(Elementwise):
    """a + alpha * b, for an alpha that changes from step to step."""

    inputs = ("a", "b", "alpha")

    def formula(self, a: Expr, b: Expr, alpha: Expr) -> Expr:
        return a + b * alpha


@dataclass(frozen=True)
class Not(Elementwise):
    """Of each bit of an integer, or of a boolean."""

    def formula(self, x: Expr) -> Expr:
        if x.is_float:
            raise ArgumentError(f"x is {x.dtype}, but Not takes integers and booleans")
        return ~x


@dataclass(frozen=True)
class Where(VectorOp):
    inputs = ("condition", "a", "b")
    outputs = ("y",)

    def compute(self, condition: Expr, a: Any, b: Any) -> Expr:
        dtype = result_type(a, b)
        return where(condition, as_expr(a, dtype), as_expr(b, dtype)).to(dtype)

    def derivative(self, dy: Expr, y: Expr, condition: Expr, a: Expr, b: Expr) -> Any:
        return None, where(condition, dy, 0.0), where(condition, 0.0, dy)
