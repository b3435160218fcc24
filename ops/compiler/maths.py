"""Functions that the vector unit lacks, built from its own. docs/operators.md has the errors."""

import math
from collections.abc import Sequence

import numpy as np

from npusim.isa.dtypes import SIZES, Array
from npusim.isa.spec import ceil_div

from .expr import Expr, Like, binary, constant, rounded, unary, where

_RAMP = 256  # whole numbers that a program carries as a constant; longer ranges are built of them
# erfc(x) = t P(t) exp(-x²) with t = 1 / (1 + p x): Abramowitz and Stegun, 7.1.26.
_ERFC_P = 0.3275911
_ERFC = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
# logit(Φ(x)) = x P(x²) up to |x| = 6: our own minimax fit, for results of 16 bits or fewer.
_PROBIT = (1.59553004, 0.0733163212, -4.7377921e-4, -1.96907025e-5)
# π in parts of few bits, so that their products with a count of half turns are exact.
_PI = (3.140625, 9.65118408203125e-4, 2.5331974029541016e-6, 1.984187036896401e-9)


def maximum(a: Like, b: Like) -> Expr:
    return binary("max", a, b)


def minimum(a: Like, b: Like) -> Expr:
    return binary("min", a, b)


def clamp(x: Expr, low: Like, high: Like) -> Expr:
    return minimum(maximum(x, low), high)


def exp(x: Expr) -> Expr:
    return unary("exp", x.to("float32"))


def log(x: Expr) -> Expr:
    return unary("ln", x.to("float32"))


def sqrt(x: Expr) -> Expr:
    return unary("sqrt", x.to("float32"))


def rsqrt(x: Expr) -> Expr:
    """The hardware's own is good to 1e-4 only."""
    return 1.0 / sqrt(x)


def floor(x: Expr) -> Expr:
    return rounded(x, "floor")


def sign(x: Expr) -> Expr:
    return where(x > 0, 1, where(x < 0, -1, 0)).to(x.wide().dtype)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant first."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


def expm1(x: Expr) -> Expr:
    series = x * polynomial(x, [1 / math.factorial(n) for n in range(1, 7)])
    return where(abs(x) < 0.25, series, exp(x) - 1.0)


def log1p(x: Expr) -> Expr:
    """The rounding of 1 + x is taken out again by the same rounding in the divisor."""
    whole = x + 1.0
    kept = whole - 1.0
    return where(kept.eq(0), x, log(whole) * where(kept.eq(x), 1.0, x / kept))


def sigmoid(x: Expr) -> Expr:
    return 1.0 / (exp(-x) + 1.0)


def softplus(x: Expr) -> Expr:
    return maximum(x, 0.0) + log1p(exp(-abs(x)))


def tanh(x: Expr) -> Expr:
    series = x * polynomial(x * x, (1.0, -1 / 3, 2 / 15))
    return where(abs(x) < 0.125, series, -2.0 / (exp(x * 2.0) + 1.0) + 1.0)


def _erfc(positive: Expr) -> Expr:
    t = 1.0 / (positive * _ERFC_P + 1.0)
    return t * polynomial(t, _ERFC) * exp(-(positive * positive))


def erf(x: Expr) -> Expr:
    series = x * polynomial(x * x, [c * 2 / math.sqrt(math.pi) for c in (1, -1 / 3, 0.1, -1 / 42)])
    tail = _erfc(abs(x))
    return where(abs(x) < 0.3, series, where(x < 0, tail - 1.0, 1.0 - tail))


def normal_odds(x: Expr) -> Expr:
    """1 / Φ(x), closely enough for a 16-bit result."""
    return exp(x * polynomial(minimum(x * x, 36.0), [-c for c in _PROBIT])) + 1.0


def normal_cdf(x: Expr) -> Expr:
    if SIZES[x.dtype] < 4:
        return 1.0 / normal_odds(x)
    tail = _erfc(abs(x) * math.sqrt(0.5)) * 0.5
    return where(x < 0, tail, 1.0 - tail)


def gelu(x: Expr) -> Expr:
    """x Φ(x), to the precision of x's type."""
    return x / normal_odds(x) if SIZES[x.dtype] < 4 else x * normal_cdf(x)


def _sine(x: Expr, turns: Expr, whole: Expr) -> Expr:
    """sin(x - turns·π), with the sign turned for an odd `whole`."""
    for part in _PI:
        x = x - turns * part
    x = clamp(x, -1.6, 1.6)  # it is only further out when x is too large to have a phase
    series = x * polynomial(x * x, [(-1) ** n / math.factorial(2 * n + 1) for n in range(6)])
    return series * ((whole - floor(whole * 0.5) * 2.0) * -2.0 + 1.0)


def sin(x: Expr) -> Expr:
    turns = rounded(x * (1 / math.pi), "nearest")
    return _sine(x, turns, turns)


def cos(x: Expr) -> Expr:
    whole = floor(x * (1 / math.pi)) + 1.0
    return _sine(x, whole - 0.5, whole)


