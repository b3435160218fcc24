"""Rarer element-wise functions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..kernels.compiler import maths
from ..kernels.compiler.expr import Expr, where
from .arguments import choice, number
from .arithmetic import Binary, Function


def _cosine_of(x: Expr) -> Expr:
    return maths.sqrt((1.0 - x) * (x + 1.0))


def _asinh(x: Expr) -> Expr:
    size = abs(x)
    near = maths.log1p(size + size * size / (maths.sqrt(size * size + 1.0) + 1.0))
    return where(size > 1e9, maths.log(size) + math.log(2), near) * maths.sign(x)


def _half_exp(x: Expr) -> Expr:
    """Without overflowing where only exp(x) does."""
    root = maths.exp(x * 0.5)
    return root * 0.5 * root


def _sinh(x: Expr) -> Expr:
    series = x * maths.polynomial(x * x, [1 / math.factorial(n) for n in (1, 3, 5, 7, 9)])
    return where(abs(x) < 1, series, _half_exp(x) - _half_exp(-x))


def _cosh(x: Expr) -> Expr:
    return _half_exp(x) + _half_exp(-x)


def _acosh(x: Expr) -> Expr:
    near = maths.log1p(x - 1.0 + maths.sqrt(x - 1.0) * maths.sqrt(x + 1.0))
    return where(x > 1e9, maths.log(x) + math.log(2), near)


# Each function, and its slope.
FUNCTIONS: dict[str, tuple[Callable[[Expr], Expr], Callable[[Expr], Expr]]] = {
    "tan": (maths.tan, lambda x: maths.power(maths.cos(x), -2)),
    "asin": (maths.asin, lambda x: 1.0 / _cosine_of(x)),
    "acos": (maths.acos, lambda x: -1.0 / _cosine_of(x)),
    "sinh": (_sinh, _cosh),
    "cosh": (_cosh, _sinh),
    "asinh": (_asinh, lambda x: maths.rsqrt(x * x + 1.0)),
    "acosh": (_acosh, lambda x: maths.rsqrt(x * x - 1.0)),
    "atanh": (lambda x: (maths.log1p(x) - maths.log1p(-x)) * 0.5, lambda x: 1.0 / (1.0 - x * x)),
    "log2": (maths.log2, lambda x: 1 / math.log(2) / x),
    "log10": (maths.log10, lambda x: 1 / math.log(10) / x),
    "exp2": (maths.exp2, lambda x: maths.exp2(x) * math.log(2)),
    "erfc": (maths.erfc, lambda x: maths.exp(-(x * x)) * (-2 / math.sqrt(math.pi))),
}


@dataclass(frozen=True)
class Special(Function):
    function: str

    def __post_init__(self) -> None:
        self._set(function=choice("function", self.function, FUNCTIONS))

    @property
    def label(self) -> str:
        return self.function.title()

    def formula(self, x: Expr) -> Expr:
        return FUNCTIONS[self.function][0](x)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return dy * FUNCTIONS[self.function][1](x)


@dataclass(frozen=True)
class Atan2(Binary):
    floats = True

    def formula(self, a: Expr, b: Expr) -> Expr:
        return maths.atan2(a, b)


@dataclass(frozen=True)
class Hypot(Binary):
    """By the ratio of the sides, as their squares may be out of range."""

    floats = True

    def formula(self, a: Expr, b: Expr) -> Expr:
        a, b = abs(a), abs(b)
        long = maths.maximum(a, b)
        ratio = where(long.eq(0), 0.0, maths.minimum(a, b) / long)
        length = long * maths.sqrt(ratio * ratio + 1.0)
        return where(a.eq(math.inf) | b.eq(math.inf), math.inf, length)

    def derivative(self, dy: Expr, y: Expr, a: Expr, b: Expr) -> Any:
        return dy * (a / y), dy * (b / y)


@dataclass(frozen=True)
class Elu(Function):
    alpha: float = 1.0
    scale: float = 1.0
    input_scale: float = 1.0

    def __post_init__(self) -> None:
        self._set(**{name: number(name, value) for name, value in vars(self).items()})

    def formula(self, x: Expr) -> Expr:
        return where(x > 0, x, maths.expm1(x * self.input_scale) * self.alpha) * self.scale

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        slope = maths.exp(x * self.input_scale) * (self.alpha * self.input_scale)
        return dy * where(x > 0, 1.0, slope) * self.scale
