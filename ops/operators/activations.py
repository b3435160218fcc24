"""Activations. A gradient reads y where PyTorch's does, so that the same tensors stay alive."""

import math
from dataclasses import dataclass

from ..kernels.compiler import maths
from ..kernels.compiler.expr import Expr, where
from .arguments import choice, number
from .arithmetic import Function
from .vector_op import Elementwise

_CUBIC = 0.044715  # of GELU's tanh form


@dataclass(frozen=True)
class Relu(Elementwise):
    def formula(self, x: Expr) -> Expr:
        return maths.maximum(x, 0)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return where(y <= 0, 0.0, dy)


@dataclass(frozen=True)
class LeakyRelu(Function):
    slope: float = 0.01

    def __post_init__(self) -> None:
        self._set(slope=number("slope", self.slope))

    def formula(self, x: Expr) -> Expr:
        return where(x > 0, x, x * self.slope)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return where(x > 0, dy, dy * self.slope)


@dataclass(frozen=True)
class HardTanh(Elementwise):
    """With bounds 0 and 6, this is ReLU6."""

    min: float = -1
    max: float = 1

    def __post_init__(self) -> None:
        self._set(min=number("min", self.min), max=number("max", self.max))

    @property
    def label(self) -> str:
        return "Relu6" if (self.min, self.max) == (0, 6) else "HardTanh"

    def formula(self, x: Expr) -> Expr:
        return maths.clamp(x, self.min, self.max)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return where(x <= self.min, 0.0, where(x >= self.max, 0.0, dy))


@dataclass(frozen=True)
class Sigmoid(Function):
    def formula(self, x: Expr) -> Expr:
        return maths.sigmoid(x)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return dy * (1.0 - y) * y


@dataclass(frozen=True)
class Tanh(Function):
    def formula(self, x: Expr) -> Expr:
        return maths.tanh(x)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return dy * (1.0 - y * y)


@dataclass(frozen=True)
class Silu(Function):
    def formula(self, x: Expr) -> Expr:
        return x / (maths.exp(-x) + 1.0)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        gate = maths.sigmoid(x)
        return dy * gate * (x * (1.0 - gate) + 1.0)


@dataclass(frozen=True)
class Gelu(Function):
    """`approximate` is "none", for the erf form, or "tanh"."""

    approximate: str = "none"

    def __post_init__(self) -> None:
        self._set(approximate=choice("approximate", self.approximate, ("none", "tanh")))

    def formula(self, x: Expr) -> Expr:
        if self.approximate == "tanh":
            return x / _tanh_odds(x)
        return maths.gelu(x)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        if self.approximate == "none":
            density = maths.exp(x * x * -0.5 - math.log(2 * math.pi) / 2)
            return dy * (maths.normal_cdf(x) + x * density)
        gate, scale = 1.0 / _tanh_odds(x), math.sqrt(8 / math.pi)
        slope = x * x * (3 * _CUBIC * scale) + scale
        return dy * gate * (x * slope * (1.0 - gate) + 1.0)


def _tanh_odds(x: Expr) -> Expr:
    """2 / (1 + tanh u), which is 1 + exp(-2u)."""
    scale = -math.sqrt(8 / math.pi)
    return maths.exp(x * (x * x * (_CUBIC * scale) + scale)) + 1.0


@dataclass(frozen=True)
class HardSigmoid(Function):
    def formula(self, x: Expr) -> Expr:
        return maths.clamp(x + 3.0, 0.0, 6.0) * (1 / 6)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return where(abs(x) < 3, dy * (1 / 6), 0.0)


@dataclass(frozen=True)
class HardSwish(Function):
    def formula(self, x: Expr) -> Expr:
        return x * HardSigmoid().formula(x)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return where(x <= -3, 0.0, where(x < 3, dy * (x * (1 / 3) + 0.5), dy))


@dataclass(frozen=True)
class Softplus(Function):
    def formula(self, x: Expr) -> Expr:
        return maths.softplus(x)

    def derivative(self, dy: Expr, y: Expr, x: Expr) -> Expr:
        return dy * maths.sigmoid(x)