def atan(x: Expr) -> Expr:
    """Folded to [0, 1], then to within π/8 of 0, where the series is short."""
    size = abs(x.to("float32"))
    folded = minimum(size, 1.0 / size)
    high = folded > math.tan(math.pi / 8)
    near = where(high, (folded - 1.0) / (folded + 1.0), folded)
    angle = near * polynomial(near * near, [(-1) ** n / (2 * n + 1) for n in range(8)])
    angle = angle + where(high, math.pi / 4, 0.0)
    angle = where(size > 1, math.pi / 2 - angle, angle)
    return where(x < 0, -angle, angle)


def power(x: Expr, exponent: Like) -> Expr:
    y = exponent if isinstance(exponent, Expr) else constant(exponent)
    if y.op == "const" and y.detail in (0.5, -0.5):
        return sqrt(x) if y.detail > 0 else rsqrt(x)
    if y.op == "const" and y.detail.is_integer() and abs(y.detail) <= 32:
        return _whole_power(x.wide(), int(y.detail))
    base, y = x.to("float32"), y.to("float32")
    size = where(abs(base).eq(1), 1.0, exp(y * log(abs(base))))
    odd = (y - floor(y * 0.5) * 2.0).eq(1)
    complex_root = where(y.eq(floor(y)) | base.eq(-math.inf), size, math.nan)
    result = where(y.eq(0), 1.0, where(base < 0, where(odd, -size, complex_root), size))
    result = where(y.ne(y) & base.ne(1), y, result)
    if (
        x.is_float
        or isinstance(exponent, float)
        or isinstance(exponent, Expr)
        and exponent.is_float
    ):
        return result
    return _integer_power(x.wide(), y.to("int32"), rounded(result, "nearest").to("int32"))


def _integer_power(x: Expr, y: Expr, estimate: Expr) -> Expr:
    """By squaring. Past exponents 0 to 31 only -1, 0 and 1 fit, and the estimate is right."""
    product = constant(1)
    for bit in range(5):
        product, x = where((y & (1 << bit)).ne(0), product * x, product), x * x
    return where((y & ~31).eq(0), product, estimate)


def _whole_power(x: Expr, exponent: int) -> Expr:
    if exponent < 0:
        return 1.0 / _whole_power(x, -exponent)
    if exponent < 2:
        return x if exponent else constant(1, x.dtype).expand(x.shape)
    half = _whole_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _halves(x: Expr) -> tuple[Expr, Expr]:
    """Veltkamp's split into two numbers of 12 bits, whose products are exact."""
    scaled = x * 4097.0
    high = scaled - (scaled - x)
    return high, x - high


def _fmod(a: Expr, b: Expr) -> Expr:
    """With the sign of a. A round takes 24 bits off the quotient, by Dekker's exact product."""
    left, size = abs(a.to("float32")), abs(b.to("float32"))
    size_high, size_low = _halves(size)
    for _ in range(2):
        quotient = rounded(left / size, "trunc")
        (high, low), product = _halves(quotient), quotient * size
        lost = high * size_high - product + high * size_low + low * size_high + low * size_low
        left = where(quotient.eq(0), left, left - product - where(lost.eq(lost), lost, 0.0))
    left = where(left < 0, left + size, left)
    return where(a < 0, -left, left)


def remainder(a: Expr, b: Expr, trunc: bool = False) -> Expr:
    """With the sign of b, or with `trunc` of a."""
    if not a.is_float and not b.is_float:
        a, b = (a, abs(b) * where(a < 0, -1, 1)) if trunc else (a, b)
        return a - floor_divide(a, b) * b
    left = _fmod(a, b)
    return left if trunc else where(left * sign(b) < 0, left + b, left)


def floor_divide(a: Expr, b: Expr) -> Expr:
    if a.is_float or b.is_float:
        left = _fmod(a, b)
        quotient = rounded((a - left) / b, "nearest") - (left * sign(b) < 0).to("float32")
        return where(b.eq(0), a / b, quotient)
    # The vector unit divides floats only: two estimates bring the remainder within one divisor.
    quotient = (a / b).to("int32")
    quotient = quotient + ((a - quotient * b) / b).to("int32")
    left = (a - quotient * b) * sign(b)
    return quotient + where(left < 0, -1, where(left >= abs(b), 1, 0))


def table(values: Array) -> Expr:
    """A constant that depends on shapes alone."""
    return Expr("table", (), values.shape, values.dtype.name, values)


def ramps(count: int) -> tuple[Expr, Expr]:
    """A column of row numbers, and a row of 0 to 255. Together they span at least `count`."""
    rows = ceil_div(count, _RAMP)
    return iota(rows).reshape((rows, 1)), iota(_RAMP)


def iota(count: int) -> Expr:
    """0 to count - 1, in int32."""
    if count <= _RAMP:
        return table(np.arange(count, dtype=np.int32))
    rows, row = ramps(count)
    return first(rows * _RAMP + row, (count,))


def first(grid: Expr, shape: Sequence[int]) -> Expr:
    """So many elements from the start, in a shape."""
    return grid.reshape((grid.size,)).slice(0, 0, math.prod(shape)).reshape(shape)


def positions(shape: Sequence[int], axis: int) -> Expr:
    """Each element's place along an axis, ready to broadcast."""
    return iota(shape[axis]).reshape(
        [n if a == axis % len(shape) else 1 for a, n in enumerate(shape)]
    )
